"""What every API's routes share: the engine, replies, the API key, limits and errors."""
