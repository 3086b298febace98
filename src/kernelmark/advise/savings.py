"""Estimates what a step would gain if some of its ops were replaced, given the critical path and the host."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from kernelmark.advise.finding import WORTH_A_WORD
from kernelmark.advise.ops import Op, Span, gpu_time_ns
from kernelmark.advise.pace import Pace
from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.columns import Cover
from kernelmark.analyse.host import LONGEST_DISPATCH_NS, NOT_THE_HOSTS
from kernelmark.analyse.parts import Part
from kernelmark.analyse.steps import KindSplit, StepSummary
from kernelmark.analyse.tree import Path
from kernelmark.analyse.true_time.gpu_queue import HostCalls
from kernelmark.analyse.true_time.groups import ContradictionError
from kernelmark.model.facts import JAX
from kernelmark.model.kinds import CallKind, among
from kernelmark.model.trace import Ints

BEST, WORST = 0, 1
"""The ends of a `Span` of costs."""
_SLOWER_HOST = 1.2
"""Stack samples give the host's times to about a fifth, and its speed drifts as much from one run to the next."""
_UNWATCHED_HOST = 0.5
"""Watching eager ops makes the host about twice as slow."""
_NEARLY_ALONE = 0.95
"""Where kernels run with nothing beside them for this share of their time, the critical path need not be found."""


@dataclass
class Replacement:
    """Some ops, and what the work that replaces them would cost, at best and at worst."""

    ops: Sequence[Op]
    new_ns: Span
    """On the GPU."""
    new_ops: Span = (1, 1)
    """On the host, counted in ops like these."""
    ends_waits: bool = False
    """The host would no longer wait for the GPU in these ops."""
    is_one_call: bool = False
    """The ops come from one call of a library, so all that the host does between them is their cost."""
    host_gain_ns: Span = (0, 0)
    """What the host would save before the first op, apart from its launch. It is negative for a new cost."""

    @property
    def old_ns(self) -> int:
        return gpu_time_ns(self.ops)

    @property
    def path(self) -> Path:
        """The innermost scope that holds all the ops."""
        shared = 0
        for names in zip(*(op.path for op in self.ops), strict=False):
            if len(set(names)) > 1:
                break
            shared += 1
        return self.ops[0].path[:shared]

    @property
    def gaps_closed_ns(self) -> float:
        """The gaps inside a graph that go along with the ops after them."""
        return sum(op.gap_ns for op in self.ops[1:] if op.replay >= 0) * max(self.launches_gone(BEST), 0)

    def gain_ns(self, end: int) -> float:
        """Compute the GPU time that it saves."""
        return self.old_ns + self.gaps_closed_ns - self.new_ns[end]

    def launches_gone(self, end: int) -> float:
        """Compute the share of the ops' cost on the host that it saves, which is negative if it adds launches."""
        return 1 - self.new_ops[end] / len(self.ops)


class Saving(NamedTuple):
    """What one sample of a part would gain."""

    least_ns: float
    most_ns: float
    is_only: Literal["floor", "ceiling"] | None = None
    """Set where the trace does not show how much time the host has to spare."""

    @property
    def middle_ns(self) -> float:
        return (self.least_ns + self.most_ns) / 2


