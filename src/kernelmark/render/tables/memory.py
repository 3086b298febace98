"""The peak of memory, and a table of who holds it."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from kernelmark.analyse.tree import Tree, fold
from kernelmark.model.memory import GraphPool, Holder, HolderKind, Memory
from kernelmark.model.text import counted
from kernelmark.model.units import percent, size
from kernelmark.render.blocks import Block, Grid, GridLine, Heading, Sentence
from kernelmark.render.columns import BAR, SHARE, SIZE, Column
from kernelmark.render.document import terminal_width
from kernelmark.render.text import as_text

HOLDER_NAMES: dict[HolderKind, str] = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "other": "other tensors",
    "graph_pool": "graphs' pools",
    "activations": "activations",
}

FEW_SCOPES = 6
"""The most lines of scopes under each holder, in a report that also has the scopes' table."""
MANY_SCOPES = 16
"""The same where this table stands alone, or everything was asked for."""
_MOST_POOLS = 4
_LEAST_SHARE = 0.01
"""A scope that holds less of the memory gets no line."""


def memory_blocks(memory: Memory, most_scopes: int = FEW_SCOPES) -> list[Block]:
    """Make a heading, a table of the holders that add up to the peak, and a sentence on the allocator."""
    columns: list[Column[int]] = [
        Column("size", lambda held: held, SIZE),
        Column("share", lambda held: held / (memory.peak_bytes or 1), SHARE),
        Column("", lambda held: held / (memory.peak_bytes or 1), BAR, optional=9, only="text"),
    ]
    return [_heading(memory), Grid("holder", _lines(memory, most_scopes), columns), Sentence(_reserved(memory))]


def memory_text(memory: Memory) -> str:
    """Give the table for the terminal, for when there is no report to print it in."""
    return as_text(memory_blocks(memory, MANY_SCOPES), terminal_width())


def _heading(memory: Memory) -> Heading:
    peak, capacity = size(memory.peak_bytes), size(memory.capacity_bytes)
    if memory.failed_bytes is not None:
        return Heading(
            f"Out of memory: {peak} of {capacity} was allocated, and {size(memory.failed_bytes)} more failed"
        )
    return Heading(f"Memory: a peak of {peak}, {percent(memory.peak_bytes, memory.capacity_bytes)} of {capacity}")


def _lines(memory: Memory, most_scopes: int) -> list[GridLine[int]]:
    """Make a line for each kind of holder and each pool, with its largest scopes below it."""

    def of_kind(kind: HolderKind) -> tuple[str, list[Holder]]:
        return HOLDER_NAMES[kind], [holder for holder in memory.holders if holder.kind == kind]

    kinds: list[HolderKind] = ["weights", "gradients", "optimizer_state", "activations"]
    holders = [*map(of_kind, kinds), *_by_pool(memory), of_kind("other")]
    lines, least_bytes = [], max(_LEAST_SHARE * memory.recorded_bytes, 1)
    for name, own in holders:
        if own:
            lines.append(GridLine(name, sum(holder.bytes for holder in own)))
            lines += _ScopeOutline(own, most_scopes, least_bytes).lines()
    if memory.unrecorded_bytes:
        lines.append(GridLine("more, at a time not recorded", memory.unrecorded_bytes))
    return [*lines, GridLine("peak" if memory.failed_bytes is None else "allocated", memory.peak_bytes, ruled=True)]


def _by_pool(memory: Memory) -> list[tuple[str, list[Holder]]]:
    """Group the holders by their graphs' pools, with a name for each. The smaller pools share one group."""
    pools: dict[int, list[Holder]] = {}
    for holder in memory.holders:
        if holder.kind == "graph_pool" and holder.pool is not None:
            pools.setdefault(holder.pool, []).append(holder)
    ranked = sorted(pools.items(), key=lambda item: -sum(holder.bytes for holder in item[1]))
    named = [(_pool_name(memory.pools[number]), holders) for number, holders in ranked]
    if len(named) <= _MOST_POOLS + 1:
        return named
    rest = [holder for _, holders in named[_MOST_POOLS:] for holder in holders]
    return [*named[:_MOST_POOLS], (counted(len(named) - _MOST_POOLS, "other pool"), rest)]


def _pool_name(pool: GraphPool) -> str:
    if not pool.graphs:
        return "a private pool"
    graph = pool.name if pool.name.startswith("graph ") else f"graph {pool.name}"
    return f"the pool of {graph}" + (f" and {counted(pool.graphs - 1, 'other graph')}" if pool.graphs > 1 else "")


