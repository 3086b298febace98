"""Timelines out: Chrome JSON and Perfetto."""
