"""Which call made each replayed node, from the export's record of nodes being made and cloned.

A node's id is its graph's id in the high half, and its position in the low. Instantiating clones every node.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from kernelmark.model.arrays import Bools, Ints, distinct_values, filled, gather, split_by
from kernelmark.model.launches import calls_by_id, per_process, process_of
from kernelmark.model.text import counted
from kernelmark.model.trace import NodeOrigins, Trace

_FOREVER = 1 << 62


@dataclass
class _Graph:
    """A graph or an executable, as far as the making of its nodes shows it."""

    made: int
    """The time of its first node."""
    calls: dict[int, int] = field(default_factory=dict)
    """By position, the call that made the node, or the node of which it is a clone."""
    cloned_by: int = -1

    @property
    def size(self) -> int:
        """The number of nodes before the first gap in the positions. An executable has the driver's own after that."""
        return next(position for position in itertools.count() if position not in self.calls)


def find_origins(trace: Trace, time: Ints, thread: Ints, node: Ints, original: Ints) -> None:
    """Set `trace.origins` from the export's node events, and warn of the GPU events whose origin stays unknown.

    The columns have a row for each node that was made or cloned. `original` is the node that it is a clone of."""
    gpu, size = trace.gpu, len(trace.gpu)
    events = np.flatnonzero((gpu.graph_id > 0) & (gpu.node_id >= 0)).astype(np.int32)
    if not len(events):
        return
    no_fields = np.broadcast_to(np.int32(-1), size)
    origins = NodeOrigins(filled(size), [], filled(size), no_fields, (gpu.node_id >= 0) & (gpu.correlation <= 0))
    if origins.in_body.any():
        for replayed in split_by(events, per_process(trace, gpu.graph_id[events], gpu.track[events])):
            _tie_bodies(trace, replayed, origins.in_body[replayed])
    call, owner = _calls_at(trace, time, thread), process_of(trace, thread)
    launched = functools.cache(lambda: _launch_times(trace))
    unknown = stale = 0
    for own in split_by(events, process_of(trace, gpu.track[events])):
        process = trace.tracks[gpu.track[own[0]]].process
        rows = np.flatnonzero((owner == process) & (node > 0))
        rows = rows[np.argsort(time[rows], kind="stable")]
        history = _History(trace, process, *(column[rows].tolist() for column in (time, call, node, original)))
        for replayed in split_by(own, gpu.graph_id[own]):
            executable = int(gpu.graph_id[replayed[0]])
            made_by = history.calls_of(executable)
            update = history.first_update(executable) if made_by else _FOREVER
            updated = launched()[replayed] >= update if update < _FOREVER else np.zeros(len(replayed), np.bool_)
            for version, title in (replayed[~updated], ""), (replayed[updated], ", updated"):
                if len(version):
                    origins.graph[version] = len(origins.graph_names)
                    origins.graph_names.append(f"graph {executable}{title}")
            origins.call[replayed[~updated]] = _unless_replaced(trace, replayed[~updated], made_by)
            unknown += 0 if made_by else len(replayed)
            stale += int(updated.sum())
    trace.origins = origins
    if unknown:
        trace.warnings.append(
            f"{trace.name} does not show the making of the graphs that ran {counted(unknown, 'GPU event')}, so those "
            "have no names. Start the recording before the graphs are captured."
        )
    if stale:
        trace.warnings.append(
            f"{trace.name} does not say which graph an update such as cudaGraphExecUpdate changed, so "
            f"{counted(stale, 'GPU event')} after one have no names. `kernelmark run` follows updates."
        )


