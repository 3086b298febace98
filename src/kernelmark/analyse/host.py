"""What the host was doing at given times, as far as the trace's calls, ranges and stack samples show it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from kernelmark.analyse.columns import Cover, innermost
from kernelmark.model.arrays import Ints, distinct_values, filled, gather
from kernelmark.model.fields import SOURCE
from kernelmark.model.kinds import OP_KINDS, SCOPE_KINDS, CallKind, RangeKind, among
from kernelmark.model.trace import Calls, Ranges, Trace

LONGEST_DISPATCH_NS = 250_000
"""What takes the host longer than this is work of its own, and not the cost of launching."""

_SHORTEST_SAMPLED_NS = 1_000_000
"""Stack samples are too far apart to give the source line of anything shorter."""
_COPY_TO_SYNC_NS = 50_000
"""A framework's blocking copy is a copy and then, within this time, a synchronising call."""
_LAUNCHES = CallKind.KERNEL_LAUNCH, CallKind.MEMSET, CallKind.HOST_LAUNCH

CauseKind = Literal[
    "gc", "data_loader", "sync", "launch", "call", "op", "python", "range", "unknown", "gaps", "queued", "missing"
]
"""The last three are not the host's doing. See docs/results.md."""


class IdleCause(NamedTuple):
    kind: CauseKind
    name: str
    source: str | None = None

    @property
    def text(self) -> str:
        return f"{self.name} ({self.source})" if self.source else self.name


UNKNOWN = IdleCause("unknown", "other host code")
_GC = IdleCause("gc", "garbage collection")
LAUNCHING_GRAPHS = IdleCause("launch", "launching graphs")
_LAUNCHING_KERNELS = IdleCause("launch", "launching kernels")
_DISPATCHING = IdleCause("launch", "dispatching ops")
_IN_MODULES = IdleCause("range", "modules' own code")


@dataclass
class Activity:
    """Stretches of time, in each of which the host did one thing."""

    begin: Ints
    length: Ints
    cause: Ints
    """Indexes `Host.causes`."""
    name: Ints
    """Indexes `Trace.names`: the innermost op or range, else the call, else the sampled function; -1 for none."""


class _Rows:
    """Some calls or ranges of one thread."""

    def __init__(self, table: Calls | Ranges, rows: Ints) -> None:
        self.rows = rows
        self.start = table.start[rows].astype(np.int64)
        self.end = self.start + table.duration[rows]

    def at(self, times: Ints) -> Ints:
        """The innermost row that holds each time, or -1."""
        return gather(self.rows, innermost(self.start, self.end, times))

    def outermost_at(self, times: Ints) -> Ints:
        order = np.lexsort((-self.end, self.start))
        first = np.searchsorted(np.maximum.accumulate(self.end[order]), times, "right")
        holds = np.append(self.start[order], np.iinfo(np.int64).max)[first] <= times
        return gather(self.rows[order], np.where(holds, first, -1))


