"""Where everything goes on a timeline, whatever the file format. No time is ever changed.

Each GPU gets a row of steps and one of replays, and then, for each lane, a row of scopes above the rows of its kernels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernelmark.analyse.lanes import GpuLane, LaneKind, Lanes
from kernelmark.model.arrays import changes, concatenated, distinct, split_by
from kernelmark.model.labelled import Labelled
from kernelmark.model.numbering import Numbering
from kernelmark.model.trace import Ints, Track
from kernelmark.timeline.intervals import levels, nesting_levels
from kernelmark.timeline.options import TimelineOptions
from kernelmark.timeline.rows import RowMaker, RowPart, RowPlace, TimelineRow
from kernelmark.timeline.slim import PYTHON_FRAME, SlimWindow, few_replays, few_steps
from kernelmark.timeline.spans import REPLAY_CATEGORY, STEP_CATEGORY, ScopeTree, SliceKind, Spans

BATCH_EVENTS = 1 << 16
"""Events are laid out about this many at a time, which bounds the working memory."""
TAIL_NS = 2000
"""Dependent kernels overlap a little. Only an overlap beyond a kernel's tail shows that two run side by side."""


class GpuRange(NamedTuple):
    """A slice that the profiler drew on a stream's track, other than a GPU event: say, a `record_function` range."""

    pid: int | str
    tid: int | str
    start: int
    duration: int
    identity: tuple[object, int]
    """Its name in any form, and its "External id" or -1. With an id, equal for a range's copies on several streams."""


class PlacedRange(NamedTuple):
    """A `GpuRange` with the row that it is drawn on."""

    position: int
    """Its position in the list that was given."""
    row: int
    start: int
    duration: int