class _History:
    """The graphs that one process made and cloned, and the times of the calls that may have changed them."""

    def __init__(
        self, trace: Trace, process: int, time: list[int], call: list[int], node: list[int], original: list[int]
    ) -> None:
        self._trace = trace
        self._calls = np.flatnonzero(process_of(trace, trace.calls.track) == process)
        self._graphs: dict[int, _Graph] = {}
        self._clones: dict[int, set[int]] = defaultdict(set)
        """By call, the graphs that it cloned."""
        for when, by, made, source in zip(time, call, node, original, strict=True):
            graph = self._graphs.setdefault(made >> 32, _Graph(when))
            if source > 0:
                graph.cloned_by, earlier = by, self._graphs.get(source >> 32)
                self._clones[by].add(made >> 32)
                graph.calls[made & 0xFFFFFFFF] = earlier.calls.get(source & 0xFFFFFFFF, -1) if earlier else -1
            else:
                graph.calls.setdefault(made & 0xFFFFFFFF, by)
        self._updates, self._child_updates = self._times("GraphExecUpdate"), self._times("ExecChildGraphNodeSetParams")
        self._updates_by_node = self._times("GraphExecNodeSetParams")
        self._nodes_destroyed = bool(self._times("GraphDestroyNode"))

    def _times(self, word: str) -> list[int]:
        """Return the sorted starts of the process's calls whose names hold a word."""
        named = np.array([word in name for name in self._trace.names], np.bool_)
        calls = self._trace.calls
        return sorted(calls.start[self._calls[named[calls.name[self._calls]]]].tolist())

    def _parts(self, executable: int) -> list[_Graph]:
        """List an executable, then its child graphs and conditional bodies, depth first. One call cloned them all."""
        graph = self._graphs.get(executable)
        if graph is None or graph.cloned_by < 0 or executable != min(self._clones[graph.cloned_by]):
            return []
        return [self._graphs[number] for number in sorted(self._clones[graph.cloned_by])]

    def calls_of(self, executable: int) -> dict[int, int]:
        """Map the id that a replay reports for each node to the call that made the node.

        The nodes of each inner graph are numbered after those of the one before."""
        parts = self._parts(executable)
        calls = [part.calls[position] for part in parts for position in range(part.size)]
        # The driver's own nodes come after all of those, which shows whether the count is right.
        if parts and min((at for at in parts[0].calls if at > parts[0].size), default=len(calls)) != len(calls):
            del calls[parts[0].size :]
        instantiation = parts[0].cloned_by if parts else -1
        return {at: call for at, call in enumerate(calls) if call not in (-1, instantiation)}

    def first_update(self, executable: int) -> int:
        """Return the first time at which an update can have changed an executable, or `_FOREVER`.

        The export does not say which executable an update was for. But `cudaGraphExecUpdate` needs another graph with
        as many nodes, so it cannot have been for this one before such a graph was made."""
        own, *inner = self._parts(executable)
        origin = {call for call in own.calls.values() if call != own.cloned_by}
        size = max((at + 1 for at, call in own.calls.items() if call in origin), default=0)
        others = (
            graph.made
            for graph in (self._graphs.values() if self._updates else ())
            if (graph.size == size or self._nodes_destroyed) and not origin >= set(graph.calls.values())
            if graph is not own
        )
        possible = [(self._updates, max(own.made, min(others, default=_FOREVER)))]
        possible += [(times, own.made) for times in (self._child_updates, self._updates_by_node) if inner]
        return min([*times, _FOREVER][bisect.bisect_left(times, since)] for times, since in possible)


def _calls_at(trace: Trace, time: Ints, thread: Ints) -> Ints:
    """Find the call that each thread was in at each time, or -1."""
    calls, call = trace.calls, filled(len(time))
    for rows in split_by(np.arange(len(time)), thread):
        own = np.flatnonzero((calls.track == thread[rows[0]]) & (calls.duration >= 0))
        own = own[np.argsort(calls.start[own], kind="stable")]
        last = np.searchsorted(calls.start[own], time[rows], "right") - 1
        ends = np.maximum.accumulate(calls.start[own] + calls.duration[own])
        call[rows] = np.where(gather(ends, last) >= time[rows], gather(own, last), -1)
    return call


def _tie_bodies(trace: Trace, events: Ints, in_body: Bools) -> None:
    """Give the records of conditional bodies the correlation that CUPTI leaves out. `events` are of one executable.

    Its replays run one after another. A node that ran before the first of them is taken to open each."""
    gpu = trace.gpu
    bodies, others = events[in_body], events[~in_body]
    if not len(bodies) or not len(others):
        return
    others = others[np.argsort(gpu.start[others], kind="stable")]
    first = others[np.sort(np.unique(gpu.correlation[others], return_index=True)[1])]
    replay = np.searchsorted(gpu.start[first], gpu.start[bodies], "right") - 1
    replay += np.isin(gpu.node_id[bodies], gpu.node_id[bodies[replay < 0]])
    gpu.correlation[bodies] = gpu.correlation[first[np.minimum(replay, len(first) - 1)]]


def _launch_times(trace: Trace) -> Ints:
    """Return when each GPU event was launched, or where that is not known, when it started."""
    call = calls_by_id(trace)
    return np.where(call >= 0, gather(trace.calls.start, call), trace.gpu.start)


def _unless_replaced(trace: Trace, events: Ints, made_by: dict[int, int]) -> Ints:
    """Return the call that made each event's node, or -1 for a node that ran two different kernels.

    Such a node was changed by a call that the file does not identify."""
    rows, which = distinct_values(trace.gpu.node_id[events], trace.gpu.signature[events])
    names = defaultdict(set)
    for node, signature in rows:
        if (made := trace.signatures[signature]).type == "kernel":
            names[node].add(made.name)
    return np.array([made_by.get(node, -1) if len(names[node]) < 2 else -1 for node, _ in rows], np.int32)[which]
