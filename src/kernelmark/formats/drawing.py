"""A laid-out trace as the things to draw, for writers that encode every event anew.

`write.chrome` does not come this way: it is faster to pass a JSON file's own bytes through.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from kernelmark.formats.chrome.columns import track_of
from kernelmark.formats.chrome.events import SourceEvent, iter_batches
from kernelmark.formats.chrome.numbers import whole_number
from kernelmark.formats.chrome.repair import loads
from kernelmark.formats.chrome.schema import Role, role_of
from kernelmark.formats.kineto import spell_range
from kernelmark.model.arrays import distinct
from kernelmark.model.labelled import Labelled, Match
from kernelmark.model.labels import Fields
from kernelmark.model.progress import Progress
from kernelmark.model.text import counted
from kernelmark.model.trace import Bools, Calls, Ints, RangeKind, Ranges
from kernelmark.timeline.args import ORIGINAL_STREAM, gained_args
from kernelmark.timeline.layout import Bystander, Layout
from kernelmark.timeline.spans import SpanKind

_LAUNCH_FLOWS = frozenset({"ac2g", "async", "async_cpu_to_gpu"})
_SIDES: tuple[Literal["left", "right"], ...] = "left", "right"
_GPU_CATEGORIES = {"kernel": "kernel", "memcpy": "gpu_memcpy", "memset": "gpu_memset"}


class Event(msgspec.Struct, gc=False):
    phase: str
    category: str
    name: str
    pid: int | str
    tid: int | str
    start: int
    duration: int
    args: Fields
    id: object
    others: dict[str, object]
    """Chrome's further keys."""
    row: int = -1
    """Indexes `Layout.rows`; -1 for what stays on the source's track."""
    link: int = -1
    """For an end of a launch's arrows: the correlation on the launch, and its own index on a GPU event."""


class Block(NamedTuple):
    """Slices as columns."""

    on_gpu: bool
    """If so, `thread` indexes `Layout.rows` and the order is that of `Spans`. If not, it indexes `Trace.tracks`."""
    thread: Ints
    start: Ints
    duration: Ints
    kinds: Sequence[SpanKind]
    """Blocks can share this list, which only grows."""
    kind: Ints
    correlation: Ints
    """One more arg, unless it is -1."""
    link: Ints
    """As `Event.link`."""


