"""The model: its families, loading, checks, steps and sampling. It knows token ids, not text."""
