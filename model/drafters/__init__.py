"""Drafters that are trained for one model, and guess from its final hidden states."""
