"""OpenAI's batch format: a file of requests, answered by the app without a socket."""
