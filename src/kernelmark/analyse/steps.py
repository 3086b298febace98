"""Each step's time, split into graphs, eager work and idle time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernelmark.analyse.columns import Cover, gaps
from kernelmark.analyse.host import IdleCause
from kernelmark.analyse.idle import CauseTime, ranked
from kernelmark.analyse.parts import Part
from kernelmark.analyse.table import Stat, stat
from kernelmark.analyse.waits import IdleTime
from kernelmark.model.arrays import Bools, Ints, filled, split_by
from kernelmark.model.labelled import Labelled
from kernelmark.model.steps import FoundBy
from kernelmark.model.text import natural_order
from kernelmark.model.trace import GpuEvents


@dataclass
class StepTimes:
    """The split of each whole step, with a sample for each GPU that its process uses.

    In each sample, `graph + eager + idle == total`."""

    step: Ints
    """Indexes `Labelled.steps`."""
    kind: Ints
    device: Ints
    """The GPU's position among those of the trace."""
    total: Ints
    graph: Ints
    """The time in which any event of a replay ran."""
    eager: Ints
    """The time in which only other events ran."""
    idle: Ints
    causes: dict[IdleCause, Ints]
    """They add up to `idle`."""
    kind_names: list[str]
    found_by: FoundBy | None
    source: str | None
    unwatched_ns: int | None


@dataclass
class StepSplit:
    """The mean of some steps, and its three parts, which add up to `mean_ns`.

    In true time those four are the run's. The count, median, spread and maximum are always the window's."""

    count: int
    median_ns: int
    spread_ns: int
    max_ns: int
    mean_ns: int
    graph_ns: int
    eager_ns: int
    idle_ns: int


@dataclass
class KindSplit(StepSplit):
    """The split of one kind of step."""

    name: str
    share: float
    """Of the number of all steps, which in true time are the run's."""


@dataclass
class DeviceSplit(StepSplit):
    """The split of the steps on one GPU."""

    position: int
    """In the report's `devices`."""


@dataclass
class StepSummary(StepSplit):
    """The split of all whole steps, with its causes and kinds. With several GPUs, the parts are means over them too."""

    found_by: FoundBy | None
    source: str | None
    """The loop whose turns the steps are, or the range that the user chose."""
    is_true_time: bool
    """The means are those of steps that no profiler slowed."""
    watched_mean_ns: int
    unwatched_ns: int | None
    """In true time, the mean again. Otherwise the median step before recording began, which some files have."""
    left_out: int
    """Steps of which the trace has only a part."""
    causes: list[CauseTime]
    """Means that add up to `idle_ns`; the longest first."""
    kinds: list[KindSplit]
    """In the order of their names, with numbers by value."""
    devices: list[DeviceSplit]

    @property
    def usual_ns(self) -> int:
        """The step with which to compare the work of a typical one. A watched mean may hold a stall."""
        return self.mean_ns if self.is_true_time else self.median_ns


@dataclass
class StepTotals:
    """What leads from the summed time of a step's events to the step: `summed - overlap + idle == total`."""

    overlap: Stat
    """Also with the work of other steps. Below zero where more such work ran in the step than of its own outside."""
    busy: Stat
    idle: Stat
    total: Stat


def step_totals(times: StepTimes, steps: Part) -> StepTotals | None:
    """Compute the steps' totals. None with several GPUs, whose events are summed while each has its own idle time."""
    if len(times.step) != steps.samples or (times.device != times.device[0]).any():
        return None
    busy = times.graph + times.eager
    return StepTotals(stat(steps.timing.summed - busy), stat(busy), stat(times.idle), stat(times.total))


def step_times(labelled: Labelled, idle: IdleTime) -> StepTimes | None:
    """Split each whole step into graphs, eager work and idle time by cause. None if there is no such step."""
    devices = [device for device in idle.devices if len(device.steps)]
    if not devices:
        return None
    gpu, steps = labelled.trace.gpu, labelled.steps
    step = np.concatenate([device.steps for device in devices])
    position = np.concatenate([filled(len(device.steps), device.position) for device in devices])
    graph = np.concatenate(
        [_busy(gpu, used.events & (labelled.replay >= 0), used.start[:-1], used.end[:-1]) for used in devices]
    )
    causes: dict[IdleCause, Ints] = {}
    for device in devices:
        own = position == device.position
        for cause, times in device.by_cause.items():
            if times[:-1].any():
                causes.setdefault(cause, np.zeros(len(step), np.int64))[own] = times[:-1]
    total = (steps.end[step] - steps.start[step]).astype(np.int64)
    idling = sum(causes.values(), np.zeros(len(step), np.int64))
    split = total, graph, total - graph - idling, idling
    origin = steps.found_by, steps.source, labelled.trace.unwatched_step_ns
    return StepTimes(step, steps.kind[step], position, *split, causes, steps.kind_names, *origin)


def _busy(gpu: GpuEvents, chosen: Bools, start: Ints, end: Ints) -> Ints:
    """Measure for how long of each window any of the chosen events ran."""
    busy = np.zeros(len(start), np.int64)
    for _, starts, until in gaps(gpu.start, gpu.duration, chosen):
        begin = np.maximum(starts, until[:-1])
        busy += Cover(begin, until[1:] - begin).within(start, end)
    return busy


def summarise_steps(times: StepTimes, left_out: int) -> StepSummary:
    """Average the watched steps: over all of them, by kind and by GPU. `left_out` counts the partial steps."""
    samples = np.arange(len(times.step))
    whole = _split(times, samples)
    means = means_adding_up([float(waits.mean()) for waits in times.causes.values()], whole.idle_ns)
    kinds = [
        KindSplit(**vars(_split(times, own)), name=times.kind_names[times.kind[own[0]]], share=len(own) / len(samples))
        for own in split_by(samples, times.kind)
    ]
    return StepSummary(
        **vars(whole),
        found_by=times.found_by,
        source=times.source,
        is_true_time=False,
        watched_mean_ns=whole.mean_ns,
        unwatched_ns=times.unwatched_ns,
        left_out=left_out,
        causes=ranked(Counter(dict(zip(times.causes, means, strict=True)))),
        kinds=sorted(kinds, key=lambda kind: natural_order(kind.name)),
        devices=[
            DeviceSplit(**vars(_split(times, own)), position=int(times.device[own[0]]))
            for own in split_by(samples, times.device)
        ],
    )


def _split(times: StepTimes, own: Ints) -> StepSplit:
    total = stat(times.total[own])
    mean = (total.sum_ns + len(own) // 2) // len(own)
    parts = means_adding_up([float(part[own].mean()) for part in (times.graph, times.eager, times.idle)], mean)
    return StepSplit(len(np.unique(times.step[own])), total.median_ns, total.spread_ns, total.max_ns, mean, *parts)


def means_adding_up(means: Sequence[float], target: int) -> list[int]:
    """Round each mean up or down so that they add up to `target`, their rounded sum: the largest remainder method."""
    rounded = [math.floor(mean) for mean in means]
    for at in sorted(range(len(means)), key=lambda at: rounded[at] - means[at])[: max(target - sum(rounded), 0)]:
        rounded[at] += 1
    return rounded
