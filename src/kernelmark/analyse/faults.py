"""What a profiler recorded wrongly or not at all, so that no finding rests on it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from kernelmark.analyse.columns import Cover, positions
from kernelmark.analyse.parts import Part
from kernelmark.model.arrays import split_by
from kernelmark.model.kernel_names import short_kernel
from kernelmark.model.kinds import CallKind, among
from kernelmark.model.labelled import Labelled
from kernelmark.model.launches import launch_calls, unrecorded_launches
from kernelmark.model.text import counted
from kernelmark.model.trace import UNTIMED, Bools, GpuEvents, Ints, Trace, no_ints
from kernelmark.model.units import percent, time

_FEWEST_OVERTAKING = 5
"""A kernel may start before the one ahead of it in its stream has ended, but several launches cannot pass it."""
_LEAST_OVERSHOOT_NS = 10_000
"""An event counts as outlasted only if an earlier one of its stream ends this much later."""
_FEWEST_LOST, _LEAST_LOST_SHARE = 3, 0.02
"""A few launches leave no record in sound traces too: empty graphs, and those at the edges of the window."""
_LEAST_STEPLESS_SHARE = 0.05
"""The share of the GPU time in no step above which the user is warned."""
_LEAST_LOOP_SHARE = 0.1
"""The share of a replay with a conditional node that must be gaps before the user is warned of lost iterations."""


@dataclass
class Faults:
    """What is wrong with a recording, and the warnings that say so."""

    late_ends: Ints
    """The GPU events whose end stamp cannot be right."""
    unrecorded: Cover
    """When the host made launches that left no record. The GPU may have been busy in any gap that holds one."""
    warnings: list[str]


def find_faults(trace: Trace) -> Faults:
    """Find a trace's impossible end stamps, and its launches that left no record."""
    gpu, calls, late, lost = trace.gpu, trace.calls, _late_ends(trace.gpu), _lost_launches(trace)
    warnings = []
    if len(late):
        worst = late[gpu.duration[late].argmax()]
        warnings.append(
            f"{trace.name} has {counted(len(late), 'GPU event')} with an impossible end stamp, counted but not timed: "
            f"{short_kernel(trace.signatures[gpu.signature[worst]].name)} lasts {time(int(gpu.duration[worst]))}, "
            "while later launches in its stream begin and end. That is a fault of the profiler; record again."
        )
    if len(lost):
        warnings.append(
            f"{trace.name} has {counted(len(lost), 'launch', 'launches')} with no GPU record "
            f"({percent(len(lost), _launch_count(trace))} of all), so its figures cover only the work that was "
            "recorded. The profiler's buffers may have filled: record fewer steps, and synchronise before it stops."
        )
    return Faults(late, Cover(calls.start[lost], np.maximum(calls.duration[lost], 1)), warnings)


def without_faults(labelled: Labelled, faults: Faults) -> Labelled:
    """Make a copy in which impossible times are unknown, and no replay or step that a fault touches is whole."""
    late, trace, steps, replays = faults.late_ends, labelled.trace, labelled.steps, labelled.replays
    if not faults.warnings:
        return labelled
    duration = trace.gpu.duration.copy()
    duration[late] = UNTIMED
    # A step ends when its work does, so a late end stamp also displaces the steps that follow.
    displaced = Cover(trace.gpu.start[late], trace.gpu.duration[late])
    sound = (displaced.within(steps.start - 1, steps.end) == 0) & (
        faults.unrecorded.within(steps.start, steps.end) == 0
    )
    return replace(
        labelled,
        trace=replace(trace, gpu=replace(trace.gpu, duration=duration)),
        steps=replace(steps, whole=steps.whole & sound),
        replays=replace(replays, whole=replays.whole & ~np.isin(np.arange(len(replays)), labelled.replay[late])),
        warnings=[*labelled.warnings, *faults.warnings],
    )


