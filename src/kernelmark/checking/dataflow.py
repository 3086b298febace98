"""Works out which outputs of a graph's ops each op reads, and for how long each output stays in memory.

This is a def-use analysis with live ranges. It plays the graph through once, in the order of its nodes.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from kernelmark.checking.accesses import Accesses, Allocation, Launch, Tensor


@dataclass(eq=False, slots=True)
class Output:
    """What one launch wrote into one tensor."""

    nodes: list[int]
    """Those that wrote it, in order."""
    parents: list[Output]
    """What those nodes read."""
    tensor: Tensor | None
    """None where a kernel that is no op's had an address in the block, until an op reads a tensor there."""
    intact_until: int
    """The last node after which the memory surely still holds it. It is -1 for an output that must not be read."""
    is_main: bool = False
    """An op's other results, such as a workspace, may be only partly written."""
    readers: list[int] = field(default_factory=list)
    depth: int = 0
    """The length of the longest chain of outputs that leads to it."""

    @property
    def node(self) -> int:
        return self.nodes[-1]

    def overlaps(self, tensor: Tensor) -> bool:
        """Whether it may share memory with a tensor in the same block."""
        return self.tensor is None or (self.tensor.address < tensor.end and tensor.address < self.tensor.end)

    def overwrite(self, node: int) -> None:
        """Note that `node` may write over it."""
        self.intact_until = min(self.intact_until, node - 1)


@dataclass(eq=False, slots=True)
class _Block:
    """A block of the allocator, with the outputs that lie in it now."""

    end: int
    is_own: bool
    """Whether the capture allocated it. The others hold weights, caches and inputs, which are too large to read."""
    outputs: list[Output] = field(default_factory=list)


def outputs_of(accesses: Accesses) -> list[Output]:
    """List a graph's outputs, in the order in which they are complete."""
    steps: dict[int, tuple[Launch | None, list[int]]] = {}
    for node, launches in enumerate(accesses.launches_of):
        launch = launches[0] if launches else None
        steps.setdefault(id(launch) if launch else ~node, (launch, []))[1].append(node)
    # Each step is an innermost launch with its nodes, or one node that no op launched.
    ending_at = defaultdict(list)
    # Where several end at one node, the innermost has the latest node of its own.
    for launch, nodes in sorted(steps.values(), key=lambda step: -step[1][-1]):
        ending_at[max(launch.last_nodes) if launch else nodes[-1]].append((launch, nodes))
    allocated_after = defaultdict(list)
    for allocation in accesses.allocations:
        allocated_after[allocation.after].append(allocation)

    memory = _Memory(accesses)
    for node in range(-1, len(accesses.graph.nodes)):
        for launch, nodes in ending_at.get(node, ()):
            if launch is None:
                memory.run_unknown(node)
            else:
                memory.run(launch, nodes, node)
        for allocation in allocated_after.get(node, ()):
            memory.allocate(allocation)
    return memory.outputs