class Savings:
    """Estimates savings in the typical sample of a part. `events` are that sample's, on one GPU."""

    def __init__(self, analysis: Analysis, part: Part, events: Ints) -> None:
        self._analysis, self._part, self._gpu, self._events = analysis, part, analysis.gpu, events
        self._replays: dict[int, Part] = {}

    def of(self, changes: Sequence[Replacement]) -> Saving:
        """Estimate what some replacements save together."""
        events = np.array([event for change in changes for op in change.ops for event in op.events])
        old_ns = int(self._gpu.duration[events].sum()) or 1
        gains = [sum(change.gain_ns(end) for change in changes) for end in (BEST, WORST)]
        exposed = [self._exposed_share(events, gain / old_ns) for gain in gains]
        if self.pace is None:
            return self._as_watched(changes, [gain * share for gain, share in zip(gains, exposed, strict=True)])
        best, worst = (_changed_calls(self.pace, changes, end, exposed[end]) for end in (BEST, WORST))
        least_ns = min(self.pace.saving_ns(worst), self.pace.saving_ns(worst, _SLOWER_HOST))
        most_ns = self.pace.saving_ns(best)
        if not self._has_sampled_lines:
            most_ns = max(most_ns, self.pace.saving_ns(best, _UNWATCHED_HOST))
        return Saving(max(least_ns, 0), max(most_ns, 0))

    @property
    def _has_sampled_lines(self) -> bool:
        """Whether the host's true times are known by line. Otherwise those that the GPU hides are still as watched."""
        run = self._analysis.labelled.trace.run
        return run is not None and any(steps.host for steps in run.true_steps)

    @cached_property
    def pace(self) -> Pace | None:
        """The sample's calls, if it is a step in true time."""
        true_step = self._analysis.true_step if self.steps else None
        if true_step is None or (calls := true_step.host_calls(self._events)) is None:
            return None
        idle = self._analysis.recurring_idle
        holds_up = idle.waiting_for_host_ns > WORTH_A_WORD * idle.span_ns
        return Pace(calls, self._analysis.labelled.replay, self.elapsed_ns, holds_up_the_gpu=holds_up)

    @cached_property
    def steps(self) -> StepSummary | None:
        """The trace's steps, if the part's samples are steps."""
        return self._analysis.reported_steps if self._part.unit == "step" else None

    @cached_property
    def _kind(self) -> KindSplit | None:
        kinds = self.steps.kinds if self.steps and self._part in self._analysis.step_kinds else []
        return next((kind for kind in kinds if kind.name == self._part.name), None)

    @property
    def samples(self) -> float:
        """How many samples the trace would have, if its kinds of step were as frequent as the run's."""
        if self.steps and self._kind and self.steps.is_true_time:
            return self._kind.share * self.steps.count
        return self._part.samples

    @cached_property
    def elapsed_ns(self) -> float:
        """The length of a sample."""
        if self.steps is None:
            return float(np.median(self._part.timing.elapsed))
        split = self._kind or self.steps
        return split.mean_ns if self.steps.is_true_time else split.median_ns

    def _exposed_share(self, events: Ints, cut: float) -> float:
        """Find how much of the time that some events lose is lost by the GPU too, if they lose the share `cut`."""
        analysis, gpu = self._analysis, self._gpu
        replay, others = analysis.labelled.replay, np.setdiff1d(self._events, events)
        start, duration = gpu.start[events].astype(np.int64), gpu.duration[events]
        own = Cover(start, duration)
        alone = own.length - int(Cover(gpu.start[others], gpu.duration[others]).within(own.start, own.end).sum())
        total = int(duration.sum()) or 1
        if alone > _NEARLY_ALONE * total or (replay[events] < 0).any() or cut <= 0:
            return alone / total
        # A schedule takes a speed-up, which must be finite.
        cut, saved = min(cut, 0.99), 0
        for number in np.unique(replay[events]).tolist():
            if (part := self._replays.get(number)) is None:
                members = self._events[replay[self._events] == number]
                part = self._replays[number] = Part.of(gpu, "", "replay", members, replay[members])
            if (plan := analysis.schedule(part)) is None:
                return alone / total
            saved += plan.elapsed_ns - plan.elapsed_if_faster(np.isin(part.typical, events), 1 / (1 - cut))
        return min(saved / (cut * total), 1)

    def _as_watched(self, changes: Sequence[Replacement], gains_ns: Sequence[float]) -> Saving:
        """Estimate a saving where the host's true times are not known. `gains_ns` are the GPU's, best and worst."""

        def saving_ns(end: int) -> float:
            on_host_ns = sum(
                change.launches_gone(end) * self._launch_waits_ns(change) + change.host_gain_ns[end]
                for change in changes
            )
            # A new cost uses up the time that the host had to spare.
            on_gpu_ns = max(min(gains_ns[end], self._host_slack_ns + min(on_host_ns, 0)), 0)
            return min(on_gpu_ns + max(on_host_ns, 0), self.elapsed_ns)

        saving = Saving(saving_ns(WORST), saving_ns(BEST))
        if self._hides_its_waits and self._is_often_idle:
            return saving._replace(is_only="ceiling")
        # A host that no profiler slows has more time to spare.
        is_floor = self._host_slack_ns < sum(change.gain_ns(WORST) for change in changes)
        return saving._replace(is_only="floor") if is_floor else saving

    def _launch_waits_ns(self, change: Replacement) -> int:
        """Sum the GPU's waits for the launches of some ops, which is all that is known of their cost as watched."""
        if self._is_refuted:
            return 0
        return sum(op.gap_ns for op in change.ops if op.replay < 0 and op.gap_ns < LONGEST_DISPATCH_NS)

    @property
    def _is_refuted(self) -> bool:
        """Whether the run's clock has no room for the idle time that was watched."""
        return isinstance(self._analysis.why_no_true_step, ContradictionError)

    @property
    def _hides_its_waits(self) -> bool:
        """Whether a trace cannot show the host's time to spare. JAX waits for the GPU with no call of CUDA's."""
        return self._analysis.labelled.framework == JAX

    @cached_property
    def _is_often_idle(self) -> bool:
        """Whether the GPU waits for the host in most watched steps."""
        steps, times = self.steps, self._analysis.step_times
        if steps is None or times is None:
            return False
        waits = (each for cause, each in times.causes.items() if cause.kind not in NOT_THE_HOSTS)
        return bool(np.median(sum(waits, np.zeros(len(times.step)))) > WORTH_A_WORD * steps.median_ns)

    @cached_property
    def _host_slack_ns(self) -> float:
        """The most that faster kernels can save. Where the GPU waits for the host, it is the host's own waiting."""
        if self._is_refuted or not self._is_often_idle or self._hides_its_waits:
            return np.inf
        calls, windows = self._analysis.labelled.trace.calls, self._analysis.labelled.steps
        blocking = np.flatnonzero(among(calls.kind, (CallKind.SYNCHRONIZE, CallKind.MEMCPY)) & (calls.duration > 0))
        held = Cover(calls.start[blocking], calls.duration[blocking]).within(windows.start, windows.end)
        return float(np.median(held[windows.whole]))


