"""Keeps a monitor's samples, and works out the time of each segment. It runs in the collector, or in `km.monitor`."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from functools import cached_property
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from kernelmark.capture.registry import Registry
from kernelmark.match.groups import numbered
from kernelmark.match.naming import graph_names
from kernelmark.model.arrays import Ints
from kernelmark.model.labels import Graph, Labels, Scope
from kernelmark.record import messages

KEPT_SAMPLES = 500
"""How many of each graph's newest samples are kept. That puts five above the 99th percentile, in at most 1 MB."""

_KEPT_DESTROYED = 256
"""How many destroyed graphs keep their samples. A job that captures for ever must not grow for ever."""
_CALIBRATIONS = 15
"""A timer's own time is the running median of this many samples, so one that was interrupted does not move it."""
_BATCH = 16
"""Samples are worked out this many at a time, since with cold caches each call of numpy costs microseconds."""

State = Literal["alive", "destroyed", "replaced"]
"""A graph is replaced once it is destroyed and a later one has its name."""


class Samples(NamedTuple):
    """What is known of one graph at one moment. Times are nanoseconds, with a column for each segment."""

    name: str
    segments: list[tuple[tuple[str, ...], bool]]
    """Each one's path, and whether it is backward work."""
    why_whole: str | None
    state: State
    launches: int
    count: int  # type: ignore[assignment]
    totals: Ints
    newest: Ints


class CallSamples(NamedTuple):
    """What is known of the calls of a model that launch graphs, or of those that launch none."""

    model: str
    has_graphs: bool
    calls: int
    count: int  # type: ignore[assignment]
    total: int