class _Memory:
    """Plays a graph through, and keeps the outputs that lie in each block."""

    def __init__(self, accesses: Accesses) -> None:
        self.outputs: list[Output] = []
        self._accesses, self._last_node = accesses, len(accesses.graph.nodes) - 1
        self._starts: list[int] = []
        self._blocks: list[_Block] = []
        """Those of the capture, by address."""
        self._others: dict[int, _Block] = {}
        """The older blocks that have been written, by address."""
        self._older_starts: list[int] = accesses.older_blocks["address"].tolist()

    def allocate(self, allocation: Allocation) -> None:
        """Add a block, which ends the life of all outputs in the blocks that it overlaps."""
        first = bisect_right(self._starts, allocation.address) - 1
        if first < 0 or self._blocks[first].end <= allocation.address:
            first += 1
        end = allocation.address + allocation.bytes
        taken = slice(first, bisect_left(self._starts, end))
        for block in self._blocks[taken]:
            for output in block.outputs:
                output.overwrite(allocation.after + 1)
        self._starts[taken], self._blocks[taken] = [allocation.address], [_Block(end, is_own=True)]

    def _own_block(self, address: int) -> _Block | None:
        index = bisect_right(self._starts, address) - 1
        return self._blocks[index] if index >= 0 and address < self._blocks[index].end else None

    def _block(self, tensor: Tensor) -> _Block:
        if (block := self._own_block(tensor.address)) is not None:
            return block
        # Tensors in other memory are told apart by their own addresses, so this only keeps the lists short.
        return self._others.setdefault(bisect_right(self._older_starts, tensor.address), _Block(0, is_own=False))

    def _adopt(self, tensor: Tensor, node: int) -> None:
        """Count a tensor that lies in no known block as a block of the capture.

        Compiled code writes into the buffers that an earlier graph has left it, and those are as good as its own."""
        is_known = self._own_block(tensor.address) or self._accesses.older_blocks_at(np.array([tensor.address]))[0] >= 0
        if not is_known:
            self.allocate(Allocation(node - 1, tensor.address, tensor.end - tensor.address))

    def run(self, launch: Launch, nodes: list[int], last_node: int) -> None:
        """Apply the reads and writes of one launch. `nodes` are its own, without those of the ops that it called."""

        def overwrite(old: Output) -> None:
            old.overwrite(next((node for node in nodes if node > old.node), last_node + 1))

        parents = dict.fromkeys(output for tensor in launch.reads for output in self._read(tensor, nodes[-1]))
        for output in reversed(self.outputs):
            if output.node <= launch.before:
                break
            if any(outer is launch for outer in self._accesses.launches_of[output.node]):
                # Its own kernels may do anything to what its parts made.
                parents[output] = None
                overwrite(output)
        # An optimizer's op has hundreds of outputs, which share these lists.
        writers, sources = sorted({*nodes, last_node}), list(parents)
        depth = _depth_after(sources)
        for index, tensor in enumerate(dict.fromkeys(launch.writes)):
            self._adopt(tensor, nodes[0])
            block = self._block(tensor)
            for old in block.outputs:
                if old.overlaps(tensor):
                    overwrite(old)
            block.outputs = [old for old in block.outputs if not _is_replaced(old, tensor)]
            intact_until = self._last_node if block.is_own else -1
            self._add(block, Output(writers, sources, tensor, intact_until, index == 0, depth=depth))

    def run_unknown(self, node: int) -> None:
        """Apply a kernel that no op launched. It may read and write every block that its arguments point into."""
        words = self._accesses.words
        own_words = slice(*np.searchsorted(words.node, (node, node + 1)))
        blocks = dict.fromkeys(filter(None, map(self._own_block, words.value[own_words].tolist())))
        parents = [output for block in blocks for output in block.outputs]
        for output in parents:
            output.readers.append(node)
            output.overwrite(node)
        for block in blocks:
            block.outputs = []
            self._add(block, Output([node], parents, None, self._last_node, depth=_depth_after(parents)))

    def _read(self, tensor: Tensor, node: int) -> list[Output]:
        """Note that `node` reads a tensor, and return the outputs that it gets that way."""
        found = [output for output in self._block(tensor).outputs if output.overlaps(tensor)]
        for output in found:
            output.readers.append(node)
            if output.tensor is None:
                output.tensor, output.is_main = tensor, True
        return found

    def _add(self, block: _Block, output: Output) -> None:
        block.outputs.append(output)
        self.outputs.append(output)


def _depth_after(parents: list[Output]) -> int:
    return max((parent.depth + 1 for parent in parents), default=0)


def _is_replaced(old: Output, new: Tensor) -> bool:
    """Whether a write to `new` covers all of an earlier output.

    An overlap is not enough: slices of one tensor, such as queries and keys, span the same addresses without sharing
    any."""
    return old.tensor is None or (new.address <= old.tensor.address and old.tensor.end <= new.end)
