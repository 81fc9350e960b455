"""What every route shares: the socket, the API key, the limits and the errors."""
