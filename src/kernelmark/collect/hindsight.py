"""The window of a process that cannot tell its own steps, such as a C++ program.

Such a process is recorded from its start. The collector finds the steps in its kernels, and plays them to the same
state machine that a Python program drives as it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from kernelmark.assemble.trimming import launched_between
from kernelmark.collect.cutting import LabelTrace
from kernelmark.model.arrays import Ints, gather
from kernelmark.model.labelled import Labelled
from kernelmark.model.launches import launch_calls
from kernelmark.model.trace import Trace
from kernelmark.record.settings import Settings
from kernelmark.record.window import DEFAULT_COUNT, Plan, Window, plan_for
from kernelmark.steps.repetition import LEAST_STEPS

_SLICE_NS = 10_000_000
"""Where no steps are found, a window of some seconds is measured in slices of this length."""
_NEVER = 1 << 62
"""A time after any event, which ends a window that reaches to the last replay."""


def choose_window(labelled: Labelled, label: LabelTrace, settings: Settings) -> Callable[[], Labelled] | None:
    """Find the window that the settings ask for, and return a function that cuts it out and labels it.

    The result is None if the recording does not hold the window yet."""
    calls, steps = labelled.trace.calls, labelled.steps
    launched = np.sort(calls.start[labelled.replays.call[labelled.replays.call >= 0]]).tolist()
    plan = plan_for(settings, has_graphs=bool(launched), is_injected=True)
    if plan.of_replays:
        chosen, edges = _play(plan, zip(launched, launched, strict=True)), [*launched, _NEVER]
    elif len(rows := _steps_after_new_kernels(labelled, from_the_start=plan.skip is not None)):
        chosen = _play(plan, zip(steps.start[rows].tolist(), steps.end[rows].tolist(), strict=True))
        return None if chosen is None else lambda: _cut_to_steps(labelled, label, rows[chosen])
    elif plan.seconds is not None and len(calls):
        edges = list(range(int(calls.start.min()), int(calls.start.max()), _SLICE_NS))
        in_slices = replace(plan, count=None, skip=None if plan.skip is None else 0)
        chosen = _play(in_slices, pairwise(edges))
    else:
        return None
    return (
        None if chosen is None else lambda: label(_launched_between(labelled, edges[chosen.start], edges[chosen.stop]))
    )


def last_steps(labelled: Labelled, label: LabelTrace, settings: Settings) -> Labelled:
    """Cut out the last steps of a recording that does not hold the window. If it has too few, keep all of it."""
    whole, count = np.flatnonzero(labelled.steps.whole), settings.steps or DEFAULT_COUNT
    if settings.replays is not None or settings.seconds is not None:
        return labelled
    if len(whole) > count:
        return _cut_to_steps(labelled, label, whole[-count:])
    if settings.skip is None and len(whole) > LEAST_STEPS:
        # The first step loads its kernels or compiles them, which can take a thousand times as long as a later step.
        return label(replace(labelled.trace, loops=[labelled.steps.as_loop(whole[1:])]))
    return labelled


def _play(plan: Plan, units: Iterable[tuple[int, int]]) -> slice | None:
    """Find which of some steps or replays, each a start and an end, the window would have recorded."""
    window, first = Window(plan), 0
    for at, (start_ns, end_ns) in enumerate(units):
        if window.before_unit(start_ns / 1e9):
            first = at
        if window.after_unit(end_ns / 1e9):
            return slice(first, at + 1)
    return None


def _steps_after_new_kernels(labelled: Labelled, *, from_the_start: bool) -> Ints:
    """List the whole steps since the last kernel that was new. A loop that only copies is no step: it loads data."""
    steps, trace = labelled.steps, labelled.trace
    whole: Ints = np.intersect1d(np.flatnonzero(steps.whole), labelled.step[trace.is_kernel()])
    if from_the_start or not len(whole):
        return whole
    kernels = np.unique([signature.name for signature in trace.signatures], return_inverse=True)[1]
    first_runs = np.unique(kernels[trace.gpu.signature], return_index=True)[1]
    return whole[np.searchsorted(steps.start[whole[:-1]], trace.gpu.start[first_runs].max()) :]


def _launched_between(labelled: Labelled, since: int, until: int) -> Trace:
    """Keep the work that was launched between two times, with each replay whole."""
    # The body of a conditional node has no launch call, but its replay has.
    call = np.where(labelled.replay >= 0, gather(labelled.replays.call, labelled.replay), launch_calls(labelled.trace))
    return launched_between(labelled.trace, since, until, call)


def _cut_to_steps(labelled: Labelled, label: LabelTrace, rows: Ints) -> Labelled:
    """Cut out some consecutive steps, and store them as the trace's loop, so that they are not guessed again."""
    loop = labelled.steps.as_loop(rows)
    return label(replace(_launched_between(labelled, loop.start[0], loop.end[-1]), loops=[loop]))
