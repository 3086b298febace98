"""The chain of dependent nodes that decides how long a replay takes, and what shortening a scope would save.

The model is one typical replay. A node is ready when its last parent is done; it then waits as long as it did in
that replay, and runs. A node that started before it was ready counts only the time after. So the model gives back
the measured time exactly, and a prediction changes running times but never waits.
"""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kernelmark.analyse.columns import sums
from kernelmark.analyse.parts import Part
from kernelmark.analyse.table import Placement
from kernelmark.analyse.tree import Path
from kernelmark.model.labelled import Labelled
from kernelmark.model.labels import RECORDED_TYPES
from kernelmark.model.topology import parents_first
from kernelmark.model.trace import Bools, Ints

Basis = Literal["edges", "stream"]

_MOST_CELLS = 1_000_000
"""Bounds the matrix of segments by scopes from which savings are predicted. The smallest scopes are left out."""


class NoScheduleError(Exception):
    """The dependencies of some work are not known. The message says why, as a clause."""


@dataclass(slots=True)
class CriticalScope:
    """One scope's time on the critical path, and what making it faster would save."""

    path: Path
    on_path_ns: int
    sum_ns: int
    """All its time in that replay, on the path or off."""
    saving_2x_ns: int | None
    """How much shorter the replay would be if the scope ran twice as fast. None for small scopes of huge graphs."""
    saving_max_ns: int | None
    """The same if it took no time at all."""

    @property
    def label(self) -> str:
        return "/".join(self.path)


@dataclass
class CriticalPath:
    """The critical path of one typical replay: `running_ns + waiting_ns = elapsed_ns`."""

    graph: str
    basis: Basis
    """"edges" for the graph's own; "stream" where they are unknown, but the replay ran on one stream."""
    elapsed_ns: int
    running_ns: int
    waiting_ns: int
    events: int
    events_on_path: int
    scopes: list[CriticalScope]
    """Depth first, with siblings by falling time on the path."""


class Schedule:
    """One replay's events with their dependencies. Runs of nodes without a fork or a join are merged into segments."""

    def __init__(self, start: Ints, duration: Ints, nodes: Ints, parents: list[list[int]], basis: Basis) -> None:
        """`nodes` gives each event's node, and `parents` each node's, for those that leave no record too."""
        self.basis = basis
        begins, lengths = (start - start.min()).tolist(), duration.tolist()
        event_of = dict(zip(nodes.tolist(), range(len(nodes)), strict=True))
        edges = [(parent, child) for child, above in enumerate(parents) for parent in above]
        if len(order := parents_first(len(parents), edges)) < len(parents):
            raise NoScheduleError("its edges form a cycle")
        children = Counter(parent for parent, _ in edges)
        done, segment = [0] * len(parents), [0] * len(parents)
        running = [0] * len(nodes)
        self._parents: list[list[int]] = []
        self._lengths: list[int] = []
        for node in order:
            above = parents[node]
            if len(above) == 1 and children[above[0]] == 1:
                segment[node], ready = segment[above[0]], done[above[0]]
            else:
                segment[node], ready = len(self._parents), max(map(done.__getitem__, above), default=0)
                self._parents.append([segment[before] for before in above])
                self._lengths.append(0)
            done[node] = ready
            if (event := event_of.get(node)) is not None:
                done[node] = max(ready, begins[event] + lengths[event])
                running[event] = done[node] - max(ready, begins[event])
                self._lengths[segment[node]] += done[node] - ready
        self.running: Ints = np.array(running, np.int64)
        self.segment: Ints = np.array(segment)[nodes]
        self.elapsed_ns: int = max(done)
        self.on_path = np.isin(self.segment, self._longest_chain())

    @property
    def segments(self) -> int:
        return len(self._lengths)

    def finishes(self, removed: Ints) -> list[int]:
        """Compute when each segment is done, if `removed` takes some time out of each.

        This is the forward pass of the critical path method."""
        done: list[int] = (np.array(self._lengths) - removed).tolist()
        for segment, above in enumerate(self._parents):
            if above:
                done[segment] += max(map(done.__getitem__, above))
        return done

    def elapsed_if_faster(self, chosen: Bools, speedup: float) -> int:
        """Predict the replay's time if the `chosen` events ran `speedup` times as fast."""
        running = sums(self.segment[chosen], self.running[chosen], self.segments)
        return max(self.finishes(np.rint(running * (1 - 1 / speedup)).astype(np.int64)))

    def _longest_chain(self) -> list[int]:
        """Follow the critical path back from the segment that finishes last."""
        done = self.finishes(np.zeros(self.segments, np.int64))
        chain = [max(range(len(done)), key=done.__getitem__)]
        while above := self._parents[chain[-1]]:
            chain.append(max(above, key=done.__getitem__))
        return chain

    def elapsed_without(self, removed: Ints) -> Ints:
        """Compute the last of `finishes`, for each column of `removed` at once."""
        done = np.array(self._lengths)[:, None] - removed
        for segment, above in enumerate(self._parents):
            if above:
                done[segment] += functools.reduce(np.maximum, map(done.__getitem__, above))
        elapsed: Ints = done.max(axis=0)
        return elapsed


