"""What to say first about a trace."""
