"""The peak of a GPU's memory, and who holds it.

These structs are stored in a labelled trace as they are, so a new field needs a default. Sizes are bytes, and count
what the framework calls allocated: whole blocks, without the allocator's cache.
"""

from __future__ import annotations

from typing import Annotated, Literal, get_args

import msgspec

HolderKind = Literal["weights", "optimizer_state", "other", "gradients", "graph_pool", "activations"]
HOLDER_KINDS: tuple[HolderKind, ...] = get_args(HolderKind)
"""From those that change least in a step to those that change most. Stored moments follow this order."""

_Bytes = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class Holder(msgspec.Struct, omit_defaults=True):
    """Some of the memory that is allocated at one moment.

    "activations" are all that the step itself allocates apart from gradients, so temporaries and inputs too. Where a
    graph's capture allocated them, they are in its "graph_pool". "other" tensors are older than the step."""

    kind: HolderKind
    bytes: _Bytes
    path: tuple[str, ...] = ()
    """The scope that allocated it, for activations and in pools."""
    pool: _Bytes | None = None
    """Indexes `Memory.pools`."""
    graph: str | None = None
    """The graph whose replay uses it at that moment."""
    source: str | None = None
    """The line of the program that allocated it."""


class GraphPool(msgspec.Struct, omit_defaults=True):
    """Memory that is set aside for one graph, or for several that share it, whether or not one is running."""

    name: str
    reserved_bytes: _Bytes
    graphs: _Bytes = 1


class Moment(msgspec.Struct, array_like=True):
    """A point of the plot."""

    held: list[_Bytes]
    """By each of `HOLDER_KINDS`."""
    scope: str
    """Where the program was."""
    is_backward: bool


class Memory(msgspec.Struct, omit_defaults=True):
    """The peak of memory and its holders, on the GPU where the process has its highest peak."""

    device: _Bytes
    peak_bytes: _Bytes
    """Over the whole run, or over the block of a `km.profile`."""
    capacity_bytes: _Bytes
    available_bytes: _Bytes
    """The capacity, less what other processes and the driver have taken."""
    reserved_bytes: _Bytes
    """What the allocator has from the driver: the allocated memory, its cache and the graphs' pools."""
    holders: list[Holder]
    """At the highest point that was recorded."""
    pools: list[GraphPool] = []
    moments: list[Moment] = []
    """In the order of the allocations, and evenly spaced among them. Each is the highest since the one before."""
    failed_bytes: _Bytes | None = None
    """The request that did not fit, where the holders are those of the moment at which memory ran out."""
    is_expandable: bool = False
    """The allocator's segments can grow, so that its cache does not lie in pieces."""
    knows_owners: bool = True
    """Another profiler's trace does not say which tensors are weights or an optimizer's state, so those are "other"."""

    def __post_init__(self) -> None:
        """Refuse what a damaged file may hold."""
        if self.unrecorded_bytes < 0 or not self.capacity_bytes:
            raise ValueError("its holders, its peak and its capacity do not fit together")
        if any(holder.kind == "graph_pool" and holder.pool not in range(len(self.pools)) for holder in self.holders):
            raise ValueError("a holder's pool is missing")
        if any(len(moment.held) != len(HOLDER_KINDS) for moment in self.moments):
            raise ValueError("its moments do not fit the kinds of holder")

    @property
    def recorded_bytes(self) -> int:
        return sum(holder.bytes for holder in self.holders)

    @property
    def unrecorded_bytes(self) -> int:
        """How much more was allocated at a time that was not recorded. With the holders, it adds up to the peak."""
        return self.peak_bytes - self.recorded_bytes

    def held_by(self, *kinds: HolderKind) -> int:
        """Sum what the holders of some kinds have at the highest recorded point."""
        return sum(holder.bytes for holder in self.holders if holder.kind in kinds)

    def most_held_by(self, *kinds: HolderKind) -> int:
        """Find the most that the holders of some kinds have at any recorded moment, which need not be the peak."""
        columns = [HOLDER_KINDS.index(kind) for kind in kinds]
        at_moments = (sum(moment.held[column] for column in columns) for moment in self.moments)
        return max(self.held_by(*kinds), max(at_moments, default=0))
