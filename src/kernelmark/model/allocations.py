"""What a job reads from its framework's caching allocator. Sizes are bytes, and times are on `time.time_ns`'s clock."""

from __future__ import annotations

import msgspec
import numpy as np

ALLOCATED, FREED, REUSABLE = "alloc", "free_requested", "free_completed"
"""What can happen to a block. One that another stream uses becomes reusable some time after it is freed."""
SEGMENT_ADDED, SEGMENT_RELEASED = "segment_alloc", "segment_free"
OUT_OF_MEMORY = "oom"

Pool = tuple[int, int]
DEFAULT_POOL: Pool = 0, 0

TRACED = np.dtype([(name, np.int64) for name in ("time", "device", "address", "change", "allocated", "reserved")])
"""An allocation as torch.profiler writes it: the block's size, below zero if it is freed, and the totals afterwards."""


class Event(msgspec.Struct, array_like=True, gc=False):
    """One thing that the allocator did."""

    action: str
    """One of the names above, or another of PyTorch's."""
    device: int
    address: int
    size: int
    """As it was asked for. The block may be larger."""
    time_ns: int
    """Good to about a microsecond."""


class Block(msgspec.Struct, array_like=True, gc=False):
    """A piece of a segment that is allocated."""

    address: int
    size: int
    requested: int


class Segment(msgspec.Struct, array_like=True, gc=False):
    """Memory that the allocator has from the driver. What lies in none of its blocks is cached."""

    device: int
    address: int
    size: int
    pool: Pool
    """A graph allocates from a private pool, which it may share with other graphs."""
    is_expandable: bool
    blocks: list[Block]


class Rounding(msgspec.Struct, array_like=True):
    """The allocator's settings that decide how much larger than its request a block is."""

    never_split_from: int | None = None
    divisions: dict[int, int] = {}
    """By a power of two in MiB, how many sizes there are from it to the next."""


class Reading(msgspec.Struct):
    """The allocator's state at one moment, and the events that led up to it."""

    segments: list[Segment]
    events: list[Event]
    """Those of each device are in order."""
    is_complete: bool = True
    """No event is missing. Where some are, they are the earliest."""
    rounding: Rounding = msgspec.field(default_factory=Rounding)


class Owners(msgspec.Struct):
    """What the program's tensors are for. Each is given by an address that lies in its block."""

    weights: list[int] = []
    gradients: list[int] = []
    optimizer_state: list[int] = []
    gradient_sizes: set[int] = set()
    """Those that the weights' gradients have, or would have."""
    activations: list[tuple[int, tuple[str, ...]]] = []
    """With their scopes. They are given only where there are no events to tell them."""


class Device(msgspec.Struct):
    """One GPU's memory, as the driver and the framework count it."""

    number: int
    capacity_bytes: int
    """All its memory, or the share to which the program has limited itself."""
    free_bytes: int
    """What no process has taken."""
    peak_bytes: int
    """The framework's own figure for the most that was allocated, or 0 where that says nothing of the recording."""


class MemoryRecord(msgspec.Struct):
    """All that one recording of memory has seen."""

    ended_ns: int
    reading: Reading
    owners: Owners
    devices: list[Device]
    """Those on which the allocator has any memory, or has failed to get it."""
    graphs: list[tuple[Pool, str, str]] = []
    """The pool, the `Graph.marker` and the name of each graph that is alive."""
    failed_bytes: int | None = None
    """The size of the request with which the program ran out of memory, if the recording ends there."""


class ScopeChange(msgspec.Struct, array_like=True, gc=False):
    """From this time on, allocations belong to this scope."""

    time_ns: int
    path: tuple[str, ...]
    is_backward: bool | None
    """None where no op runs, or nothing is known of it."""
    source: str | None = None


class CaptureRecord(msgspec.Struct):
    """What a graph allocated in its pool while it was captured. Each replay uses the same blocks in the same order."""

    reading: Reading
    scopes: list[ScopeChange]
