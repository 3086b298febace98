"""Side threads for the host slices that Perfetto would drop from Chrome JSON, since they partly overlap others.

The usual case is a `record_function` range, which begins inside one Python frame and ends inside another. The other
is a whole thread whose id Perfetto cannot hold, and which it would pour into the main thread. Stack samples
nest with nothing else, so they always have a side thread.

On the dropped slices, see https://github.com/google/perfetto/issues/4280
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from kernelmark.formats.chrome.embedded import SideThread
from kernelmark.formats.chrome.emit import ThreadId
from kernelmark.formats.chrome.schema import Role
from kernelmark.formats.chrome.source import chrome_source
from kernelmark.formats.kineto import ACTIVITY_KINDS
from kernelmark.model.arrays import changes, distinct
from kernelmark.model.kinds import among
from kernelmark.model.numbering import Numbering
from kernelmark.model.trace import Bools, Ints, RangeKind, Trace, Track
from kernelmark.timeline.intervals import nesting_levels
from kernelmark.timeline.layout import Layout
from kernelmark.timeline.rows import FIRST_MADE_UP_ID, activity_title


class HostTable(NamedTuple):
    """The host's slices of one role, as columns."""

    start: Ints
    duration: Ints
    track: Ints
    tracks: list[Track]
    activity: Bools | bool = False
    """Which are stack samples or garbage collection."""


class Picks(NamedTuple):
    """A value for a few of the events that have one role."""

    rows: Ints
    """Rising positions among them."""
    values: Ints


class SideThreads:
    """Decides which slices move to side threads, and makes up those threads' ids and titles."""

    def __init__(self, trace: Trace, layout: Layout) -> None:
        self.table: list[SideThread] = []
        self.titles: list[str] = []
        self.moves: dict[Role, Picks] = {}
        """The events that go to a side thread, with its position in `table`."""
        tables = host_tables(trace)
        threads: Numbering[tuple[ThreadId, bool]] = Numbering()
        start, duration, thread = _drawn(trace, layout, tables, threads)
        level = _levels(start, duration, thread)
        homes, taken = list(threads), {str(tid) for (_, tid), _ in threads}
        apart = np.array([*(activity or _taken_for_main(home) for home, activity in homes), False])
        if not len(moved := np.flatnonzero(apart[thread] | (level > 0))):
            return
        examples, side = distinct(thread[moved], level[moved])
        free = (tid for tid in itertools.count(FIRST_MADE_UP_ID) if str(tid) not in taken)
        for example in moved[examples].tolist():
            (pid, tid), activity = homes[thread[example]]
            self.table.append(SideThread(pid, next(free), tid))
            title = activity_title(tid) if activity else f"thread {tid}"
            self.titles.append(f"{title}: overlapping" if level[example] else title)
        first = 0
        for role, table in tables.items():
            own = (moved >= first) & (moved < first + len(table.start))
            self.moves[role] = Picks(moved[own] - first, side[own])
            first += len(table.start)
        if (source := chrome_source(trace)) is not None:
            tracks = [Track("", "") if activity else Track(*home) for home, activity in homes]
            target = source.arrow_targets(start[moved], thread[moved], tracks)
            self.moves[Role.LOOSE_ARROW] = Picks(np.flatnonzero(target >= 0), side[target[target >= 0]])

    def column(self, role: Role, count: int) -> Ints:
        """Spread `moves` over all the events of a role, with -1 for those that stay."""
        side = np.full(count, -1, np.int32)
        if role in self.moves:
            side[self.moves[role].rows] = self.moves[role].values
        return side


def gpu_rows(trace: Trace, layout: Layout) -> set[ThreadId]:
    """Return the threads that are a GPU's: the hardware's streams, and the lanes of an earlier labelling."""
    drawn = source.gpu_tracks if (source := chrome_source(trace)) else []
    return layout.streams | {(track.pid, track.tid) for track in drawn if track.device is not None}


def host_tables(trace: Trace) -> dict[Role, HostTable]:
    """Return all slices but the GPU events, by role. Without a file, the modules' frames count as ranges."""
    calls, ranges = trace.calls, trace.ranges
    source = chrome_source(trace)
    own: slice | Ints = slice(source.range_count if source else None)
    if source is not None and (modules := ranges.kind[own] == RangeKind.MODULE).any():
        own = np.flatnonzero(~modules)
    tables = {
        Role.CALL: HostTable(calls.start, calls.duration, calls.track, trace.tracks),
        Role.RANGE: HostTable(
            ranges.start[own],
            ranges.duration[own],
            ranges.track[own],
            trace.tracks,
            among(ranges.kind[own], ACTIVITY_KINDS),
        ),
    }
    if source is not None:
        for role, table in (Role.FRAME, source.frames), (Role.SLICE, source.slices):
            tables[role] = HostTable(table.start, table.duration, table.track, source.tracks)
    return tables


def _taken_for_main(thread: ThreadId) -> bool:
    """Tell whether Perfetto would pour a thread into the main one, because it cannot hold its id.

    Profilers write `pthread_self()` for some threads, whole or cut to a signed 32 bits."""
    pid, tid = thread
    return isinstance(tid, int) and not 0 < tid < 2**32 and (tid != 0 or (isinstance(pid, int) and pid > 0))


def _drawn(
    trace: Trace, layout: Layout, tables: dict[Role, HostTable], threads: Numbering[tuple[ThreadId, bool]]
) -> tuple[Ints, ...]:
    """Join the tables end to end: start, duration, and a number from `threads`, or -1 for what no host thread shows."""
    on_gpu, numbers = gpu_rows(trace, layout), []
    for role, (start, duration, track, tracks, activity) in tables.items():
        both = [[-1 if t[:2] in on_gpu else threads[t[:2], apart] for apart in (False, True)] for t in tracks]
        number = np.array(both, np.int32).reshape(-1, 2)[track, np.asarray(activity, np.int8)]
        number[duration < 0] = -1
        if layout.window is not None:
            number[np.logical_not(layout.window.holds(start, duration))] = -1
        if role is Role.FRAME and not layout.options.python_frames:
            number[:] = -1
        elif role is Role.SLICE and (source := chrome_source(trace)):
            number[track != source.slices.drawn] = -1  # It came from a stream that slimming has emptied.
        numbers.append(number)
    columns = [table.start for table in tables.values()], [table.duration for table in tables.values()], numbers
    return tuple(map(np.concatenate, columns))


def _levels(start: Ints, duration: Ints, thread: Ints) -> Ints:
    """Give each slice the lowest level of its thread on which it nests. Any above 0 needs a side thread."""
    order = np.lexsort((-duration, start, thread))
    level = np.zeros(len(order), np.int32)
    for own in np.split(order, np.flatnonzero(changes(thread[order]))[1:]):
        if len(own) and thread[own[0]] >= 0:
            begin = start[own].astype(np.int64, copy=False)
            level[own] = nesting_levels(begin, begin + duration[own])
    return level
