"""Watches stream captures through the CUDA driver API and describes the graphs they build."""
