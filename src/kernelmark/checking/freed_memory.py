"""Finds a graph that is replayed after memory that it uses was freed.

A graph holds addresses, and no tensors. So each word of its kernels' arguments is looked up among the blocks that were
allocated when its capture began. Before each replay, one comparison tells whether any such block has been freed since.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kernelmark.checking.accesses import Accesses, Framework, Launch, Tensor
from kernelmark.model import units
from kernelmark.probes.kinds import NEVER, CapturedGraph, GraphProbes, ProbeKind
from kernelmark.record.check_messages import Found, Message

_ADVICE = "A graph keeps using the address that it captured. Keep the tensor, and give it new values with copy_()."


class Use(NamedTuple):
    """The first use of a block by a graph."""

    node: int
    address: int
    bytes: int
    tensor: Tensor | None
    """None for a kernel that was launched outside the framework."""


def first_uses(accesses: Accesses) -> dict[int, Use]:
    """Find the older blocks that the graph's nodes point into. Return the first use of each, by the block's number."""
    words, blocks = accesses.words, accesses.older_blocks
    index = accesses.older_blocks_at(words.value)
    guarded = accesses.older_blocks_at(np.array(accesses.guarded_addresses, np.int64))
    # An older block of the graph's pool may have been freed and used again during the capture.
    hits = (index >= 0) & ~np.isin(index, guarded) & ~accesses.is_allocated_in_capture(words.value)
    uses: dict[int, Use] = {}
    for node, is_whole, (address, size, number) in zip(
        words.node[hits].tolist(), words.is_whole[hits].tolist(), blocks[index[hits]].tolist(), strict=True
    ):
        if number not in uses:
            launches = accesses.launches_of[node]
            tensors = (tensor for launch in reversed(launches) for tensor in (*launch.reads, *launch.writes))
            tensor = next((tensor for tensor in tensors if address <= tensor.address < address + size), None)
            if tensor is not None or _can_be_trusted(launches, is_whole=is_whole):
                uses[number] = Use(node, address, size, tensor)
    return uses


def _can_be_trusted(launches: list[Launch], *, is_whole: bool) -> bool:
    """Whether a word that points at none of its op's tensors is an address that the kernel uses.

    The unset members of a struct hold what was on the stack, which is often the address of an earlier tensor."""
    return not launches or (is_whole and not any(launch.lists_all for launch in launches))


class FreedMemory(ProbeKind):
    """The kind of probe that watches each graph's blocks. It adds no kernels."""

    activity = "Checking for freed memory"

    def __init__(self, framework: Framework, write: Callable[[Message], None]) -> None:
        self._framework, self._write = framework, write

    def attach(self, graph: CapturedGraph) -> GraphProbes | None:
        if (accesses := self._framework.accesses_of(graph)) is None or not (uses := first_uses(accesses)):
            return None
        return _WatchedGraph(graph.captured.number, uses, accesses.earlier_frees, self._framework, self._write)


class _WatchedGraph(GraphProbes):
    """Looks, before each replay of one graph, for its blocks among those that were freed since the last look."""

    due = 0

    def __init__(
        self, number: int, uses: dict[int, Use], frees_seen: int, framework: Framework, write: Callable[[Message], None]
    ) -> None:
        self._number, self._uses, self._frees_seen = number, uses, frees_seen
        self._framework, self._write, self._free_count = framework, write, framework.free_count

    def before_launch(self, number: int, is_paused: bool) -> bool:
        if self._free_count[0] != self._frees_seen:
            self._read_new_frees(number)
        return False

    def _read_new_frees(self, replay: int) -> None:
        """Report the graph's first use of a freed block, if there is one, and then stop watching this graph."""
        freed = self._framework.freed_since(self._frees_seen)
        self._frees_seen += len(freed)
        used = [(self._uses.pop(block), line) for block, line in freed if block in self._uses]
        if stale := [(use, line) for use, line in used if not self._framework.is_in_graph_pool(use.address)]:
            use, line = min(stale, key=lambda pair: pair[0].node)
            notes = [f"It uses {len(stale) - 1:,} more that had been freed by then."] if stale[1:] else []
            what = f"The graph was replayed after {_described(use)} that it uses was freed."
            self._write(Found("freed_memory", self._number, [use.node], replay, what, line, [*notes, _ADVICE]))
            self.due = NEVER


def _described(use: Use) -> str:
    if use.tensor is None:
        return f"a block of {units.size(use.bytes)}"
    return f"a {use.tensor.dtype} tensor of shape {list(use.tensor.shape)}"
