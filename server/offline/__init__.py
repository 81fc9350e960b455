"""The engine without a server, under vLLM's names."""
