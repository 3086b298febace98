"""Arithmetic on whole columns of times.

Where a column has a value for every event, the analyses write `values.take(index)` for `values[index]`. It is twice as
fast with indexes of 16 or 32 bits.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kernelmark.model.arrays import BLOCK, blocks, changes, concatenated
from kernelmark.model.trace import Bools, Ints

Floats = NDArray[np.float64]

_MOST_SLICES = 16
"""Each slice of `in_start_order` takes a pass over all the starts, so their number is bounded."""
_SAMPLE_STRIDE = 61
"""The slices' limits are quantiles of a sample that takes one start in so many. It is a prime, so that the sample does
not fall in step with a graph's length."""


def sums(index: Ints, values: Ints | Floats | Bools | None, size: int) -> Ints:
    """Sum `values` at each index, or without them count. Sums of floats are rounded."""
    total = np.zeros(size, np.int64 if values is None else np.result_type(values.dtype, np.int64))
    for block in blocks(len(index)):
        # Given values of its own type, this is four times as fast as `np.bincount`, from NumPy 1.25 on.
        np.add.at(total, index[block], 1 if values is None else values[block].astype(total.dtype, copy=False))
    return total.round().astype(np.int64, copy=False)


def narrow(values: Ints) -> Ints:
    """Make a table of small numbers 16 or 32 bits wide, before it is spread over every event."""
    narrowed: Ints = values.astype("int16" if values.max(initial=0) < 2**15 else "int32")
    return narrowed


def firsts(ordered: Ints) -> Ints:
    """Return the positions at which each run of equal values begins."""
    return np.flatnonzero(changes(ordered))


def positions(mask: Bools) -> Ints:
    """Return the positions where `mask` holds, in half the memory of `flatnonzero`'s result."""
    return np.arange(len(mask), dtype=np.int32)[mask]


def compact(index: Ints, size: int) -> tuple[Ints, Ints]:
    """Return the values in `range(size)` that occur in `index`, and `index` renumbered to point into them."""
    occurs = sums(index, None, size) > 0
    return np.flatnonzero(occurs), narrow(np.cumsum(occurs) - 1).take(index)


def median(values: Ints) -> int:
    """Return the median, rounded down, or 0 if there are no values."""
    if not len(values):
        return 0
    ordered = np.sort(values)
    return (int(ordered[(len(values) - 1) // 2]) + int(ordered[len(values) // 2])) // 2


def quartiles(ordered: Ints) -> list[Ints]:
    """Return the minimum, the three quartiles and the maximum of each sorted row, interpolated linearly."""
    columns = []
    for quarter in range(5):
        low, rest = divmod(quarter * (ordered.shape[1] - 1), 4)
        below = ordered[:, low].astype(np.int64)
        columns.append(below + (ordered[:, low + 1] - below) * rest // 4 if rest else below)
    return columns


def in_start_order(start: Ints, chosen: Bools) -> Iterator[Ints]:
    """Yield the chosen positions by rising start, a slice of time at a time. One sort would take too much memory."""
    slices = min(int(np.count_nonzero(chosen)) // BLOCK + 1, _MOST_SLICES)
    some = np.sort(start[::_SAMPLE_STRIDE][chosen[::_SAMPLE_STRIDE]]) if slices > 1 else start[:0]
    left = chosen.copy()
    for limit in [*some[:: len(some) // slices + 1][1:], None]:
        now = np.flatnonzero(left if limit is None else left & (start < limit))
        left[now] = False
        if len(now):
            yield now[np.argsort(start[now], kind="stable")]


def gaps(start: Ints, duration: Ints, chosen: Bools) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Sweep over the chosen intervals by rising start, in pieces. A start beyond the reach before it ends a gap.

    Each piece has the positions, their starts, and how far the intervals before each reach. The last of these has one
    more value, for all the intervals so far."""
    reached = None
    for order in in_start_order(start, chosen):
        starts = start[order].astype(np.int64, copy=False)
        until = np.maximum.accumulate(concatenated(starts[0] if reached is None else reached, starts + duration[order]))
        reached = until[-1]
        yield order, starts, until


def extent(start: Ints, duration: Ints) -> tuple[int, int, int]:
    """Measure the intervals that have a time: the length of their union, their first start and their last end."""
    idle, edges = 0, []
    for _, starts, until in gaps(start, duration, duration >= 0):
        idle += int(np.maximum(starts - until[:-1], 0).sum())
        edges += [int(until[0]), int(until[-1])]
    return (edges[-1] - edges[0] - idle, edges[0], edges[-1]) if edges else (0, 0, 0)


class Cover:
    """The union of some intervals, as disjoint ones in order."""

    def __init__(self, start: Ints, duration: Ints) -> None:
        # Starts and ends can be sorted apart: nothing runs just where the (n+1)th start lies after the nth end.
        end = np.add(start, duration, dtype=np.int64)
        end.sort(kind="stable")
        start = np.sort(start, kind="stable").astype(np.int64, copy=False)
        breaks = np.ones(len(start) + 1, bool)
        breaks[1:-1] = start[1:] > end[:-1]
        self.start: Ints = start[breaks[:-1]]
        del start
        self.end: Ints = end[breaks[1:]]

    @property
    def length(self) -> int:
        return int((self.end - self.start).sum())

    def within(self, start: Ints, end: Ints) -> Ints:
        """Return how much of each given interval is covered."""
        if not len(self.start):
            return np.zeros(len(start), np.int64)
        through = np.cumsum(self.end - self.start)

        def before(times: Ints) -> Ints:
            last = np.maximum(np.searchsorted(self.start, times) - 1, 0)
            covered: Ints = through[last] - np.clip(self.end[last] - times, 0, self.end[last] - self.start[last])
            return covered

        return before(end) - before(start)
