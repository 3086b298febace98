"""The monitor: timers inside a second executable of each graph, their samples, and metrics."""
