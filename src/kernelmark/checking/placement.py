"""Where a graph's markers go: at the changes of scope, on every branch, for as many levels of scope as are cheap.

A marker stands between a node and its own parents or children, so it adds no order that the graph did not have. Any
choice of places gives a true answer. More places only make it narrower.
"""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cache
from typing import NamedTuple

from kernelmark.model import fields
from kernelmark.model.collective_kernels import collective_of_kernel
from kernelmark.model.labels import RECORDED_TYPES, Graph, Labels, Node
from kernelmark.probes.structure import does_work, scopes_of, working_parents
from kernelmark.record.check_messages import Marker

_COST_SHARE = 0.03
"""Markers may take this much of a replay, which leaves as much again for the checks of values."""
_MARKER_NS = 600
"""What a marker between two kernels adds to a replay, as measured on an H200."""
_KERNEL_NS, _BYTES_PER_NS, _FLOPS_PER_NS = 2000, 4800, 1_000_000
"""A kernel on an H200, at best. A replay's time is not known at its capture, so it is estimated from these."""

_NUMBERED = re.compile(r"\d$")
"""The name of one of a model's repeated layers, such as `layers.11`."""
_ALWAYS, _NEW_LINE, _NEW_KERNEL = -1, 10**6, 10**6 + 1
"""The level of a place is the depth of the scope that it lies in, or one of these."""


class _Work(NamedTuple):
    """What tells one node's work from another's."""

    path: tuple[str, ...]
    is_backward: bool
    source: object
    is_collective: bool


def place_markers(
    labels: Labels, graph: Graph, own: int, edges: list[tuple[int, int]], *, every_kernel: bool
) -> list[Marker]:
    """Choose the markers between the graph's first and its last. `edges` join its `own` first nodes."""
    by_level: dict[int, list[Marker]] = defaultdict(list)
    for marker, level in _levels(_work_of_nodes(labels, graph.nodes[:own]), own, edges).items():
        by_level[level].append(marker)
    if every_kernel:
        return [marker for level in by_level.values() for marker in level]
    chosen, room = by_level.pop(_ALWAYS, []), int(_COST_SHARE * _least_time_ns(graph) / _MARKER_NS)
    for _, markers in sorted(by_level.items()):
        if len(chosen) + len(markers) <= room:
            chosen += markers
            continue
        if not chosen and room:
            # The graph has no layers to go by, and evenly spaced markers still narrow it down.
            chosen = markers[:: len(markers) // room + 1]
        break
    return chosen


def _least_time_ns(graph: Graph) -> float:
    """Estimate the least time of a replay, by the roofline model with a fixed cost for each node."""

    def amount(node: Node, name: str) -> float:
        value = node.fields.get(name)
        return value if isinstance(value, int | float) else 0

    return sum(
        _KERNEL_NS + max(amount(node, fields.MOVED_BYTES) / _BYTES_PER_NS, amount(node, fields.FLOPS) / _FLOPS_PER_NS)
        for node in graph.nodes
        if node.type in RECORDED_TYPES
    )


def _work_of_nodes(labels: Labels, nodes: list[Node]) -> dict[int, _Work]:
    """Describe, by position, the nodes that do work on the GPU."""
    is_named_for_a_collective = cache(collective_of_kernel)
    work = {}
    for at, (node, scope) in enumerate(zip(nodes, scopes_of(labels, nodes), strict=True)):
        if does_work(node):
            is_collective = fields.COLLECTIVE in node.fields or bool(is_named_for_a_collective(node.name or ""))
            work[at] = _Work(scope.path, scope.is_backward, node.fields.get(fields.SOURCE), is_collective)
    return work


def _levels(work: dict[int, _Work], size: int, edges: list[tuple[int, int]]) -> dict[Marker, int]:
    """Give each place where a marker could stand its level. The lower that is, the more the marker tells."""
    parents = working_parents(size, edges, work)
    # A node with no parent at all follows the graph's first marker directly.
    follows_a_node = {child for _, child in edges}
    levels: dict[Marker, int] = {}

    def end_branches(ends: set[int], joining: list[int]) -> None:
        """Add a place after each of the branches that join. A finished one would otherwise seem to be running."""
        for end in sorted(ends) if len(ends) > 1 else ():
            level = min(_level_between(work[end], work[other]) for other in (*ends, *joining) if other != end)
            marker = Marker(end, is_after=True)
            levels[marker] = min(level, levels.get(marker, level))

    for node, own in work.items():
        if parents[node]:
            levels[Marker(node)] = min(_level_between(work[parent], own) for parent in parents[node])
        elif own.is_collective and node in follows_a_node:
            levels[Marker(node)] = _ALWAYS
        end_branches(parents[node], [node])
    end_branches(work.keys() - {parent for node in work for parent in parents[node]}, [])
    return levels


def _level_between(a: _Work, b: _Work) -> int:
    """Return the level of a marker between two nodes.

    Layers and collectives are always set apart, whatever that costs, since naming them is the point."""
    if a.is_collective or b.is_collective or a.is_backward != b.is_backward:
        return _ALWAYS
    if a.path == b.path:
        return _NEW_KERNEL if a.source == b.source else _NEW_LINE
    depth = next((at for at, names in enumerate(zip(a.path, b.path, strict=False)) if names[0] != names[1]), None)
    depth = min(len(a.path), len(b.path)) if depth is None else depth
    is_inside_a_layer = any(map(_NUMBERED.search, a.path[1:depth]))
    enters_or_leaves_a_layer = any(map(_NUMBERED.search, (*a.path[depth:], *b.path[depth:])))
    return _ALWAYS if enters_or_leaves_a_layer and not is_inside_a_layer else depth
