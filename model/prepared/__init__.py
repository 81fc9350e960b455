"""What one start has prepared, kept on disk for the next."""
