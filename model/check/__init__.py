"""Kernels against their native forms, and the model against transformers."""