class Host:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._numbers = {UNKNOWN: 0}
        self._process = np.array([track.process for track in trace.tracks], np.int32)

    @property
    def causes(self) -> list[IdleCause]:
        """All that have come up so far. The first is UNKNOWN."""
        return list(self._numbers)

    def number(self, cause: IdleCause) -> int:
        return self._numbers.setdefault(cause, len(self._numbers))

    def activity(self, thread: int, during: Cover) -> Activity:
        """`thread` indexes the trace's tracks. The stretches add up to `during`."""
        trace, threads = self._trace, self._stand_ins(thread)
        ranges, calls = trace.ranges, trace.calls
        collecting = (ranges.kind == RangeKind.GC) & (self._process[ranges.track] == self._process[thread])
        collections = _touching(ranges, np.flatnonzero(collecting), during)
        own_calls = [_touching(calls, np.flatnonzero(calls.track == each), during) for each in threads]
        own_ranges = [_touching(ranges, np.flatnonzero(ranges.track == each), during) for each in threads]
        layers = collections, *own_calls, *own_ranges
        edges = np.concatenate([during.start, during.end, *(edge for it in layers for edge in (it.start, it.end))])
        edges.sort(kind="stable")
        length = during.within(edges[:-1], edges[1:])
        times, length = edges[:-1][length > 0], length[length > 0]
        cause, name = filled(len(times), 0), filled(len(times))
        for each, its_calls, its_ranges in zip(threads, own_calls, own_ranges, strict=True):
            self._explain(each, its_calls.at(times), its_ranges.rows, times, cause, name)
        # Whichever thread collects, it holds the interpreter's lock.
        cause[collections.at(times) >= 0] = self.number(_GC)
        return Activity(times, length, cause, name)

    def synchronisations(self, thread: int, begin: Ints, end: Ints) -> tuple[Ints, Ints]:
        """For waits that began as the GPU ran out of work: the synchronising call that let it (as a cause, or -1), and
        how long that had held the host."""
        calls = self._trace.calls
        own = np.flatnonzero((calls.track == thread) & (calls.duration >= 0))
        own = own[np.argsort(calls.start[own], kind="stable")]
        at = np.flatnonzero(calls.kind[own] == CallKind.SYNCHRONIZE)
        cause, held = filled(len(begin)), np.zeros(len(begin), np.int64)
        if not len(at):
            return cause, held
        syncs, before = _Rows(calls, own[at]), _Rows(calls, own[np.maximum(at - 1, 0)])
        after_copy = (calls.kind[before.rows] == CallKind.MEMCPY) & (syncs.start - before.end < _COPY_TO_SYNC_NS)
        since = np.where(after_copy, before.start, syncs.start)
        first = np.minimum(np.searchsorted(np.maximum.accumulate(syncs.end), begin), len(at) - 1)
        found = (since[first] <= begin) & (begin <= syncs.end[first]) & (syncs.end[first] <= end)
        first = first[found]
        cause[found] = self._sync_causes(thread, syncs.rows[first], since[first], syncs.end[first])
        held[found] = begin[found] - since[first]
        return cause, held

    def _stand_ins(self, thread: int) -> list[int]:
        """The threads to ask, the most telling last. Autograd's thread is silent until the main thread calls on it."""
        trace = self._trace
        kinds = trace.ranges.kind[trace.ranges.track == thread]
        main = self._main_threads.get(int(self._process[thread]), thread)
        serves = not len(kinds) or among(kinds, (RangeKind.BACKWARD, RangeKind.BACKWARD_NODE)).any()
        return [main, thread] if serves and main != thread else [thread]

    @cached_property
    def _main_threads(self) -> dict[int, int]:
        """Per process, the thread that marks the steps or runs the optimizer, or else the most sampled one."""
        ranges, found = self._trace.ranges, dict[int, int]()
        for kind in RangeKind.PYTHON, RangeKind.OPTIMIZER, RangeKind.STEP:
            threads, counts = np.unique(ranges.track[ranges.kind == kind], return_counts=True)
            found |= {int(self._process[each]): each for each in threads[np.argsort(counts)].tolist()}
        return found

    def _explain(self, thread: int, call: Ints, rows: Ints, times: Ints, cause: Ints, name: Ints) -> None:
        """Overwrite `cause` and `name` where this thread shows anything, with the most telling evidence last."""
        ranges, calls = self._trace.ranges, self._trace.calls

        def open_at_times(*kinds: RangeKind) -> Ints:
            return _Rows(ranges, rows[among(ranges.kind[rows], kinds)]).at(times)

        def charge(holder: Ints, causes: Callable[[int, Ints], Ints]) -> None:
            used, which = np.unique(holder[holder >= 0], return_inverse=True)
            if len(used):
                cause[holder >= 0] = causes(thread, used)[which]

        sample = open_at_times(RangeKind.PYTHON)
        charge(open_at_times(*SCOPE_KINDS), self._range_causes)
        charge(sample, self._range_causes)
        charge(open_at_times(*OP_KINDS, RangeKind.BACKWARD), self._range_causes)
        charge(call, self._call_causes)
        charge(open_at_times(RangeKind.DATA_LOADER), self._range_causes)
        telling = open_at_times(*set(RangeKind) - {RangeKind.STEP, RangeKind.REPLAY_MARKER, RangeKind.PYTHON})
        for holder, names in (sample, ranges.name), (call, calls.name), (telling, ranges.name):
            name[holder >= 0] = names[holder[holder >= 0]]

    def _range_causes(self, thread: int, rows: Ints) -> Ints:
        ranges = self._trace.ranges
        held = _Rows(ranges, rows)
        source = self._source_of_fields[ranges.fields[rows]]
        source = np.where(source >= 0, source, self._sampled_source(thread, held.start, held.end))
        brief = (ranges.duration[rows] <= LONGEST_DISPATCH_NS).astype(np.int8)

        def describe(kind: int, name: int, source: int, brief: int) -> IdleCause:
            text, line = self._trace.names[name], self._sources[source]
            if kind == RangeKind.DATA_LOADER:
                return IdleCause("data_loader", "DataLoader", line)
            if kind == RangeKind.PYTHON:
                return IdleCause("python", text, line)
            if kind in SCOPE_KINDS:
                return _IN_MODULES if kind == RangeKind.MODULE else IdleCause("range", text)
            return _DISPATCHING if brief else IdleCause("op", text, line)

        return self._numbered(describe, ranges.kind[rows], ranges.name[rows], source, brief)

    def _call_causes(self, thread: int, rows: Ints) -> Ints:
        calls = self._trace.calls

        def describe(kind: int, name: int) -> IdleCause:
            if kind == CallKind.GRAPH_LAUNCH:
                return LAUNCHING_GRAPHS
            return _LAUNCHING_KERNELS if kind in _LAUNCHES else IdleCause("call", self._trace.names[name])

        is_sync, causes = calls.kind[rows] == CallKind.SYNCHRONIZE, filled(len(rows))
        syncs, others = _Rows(calls, rows[is_sync]), rows[~is_sync]
        causes[is_sync] = self._sync_causes(thread, syncs.rows, syncs.start, syncs.end)
        causes[~is_sync] = self._numbered(describe, calls.kind[others], calls.name[others])
        return causes

    def _sync_causes(self, thread: int, rows: Ints, start: Ints, end: Ints) -> Ints:
        """Named for the op that the user called, such as `aten::item`, where the trace has ops."""
        trace = self._trace
        if not len(rows):
            return rows
        op = self._ranges(thread, RangeKind.OP, RangeKind.COMPOSITE_OP).outermost_at(start)
        name = np.where(op >= 0, gather(trace.ranges.name, op), trace.calls.name[rows])
        source = self._sampled_source(thread, start, end)
        return self._numbered(lambda name, at: IdleCause("sync", trace.names[name], self._sources[at]), name, source)

    def _numbered(self, describe: Callable[..., IdleCause], *columns: Ints) -> Ints:
        values, which = distinct_values(*columns)
        return np.array([self.number(describe(*each)) for each in values], np.int32)[which]

    def _ranges(self, thread: int, *kinds: RangeKind) -> _Rows:
        ranges = self._trace.ranges
        return _Rows(ranges, np.flatnonzero((ranges.track == thread) & among(ranges.kind, kinds)))

    def _sampled_source(self, thread: int, start: Ints, end: Ints) -> Ints:
        sample = self._ranges(thread, RangeKind.PYTHON).at((start + end) // 2)
        source = self._source_of_fields[gather(self._trace.ranges.fields, sample)]
        return np.where(end - start >= _SHORTEST_SAMPLED_NS, source, -1)

    @cached_property
    def _sources(self) -> list[str | None]:
        """The last stands for none."""
        lines = (fields.get(SOURCE) for fields in self._trace.field_sets)
        return [*dict.fromkeys(line for line in lines if isinstance(line, str)), None]

    @cached_property
    def _source_of_fields(self) -> Ints:
        number = {line: at for at, line in enumerate(self._sources)}
        lines = (fields.get(SOURCE) for fields in self._trace.field_sets)
        return np.array([*(number[line] if isinstance(line, str) else -1 for line in lines), -1], np.int32)


def _touching(table: Calls | Ranges, rows: Ints, times: Cover) -> _Rows:
    held = _Rows(table, rows)
    return _Rows(table, rows[np.searchsorted(times.start, held.end) > np.searchsorted(times.end, held.start, "right")])
