"""Hooks on PyTorch."""
