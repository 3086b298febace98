"""Probes: small kernels that are added to a copy of a captured graph, which is then launched in place of the graph.

A kind of probe (`kinds.py`) supplies kernels, their places and their arguments (`kernels.py`). `copies.py` makes the
executables, and `graphs.py` decides which of them each launch uses. The program's own graph is never changed.

A *programmatic edge* is one of programmatic dependent launch, on which a kernel may start before its parent ends.
"""
