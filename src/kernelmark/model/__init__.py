"""The data that every other package shares: labels, event columns and match results."""
