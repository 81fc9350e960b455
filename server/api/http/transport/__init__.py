"""Sockets, TLS and connections."""
