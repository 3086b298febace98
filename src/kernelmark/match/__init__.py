"""Decides which node, and so which label, each GPU event has."""