class _ScopeOutline:
    """The scopes under one holder, such as the activations. Only the largest get lines.

    A scope that is nearly all of the one around it shares that one's line, as in `Lit/net/encoder`. "Nearly" and
    "large" are both judged by `least_bytes`."""

    def __init__(self, holders: Sequence[Holder], most_lines: int, least_bytes: float) -> None:
        self._holders, self._least_bytes = holders, least_bytes
        self._paths, self._folded = fold([holder.path for holder in holders])
        self._tree = tree = Tree(self._paths)
        own = np.bincount(tree.nodes(self._paths), [holder.bytes for holder in holders], len(tree)).astype(np.int64)
        self._own: list[int] = own.tolist()
        self._held: list[int] = tree.roll_up(own).tolist()
        """For each node of the tree, its own bytes and those of the scopes inside it."""
        self._children = self._choose_scopes(most_lines)

    def _choose_scopes(self, most_lines: int) -> dict[int, list[int]]:
        """Choose the scopes to show. Return those under each node, with the largest first."""
        children, lines = defaultdict(list), 0
        for node in sorted(range(1, len(self._tree)), key=lambda node: -self._held[node]):
            parent = int(self._tree.parent[node])
            if not self._is_nearly_all(node, parent):
                lines += 1
            if self._held[node] < self._least_bytes or lines > most_lines:
                break
            children[parent].append(node)
        return children

    def _is_nearly_all(self, inner: int, outer: int) -> bool:
        return self._held[outer] - self._held[inner] < self._least_bytes

    def lines(self, parent: int = 0, indent: int = 1) -> Iterator[GridLine[int]]:
        """Yield the lines of the scopes inside a node, and then of what it holds apart from those."""
        if not (children := self._children[parent]):
            return
        for child in children:
            chain = [child]
            while (inner := self._children[chain[-1]]) and self._is_nearly_all(inner[0], child):
                chain.append(inner[0])
            yield GridLine(self._name(chain), self._held[chain[-1]], indent)
            yield from self.lines(chain[-1], indent + 1)
        if self._own[parent] >= self._least_bytes:
            yield GridLine(self._name_of_own(parent), self._own[parent], indent)
        others = self._held[parent] - self._own[parent] - sum(self._held[child] for child in children)
        if others >= self._least_bytes:
            yield GridLine("(other scopes)", others, indent)

    def _name(self, chain: list[int]) -> str:
        """Name the scopes that share a line, with the number of layers if one of them is folded."""
        paths = [self._tree.paths[node] for node in chain]
        layers = next((f" ×{self._folded[path]}" for path in paths if path in self._folded), "")
        return "/".join(path[-1] for path in paths) + layers

    def _name_of_own(self, node: int) -> str:
        """Name the line of what a scope has allocated outside its inner scopes."""
        own = [
            holder for holder, path in zip(self._holders, self._paths, strict=True) if path == self._tree.paths[node]
        ]
        return f"({'its own' if node else 'unlabelled'}{_main_source(own)})"


def _main_source(holders: Sequence[Holder]) -> str:
    """Make the clause that names the source line which allocated over half of some memory, if there is one."""
    by_source: Counter[str | None] = Counter()
    for holder in holders:
        by_source[holder.source] += holder.bytes
    most = next((source for source, held in by_source.items() if 2 * held > by_source.total()), None)
    return f", mostly {os.path.basename(most)}" if most else ""


def _reserved(memory: Memory) -> str:
    """Say how much the allocator and others have taken, and whether fragmentation made an allocation fail."""
    who = "When this was recorded, the allocator had" if memory.unrecorded_bytes else "The allocator has"
    told = f"{who} reserved {size(memory.reserved_bytes)}"
    if in_pools := sum(pool.reserved_bytes for pool in memory.pools):
        pools = _pool_name(memory.pools[0]) if len(memory.pools) == 1 else counted(len(memory.pools), "private pool")
        told += f", of which {size(in_pools)} is set aside for {pools}"
    if taken := max(memory.capacity_bytes - memory.available_bytes, 0):
        told += f". The driver, other libraries and other processes take {size(taken)}"
    unused = memory.reserved_bytes - memory.peak_bytes
    if memory.failed_bytes is not None and not (in_pools or memory.is_expandable) and unused >= memory.failed_bytes:
        told += (
            f". The {size(unused)} that is reserved but not allocated would do, but it lies in pieces: "
            "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        )
    if not memory.knows_owners:
        told += ". The trace does not say which of the other tensors are weights or optimizer state"
    return f"{told}."
