"""Adapters for PyTorch and CuPy."""