def _late_ends(gpu: GpuEvents) -> Ints:
    """Find the events whose end stamps are too late to be true, stream by stream."""
    timed, late_events = positions(gpu.timed), [no_ints()]
    for events in split_by(timed, gpu.track.take(timed)):
        events = events[np.argsort(gpu.start.take(events), kind="stable")]
        # One late end can hide another inside it.
        while (late := _overtaken(gpu, events)).any():
            late_events.append(events[late])
            events = events[~late]
    return np.concatenate(late_events)


def _overtaken(gpu: GpuEvents, events: Ints) -> Bools:
    """Tell which events of one stream, given by start, outlast several events of later launches."""
    end = np.add(gpu.start.take(events), gpu.duration.take(events), dtype=np.int64)
    reach = np.maximum.accumulate(end)
    inside = np.flatnonzero(reach - end > _LEAST_OVERSHOOT_NS)
    around = np.searchsorted(reach, reach[inside])
    other_launch = gpu.correlation[events[inside]] != gpu.correlation[events[around]]
    overtaken: Bools = np.bincount(around[other_launch], minlength=len(events)) >= _FEWEST_OVERTAKING
    return overtaken


def _launch_count(trace: Trace) -> int:
    return int(among(trace.calls.kind, (CallKind.KERNEL_LAUNCH, CallKind.GRAPH_LAUNCH)).sum())


def _lost_launches(trace: Trace) -> Ints:
    """Find the launches that left no record, unless they are as few as a sound trace has."""
    lost = unrecorded_launches(trace) if len(trace.gpu) else no_ints()
    if len(lost) < _FEWEST_LOST:
        return no_ints()
    # Some profilers record the work of a launch, but not the id that ties the two together.
    call = launch_calls(trace)
    lost = lost[~np.isin(lost, call)]
    unexplained = len(lost) - np.count_nonzero((call < 0) & (trace.gpu.correlation <= 0))
    if unexplained < max(_FEWEST_LOST, _LEAST_LOST_SHARE * _launch_count(trace)):
        return no_ints()
    return lost[trace.calls.duration[lost] >= 0]


def stepless_warnings(labelled: Labelled) -> list[str]:
    """Warn if a notable share of the GPU time is in no step."""
    gpu = labelled.trace.gpu
    if not labelled.steps.whole.any():
        return []
    outside = (labelled.step < 0) & gpu.timed
    part, whole = (int(gpu.duration.sum(where=chosen, dtype=np.int64)) for chosen in (outside, gpu.timed))
    if part <= _LEAST_STEPLESS_SHARE * whole:
        return []
    return [
        f"{labelled.trace.name} has {counted(int(outside.sum()), 'GPU event')} in no step "
        f"({percent(part, whole)} of the GPU time), which the figures per step leave out."
    ]


def may_lack_iterations(labelled: Labelled) -> Bools:
    """Tell, per replay and last for eager work, whether it has a conditional node that never shows a second run.

    Some profilers record only the first iteration of a loop in a graph, and the others then look like gaps:
    https://github.com/pytorch/kineto/issues/1062"""
    doubtful = np.zeros(len(labelled.replays) + 1, bool)
    for node in labelled.conditionals:
        doubtful[node.replays] |= node.iterations.max(initial=0) < 2
    return doubtful


def loop_warnings(labelled: Labelled, graphs: list[Part]) -> list[str]:
    """Warn of each graph whose gaps may be iterations of a loop that were not recorded."""
    warnings, doubtful = [], may_lack_iterations(labelled)
    for part in graphs if doubtful.any() else ():
        elapsed = part.timing.elapsed
        gaps = int(np.median(elapsed - part.timing.busy))
        if gaps > _LEAST_LOOP_SHARE * np.median(elapsed) and doubtful[labelled.replay[part.events[0]]]:
            warnings.append(
                f"Graph {part.name!r} has a conditional node, and nothing was recorded for {time(gaps)} of each "
                "replay. That time may be iterations of a loop: some profilers record only the first."
            )
    return warnings
