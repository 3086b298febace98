"""Thin ctypes bindings. cuda-bindings costs about 20 µs to describe a node, and a ctypes call under 1 µs."""