class Layout:
    """Gives each GPU event of a trace a row, and makes the spans above them. Times are nanoseconds after
    `origin_ns`."""

    def __init__(self, labelled: Labelled, options: TimelineOptions) -> None:
        self.options = options
        self.warnings: list[str] = []
        self.window: SlimWindow | None = None
        self.span_kinds: list[SliceKind] = []
        self.row: Ints = np.full(len(labelled.trace.gpu), -1, np.int32)
        """Per GPU event, an index into `rows`; -1 where slimming leaves it out."""
        self._labelled = labelled
        self._places: Numbering[RowPlace] = Numbering()
        self._lanes = Lanes(labelled, logical=options.lanes == "logical", default_stream=options.default_stream)
        self._scopes = ScopeTree(labelled.attribution.table, self.span_kinds)
        self._emptied: set[int] = set()
        self._replay_start, self._replay_end, replay_track = _replay_extents(labelled)
        self.batches = self._place_events()
        """The timed GPU events that are kept, by start time."""
        self._top_spans = [*self._place_steps(), self._place_replays(replay_track)]
        fixed_numbers = options.lanes == "none" or options.default_stream is not None
        self._row_maker = RowMaker(labelled.trace, self._lanes.found, fixed_numbers=fixed_numbers)
        self.rows: list[TimelineRow] = self._row_maker.make(list(self._places))
        """Every row holds something. `place_ranges` adds to these."""
        self.streams = {(track.pid, track.tid) for track in labelled.trace.tracks if _on_gpu(track)}
        """The hardware's tracks, as (pid, tid). The source's titles for them give way to those of `rows`."""

    def keeps(self, category: object, start: int | None, duration: int = 0) -> bool:
        """Whether slimming keeps an event that is no GPU event. Metadata and what has no time pass `start` as None."""
        if category == PYTHON_FRAME and not self.options.python_frames:
            return False
        return self.window is None or start is None or bool(self.window.holds(start, duration))

    def spans(self) -> Iterator[Spans]:
        """Yield the spans of steps and replays, and then those of scopes, a batch at a time."""
        yield from (spans for spans in self._top_spans if len(spans.row))
        gpu, label = self._labelled.trace.gpu, self._labelled.attribution.label
        above = np.array([self._places.get(_scopes_above(place), -1) for place in self._places], np.int32)
        for batch in self.batches:
            events = batch[above[self.row[batch]] >= 0]
            events = events[np.argsort(above[self.row[events]], kind="stable")]
            if (self._scopes.leaf[label[events]] >= 0).any():
                start = gpu.start[events].astype(np.int64)
                apart = changes(self._labelled.replay[events])
                if len(self._labelled.steps):
                    apart |= changes(self._labelled.step[events])
                row = above[self.row[events]]
                yield self._scopes.spans(row, apart, label[events], start, start + gpu.duration[events])

    def place_ranges(self, ranges: Sequence[GpuRange]) -> list[PlacedRange]:
        """Give the profiler's own ranges rows of their own. On any row they come by start time, outer ones first.

        Call it once, with all of them. Left among the kernels they would be dropped for overlapping, or keep a deserted
        stream on screen. Where graph work left its streams, the copies of one range become one slice."""
        tracks = self._labelled.trace.tracks
        emptied = {(tracks[track].pid, tracks[track].tid) for track in self._emptied}
        shown = set(self._lanes.found)
        homes: dict[RowPlace, list[PlacedRange]] = {}
        latest: dict[tuple[RowPlace, object], int] = {}
        seen = set()
        for index in sorted(range(len(ranges)), key=lambda index: ranges[index].start):
            pid, tid, start, duration, identity = ranges[index]
            lane = GpuLane(pid, LaneKind.HARDWARE, tid)
            stays = lane in shown and (pid, tid) not in emptied
            home = RowPlace(pid, lane if stays else None, RowPart.RANGES)
            slices = homes.setdefault(home, [])
            earlier_copy = latest.get((home, identity)) if identity[1] > 0 and (pid, tid) in emptied else None
            if earlier_copy is not None and (identity, pid, tid) not in seen:
                longest = max(slices[earlier_copy].duration, start + duration - slices[earlier_copy].start)
                slices[earlier_copy] = slices[earlier_copy]._replace(duration=longest)
            else:
                latest[home, identity] = len(slices)
                slices.append(PlacedRange(index, -1, start, max(duration, 0)))
            seen.add((identity, pid, tid))
        placed = []
        for home, slices in homes.items():
            slices.sort(key=lambda drawn: (drawn.start, -drawn.duration))
            begin, length = np.array([drawn[2:] for drawn in slices], np.int64).T
            for drawn, level in zip(slices, nesting_levels(begin, begin + length).tolist(), strict=True):
                placed.append(drawn._replace(row=self._places[home._replace(level=level)]))
        self.rows += self._row_maker.make(list(self._places)[len(self.rows) :])
        return placed

    def _place_events(self) -> list[Ints]:
        """Fill in `row` for the events that slimming keeps, and return the timed ones in batches."""
        gpu = self._labelled.trace.gpu
        kept = np.ones(len(gpu), np.bool_)
        if self.options.replays is not None:
            chosen = few_replays(self._labelled, self.options.replays, self._replay_start, self._replay_end)
            chosen = chosen or few_steps(self._labelled, self.options.replays)
            if chosen is None:
                name = self._labelled.trace.name
                self.warnings.append(f"{name} has no graph replay and no step to slim it to, so all is kept.")
            else:
                self.window, kept = chosen
        order = np.argsort(gpu.start, kind="stable").astype(np.int32)
        batches = list(self._cut(order[(kept & gpu.timed)[order]]))
        for batch in batches:
            self._place_batch(batch)
        if len(untimed := np.flatnonzero(kept & ~gpu.timed)):
            lanes = [self._lanes.found[lane] for lane in self._lanes.assign(untimed)[0].tolist()]
            self.row[untimed] = [self._places[RowPlace(lane.pid, lane, RowPart.KERNELS)] for lane in lanes]
        return batches

    def _cut(self, order: Ints) -> Iterator[Ints]:
        """Split events sorted by start at moments when no event and no replay is running."""
        gpu, size = self._labelled.trace.gpu, BATCH_EVENTS
        replay_end = concatenated(self._replay_end, np.iinfo(np.int64).min)
        while len(order) > size:
            head = order[:size]
            start = gpu.start[head].astype(np.int64)
            end = np.maximum(start + gpu.duration[head], replay_end[self._labelled.replay[head]])
            quiet = np.flatnonzero(start[1:] >= np.maximum.accumulate(end)[:-1])
            if len(quiet):
                yield order[: quiet[-1] + 1]
                order, size = order[quiet[-1] + 1 :], BATCH_EVENTS
            else:
                size *= 2
        if len(order):
            yield order

    def _place_batch(self, events: Ints) -> None:
        """Give some events their rows: by lane, then by tier, then by level of overlap."""
        labelled = self._labelled
        lanes, queue = self._lanes.assign(events)
        start = labelled.trace.gpu.start[events].astype(np.int64)
        end = start + labelled.trace.gpu.duration[events]
        replay = labelled.replay[events]
        scoped = self._scopes.leaf[labelled.attribution.label[events]] >= 0
        if self.options.lanes == "logical":
            self._emptied.update(np.unique(labelled.trace.gpu.track[events[replay >= 0]]).tolist())
        for on_lane in split_by(np.arange(len(lanes)), lanes):
            lane = self._lanes.found[lanes[on_lane[0]]]
            tiers = np.zeros(len(on_lane), np.int64)
            if lane.kind is not LaneKind.HARDWARE and not self.options.pytorch_marks:
                tiers = _tiers(start[on_lane], end[on_lane], replay[on_lane], queue[on_lane])
            for on_tier in split_by(np.arange(len(tiers)), tiers):
                place = RowPlace(lane.pid, lane, RowPart.KERNELS, int(tiers[on_tier[0]]))
                chosen = on_lane[on_tier]
                self.row[events[chosen]] = self._rows_by_level(place, start[chosen], end[chosen])
                if scoped[chosen].any():
                    self._places[_scopes_above(place)]  # Looking a place up is what adds its row.

    def _rows_by_level(self, place: RowPlace, start: Ints, end: Ints) -> Ints:
        """Return a row for each interval, adding as many levels to a place as their overlaps need."""
        level = levels(start, end)
        rows = [self._places[place._replace(level=number)] for number in range(int(level.max()) + 1)]
        return np.array(rows, np.int32)[level]

    def _place_steps(self) -> Iterator[Spans]:
        """Yield the spans of the steps, for each GPU. A process's steps show on each of its GPUs."""
        steps = self._labelled.steps
        kind = len(self.span_kinds) + 2 * steps.kind.astype(np.int64) + steps.whole
        for name in steps.kind_names:
            title, args = f"step: {name}" if len(steps.kind_names) > 1 else "step", {"found_by": steps.found_by}
            self.span_kinds.append(SliceKind(STEP_CATEGORY, f"{title} (partial)", args | {"whole": False}))
            self.span_kinds.append(SliceKind(STEP_CATEGORY, title, args | {"whole": True}))
        kept = self.window is None or self.window.holds(steps.start, steps.end - steps.start)
        processes: dict[int | str, list[int]] = {}
        for track in filter(_on_gpu, self._labelled.trace.tracks):
            processes.setdefault(track.pid, []).append(track.process)
        for pid, own in processes.items():
            if len(chosen := np.flatnonzero(np.isin(steps.process, own) & kept)):
                chosen = chosen[np.argsort(steps.start[chosen], kind="stable")]
                start, end = steps.start[chosen], steps.end[chosen]
                row = self._rows_by_level(RowPlace(pid, None, RowPart.STEPS), start, end)
                yield Spans(row, start, end - start, kind[chosen])

    def _place_replays(self, track: Ints) -> Spans:
        """Make the spans of the replays that are kept. `track` has one of each replay's tracks, which gives its GPU."""
        labelled = self._labelled
        kept = np.zeros(len(labelled.replays) + 1, np.bool_)
        for batch in self.batches:
            kept[labelled.replay[batch]] = True
        chosen = np.flatnonzero(kept[:-1])
        chosen = chosen[np.argsort(self._replay_start[chosen], kind="stable")]
        start, end = self._replay_start[chosen], self._replay_end[chosen]
        pids = list(dict.fromkeys(known.pid for known in labelled.trace.tracks))
        device = np.array([pids.index(known.pid) for known in labelled.trace.tracks], np.int64)[track[chosen]]
        row = np.zeros(len(chosen), np.int32)
        for same in split_by(np.arange(len(device)), device):
            row[same] = self._rows_by_level(
                RowPlace(pids[device[same[0]]], None, RowPart.REPLAYS), start[same], end[same]
            )
        kind = len(self.span_kinds) + 2 * labelled.replays.group[chosen].astype(np.int64)
        for name in labelled.replays.group_names:
            self.span_kinds.append(SliceKind(REPLAY_CATEGORY, f"{name} (partial)", {"graph": name, "whole": False}))
            self.span_kinds.append(SliceKind(REPLAY_CATEGORY, name, {"graph": name, "whole": True}))
        return Spans(row, start, end - start, kind + labelled.replays.whole[chosen])


