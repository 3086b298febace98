"""Pairs the kinds of step in the window with the unwatched steps of the run."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelmark.analyse.steps import StepTimes
from kernelmark.model.run import Run, TrueSteps
from kernelmark.model.steps import Steps
from kernelmark.model.units import time

KERNEL_SLOWDOWN = 0.05
"""Kernels may run this much longer in the window than without a profiler, which adds to each and changes the clocks.
So a step that the GPU bounds can be a little shorter than its recorded work, and that is no contradiction."""


class NoTrueTimeError(Exception):
    """The report has to stay in watched time. The message is a sentence that says why."""


class ContradictionError(NoTrueTimeError):
    """The true step is known, but is too short for the GPU work of the window's steps."""


class Line(NamedTuple):
    """A line of the program. Its time inside a DataLoader counts apart from its other time."""

    function: str
    source: str
    in_data_loader: bool


@dataclass
class StepGroup:
    """Some kinds of step in the window, and the unwatched steps that are like them. Most groups have one kind."""

    kinds: list[int]
    """They index `Steps.kind_names`. There are none for unwatched steps that the window lacks."""
    share: float
    """Of the number of all unwatched steps."""
    mean_ns: float
    host_ns: dict[Line, float]
    """The host's mean time on each line. These add up to `mean_ns` at most."""
    in_hooks_ns: dict[Line, float]
    """The part of each line's time in which kernelmark took note of its calls."""


def step_groups(run: Run, steps: Steps, times: StepTimes) -> list[StepGroup]:
    """Sort all unwatched steps into groups. Raises `NoTrueTimeError` unless they are steps like the window's."""
    timed = [kind for kind in run.true_steps if kind.count > 0 and kind.mean_ns > 0]
    if not run.mean_step_ns or run.mean_step_ns < 0 or not timed:
        raise NoTrueTimeError("No step of the run was timed without a profiler.")
    if run.source != steps.source or len(np.unique(steps.process)) > 1:
        loop = f"the loop at {os.path.basename(run.source)}" if run.source else "other steps"
        raise NoTrueTimeError(f"The run was timed by {loop}, and not by these steps.")

    in_window = {steps.kind_names[kind]: kind for kind in np.unique(times.kind).tolist()}
    count = sum(kind.count for kind in timed)
    # This is 1 but for rounding, and makes the groups add up to the run's mean exactly.
    scale = run.mean_step_ns * count / sum(kind.count * kind.mean_ns for kind in timed)
    groups = [_group(kinds, members, count, scale) for kinds, members in _connected(timed, in_window)]
    if not any(group.kinds for group in groups):
        raise NoTrueTimeError("The window has none of the kinds of step that ran without a profiler.")
    _check_that_work_fits([group for group in groups if group.kinds], times)
    return groups


def _connected(timed: Sequence[TrueSteps], in_window: dict[str, int]) -> list[tuple[set[int], list[TrueSteps]]]:
    """Join the unwatched steps that share a kind. The run tells steps apart by their calls, and the window by work."""
    joined: list[tuple[set[int], list[TrueSteps]]] = []
    for steps in timed:
        kinds, members = {in_window[name] for name in steps.kinds if name in in_window}, [steps]
        for other in [other for other in joined if other[0] & kinds or other[0] == kinds]:
            joined.remove(other)
            kinds, members = kinds | other[0], other[1] + members
        joined.append((kinds, members))
    return joined


def _group(kinds: set[int], members: Sequence[TrueSteps], all_steps: int, scale: float) -> StepGroup:
    """Merge some unwatched steps into one group, with their times multiplied by `scale`."""
    count = sum(steps.count for steps in members)
    mean_ns = scale * sum(steps.count * steps.mean_ns for steps in members) / count
    # A line can have several functions, such as a lambda. The first has the most time, and names it.
    functions: dict[str, str] = {}
    host_ns: dict[Line, float] = defaultdict(float)
    in_hooks_ns: dict[Line, float] = defaultdict(float)
    for steps in members:
        for host in steps.host:
            line = Line(functions.setdefault(host.source, host.name), host.source, host.in_data_loader)
            host_ns[line] += max(host.mean_ns, 0) * steps.count / count
            in_hooks_ns[line] += max(host.in_hooks_ns, 0) * steps.count / count
    excess = max(sum(host_ns.values()) / mean_ns, 1)
    lines, hooks = ({line: ns / excess for line, ns in times.items()} for times in (host_ns, in_hooks_ns))
    return StepGroup(sorted(kinds), count / all_steps, mean_ns, lines, hooks)


def _check_that_work_fits(groups: Sequence[StepGroup], times: StepTimes) -> None:
    """Raise `ContradictionError` if the window's GPU work is too long for the true step.

    Only the mean over all groups must fit, since the host may run ahead in one kind of step and wait in the next."""
    share = sum(group.share for group in groups)
    step_ns = sum(group.share * group.mean_ns for group in groups) / share
    for device in np.unique(times.device):
        work_ns = variance = 0.0
        for group in groups:
            work = (times.graph + times.eager)[(times.device == device) & np.isin(times.kind, group.kinds)]
            work_ns += group.share / share * work.mean()
            variance += (group.share / share) ** 2 * work.var() / len(work)
        # Where the work varies, the window's mean is uncertain too. This allows for two standard errors.
        if work_ns - 2 * math.sqrt(variance) > (1 + KERNEL_SLOWDOWN) * step_ns:
            raise ContradictionError(
                f"Without a profiler a step takes {time(step_ns)}, which is less than its GPU work in the window "
                f"({time(work_ns)}). So the window is not like the rest of the run."
            )
