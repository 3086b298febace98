"""The public calls for a running program: they wire capture, recording and matching together."""
