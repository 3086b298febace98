"""The step's split, the causes of its idle time and what would shorten it, all in true time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from kernelmark.analyse.columns import Floats
from kernelmark.analyse.grouping import Grouping
from kernelmark.analyse.host import DATA_LOADER, LAUNCHING_KERNELS, IdleCause
from kernelmark.analyse.idle import Idle, idle_with_causes, launch_bound_regions, ranked
from kernelmark.analyse.parts import Part
from kernelmark.analyse.steps import StepSplit, StepSummary, StepTimes, means_adding_up
from kernelmark.analyse.true_time.balance import Split, balance
from kernelmark.analyse.true_time.gpu_queue import HostCalls
from kernelmark.analyse.true_time.groups import StepGroup, step_groups
from kernelmark.analyse.true_time.played_steps import PlayedSteps
from kernelmark.analyse.waits import IdleTime
from kernelmark.model.arrays import Ints, concatenated
from kernelmark.model.labelled import Labelled
from kernelmark.model.run import Run

UNSEEN_KINDS = IdleCause("missing", "kinds of step that the window lacks")

_SplitT = TypeVar("_SplitT", bound=StepSplit)


class TrueStep:
    """The steps of a window as they are without a profiler. Raises `NoTrueTimeError` where that cannot be known."""

    def __init__(self, labelled: Labelled, call: Ints, idle: IdleTime, times: StepTimes, run: Run) -> None:
        """`call` is each GPU event's launch. `idle` and `times` are as watched."""
        groups = step_groups(run, labelled.steps, times)
        self._labelled, self._times = labelled, times
        self._played = played = PlayedSteps(labelled, call, idle, [group for group in groups if group.kinds])
        self._unseen = Split()
        self._unseen.causes[UNSEEN_KINDS] = sum(group.share * group.mean_ns for group in groups if not group.kinds)
        self._shares = {
            kind: float(played.shares[played.kind == kind].sum()) for kind in np.unique(played.kind).tolist()
        }
        """Of the run's steps, by kind."""
        self._splits = {device.position: self._splits_on(at) for at, device in enumerate(played.devices)}
        """By GPU and by kind."""

    def _splits_on(self, device: int) -> dict[int, Split]:
        """Find the true split of each kind of step on one GPU."""
        played, times = self._played, self._times
        rows = (times.device == played.devices[device].position) & np.isin(times.step, played.steps)
        graph, eager, causes = times.graph[rows], times.eager[rows], played.idle_by_cause(device)
        length = graph + eager + sum(causes.values())

        splits = {}
        for fit, true_ns in zip(played.fits, self._true_lengths(length), strict=True):
            for kind in fit.group.kinds:
                own = played.kind == kind
                splits[kind] = Split(float(graph[own].mean()), float(eager[own].mean()))
                splits[kind].causes.update({cause: self._mean(waits, kind) for cause, waits in causes.items()})
            played_ns = sum(self._shares[kind] * splits[kind].total_ns for kind in fit.group.kinds) / fit.group.share
            for kind in fit.group.kinds:
                balance(splits[kind], splits[kind].total_ns * true_ns / played_ns, played.unplaced(fit, device))
                _spread_over_loader_lines(splits[kind], fit.group)
        return splits

    def _true_lengths(self, played_ns: Floats) -> list[float]:
        """Find each group's mean step, from the host's finishing it until the GPU has too.

        The run's clock times only the host. Where that runs ahead in one kind of step and waits in the next, the time
        moves back to the step whose work it is. The mean over all steps stays the same."""
        fits, ahead_ns = self._played.fits, played_ns - self._played.host_ns()
        means_ns = np.array([fit.group.mean_ns for fit in fits]) - self._played.hooks_cost_ns
        lengths = np.maximum(means_ns + [fit.weights @ ahead_ns[fit.steps] for fit in fits], 1).tolist()
        shares = np.array([fit.group.share for fit in fits])
        scale = float(shares @ means_ns / (shares @ lengths))
        return [scale * length for length in lengths]

    def _mean(self, by_step: Floats, kind: int) -> float:
        own = self._played.kind == kind
        return float(np.average(by_step[own], weights=self._played.shares[own]))

    def _over_kinds(self, position: int) -> Split:
        kinds = [(self._shares[kind], split) for kind, split in self._splits[position].items()]
        return Split.weighted_sum([*kinds, (1, self._unseen)])

    def _over_devices(self, splits: Sequence[Split]) -> Split:
        return Split.weighted_sum((1 / len(splits), split) for split in splits)

    @cached_property
    def _whole(self) -> Split:
        return self._over_devices([self._over_kinds(position) for position in self._splits])

    def summary(self, watched: StepSummary) -> StepSummary:
        """Put true means in the place of the watched ones. Kinds of step that never ran unwatched are left out."""
        kinds = []
        for kind in watched.kinds:
            if (number := self._times.kind_names.index(kind.name)) in self._shares:
                split = self._over_devices([splits[number] for splits in self._splits.values()])
                kinds.append(replace(_with_means(kind, split), share=self._shares[number]))
        whole = _with_means(watched, self._whole)
        waits = means_adding_up(list(self._whole.causes.values()), whole.idle_ns)
        return replace(
            whole,
            is_true_time=True,
            unwatched_ns=whole.mean_ns,
            causes=ranked(Counter(dict(zip(self._whole.causes, waits, strict=True)))),
            kinds=kinds,
            devices=[_with_means(device, self._over_kinds(device.position)) for device in watched.devices],
        )

    def idle(self, summary: StepSummary, paths: Grouping, part: Part) -> Idle:
        """Describe the idle time of as many true steps as the window has, summed over the GPUs."""
        played, steps = self._played, summary.count
        samples = steps * len(played.devices)
        causes = Counter({cause.cause: samples * cause.wait_ns for cause in summary.causes})

        events, waits = played.launch_waits()
        # Balancing may have taken some of these waits away.
        waits *= min(steps, causes[LAUNCHING_KERNELS] / (waits.sum() or 1))
        weights = np.zeros(len(self._labelled.steps))
        weights[played.steps] = steps * played.shares
        regions = launch_bound_regions(
            self._labelled, paths, part, events, np.rint(waits).astype(np.int64), concatenated(weights, 0)
        )
        syncs = Counter({cause: round(samples * saving_ns) for cause, saving_ns in played.sync_savings().items()})
        return idle_with_causes(samples * summary.mean_ns, causes, regions, syncs)

    def host_calls(self, events: Ints) -> HostCalls | None:
        """See `PlayedSteps.host_calls`."""
        return self._played.host_calls(events)


def _spread_over_loader_lines(split: Split, group: StepGroup) -> None:
    """Give the waits for the DataLoader to the lines that the run's samples found in it."""
    lines = {line.source: ns for line, ns in group.host_ns.items() if line.in_data_loader and ns > 0}
    if lines:
        wait_ns = sum(split.causes.pop(cause) for cause in list(split.causes) if cause.kind == DATA_LOADER.kind)
        for source, ns in lines.items():
            split.causes[DATA_LOADER._replace(source=source)] = wait_ns * ns / sum(lines.values())


def _with_means(watched: _SplitT, true: Split) -> _SplitT:
    mean_ns = round(true.total_ns)
    graph_ns, eager_ns, idle_ns = means_adding_up([true.graph_ns, true.eager_ns, true.idle_ns], mean_ns)
    return replace(watched, mean_ns=mean_ns, graph_ns=graph_ns, eager_ns=eager_ns, idle_ns=idle_ns)
