"""Cuts a window's recording down to the whole steps of the program's loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from kernelmark.assemble.trimming import launched_between
from kernelmark.collect.batches import BatchLog
from kernelmark.collect.run_clock import RunClock
from kernelmark.collect.step_clock import LoopKey
from kernelmark.match.carry import carry_labels
from kernelmark.model.arrays import Ints
from kernelmark.model.kinds import CallKind, among
from kernelmark.model.labelled import Labelled
from kernelmark.model.launches import launch_calls
from kernelmark.model.run import Loop
from kernelmark.model.trace import Trace
from kernelmark.record import messages

LabelTrace = Callable[[Trace], Labelled]

_LAUNCHES = CallKind.KERNEL_LAUNCH, CallKind.GRAPH_LAUNCH, CallKind.MEMCPY, CallKind.MEMSET
_NEVER = 1 << 62


@dataclass
class WindowRecord:
    """What a process has said of one window."""

    opened: messages.WindowOpened
    clock: RunClock
    closed: messages.WindowClosed | None = None
    labels_ended_ns: int | None = None
    loop: LoopKey | None = None
    """Whose steps were the program's when it closed."""
    batches: BatchLog | None = None
    """For an inference server, whose steps these are instead."""


@dataclass
class Cut:
    labelled: Labelled
    kinds: dict[int, list[str]] = field(default_factory=dict)
    """The kinds of step, by the signature of their calls."""
    loop: LoopKey | None = None
    """The program's loop whose turns are the steps, if it made a whole one in the window."""


@dataclass(frozen=True)
class _Step:
    """On the trace's clock."""

    start: int
    end: int
    signature: int


def cut_to_steps(trace: Trace, label: LabelTrace, window: WindowRecord, most_steps: int | None) -> Cut:
    """Label a window. Where the program's loop made no whole step in it, all of it is kept."""
    opened, clock = window.opened, window.clock
    if window.batches is not None:
        return Cut(
            window.batches.cut(trace, label, opened, trace.epoch_ns + _labelled_until(trace, window, most_steps))
        )
    by_loop = _steps_by_loop(trace, window)
    steps = by_loop.get(window.loop, []) if window.loop else []
    if not steps or window.loop is None:
        return Cut(label(trace))
    steps = steps[min(opened.spare_steps, len(steps) - 1) :]
    if window.labels_ended_ns is not None:
        trace, steps = _least_slowed(trace, label, steps, window.labels_ended_ns - trace.epoch_ns, most_steps)
    steps = by_loop[window.loop] = steps[:most_steps]
    # The timeline of torch.profiler's trace is that whole file, with labels put in.
    keeps_all = opened.keeps_all or trace.source is not None
    since, until = (-_NEVER, _NEVER) if keeps_all else (steps[0].start, steps[-1].end)
    if not keeps_all:
        trace = launched_between(trace, since, until)
    loops = []
    for number, trains in sorted(by_loop, key=lambda key: key != window.loop):
        inside = [step for step in by_loop[number, trains] if since <= step.start and step.end <= until]
        if inside:
            found, starts, ends = clock.loops[number], [step.start for step in inside], [step.end for step in inside]
            loops.append(Loop(found.source, starts, ends, found.last_line, trains))
    labelled = label(replace(trace, loops=loops))
    return Cut(labelled, _kinds_by_signature(labelled, steps), window.loop)