def _changed_calls(pace: Pace, changes: Sequence[Replacement], end: int, exposed_share: float) -> HostCalls:
    """Make some replacements in a step's calls, at their best or their worst."""
    old = pace.calls
    new, is_kept = deepcopy(old), np.ones(len(old.event), bool)
    for change in changes:
        share_saved, gone = exposed_share * change.gain_ns(end) / (change.old_ns or 1), change.launches_gone(end)
        for op in change.ops:
            if not (rows := pace.rows_of(op.events)):
                continue
            new.gpu_ns[rows] -= share_saved * op.time_ns * old.gpu_ns[rows] / (old.gpu_ns[rows].sum() or 1)
            if op.replay >= 0:
                continue
            is_inside_the_call = change.is_one_call and op is not change.ops[0]
            new.host_ns[rows] -= gone * (old.host_ns if is_inside_the_call else old.launching_ns)[rows]
            if op is change.ops[0]:
                new.host_ns[rows[0]] = max(new.host_ns[rows[0]] - change.host_gain_ns[end], 0)
            for row in rows if change.ends_waits else ():
                # A blocking copy's latency is the driver's pass through its own buffer.
                new.latency_ns[row] = 0
                is_kept[pace.waits_after(row)] = False
    new.gpu_ns = np.maximum(new.gpu_ns, 0)
    return new.only(np.flatnonzero(is_kept))
