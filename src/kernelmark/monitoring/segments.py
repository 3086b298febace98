"""Where a graph's timers go. A timer stands only where all work before it must end before any work after it begins.

So timers add no order that the graph did not have, and parallel branches are timed together, as their common scope.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise, takewhile
from typing import NamedTuple

from kernelmark.model.labels import Graph, Labels
from kernelmark.probes.kernels import Place
from kernelmark.probes.structure import does_work, scopes_of, working_parents

MOST_SEGMENTS = 250
"""That leaves room for two parts of each of 120 layers. It sets the size of a block of stamps."""
_SEGMENTS_PER_NODE = 2 / 3
"""With a timer after nearly every kernel, the error in the timers' own time would show in the scopes around them."""
_ALWAYS_ALLOWED = 8
"""A small graph may have this many segments all the same, or it would show no scopes at all."""


class Segment(NamedTuple):
    """The work between two timers."""

    path: tuple[str, ...]
    backward: bool

    def shared(self, other: Segment) -> Segment:
        """Return what holds for both segments: their common scope, and backward only if both are."""
        steps = takewhile(lambda pair: pair[0] == pair[1], zip(self.path, other.path, strict=False))
        return Segment(tuple(step for step, _ in steps), self.backward and other.backward)


class Plan(NamedTuple):
    """A graph's segments, and the places of the timers between them."""

    segments: list[Segment]
    cuts: list[Place]
    """One before each segment, and one after the last. Empty for a graph that is timed from outside."""


def whole(labels: Labels, graph: Graph) -> Plan:
    """Plan to time a graph as one segment, with timers before and after its launch."""
    return Plan([_shared(_of_nodes(labels, graph))], [])


def plan(labels: Labels, graph: Graph, own: int, edges: list[tuple[int, int]]) -> Plan:
    """Place the timers level by level of scope, for as many whole levels as fit. `edges` join the graph's `own` first
    nodes."""
    of_node = _of_nodes(labels, graph)
    working = {at for at in range(own) if of_node[at]}
    if not working:
        return whole(labels, graph)
    cuts, members = zip(*_cuts(working_parents(own, edges, working)), strict=True)
    blocks = [_shared([of_node[at] for at in nodes]) for nodes in members[1:]]
    # A cut's level is the depth of the scope that it lies in.
    levels = {at: len(a.shared(b).path) for at, (a, b) in enumerate(pairwise(blocks), 1) if a != b}
    room = min(MOST_SEGMENTS, max(_ALWAYS_ALLOWED, int(_SEGMENTS_PER_NODE * own))) - 1
    deepest = -1
    for level, count in sorted(Counter(levels.values()).items()):
        if count > room and (deepest >= 0 or count >= MOST_SEGMENTS):
            break
        deepest, room = level, room - count
    chosen = [0, *(at for at, level in levels.items() if level <= deepest), len(blocks)]
    return Plan([reduce(Segment.shared, blocks[a:b]) for a, b in pairwise(chosen)], [cuts[at] for at in chosen])


def _shared(segments: list[Segment | None]) -> Segment:
    known = [segment for segment in segments if segment]
    return reduce(Segment.shared, known) if known else Segment((), False)


def _of_nodes(labels: Labels, graph: Graph) -> list[Segment | None]:
    """Return the scope of each node as a segment, or None for a node that does no work on the GPU."""
    pairs = zip(graph.nodes, scopes_of(labels, graph.nodes), strict=True)
    return [Segment(scope.path, scope.is_backward) if does_work(node) else None for node, scope in pairs]


def _cuts(parents: dict[int, set[int]]) -> Iterator[tuple[Place, list[int]]]:
    """Yield every place where a timer may stand, from the start to the end, with the nodes since the one before.

    `parents` must be in topological order. A place qualifies if each node that could run next waits for all that ran
    last."""
    children: dict[int, list[int]] = {node: [] for node in parents}
    for child, own in parents.items():
        for parent in own:
            children[parent].append(child)
    waiting = {node: len(own) for node, own in parents.items()}
    newest: set[int] = set()
    ready, since = {node for node in parents if not waiting[node]}, []
    yield Place((), tuple(sorted(ready))), []
    for node in parents:
        since.append(node)
        ready.remove(node)
        newest -= parents[node]
        newest.add(node)
        for child in children[node]:
            waiting[child] -= 1
            if not waiting[child]:
                ready.add(child)
        if all(newest <= parents[child] for child in ready):
            yield Place(tuple(sorted(newest)), tuple(sorted(ready))), since
            since = []
