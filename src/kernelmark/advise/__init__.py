"""What to say first about a trace: one rule a file."""
