"""Which host range lies in which."""

from __future__ import annotations

import numpy as np

from kernelmark.model.arrays import Bools, Ints, blocks, filled, gather, split_by
from kernelmark.model.kinds import OVERLAY_KINDS, among
from kernelmark.model.trace import Trace

_ROUNDING_NS = 1000
"""Times rounded to microseconds let a range end this long after the one around it."""


class Nesting:
    """Which range each range and call lies in, on its own thread."""

    def __init__(self, trace: Trace, only: Bools | None = None) -> None:
        ranges = self._ranges = trace.ranges
        self._calls = trace.calls
        self.included = (ranges.duration >= 0) & ~among(ranges.kind, OVERLAY_KINDS) & (True if only is None else only)
        usable = np.flatnonzero(self.included).astype(np.int32)
        self.parent = filled(len(ranges))
        self._threads: dict[int, tuple[Ints, Ints]] = {}
        for own in split_by(usable, ranges.track[usable]):
            own = own[np.lexsort((-ranges.duration[own], ranges.start[own]))]
            duration = ranges.duration[own]
            end = ranges.start[own].astype(np.int64, copy=False) + duration
            above = np.arange(-1, len(own) - 1, dtype=np.int32)
            _climb(above, above, end, end - np.minimum(_ROUNDING_NS, (duration - 1) // 2))
            self.parent[own] = gather(own, above)
            self._threads[int(ranges.track[own[0]])] = own, above

    def around(self, calls: Ints) -> Ints:
        """The innermost range around each call; -1 for none."""
        found = filled(len(calls))
        usable = np.flatnonzero(gather(self._calls.duration, calls) >= 0)
        for these in split_by(usable, self._calls.track[calls[usable]]):
            middle = self._calls.start[calls[these]].astype(np.int64) + self._calls.duration[calls[these]] // 2
            found[these] = self.enclosing(int(self._calls.track[calls[these[0]]]), middle, middle + 1)
        return found

    def enclosing(self, track: int, start: Ints, end: Ints) -> Ints:
        """The innermost range of one thread around each interval; -1 for none."""
        if track not in self._threads:
            return filled(len(start))
        own, above = self._threads[track]
        begins = self._ranges.start[own].astype(np.int64)
        inner = np.searchsorted(begins, start, "right") - 1
        _climb(inner, above, begins + self._ranges.duration[own], end)
        return gather(own, inner)


def _climb(at: Ints, above: Ints, end: Ints, until: Ints) -> None:
    """Move each index in `at` outward, to the first range that lasts until the given time."""
    for block in blocks(len(at)):
        moving = np.flatnonzero(at[block] >= 0) + block.start
        while len(moving := moving[end[at[moving]] < until[moving]]):
            at[moving] = above[at[moving]]
            moving = moving[at[moving] >= 0]
