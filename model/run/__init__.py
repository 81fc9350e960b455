"""One step of a loaded model: its batch, its runner, replay and torch.compile."""
