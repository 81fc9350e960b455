"""OpenAI's routes, each a thin translation to an engine request and from its events."""
