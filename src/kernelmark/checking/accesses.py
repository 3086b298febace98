"""What the nodes of a captured graph read and write, as the framework and the kernels' arguments tell it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from kernelmark.cuda import arguments
from kernelmark.model.arrays import Ints
from kernelmark.probes.kinds import CapturedGraph

BLOCK = np.dtype([("address", np.int64), ("bytes", np.int64), ("number", np.int64)])
"""A block of the allocator. No two have the same number, even where one takes the address of another."""


class Tensor(NamedTuple):
    """Where a tensor lay. It holds no reference to the tensor itself."""

    address: int
    dtype: str
    item_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    end: int
    """The address after its last element."""

    @classmethod
    def of(cls, address: int, dtype: str, item_bytes: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
        """Make one, and work out its `end` from its shape and strides."""
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return cls(
            address, dtype, item_bytes, shape, strides, address + item_bytes * (last + 1) * bool(math.prod(shape))
        )


class Launch(NamedTuple):
    """One call of an op or a compiled kernel that added nodes to the graph. An op's launch holds those of its parts."""

    before: int
    """The position of its stream's newest node when it began, or -1."""
    last_nodes: tuple[int, ...]
    reads: list[Tensor]
    writes: list[Tensor]
    """Its main result comes first."""
    lists_all: bool
    """Whether it is known to touch no tensor of the program's but these, as the framework's own ops are."""


class Allocation(NamedTuple):
    """A block that the capture took from the graph's own pool."""

    after: int
    """The position of its stream's newest node at the time, or -1."""
    address: int
    bytes: int


@dataclass
class Accesses:
    """All that was logged about one graph's use of memory. Nodes are given by their positions."""

    graph: CapturedGraph
    launches: list[Launch]
    allocations: list[Allocation]
    older_blocks: np.ndarray
    """The blocks that were there when the capture began, without those of earlier captures. Sorted by address."""
    earlier_frees: int
    """The length of the log of freed blocks at that time."""
    guarded_addresses: list[int]
    """Inputs whose addresses the framework itself compares before each replay."""

    @cached_property
    def words(self) -> arguments.Words:
        """The words of the nodes' arguments, any of which may be an address."""
        return arguments.read_words(self.graph.kernels.driver, self.graph.nodes)

    @cached_property
    def launches_of(self) -> list[list[Launch]]:
        """For each node, the launches that hold it, from the innermost out."""
        found: list[list[Launch]] = [[] for _ in self.graph.nodes]
        held = [(self._nodes_of(launch), launch) for launch in self.launches]
        for nodes, launch in sorted(held, key=lambda pair: len(pair[0])):
            for node in nodes:
                found[node].append(launch)
        return found

    def _nodes_of(self, launch: Launch) -> set[int]:
        """Find the nodes that a launch added. Other streams may have added some meanwhile, so this follows the
        edges."""
        nodes, pending = set(), list(launch.last_nodes)
        while pending:
            if (node := pending.pop()) > launch.before and node not in nodes:
                nodes.add(node)
                pending += self.graph.before(node).parents
        return nodes

    def is_allocated_in_capture(self, addresses: Ints) -> np.ndarray:
        """Tell, for each address, whether it lies in a block that the capture allocated at some time."""
        spans = np.array([(0, 0), *sorted((each.address, each.address + each.bytes) for each in self.allocations)])
        index = np.searchsorted(spans[:, 0], addresses, side="right") - 1
        is_inside: np.ndarray = addresses < np.maximum.accumulate(spans[:, 1])[index]
        return is_inside

    def older_blocks_at(self, addresses: Ints) -> Ints:
        """Return, for each address, the index of the older block that holds it, or -1."""
        blocks = self.older_blocks
        if not len(blocks):
            return np.full(len(addresses), -1)
        index = np.searchsorted(blocks["address"], addresses, side="right") - 1
        return np.where(addresses < blocks["address"][index] + blocks["bytes"][index], index, -1)


class Freed(NamedTuple):
    """One entry in the log of freed blocks: the block, and the line of the program that freed it."""

    block: int
    """Its number."""
    line: str | None


class Framework(Protocol):
    """What the checks of values need to know from the framework."""

    def accesses_of(self, graph: CapturedGraph) -> Accesses | None:
        """Return the log of the graph whose capture this thread has just ended, or None if there is none."""

    @property
    def scales_losses(self) -> bool:
        """Whether the program has a loss scaler, which makes gradients overflow on purpose."""

    @property
    def free_count(self) -> memoryview:
        """One number, which is the length of the log of freed blocks."""

    def freed_since(self, start: int) -> list[Freed]:
        """Return the log from an entry on. It has each block that was there when any capture began."""

    def is_in_graph_pool(self, address: int) -> bool:
        """Whether the memory is set aside for graphs, so that it goes to no other use when it is freed."""