def schedule(labelled: Labelled, part: Part) -> Schedule:
    """Make the schedule of `part.typical`: by the graph's edges, or else along the one stream on which it ran.

    Raises `NoScheduleError` where neither is known."""
    if part.unit != "replay":
        raise NoScheduleError("only a graph has edges")
    events, gpu = part.typical, labelled.trace.gpu
    start, duration = gpu.start[events].astype(np.int64), gpu.duration[events]
    try:
        parents = _parents(labelled, events)
    except NoScheduleError:
        if (gpu.track[events] != gpu.track[events[0]]).any():
            raise
        chain = [[node - 1] if node else [] for node in range(len(events))]
        return Schedule(start, duration, np.argsort(np.argsort(start, kind="stable")), chain, "stream")
    return Schedule(start, duration, labelled.attribution.node[events], parents, "edges")


def _parents(labelled: Labelled, events: Ints) -> list[list[int]]:
    """List the parents of each node of the graph that one replay's events ran. Raises `NoScheduleError`."""
    nodes = labelled.attribution.node[events]
    index = int(labelled.replays.graph[labelled.replay[events[0]]])
    graph = labelled.attribution.labels.graphs[index] if index >= 0 else None
    # No edges at all means parallel nodes only if the labels come from a capture, which also notes streams.
    if graph is None or not (graph.edges or len({node.stream for node in graph.nodes}) > 1):
        raise NoScheduleError("the labels do not give its edges, and it ran on several streams")
    if (nodes < 0).any() or len(np.unique(nodes)) < len(nodes):
        raise NoScheduleError("some of its kernels could not be tied to one node each")
    if any(graph.nodes[node].type not in RECORDED_TYPES for node in nodes.tolist()):
        raise NoScheduleError("it has a conditional node")
    parents: list[list[int]] = [[] for _ in graph.nodes]
    for parent, child in dict.fromkeys(graph.edges):
        parents[child].append(parent)
    return parents


def critical_path(name: str, plan: Schedule, placed: Placement, duration: Ints) -> CriticalPath:
    """Sum up a schedule's critical path by scope. `placed` and `duration` are of the schedule's events."""
    on_path = placed.total(plan.running * plan.on_path)
    # Time off the path saves nothing, so only scopes on it are tried, the longest first.
    tried = np.argsort(-on_path, kind="stable")[: min(np.count_nonzero(on_path), _MOST_CELLS // plan.segments + 1)]
    removed = _running_by_segment(plan, placed, tried)
    halved, gone = np.split(plan.elapsed_ns - plan.elapsed_without(np.hstack([removed // 2, removed])), 2)
    savings = dict(zip(tried.tolist(), zip(halved.tolist(), gone.tolist(), strict=True), strict=True))
    times, totals = on_path.tolist(), placed.total(duration).tolist()
    scopes = [
        CriticalScope(
            placed.tree.paths[node],
            times[node],
            totals[node],
            *savings.get(node, (None, None) if times[node] else (0, 0)),
        )
        for node in placed.tree.heaviest_first(times)
    ]
    waiting = plan.elapsed_ns - times[0]
    count = int(plan.on_path.sum())
    return CriticalPath(name, plan.basis, plan.elapsed_ns, times[0], waiting, len(duration), count, scopes)


def _running_by_segment(plan: Schedule, placed: Placement, tried: Ints) -> Ints:
    """Sum the running time in a matrix of segments by tried scopes. A scope's ancestors are tried before it."""
    column = dict(zip(tried.tolist(), range(len(tried)), strict=True))
    nearest = [0] * len(placed.tree)
    for node in range(1, len(nearest)):
        nearest[node] = column.get(node, nearest[placed.tree.parent[node]])
    width = max(len(tried), 1)
    cell = np.array(nearest)[placed.node] * plan.segments + plan.segment
    matrix = sums(cell, plan.running, width * plan.segments).reshape(width, plan.segments)
    for node in sorted(column.keys() - {0}, reverse=True):
        matrix[column[placed.tree.parent[node]]] += matrix[column[node]]
    return matrix[: len(tried)].T
