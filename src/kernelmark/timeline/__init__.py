"""The rows and spans of a timeline, in no file format.

`layout.Layout` is the way in. A *slice* is one box on a timeline, and a *span* is a slice that kernelmark adds above
the kernels, for a step, a replay or a scope. To *slim* a timeline is to keep only a few replays or steps.
"""