class _Times:
    """Turns stamps into the times of segments."""

    def __init__(self, segments: int) -> None:
        self._unread: list[bytes] = []
        self._count, self._totals = 0, np.zeros(segments, np.int64)
        self._newest = np.zeros((KEPT_SAMPLES, segments), np.int64)
        self._timer_ns: deque[int] = deque(maxlen=_CALIBRATIONS)

    def add(self, stamps: bytes) -> None:
        self._unread.append(stamps)
        if len(self._unread) >= _BATCH:
            self._work_out()

    def _work_out(self) -> None:
        """Turn the unread samples into times, less the timers' own, and add them to the totals and the ring of the
        newest."""
        unread, self._unread = self._unread, []
        if unread:
            times = np.diff(np.frombuffer(b"".join(unread), np.int64).reshape(len(unread), -1))
            # The last two timers have nothing between them, which shows what a timer adds.
            self._timer_ns.extend(times[:, -1].tolist())
            times = np.maximum(times[:, :-1] - sorted(self._timer_ns)[len(self._timer_ns) // 2], 0)
            self._newest[np.arange(self._count, self._count + len(times)) % KEPT_SAMPLES] = times
            self._totals += times.sum(axis=0)
            self._count += len(times)

    def read(self) -> tuple[int, Ints, Ints]:
        """Return the number of samples, each segment's total, and the newest samples from the oldest on."""
        self._work_out()
        newest = self._newest[np.arange(max(self._count - KEPT_SAMPLES, 0), self._count) % KEPT_SAMPLES]
        return self._count, self._totals.copy(), newest


class _GraphLabels(NamedTuple):
    graph: Graph
    scopes: list[Scope]
    """The list that its nodes index. Graphs share one, until `km.clear_labels` starts the numbering again."""


class _Generation:
    """The graphs that were alive just after one capture.

    A graph's size and its place among the pieces of a pass show only beside the others. Nothing else goes into the
    names, so a program that captures the same graphs gets the same names, whatever it launches and whenever we look.
    """

    def __init__(self, graphs: dict[int, _GraphLabels]) -> None:
        self._graphs = graphs

    @cached_property
    def names(self) -> dict[int, str]:
        """The name of each graph, by its counter."""
        names = []
        for _, same_scopes in groupby(self._graphs.values(), lambda labels: id(labels.scopes)):
            graphs, scopes = zip(*same_scopes, strict=True)
            names += graph_names(Labels(scopes[0], list(graphs)))
        return dict(zip(self._graphs, numbered(names), strict=True))


class SampleStore:
    """Keeps what the monitor's messages say about each graph and model. Any thread may use it."""

    def __init__(self, registry: Registry, launches_of: Callable[[int], int]) -> None:
        """`launches_of` reads the counter with some index."""
        self.failure: str | None = None
        self.keeps_destroyed_graphs = False
        """Set this when the monitor ends, which destroys all that it has made."""
        self.registry = registry
        self._launches_of = launches_of
        # The keys of all these dictionaries are the indexes of counters.
        self._timed: dict[int, messages.GraphTimed] = {}
        self._calls: dict[int, messages.CallsTimed] = {}
        self._times: dict[int, _Times] = {}
        self._live: dict[int, _GraphLabels] = {}
        self._destroyed: dict[int, _Generation] = {}
        """Each keeps the name that it had last."""
        self._scopes: list[Scope] = []
        self._generation = _Generation({})
        # Reentrant, because a garbage collection can destroy a graph at any point.
        self._lock = threading.RLock()

    def take(self, message: messages.Message) -> None:
        if isinstance(message, messages.GraphTimed):
            self._on_timed(message)
            return
        with self._lock:
            if isinstance(message, messages.GraphSampled):
                self._times[message.counter].add(message.stamps)
            elif isinstance(message, messages.CallsTimed):
                self._calls[message.counter], self._times[message.counter] = message, _Times(1)
            elif isinstance(message, messages.GraphDestroyed):
                self._on_destroyed(message.counter)
            elif isinstance(message, messages.MonitorFailed):
                self.failure, self.keeps_destroyed_graphs = message.cause, True

    def _on_timed(self, timed: messages.GraphTimed) -> None:
        """Start a graph's samples. It is announced again if it loses its timers, and then starts afresh."""
        # Not under our lock: a thread that holds the registry's may destroy a graph in a garbage collection.
        snapshot = None if timed.counter in self._timed else self.registry.snapshot()
        with self._lock:
            if snapshot is not None:
                labels, captured = snapshot
                graph = next(entry.graph for entry in reversed(captured) if entry.number == timed.graph)
                if self._scopes and not (labels.scopes and labels.scopes[0] is self._scopes[0]):
                    self._scopes = []  # The labels were cleared.
                self._scopes += labels.scopes[len(self._scopes) :]
                self._live[timed.counter] = _GraphLabels(graph, self._scopes)
                self._generation = _Generation(dict(self._live))
            self._times[timed.counter], self._timed[timed.counter] = _Times(len(timed.segments)), timed

    def _on_destroyed(self, counter: int) -> None:
        if self.keeps_destroyed_graphs or self._live.pop(counter, None) is None:
            return
        self._destroyed[counter] = self._generation
        if not self._launches_of(counter):
            self._drop(counter)
        elif len(self._destroyed) > _KEPT_DESTROYED:
            self._drop(next(iter(self._destroyed)))

    def _drop(self, counter: int) -> None:
        del self._destroyed[counter], self._timed[counter], self._times[counter]

    def samples(self) -> list[Samples]:
        """Return the samples of each graph. One that is captured again takes over the name of the one that was
        destroyed."""
        with self._lock:
            generations = dict.fromkeys(list(self._live), self._generation) | dict(reversed(self._destroyed.items()))
            known = [(self._timed[key], self._times[key], key in self._destroyed) for key in generations]
            names = [generation.names[counter] for counter, generation in generations.items()]
            sampled = []
            for (timed, times, is_destroyed), wanted, name in zip(known, names, numbered(names), strict=True):
                state: State = "alive" if not is_destroyed else "destroyed" if name == wanted else "replaced"
                launches = self._launches_of(timed.counter)
                sampled.append(Samples(name, timed.segments, timed.why_whole, state, launches, *times.read()))
            return sampled

    def call_samples(self) -> list[CallSamples]:
        """Return the samples of each model. Models whose classes have one name count as one."""
        sums: dict[tuple[str, bool], tuple[int, int, int]] = {}
        with self._lock:
            for counter, timed in list(self._calls.items()):
                count, totals, _ = self._times[counter].read()
                calls, counted, total = sums.get(key := (timed.model, timed.has_graphs), (0, 0, 0))
                sums[key] = calls + self._launches_of(counter), counted + count, total + int(totals.sum())
        return [CallSamples(*key, *numbers) for key, numbers in sums.items()]
