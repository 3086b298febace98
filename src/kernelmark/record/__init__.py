"""Records GPU events through CUPTI's activity API."""
