"""How weights and the KV cache are stored: one class for each format."""