class Drawing:
    """The titles of the host's processes and threads are complete once `parts` has given the source's last event."""

    def __init__(self, labelled: Labelled, layout: Layout, progress: Progress, stage: str) -> None:
        self.layout = layout
        self.tracks = labelled.trace.tracks
        self.correlation = labelled.trace.gpu.correlation
        self.gpu_titles = {
            track.pid: f"GPU {track.pid if track.device is None else track.device}"
            for track in self.tracks
            if (track.pid, track.tid) in layout.streams
        }
        self.thread_titles: dict[tuple[int | str, str], str] = {}
        self.left_out = 0
        self._process_titles: dict[int | str, str] = {}
        self._labelled = labelled
        self._progress = progress
        self._stage = stage
        self._linked = self._events_with_a_launch()
        linked = np.flatnonzero(self._linked).astype(np.int32)
        self._by_correlation = linked[np.argsort(self.correlation[linked], kind="stable")]
        self._sorted_correlations = self.correlation[self._by_correlation]
        self._gained: dict[object, Fields] = {}
        self._gpu_kinds: list[SpanKind] = []
        self._gpu_kind_numbers: dict[tuple[int, ...], int] = {}

    def process_title(self, pid: int | str) -> str:
        fallback = pid if isinstance(pid, str) and pid else "profiler" if pid in ("", -1) else "CPU"
        return self.gpu_titles.get(pid) or self._process_titles.get(pid) or fallback

    def warnings(self) -> list[str]:
        if not self.left_out:
            return []
        return [
            f"{counted(self.left_out, 'event')} of {self._labelled.trace.name} had no valid time or no shape that "
            "this timeline can draw. `annotate` to .json keeps every event."
        ]

    def parts(self) -> Iterator[Block | list[Event]]:
        if self._labelled.trace.source is None:
            yield from self._from_columns()
        else:
            yield from self._from_file()
        for row, start, duration, kind in self.layout.spans():
            nothing = np.full(len(row), -1)
            yield Block(True, row, start, duration, self.layout.span_kinds, kind, nothing, nothing)

    def launched_by(self, correlation: int) -> Ints:
        """The GPU events at which a launch's arrows end."""
        # With a Python int, numpy would copy a narrow column to compare.
        wanted = self._sorted_correlations.dtype.type(correlation)
        first, last = (self._sorted_correlations.searchsorted(wanted, side) for side in _SIDES)
        return self._by_correlation[first:last]

    def _events_with_a_launch(self) -> Bools:
        gpu, calls = self._labelled.trace.gpu, self._labelled.trace.calls
        launched = calls.correlation[self._shown(calls) & (calls.correlation >= 0)]
        return np.isin(gpu.correlation, launched) & gpu.timed & (self.layout.row >= 0)

    def _shown(self, table: Calls | Ranges) -> Bools:
        window = self.layout.window
        return (table.duration >= 0) & (True if window is None else window.holds_each(table.start, table.duration))

    def _gpu_args(self, own: Fields, label: int, match: int, row: int, stream: int | None) -> Fields:
        key = label, match, tuple(own)
        if (gained := self._gained.get(key)) is None:
            known = self._labelled.attribution.table[label] if label >= 0 else None
            gained = self._gained[key] = gained_args(known, Match(match), own, self.layout.options)
        args = own | gained
        if (moved := self.layout.rows[row].stream) not in (None, stream):
            args |= {"stream": moved, ORIGINAL_STREAM: stream}
        return args

    def _from_file(self) -> Iterator[list[Event]]:
        trace, layout = self._labelled.trace, self.layout
        launches = set(np.unique(self._sorted_correlations).tolist())
        bystanders: list[Event] = []
        for batch in iter_batches(trace, progress=lambda _, done, total: self._progress(self._stage, done, total)):
            events = []
            for source in batch:
                if (event := self._event(source)) is None:
                    continue
                if source.gpu >= 0:
                    self._move(event, source.gpu)
                elif event.phase == "X" and (event.pid, event.tid) in layout.streams:
                    bystanders.append(event)
                    continue
                elif role_of(event.phase, event.category) is Role.CALL:
                    correlation = whole_number(event.args.get("correlation"))
                    if correlation is not None and correlation in launches:
                        event.link = correlation
                        launches.remove(correlation)  # A driver call inside the launch can have it too.
                events.append(event)
            yield events
        yield self._place(bystanders)

    def _event(self, source: SourceEvent) -> Event | None:
        """None for what is not drawn."""
        phase, start, duration = source.ph, source.start, source.duration if source.ph == "X" else 0
        if phase == "M":
            self._note_title(source)
            return None
        if phase in ("s", "t", "f") and (source.cat in _LAUNCH_FLOWS or source.gpu >= 0):
            return None  # These are drawn afresh from the correlations, which traces without them also have.
        if source.gpu >= 0:
            if self.layout.row[source.gpu] < 0:
                return None
            duration = int(self._labelled.trace.gpu.duration[source.gpu])
        elif not self.layout.keeps(source.cat, start, duration or 0):
            return None
        if start is None or duration is None or duration < 0:
            self.left_out += 1
            return None
        others: dict[str, object] = {}
        if phase != "X":
            others = {key: value for key, value in (("bp", source.bp), ("s", source.s)) if value}
        pid, tid = source.pid, source.tid
        if not (isinstance(pid, int) and isinstance(tid, int)):
            pid, tid = track_of(pid, tid)[:2]
        return Event(phase, source.cat, source.name, pid, tid, start, duration, loads(source.args), source.id, others)

    def _note_title(self, source: SourceEvent) -> None:
        title, track = loads(source.args).get("name"), track_of(source.pid, source.tid)
        if isinstance(title, str) and source.name == "process_name":
            self._process_titles[track.pid] = title
        elif isinstance(title, str) and source.name == "thread_name":
            self.thread_titles[track.pid, str(track.tid)] = title.strip()

    def _move(self, event: Event, index: int) -> None:
        gpu, attribution = self._labelled.trace.gpu, self._labelled.attribution
        event.row = row = int(self.layout.row[index])
        event.pid, event.tid = self.layout.rows[row][:2]
        label, match = int(attribution.label[index]), int(attribution.match[index])
        event.args = self._gpu_args(event.args, label, match, row, self.tracks[gpu.track[index]].stream)
        if self._linked[index]:
            event.link = index

    def _place(self, events: list[Event]) -> list[Event]:
        ids = (whole_number(event.args.get("External id")) or -1 for event in events)
        bystanders = [
            Bystander(event.pid, event.tid, event.start, event.duration, (event.name, external_id))
            for event, external_id in zip(events, ids, strict=True)
        ]
        placed = []
        for index, row, start, duration in self.layout.place_bystanders(bystanders):
            tid = self.layout.rows[row].tid
            placed.append(msgspec.structs.replace(events[index], row=row, tid=tid, start=start, duration=duration))
        return placed

    def _from_columns(self) -> Iterator[Block]:
        trace, layout = self._labelled.trace, self.layout
        self.left_out += int(np.count_nonzero((layout.row >= 0) & ~trace.gpu.timed))
        yield self._calls()
        yield self._ranges()
        for done, events in enumerate(layout.batches, 1):
            yield self._gpu_block(events)
            self._progress(self._stage, done, len(layout.batches))

    def _calls(self) -> Block:
        trace = self._labelled.trace
        calls, shown = trace.calls, self._shown(trace.calls)
        kinds = [SpanKind("cuda_runtime", name, {}) for name in trace.names]
        correlation = calls.correlation[shown]
        link = np.where(np.isin(correlation, self._sorted_correlations), correlation, -1)
        start, duration = calls.start[shown], calls.duration[shown]
        return Block(False, calls.track[shown], start, duration, kinds, calls.name[shown], correlation, link)

    def _ranges(self) -> Block:
        trace = self._labelled.trace
        ranges = trace.ranges
        wanted = (ranges.kind != RangeKind.MODULE) | self.layout.options.python_frames
        shown = np.flatnonzero(self._shown(ranges) & wanted)
        columns = ranges.kind[shown], ranges.name[shown], ranges.fields[shown]
        first, kind = distinct(*columns)
        kinds = [
            SpanKind(*spell_range(category, trace.names[name], trace.field_sets[fields] if fields >= 0 else {}))
            for category, name, fields in zip(*(column[first].tolist() for column in columns), strict=True)
        ]
        nothing = np.full(len(shown), -1)
        start, duration = ranges.start[shown], ranges.duration[shown]
        return Block(False, ranges.track[shown], start, duration, kinds, kind, nothing, nothing)

    def _gpu_block(self, events: Ints) -> Block:
        gpu, attribution = self._labelled.trace.gpu, self._labelled.attribution
        own = gpu.signature, gpu.track, gpu.graph_id, gpu.node_id, gpu.fields
        columns = [column[events] for column in (*own, attribution.label, attribution.match, self.layout.row)]
        first, kind = distinct(*columns)
        kinds, known, numbers = self._gpu_kinds, self._gpu_kind_numbers, []
        for values in zip(*(column[first].tolist() for column in columns), strict=True):
            if values not in known:
                known[values] = len(kinds)
                kinds.append(self._gpu_kind(*values))
            numbers.append(known[values])
        kind = np.array(numbers, np.int64)[kind]
        start, duration, link = gpu.start[events], gpu.duration[events], np.where(self._linked[events], events, -1)
        return Block(True, columns[-1], start, duration, kinds, kind, gpu.correlation[events], link)

    def _gpu_kind(
        self, signature: int, track: int, graph_id: int, node_id: int, fields: int, label: int, match: int, row: int
    ) -> SpanKind:
        trace = self._labelled.trace
        made, on = trace.signatures[signature], self.tracks[track]
        own = {"device": on.device, "stream": on.stream, "grid": made.grid, "block": made.block, "bytes": made.bytes}
        args: Fields = {key: value for key, value in own.items() if value is not None}
        if graph_id > 0 and node_id >= 0:
            args |= {"graph id": graph_id, "graph node id": graph_id << 32 | node_id}
        if fields >= 0:
            args |= trace.field_sets[fields]
        return SpanKind(_GPU_CATEGORIES[made.type], made.name, self._gpu_args(args, label, match, row, on.stream))