def _steps_by_loop(trace: Trace, window: WindowRecord) -> dict[LoopKey, list[_Step]]:
    """List each loop's steps that launched work and lie whole in the recording."""
    calls, epoch_ns, clock = trace.calls, trace.epoch_ns, window.clock
    opened_at = window.opened.at_ns - epoch_ns
    recorded_until = min(_NEVER if window.closed is None else window.closed.at_ns - epoch_ns, _complete_until(trace))
    rows = np.flatnonzero(among(calls.kind, _LAUNCHES))
    rows = rows[np.argsort(calls.start[rows])]
    launched, returned = calls.start[rows], calls.start[rows] + calls.duration[rows]
    said: dict[LoopKey, list[messages.Steps]] = defaultdict(list)
    for steps in clock.watched_steps:
        if steps.end_ns > window.opened.at_ns and steps.start_ns - epoch_ns < recorded_until:
            said[steps.loop, steps.trains].append(steps)

    by_loop: dict[LoopKey, list[_Step]] = {}
    for key, all_steps in said.items():
        if not key[1] and all_steps[-1].is_whole and all_steps[-1].end_ns - epoch_ns < recorded_until:
            # The process has yet to say that the last turn has ended.
            last = all_steps[-1]
            all_steps.append(
                messages.Steps(key[0], last.end_ns, _NEVER, 1, 1, last.signature, "watched", 0, False, False)
            )
        found, usual_launches = by_loop.setdefault(key, []), 0
        for steps in all_steps:
            start = max(steps.start_ns - epoch_ns, opened_at, *(step.end for step in found[-1:]))
            end = steps.end_ns - epoch_ns
            first, after = np.searchsorted(launched, [start, min(end, recorded_until)]).tolist()
            if end > recorded_until or not (steps.is_whole or steps.trains):
                # Nothing shows when this turn ended, so it gets as many launches as the one before, if it has them.
                if not 0 < usual_launches <= after - first:
                    continue
                after = first + usual_launches
                end = int(returned[after - 1]) + 1
            usual_launches = after - first
            # Compiling and evaluating are parts of the run of their own, and their kernels are not the step's.
            is_mixed = key == window.loop and clock.host.spent(steps.thread, start + epoch_ns, end + epoch_ns).parts
            if usual_launches and (not is_mixed or window.opened.keeps_all or start == opened_at):
                found.append(_Step(start, end, steps.signature))
    return by_loop


def _complete_until(trace: Trace) -> int:
    """A process that was killed has lost the GPU's records of its last launches."""
    if not trace.partial:
        return _NEVER
    call = launch_calls(trace)
    last_recorded = trace.calls.start[call[call >= 0]].max(initial=0)
    later = trace.calls.start[among(trace.calls.kind, _LAUNCHES) & (trace.calls.start > last_recorded)]
    return int(later.min(initial=_NEVER))


def _labelled_until(trace: Trace, window: WindowRecord, most_steps: int | None) -> int:
    """Find until when a recording has all the work with its labels."""
    if most_steps is not None and window.closed is not None:
        last = window.closed.at_ns - trace.epoch_ns
    else:
        # A recording whose time is up stops by itself, before the process notices.
        last = max(int((each.start + each.duration).max(initial=0)) for each in (trace.calls, trace.ranges))
    labels_ended = _NEVER if window.labels_ended_ns is None else window.labels_ended_ns - trace.epoch_ns
    return min(last, labels_ended, _complete_until(trace))


def _least_slowed(
    trace: Trace, label: LabelTrace, steps: list[_Step], labels_ended: int, most_steps: int | None
) -> tuple[Trace, list[_Step]]:
    """Choose the steps that ran without labels, if there are enough and they can be given those of the earlier ones."""
    earlier = sum(step.end <= labels_ended for step in steps)
    later = len(steps) - earlier
    if earlier and later >= (most_steps or max(earlier // 2, 1)):
        starts = np.array([*(step.start for step in steps), steps[-1].end])
        if (labels := carry_labels(label(trace), starts, earlier)) is not None:
            return replace(trace, eager_labels=labels), steps[earlier:]
    return trace, steps[:earlier] or steps


def _kinds_by_signature(labelled: Labelled, steps: list[_Step]) -> dict[int, list[str]]:
    call = launch_calls(labelled.trace)
    events = np.flatnonzero((call >= 0) & (labelled.step >= 0))
    rows, first = np.unique(labelled.step[events], return_index=True)
    starts: Ints = np.array([step.start for step in steps])
    which = np.searchsorted(starts, labelled.trace.calls.start[call[events[first]]], "right") - 1
    kinds: dict[int, set[str]] = defaultdict(set)
    for row, at in zip(rows.tolist(), which.tolist(), strict=True):
        kinds[steps[max(at, 0)].signature].add(labelled.steps.kind_names[labelled.steps.kind[row]])
    return {signature: sorted(names) for signature, names in kinds.items()}
