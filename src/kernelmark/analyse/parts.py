"""What repeats in a trace: the replays of each graph, and the steps."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from kernelmark.analyse.columns import Cover, compact, extent, firsts, narrow, positions, sums
from kernelmark.model.arrays import BLOCK, concatenated, split_by
from kernelmark.model.labelled import Labelled
from kernelmark.model.trace import Bools, GpuEvents, Ints

Unit = Literal["replay", "step", "repeat", "trace"]
"""A repeat is a period of the work that `diff` infers where a trace has neither replays nor steps."""

ALL_WORK = "all GPU work"


@dataclass(frozen=True)
class Timing:
    """The times of a part's samples, with one value for each."""

    summed: Ints
    busy: Ints
    """The time in which any of the events ran."""
    elapsed: Ints
    """From the first start to the last end."""
    end: Ints


@dataclass(eq=False)
class Part:
    """Some GPU events, divided into samples: whole replays of one graph, steps, or the trace as one."""

    gpu: GpuEvents
    name: str
    unit: Unit
    events: Ints
    """Ordered by sample."""
    sample: Ints
    """For each of `events`."""
    samples: int
    left_out: int = 0
    """Partial replays or steps, which are in no sample."""
    lengths: Ints | None = None
    """Per sample, where it lasts longer than its events, as a step does."""

    @classmethod
    def of(cls, gpu: GpuEvents, name: str, unit: Unit, events: Ints, repeat: Ints, left_out: int = 0) -> Part:
        """Make a part of some events. `repeat` numbers the replay or step of each, in order of time but with any
        holes."""
        if (repeat[1:] < repeat[:-1]).any():
            order = np.argsort(repeat, kind="stable")
            events, repeat = events[order], repeat[order]
        present, sample = compact(repeat, int(repeat.max(initial=0)) + 1)
        return cls(gpu, name, unit, events, sample, len(present), left_out)

    def only(self, wanted: Bools, name: str) -> Part:
        """Keep the same samples, with only the events that `wanted`, a column over all GPU events, selects."""
        keep = wanted[self.events]
        return Part(self.gpu, name, self.unit, self.events[keep], self.sample[keep], self.samples, self.left_out)

    def durations(self) -> Ints:
        """Return the duration of each of `events`, with 0 for the untimed ones."""
        return np.maximum(self.gpu.duration.take(self.events), 0)

    @cached_property
    def timing(self) -> Timing:
        """The summed, busy and elapsed time of each sample. Long parts are measured some whole samples at a time."""
        busy, elapsed, end = np.zeros((3, self.samples), np.int64)
        if self.samples == 1:
            events = slice(None) if len(self.events) == len(self.gpu) else self.events
            busy[0], begin, end[0] = extent(self.gpu.start[events], self.gpu.duration[events])
            elapsed[0] = end[0] - begin
        else:
            cuts = np.unique(np.searchsorted(self.sample, self.sample[::BLOCK]))[1:]
            for chunk, sample in zip(np.split(self.events, cuts), np.split(self.sample, cuts), strict=True):
                timed = self.gpu.duration.take(chunk) >= 0
                if timed.any():
                    present, *times = self._times(chunk[timed], sample[timed])
                    busy[present], elapsed[present], end[present] = times
        return Timing(sums(self.sample, self.durations(), self.samples), busy, elapsed, end)

    def _times(self, events: Ints, sample: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Return the samples that occur, and the busy time, elapsed time and end of each."""
        start, duration = self.gpu.start.take(events).astype(np.int64, copy=False), self.gpu.duration.take(events)
        bounds = firsts(sample)
        begin, end = np.minimum.reduceat(start, bounds), np.maximum.reduceat(start + duration, bounds)
        # Samples may overlap in time. Laid end to end, one union serves them all.
        place = np.cumsum(end - begin + 1) - (end - begin + 1)
        cover = Cover(start + np.repeat(place - begin, np.diff(bounds, append=len(start))), duration)
        busy = np.add.reduceat(cover.end - cover.start, np.searchsorted(cover.start, place))
        return sample[bounds], busy, end - begin, end

    @cached_property
    def typical(self) -> Ints:
        """The events of the sample whose length is the median."""
        lengths = self.timing.elapsed if self.lengths is None else self.lengths
        middle = np.argsort(lengths, kind="stable")[(self.samples - 1) // 2]
        events: Ints = self.events[self.sample == middle]
        return events


def whole_trace(gpu: GpuEvents) -> Part:
    """Make the part that has all GPU events as one sample."""
    nothing = np.broadcast_to(np.int8(0), len(gpu))
    return Part(gpu, ALL_WORK, "trace", np.arange(len(gpu), dtype=np.int32), nothing, 1)


def graph_parts(labelled: Labelled) -> list[Part]:
    """Make a part for each graph that has a whole replay, the most costly first."""
    replays, gpu = labelled.replays, labelled.trace.gpu
    group = narrow(concatenated(np.where(replays.whole, replays.group, -1), -1)).take(labelled.replay)
    events = positions(group >= 0)
    if len(replays.group_names) > 1:
        events = events[np.argsort(group[events], kind="stable")]
    partial = np.bincount(replays.group[~replays.whole], minlength=len(replays.group_names))
    parts = []
    for chunk in np.split(events, firsts(group.take(events)))[1:]:
        index = int(group[chunk[0]])
        name = replays.group_names[index]
        parts.append(Part.of(gpu, name, "replay", chunk, labelled.replay.take(chunk), int(partial[index])))
    return sorted(parts, key=lambda part: -int(part.timing.summed.sum()))


def step_part(labelled: Labelled) -> Part | None:
    """Make the part that has all GPU work by the step that launched it. None if the trace has no whole step."""
    whole = labelled.steps.whole
    if not whole.any():
        return None
    events = positions(concatenated(whole, False).take(labelled.step))
    part = Part.of(labelled.trace.gpu, ALL_WORK, "step", events, labelled.step.take(events), int((~whole).sum()))
    part.lengths = (labelled.steps.end - labelled.steps.start)[labelled.step[part.events[firsts(part.sample)]]]
    return part


def step_kinds(labelled: Labelled, steps: Part) -> list[Part]:
    """Split the steps into a part for each kind of step, the most costly first."""
    kind, names, step = labelled.steps.kind, labelled.steps.kind_names, labelled.step
    parts = [
        Part.of(steps.gpu, names[kind[step[events[0]]]], "step", events, step.take(events))
        for events in split_by(steps.events, kind.take(step.take(steps.events)))
    ]
    return sorted(parts, key=lambda part: -int(part.durations().sum()))
