"""The monitor: timers inside a second executable of each graph, their samples, and metrics.

A *timer* is a kernel that stores the GPU's clock, and the value that it stores is a *stamp*. A *segment* is the work
between two timers, and a *sample* is the stamps of one launch. `segments`, `stamps`, `timed` and `calls` take the
samples in the job. `store` keeps them, and `result`, `metrics` and `server` show them.
"""
