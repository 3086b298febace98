"""Works out, from a capture's boundaries, in which frame and on which stream each node was made."""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from kernelmark.capture.boundaries import Boundary, BoundaryLog
from kernelmark.capture.describe import Description
from kernelmark.capture.stack import Frame, common_frame
from kernelmark.model.numbering import Numbering


@dataclass
class Origins:
    """The frame and the stream of each node of the graph itself, without the nodes of its child graphs."""

    frames: list[Frame | None]
    streams: list[int | None]
    uncertain: int = 0
    """How many nodes got only the frame that all their candidates share."""


class _Parents:
    """Each node's parents: the first in a flat list, where -1 means none, and any others in a dict.

    Most nodes have one parent, and a list for each would keep the garbage collector busy on large graphs."""

    def __init__(self, size: int, edges: list[tuple[int, int]]) -> None:
        self.first = [-1] * size
        self.others: dict[int, list[int]] = {}
        for source, target in edges:
            if self.first[target] < 0:
                self.first[target] = source
            else:
                self.others.setdefault(target, []).append(source)


def attribute(log: BoundaryLog, graph: Description) -> Origins:
    """Give each node the frame that was innermost when it was made, and the number of its stream.

    A node that may lie on either side of a boundary gets the frame that encloses both sides."""
    size = len(graph.position)
    if not log.other_threads and len(graph.own_edges) == size - 1 and all(b == a + 1 for a, b in graph.own_edges):
        return _along_chain(log, graph)
    parents = _Parents(size, graph.own_edges)
    earliest, latest = _position_bounds(log.own, graph)
    origins = Origins([None] * size, [None] * size)
    numbers = Numbering.starting_with([log.origin])

    # First the nodes that surely lie between two neighbouring boundaries.
    covered = latest[0]
    doubtful: list[int] = []
    for index, ((*_, frame), (_, tips, stream, _)) in enumerate(pairwise(log.own)):
        start, end = latest[index], earliest[index + 1]
        if start >= end:
            continue
        doubtful += range(covered, start)
        covered = end
        origins.frames[start:end] = [frame] * (end - start)
        number = numbers[stream]
        for node in _on_stream(tips, start, graph, parents):
            origins.streams[node] = number

    for node in (*doubtful, *range(covered, size)):
        candidates = log.own[max(bisect_right(latest, node) - 1, 0) : bisect_right(earliest, node)]
        frames = {frame for *_, frame in candidates}
        origins.frames[node] = common_frame(frames)
        origins.uncertain += len(frames) > 1
    _attribute_other_threads(log, graph, parents, origins, numbers)
    return origins


def _position_bounds(boundaries: list[Boundary], graph: Description) -> tuple[list[int], list[int]]:
    """Return, for each boundary, the fewest and the most nodes that can have been made before it.

    The two are equal where the nodes were counted. Otherwise it came after its tip, and before the tip's children."""
    size = len(graph.position)
    first_child = [size] * size
    for source, target in graph.own_edges:
        if target < first_child[source]:
            first_child[source] = target
    earliest, latest = [], []
    for count, tips, _, _ in boundaries:
        tip = graph.position[tips[0]] if count is None else 0
        earliest.append(tip + 1 if count is None else count)
        latest.append(first_child[tip] if count is None else count)
    # Boundaries are in order, so each also bounds its neighbours.
    return list(accumulate(earliest, max)), list(accumulate(reversed(latest), min))[::-1]


def _along_chain(log: BoundaryLog, graph: Description) -> Origins:
    """Do the work of `attribute`, more quickly, for a graph that is one chain.

    There, a tip on which nothing depends is the newest node, so every boundary is exact."""
    origins, numbers, position = Origins([], []), Numbering.starting_with([log.origin]), graph.position
    start, frame = 0, None
    for count, tips, stream, following in log.own:
        end = position[tips[0]] + 1 if count is None else count
        if end > start:
            origins.frames += [frame] * (end - start)
            # What follows the stream's own tip is on some other stream.
            own_end = end if count is None else max([start, *(position[tip] + 1 for tip in tips)])
            origins.streams += [numbers[stream]] * (own_end - start) + [None] * (end - own_end)
            start = end
        frame = following
    return origins


def _on_stream(tips: Sequence[int], start: int, graph: Description, parents: _Parents) -> Iterator[int]:
    """Yield the nodes from position `start` on that lie on every path to a stream's tips, newest first.

    These are the tips' dominators, and so are surely on that stream. Others may be on a library's own stream."""
    # A max-heap, by negation, of the heads of the paths that are being followed back.
    pending = [-node for tip in tips if (node := graph.position[tip]) >= start]
    heapq.heapify(pending)
    while pending:
        node = -heapq.heappop(pending)
        while pending and pending[0] == -node:
            heapq.heappop(pending)
        if not pending:
            # All paths have met here. They stay together up to the next node that has several parents.
            yield node
            while node not in parents.others and parents.first[node] >= start:
                node = parents.first[node]
                yield node
        forks_earlier = bool(pending)
        for parent in (parents.first[node], *parents.others.get(node, ())):
            if parent >= start:
                heapq.heappush(pending, -parent)
                forks_earlier = False
        if forks_earlier:
            return


def _attribute_other_threads(
    log: BoundaryLog, graph: Description, parents: _Parents, origins: Origins, numbers: Numbering[int]
) -> None:
    """Correct `origins` for the nodes that other threads than the capturing one made.

    Threads interleave their nodes, so a node is another thread's only if it lies on that thread's stream."""
    spans = [
        (start or 0, end or 0, frame, tips, stream)
        for boundaries in log.other_threads
        for (start, _, _, frame), (end, tips, stream, _) in pairwise(boundaries)
    ]
    contested: dict[int, list[Frame | None]] = {}
    for start, end, frame, tips, stream in sorted(spans, key=lambda span: span[0]):
        if frame is not None:
            for node in range(start, end):
                contested.setdefault(node, []).append(frame)
        for node in _on_stream(tips, start, graph, parents):
            if frame is not None or origins.streams[node] is None:
                origins.frames[node] = frame
                origins.streams[node] = numbers[stream]
    for node, frames in contested.items():
        if origins.streams[node] is None:
            origins.frames[node] = common_frame([origins.frames[node], *frames])
            origins.uncertain += 1
