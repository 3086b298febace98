"""Perfetto's native trace format."""
