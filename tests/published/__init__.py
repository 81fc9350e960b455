"""Small checkpoints in the layouts that each family is published in."""