def _on_gpu(track: Track) -> bool:
    return track.device is not None or track.stream is not None


def _scopes_above(place: RowPlace) -> RowPlace:
    return place._replace(part=RowPart.SCOPES, level=0)


def _replay_extents(labelled: Labelled) -> tuple[Ints, Ints, Ints]:
    """Return each replay's start, end and one of its tracks. One with no timed event starts after it ends."""
    gpu, count = labelled.trace.gpu, len(labelled.replays)
    start, end = np.full(count, np.iinfo(np.int64).max), np.full(count, np.iinfo(np.int64).min)
    track = np.zeros(count, np.int64)
    for offset in range(0, len(gpu), BATCH_EVENTS):
        part = slice(offset, offset + BATCH_EVENTS)
        events = offset + np.flatnonzero((labelled.replay[part] >= 0) & (gpu.duration[part] >= 0))
        if len(events):
            runs = np.flatnonzero(changes(labelled.replay[events]))
            replay, begin = labelled.replay[events[runs]], gpu.start[events].astype(np.int64)
            np.minimum.at(start, replay, np.minimum.reduceat(begin, runs))
            np.maximum.at(end, replay, np.maximum.reduceat(begin + gpu.duration[events], runs))
            track[replay] = gpu.track[events[runs]]
    return start, end, track


def _tiers(start: Ints, end: Ints, replay: Ints, queue: Ints) -> Ints:
    """Deal one lane's queues to tiers, so that parallel branches and parallel replays do not mix their scopes."""
    body_end = end - np.minimum((end - start) // 2, TAIL_NS)
    side_by_side = concatenated(False, start[1:] < np.maximum.accumulate(body_end)[:-1]) & changes(replay, queue)
    if not side_by_side.any():
        return np.zeros(len(start), np.int64)
    first, unit = distinct(replay, np.where(np.isin(replay, replay[side_by_side]), queue, 0))
    unit_end = body_end[first]
    np.maximum.at(unit_end, unit, body_end)
    by_start = np.argsort(first)
    tier = np.empty(len(first), np.int64)
    tier[by_start] = levels(start[first[by_start]], unit_end[by_start])
    return tier[unit]
