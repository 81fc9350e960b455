"""From a model's name to a model with weights: the hub, the checkpoint, memory and formats."""
