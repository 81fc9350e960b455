"""The HTTP server: each API's routes, and what they share."""
