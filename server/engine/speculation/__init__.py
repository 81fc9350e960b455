"""Speculative decoding: drafters guess the next tokens, and the model checks them in one step."""
