"""Watches stream captures through the CUDA driver API, and describes the graphs that they build.

1. `stack` keeps the scopes that are open. A *frame* is one entry into a scope, such as one call of a module.
2. `boundaries` notes how far the capture has come whenever the innermost frame changes. Each note is a *boundary*.
3. Just before the capture ends, `describe` reads its nodes, and `attribute` gives each the frame that was open.
4. `scopes` turns those frames into the scopes of a label file, and `registry` keeps the result.

`watcher` runs these steps. A stream's *tips* are the nodes on which its next node will depend, which CUDA calls the
capture's dependencies. A node's *position* is its index in the order of creation.
"""
