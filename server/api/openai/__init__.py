"""OpenAI's routes, each a thin translation to and from the engine's one request."""
