"""What the threads of a process did over the whole run, from its stack samples. Only the recent past is kept."""

from __future__ import annotations

import bisect
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelmark.model.run import PartKind
from kernelmark.record.samples import Activity, Place, Sample, place_at

_MOST_CHANGES = 500_000
"""The changes of line that are kept for each thread. They cover four minutes at the least."""
_MOST_INTERVALS = 10_000
"""The intervals that are kept for each thread and kind, so that memory stays bounded in a long run."""
_SAME_INTERVAL_NS = 10_000_000
"""A gap this short in an activity is a missed sample, or a moment between two passes of a compiler."""
_STILL_GOING_ON = 1 << 62
"""Stands for the end of an interval until the thread's next sample gives it one."""
_PARTS: dict[int, PartKind] = {Activity.COMPILING: "compilation", Activity.CHECKPOINT: "checkpoint"}
_FOR_ANY_THREAD = 0
"""Stands for the thread of a compilation that counts for every thread."""


class Line(NamedTuple):
    """A line of the user's code, by its offset in the log of places, and whether a DataLoader was running it."""

    place: int
    in_data_loader: bool


@dataclass
class Spent:
    """How a thread spent some time."""

    parts: Counter[tuple[PartKind, str | None]] = field(default_factory=Counter)
    """Compilation, checkpoints and evaluation, by their source lines."""
    lines: Counter[Line] = field(default_factory=Counter)
    """The rest, as far as it was sampled."""
    in_hooks: Counter[Line] = field(default_factory=Counter)
    """The part of `lines` that was spent in kernelmark's own hooks."""


class _Intervals:
    """The intervals of one activity, in order of time and with no overlap."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.ends: list[int] = []
        self.sources: list[str | None] = []

    def add(self, start_ns: int, end_ns: int, source: str | None = None) -> None:
        """Append an interval. One with no source extends the last, if that has only just ended."""
        if self.ends and start_ns - self.ends[-1] < _SAME_INTERVAL_NS and source is None:
            self.ends[-1] = end_ns
            return
        for column, value in (self.starts, start_ns), (self.ends, end_ns), (self.sources, source):
            column.append(value)  # type: ignore[arg-type]
            del column[:-_MOST_INTERVALS]

    def overlapping(self, start_ns: int, end_ns: int) -> range:
        """Return the indexes of the intervals that overlap a span of time."""
        return range(bisect.bisect_right(self.ends, start_ns), bisect.bisect_left(self.starts, end_ns))


class _Thread:
    """One thread's samples as columns. Each sample holds until the next."""

    def __init__(self) -> None:
        self.times, self.places, self.activities = array("q"), array("I"), array("B")
        self.open_interval: _Intervals | None = None


class HostTimeline:
    """Keeps each thread's samples, and its spells of compilation, checkpointing and evaluation."""

    def __init__(self) -> None:
        self.places = bytearray()
        """The journal's log of places."""
        self._threads: dict[int, _Thread] = defaultdict(_Thread)
        self._intervals: dict[tuple[PartKind, int], _Intervals] = defaultdict(_Intervals)

    def add_samples(self, samples: Iterable[Sample]) -> None:
        """Take further samples, which must be in order of time for each thread."""
        for time_ns, ident, _, place, activity in samples:
            thread = self._threads[ident]
            thread.times.append(time_ns)
            thread.places.append(place)
            thread.activities.append(activity)
            if thread.open_interval is not None:
                thread.open_interval.ends[-1], thread.open_interval = time_ns, None
            if kind := _PARTS.get(activity):
                # Autograd's thread runs none of the user's code, and compiles while the program waits for it.
                owner = _FOR_ANY_THREAD if kind == "compilation" and not place else ident
                thread.open_interval = self._intervals[kind, owner]
                thread.open_interval.add(time_ns, _STILL_GOING_ON)
        for thread in self._threads.values():
            # Trimming moves the whole array, so it waits until there is twice as much as is kept.
            if len(thread.times) > 2 * _MOST_CHANGES:
                for column in thread.times, thread.places, thread.activities:
                    del column[:-_MOST_CHANGES]

    def add_evaluation(self, ident: int, start_ns: int, end_ns: int, source: str) -> None:
        """Note that a thread ran the evaluation loop at `source`. A start inside the last such spell is moved to its
        end."""
        intervals = self._intervals["evaluation", ident]
        intervals.add(max([start_ns, *intervals.ends[-1:]]), end_ns, source)

    def place(self, offset: int) -> Place:
        return place_at(self.places, offset)

    def main_source(self, lines: Counter[Line]) -> str | None:
        """Name the line with the most time."""
        return self.place(lines.most_common(1)[0][0].place).source if lines else None

    def spent(self, ident: int, start_ns: int, end_ns: int) -> Spent:
        """Split a thread's time between two moments into parts of the run, and the rest into source lines.

        Where parts overlap, compilation comes first, then checkpoints, then evaluation. So no time counts twice."""
        spent, spans = Spent(), [(start_ns, end_ns)]
        order: tuple[tuple[PartKind, int], ...] = (
            *(("compilation", ident), ("compilation", _FOR_ANY_THREAD)),
            *(("checkpoint", ident), ("evaluation", ident)),
        )
        for kind, owner in order:
            if (intervals := self._intervals.get((kind, owner))) and intervals.overlapping(start_ns, end_ns):
                spans = [left for span in spans for left in self._take_out(intervals, kind, ident, span, spent)]
        for span in spans:
            self._add_lines(ident, *span, spent)
        return spent

    def _take_out(
        self, intervals: _Intervals, kind: PartKind, ident: int, span: tuple[int, int], spent: Spent
    ) -> list[tuple[int, int]]:
        """Count what lies in some intervals as a part of the run, and return what is left of the span."""
        (start_ns, end_ns), left = span, []
        for at in intervals.overlapping(start_ns, end_ns):
            since, until = max(intervals.starts[at], start_ns), min(intervals.ends[at], end_ns)
            self._add_lines(ident, since, until, inside := Spent())
            spent.parts[kind, intervals.sources[at] or self.main_source(inside.lines)] += max(until - since, 0)
            left.append((start_ns, since))
            start_ns = max(until, since)
        return [(since, until) for since, until in (*left, (start_ns, end_ns)) if until > since]

    def _add_lines(self, ident: int, start_ns: int, end_ns: int, spent: Spent) -> None:
        """Add to `spent` the time that a thread spent on each line between two moments."""
        if (thread := self._threads.get(ident)) is None:
            return
        times = thread.times
        first, after = max(bisect.bisect_right(times, start_ns) - 1, 0), bisect.bisect_left(times, end_ns)
        for at in range(first, after):
            if place := thread.places[at]:
                until_ns, activity = times[at + 1] if at + 1 < after else end_ns, thread.activities[at]
                stay_ns = until_ns - max(times[at], start_ns)
                line = Line(place, activity == Activity.DATA_LOADER)
                spent.lines[line] += stay_ns
                if activity == Activity.OWN_HOOKS:
                    spent.in_hooks[line] += stay_ns
