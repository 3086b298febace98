"""When each block of the allocator was allocated and freed, from its events and its state after them."""

from __future__ import annotations

import bisect
from dataclasses import dataclass

from kernelmark.model.allocations import (
    ALLOCATED,
    FREED,
    REUSABLE,
    SEGMENT_ADDED,
    SEGMENT_RELEASED,
    Event,
    Reading,
    Rounding,
    Segment,
)
from kernelmark.model.memory import HolderKind

_MIB = 1 << 20
_SMALLEST_BLOCK = 512
"""PyTorch rounds every request up to a multiple of this."""
_LARGEST_SMALL_BLOCK = _MIB
"""PyTorch cuts a larger block from a free one only if more than this is left over. Otherwise it hands out all of it."""


@dataclass(eq=False, slots=True)
class Life:
    """One allocation. A time is None where it lies outside the recording."""

    address: int
    requested: int
    size: int
    allocated_ns: int | None = None
    freed_ns: int | None = None
    kind: HolderKind = "other"
    path: tuple[str, ...] = ()
    source: str | None = None
    pool: int | None = None
    graph: str | None = None
    is_backward: bool = False


Change = tuple[Life, int]
"""With 1 it is allocated, and with -1 freed."""


@dataclass
class Lives:
    """The blocks in use when a recording began, what happened to blocks in order, and those in use at its end."""

    at_start: list[Life]
    changes: list[Change]
    at_end: list[Life]

    @property
    def allocated(self) -> list[Life]:
        return [life for life, sign in self.changes if sign > 0]


def time_of(change: Change) -> int:
    """Return when a change happened, or 0 if that was outside the recording."""
    life, sign = change
    return (life.allocated_ns if sign > 0 else life.freed_ns) or 0


def lives_in(segments: list[Segment], events: list[Event], reading: Reading) -> Lives:
    """Follow the blocks of some of a reading's segments through some of its events.

    An event has the size that was asked for, and PyTorch counts the block's. That follows from the free room there."""
    live = _at_start(segments, events)
    edges = _Edges(segments, events, live, reading.rounding)
    for life in live.values():
        life.size = life.size or edges.block_size(life.address, life.requested)
    at_start, changes = list(live.values()), list[Change]()
    for event in events:
        address = event.address
        if event.action == ALLOCATED and address not in live:
            life = live[address] = Life(address, event.size, edges.block_size(address, event.size), event.time_ns)
            changes.append((life, 1))
            edges.add(address)
        elif event.action == FREED and address in live:
            life = live.pop(address)
            life.freed_ns = event.time_ns
            changes.append((life, -1))
        elif event.action == REUSABLE:
            edges.remove(address)
        elif event.action == SEGMENT_ADDED:
            edges.add(address + event.size)
        elif event.action == SEGMENT_RELEASED:
            edges.remove(address + event.size)
    for block in (block for segment in segments for block in segment.blocks if block.address in live):
        live[block.address].size = block.size
    return Lives(at_start, changes, list(live.values()))


def _at_start(segments: list[Segment], events: list[Event]) -> dict[int, Life]:
    """Undo the events. A block that they free has the size 0, since only its request is known."""
    blocks = (block for segment in segments for block in segment.blocks)
    live = {block.address: Life(block.address, block.requested, block.size) for block in blocks}
    for event in reversed(events):
        if event.action == ALLOCATED:
            live.pop(event.address, None)
        elif event.action == FREED:
            live[event.address] = Life(event.address, event.size, 0)
    return live


class _Edges:
    """The addresses at which free room ends: the starts of the blocks in use, and the ends of the segments."""

    def __init__(self, segments: list[Segment], events: list[Event], live: dict[int, Life], rounding: Rounding) -> None:
        self._rounding = rounding
        self._always_splits = any(segment.is_expandable for segment in segments)
        ends = {segment.address + segment.size for segment in segments}
        for event in reversed(events):
            if event.action == SEGMENT_ADDED:
                ends.discard(event.address + event.size)
            elif event.action == SEGMENT_RELEASED:
                ends.add(event.address + event.size)
        self._edges = sorted([*ends, *live])

    def add(self, address: int) -> None:
        bisect.insort(self._edges, address)

    def remove(self, address: int) -> None:
        at = bisect.bisect_left(self._edges, address)
        if self._edges[at : at + 1] == [address]:
            del self._edges[at]

    def block_size(self, address: int, requested: int) -> int:
        """Work out the size of the block that the allocator gave for a request at an address."""
        size, never_split_from = self._rounded(requested), self._rounding.never_split_from
        at = bisect.bisect_left(self._edges, address + size)
        if size <= _LARGEST_SMALL_BLOCK or self._always_splits or at == len(self._edges):
            return size
        room = self._edges[at] - address
        is_whole = room - size <= _LARGEST_SMALL_BLOCK or (never_split_from is not None and size >= never_split_from)
        return room if is_whole else size

    def _rounded(self, requested: int) -> int:
        """Round a request up as the allocator does, with its setting `roundup_power2_divisions`."""
        unit = _SMALLEST_BLOCK
        if self._rounding.divisions and requested > 0:
            power = 1 << (requested.bit_length() - 1)
            divisions = self._rounding.divisions.get(max(power // _MIB, 1), 0)
            if divisions and requested > _SMALLEST_BLOCK * divisions:
                unit = power // divisions
        return max(-(-requested // unit), 1) * unit
