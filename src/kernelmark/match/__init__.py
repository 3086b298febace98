"""Joining GPU events with labels. `join.label_trace` is the way in; docs/matching.md gives the limits."""
