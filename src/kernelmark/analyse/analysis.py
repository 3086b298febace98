"""One labelled trace's numbers, each computed when it is first asked for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernelmark.analyse import communication, critical, launches, parts
from kernelmark.analyse.amounts import Amounts, amounts
from kernelmark.analyse.between_steps import BetweenSteps, between_steps
from kernelmark.analyse.collectives import CollectiveCalls, collective_calls
from kernelmark.analyse.columns import extent
from kernelmark.analyse.counters import Measured, measured
from kernelmark.analyse.devices import Device, devices
from kernelmark.analyse.faults import find_faults, loop_warnings, stepless_warnings, without_faults
from kernelmark.analyse.grouping import KERNEL, PATH, Grouping, group
from kernelmark.analyse.idle import Idle, summarise_idle
from kernelmark.analyse.limits import Limits, computed_dtypes, limits
from kernelmark.analyse.memory import add_held_bytes
from kernelmark.analyse.parts import Part
from kernelmark.analyse.peaks import Peaks, published_peaks, why_no_limits
from kernelmark.analyse.serving.attention import AttentionTime, attention_times, with_attention
from kernelmark.analyse.serving.batches import batches_of_steps, steps_by_size
from kernelmark.analyse.serving.steps import ServerSteps
from kernelmark.analyse.stalls import Stall, find_stalls, with_stalls_named, without_stalls
from kernelmark.analyse.steps import StepSummary, StepTimes, step_times, summarise_steps
from kernelmark.analyse.table import EventWork, TableSize, TimeTable, place, tabulate
from kernelmark.analyse.traced_memory import traced_memory
from kernelmark.analyse.true_time.groups import NoTrueTimeError
from kernelmark.analyse.true_time.step import TrueStep
from kernelmark.analyse.waits import IdleTime
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labelled import Labelled, ReplayGroup
from kernelmark.model.launches import launch_calls
from kernelmark.model.memory import Memory
from kernelmark.model.server import Batch
from kernelmark.model.text import listed, natural_order
from kernelmark.model.trace import Bools, Ints

EAGER_WORK = "eager work"


@dataclass
class Totals:
    """The times of all kernels, copies and memsets. An event without a valid time is counted but not timed."""

    events: int
    sum_ns: int
    busy_ns: int
    span_ns: int


@dataclass
class GraphCounts:
    """How much of a trace is graph replays."""

    launches: int
    events: int
    labelled_events: int
    """Those with at least one scope."""
    sum_ns: int


class Analysis:
    """All the numbers of one labelled trace, which reports and rules read. Recording faults are taken out first."""

    def __init__(self, labelled: Labelled, collective_kernels: Sequence[str] = (), peaks: Peaks | None = None) -> None:
        """`collective_kernels` and `peaks` are the user's, as in `Result.report`."""
        self._users_peaks = peaks or {}
        self.faults = find_faults(labelled.trace)
        self.labelled = without_faults(labelled, self.faults)
        self.gpu = self.labelled.trace.gpu
        self._collective_kernels = collective_kernels
        self._groupings: dict[str, Grouping] = {}
        self._tables: dict[tuple[Part, str, TableSize], TimeTable] = {}
        self._schedules: dict[Part, critical.Schedule] = {}
        self._why_no_schedule: dict[Part, str] = {}

    def grouping(self, by: str = PATH) -> Grouping:
        """Sort the GPU events into rows, by path or as `grouping.group` allows."""
        if by not in self._groupings:
            self._groupings[by] = group(self.labelled, by)
        return self._groupings[by]

    @cached_property
    def totals(self) -> Totals:
        if len(self.devices) == 1:
            (only,) = self.devices
            return Totals(only.events, only.sum_ns, only.busy_ns, only.span_ns)
        busy, begin, end = extent(self.gpu.start, self.gpu.duration)
        return Totals(len(self.gpu), sum(device.sum_ns for device in self.devices), busy, end - begin)

    @cached_property
    def devices(self) -> list[Device]:
        return devices(self.labelled.trace)

    @cached_property
    def warnings(self) -> list[str]:
        labelled = self.labelled
        warnings = [*labelled.warnings, *stepless_warnings(labelled), *loop_warnings(labelled, self.graphs)]
        for pattern in self._collective_kernels:
            if not self.grouping(KERNEL).matching(pattern).any():
                warnings.append(f"No kernel's name holds {pattern!r}, which was given as a collective.")
        return warnings

    @cached_property
    def graph_counts(self) -> GraphCounts:
        replayed = self.labelled.replay >= 0
        named = int(np.count_nonzero(replayed & (self.grouping().key > 0)))
        time = int(self.gpu.duration.sum(where=replayed & self.gpu.timed, dtype=np.int64))
        return GraphCounts(len(self.labelled.replays), int(replayed.sum()), named, time)

    @cached_property
    def graphs(self) -> list[Part]:
        return parts.graph_parts(self.labelled)

    @cached_property
    def steps(self) -> Part | None:
        return parts.step_part(self.labelled)

    @cached_property
    def step_kinds(self) -> list[Part]:
        return parts.step_kinds(self.labelled, self.steps) if self.steps else []

    @cached_property
    def whole(self) -> Part:
        return parts.whole_trace(self.gpu)

    @property
    def overall(self) -> Part:
        """All work: per step where there are steps."""
        return self.steps or self.whole

    @cached_property
    def eager(self) -> Part:
        return self.overall.only(self.labelled.replay < 0, EAGER_WORK)

    def group_of(self, graph: Part) -> ReplayGroup:
        """Return the group of replays that one of `graphs` stands for."""
        labelled = self.labelled
        group: ReplayGroup = labelled.groups[labelled.replays.group[labelled.replay[graph.events[0]]]]
        return group

    def graph(self, name: str | None) -> Part:
        """Find the graph of that name, or with no name the only one. Raises `KernelmarkError` unless there is just
        one."""
        matches = [part for part in self.graphs if part.name == name] or self.graphs_named(name)
        if len(matches) > 1:
            cause = "several graphs" if name is None else f"several graphs named {name!r}"
            names = _names(part.name for part in matches)
            raise KernelmarkError(f"{self.labelled.trace.name} has {cause}. Name one of: {names}.")
        return matches[0]

    def graphs_named(self, name: str | None) -> list[Part]:
        """Find all the graphs that a user may mean by a name. Raises `KernelmarkError` if there is none."""
        names = self.labelled.replays.group_names
        meant = set(names if name is None else (names[group] for group in self.labelled.groups_named(name)))
        if matches := [part for part in self.graphs if part.name in meant]:
            return matches
        trace = self.labelled.trace.name
        if not self.graphs:
            raise KernelmarkError(
                f"{trace} has no whole replay of a graph. Profile at least one replay from its start."
            )
        passes = _names(self.group_of(part).variant for part in self.graphs)
        raise KernelmarkError(f"{trace} has no whole replay of a graph named {name!r}. Name one of: {passes}.")

    @cached_property
    def amounts(self) -> Amounts:
        return with_attention(amounts(self.labelled), self.labelled)

    @cached_property
    def peaks(self) -> list[Peaks]:
        """The peaks of each of `devices`: its maker's, or the user's in their place."""
        return [{**published_peaks(device.name), **self._users_peaks} for device in self.devices]

    @cached_property
    def measured(self) -> Measured | None:
        return measured(self.labelled) if self.labelled.trace.counters else None

    @cached_property
    def limits(self) -> Limits | None:
        has_sizes = self.amounts.flops or self.amounts.moved_bytes or self.measured
        return limits(self.labelled, self.amounts, self.measured, self.peaks) if has_sizes else None

    @cached_property
    def why_no_limits(self) -> str | None:
        """Sentences for a trace that has work of a known size, but not the peaks to hold it against."""
        if not (self.amounts.flops or self.amounts.moved_bytes or self.measured):
            return None
        dtypes = computed_dtypes(self.labelled, self.amounts)
        reasons = (
            why_no_limits(device.name, peaks, dtypes) for device, peaks in zip(self.devices, self.peaks, strict=True)
        )
        return next(filter(None, reasons), None)

    @cached_property
    def memory(self) -> Memory | None:
        return self.labelled.trace.memory or traced_memory(self.labelled)

    def table(self, part: Part, by: str, shape: TableSize, wanted: Bools | None = None) -> TimeTable:
        """Make a part's table, with rows by `by`. `wanted` is a column over all GPU events, and filters them."""
        if wanted is None and (part, by, shape) in self._tables:
            return self._tables[part, by, shape]
        table = tabulate(part, self.grouping(by), EventWork(self.amounts, self.limits, self.measured), shape, wanted)
        table.monitored = self.labelled.trace.sampled_from is not None
        if wanted is None:
            add_held_bytes(table, self.memory, is_all_work=part is self.whole or part is self.steps)
            self._tables[part, by, shape] = table
        return table

    def schedule(self, part: Part) -> critical.Schedule | None:
        """Return the dependencies of a part's typical replay, or None if they are not known."""
        if part not in self._schedules and part not in self._why_no_schedule:
            try:
                self._schedules[part] = critical.schedule(self.labelled, part)
            except critical.NoScheduleError as error:
                self._why_no_schedule[part] = str(error)
        return self._schedules.get(part)

    def why_no_schedule(self, part: Part) -> str | None:
        """Say in a clause why `schedule` gives None."""
        return None if self.schedule(part) else self._why_no_schedule[part]

    def critical_path(self, graph: Part, shape: TableSize) -> critical.CriticalPath | None:
        """Sum up a graph's critical path by scope. None if it has no `schedule`."""
        plan = self.schedule(graph)
        if plan is None:
            return None
        events = graph.typical
        placed = place(self.grouping(), events, plan.running * plan.on_path, shape)
        return critical.critical_path(graph.name, plan, placed, self.gpu.duration[events])

    def predict(self, graph: Part, scope: str, speedup: float) -> int:
        """Predict a typical replay's elapsed time if the scope and all in it ran `speedup` times as fast."""
        if not speedup > 0:
            raise KernelmarkError(f"The speed-up is {speedup}. Give a number above 0: 2 means twice as fast.")
        plan = self.schedule(graph)
        if plan is None:
            cause = self.why_no_schedule(graph)
            raise KernelmarkError(f"Graph {graph.name!r} has no critical path to predict from: {cause}.")
        inside = self.grouping().within(scope)[graph.typical]
        if not inside.any():
            raise KernelmarkError(
                f"Graph {graph.name!r} has no scope {scope!r}. Give its path from the outermost scope."
            )
        return plan.elapsed_if_faster(inside, speedup)

    @cached_property
    def launch_calls(self) -> Ints:
        return launch_calls(self.labelled.trace)

    @cached_property
    def launches(self) -> launches.Launches:
        return launches.launches(self.labelled.trace, self.launch_calls)

    @cached_property
    def idle_time(self) -> IdleTime:
        return IdleTime(self.labelled, self.launch_calls, self.faults.unrecorded)

    @cached_property
    def idle(self) -> Idle:
        return summarise_idle(self.labelled, self.grouping(), self.idle_time, self.whole)

    @cached_property
    def idle_in_steps(self) -> Idle | None:
        return summarise_idle(self.labelled, self.grouping(), self.idle_time, self.steps) if self.steps else None

    @cached_property
    def step_times(self) -> StepTimes | None:
        return step_times(self.labelled, self.idle_time) if self.steps else None

    @cached_property
    def step_summary(self) -> StepSummary | None:
        return summarise_steps(self.step_times, self.steps.left_out) if self.step_times and self.steps else None

    @cached_property
    def batches(self) -> list[Batch]:
        """For each step, the batch of an inference server that it is. Empty for other steps."""
        return batches_of_steps(self.labelled)

    @cached_property
    def server_steps(self) -> ServerSteps | None:
        """A server's steps as they are without a profiler. It takes the place of `true_step`."""
        serving = self.labelled.trace.serving
        if serving is None or not (serving.timed and self.batches and self.step_times):
            return None
        return ServerSteps(self.labelled, self.step_times, serving, self.batches)

    @cached_property
    def server_steps_by_size(self) -> list[Part]:
        return steps_by_size(self.labelled, self.steps, self.batches) if self.steps and self.batches else []

    @cached_property
    def server_attention(self) -> list[AttentionTime]:
        if (serving := self.labelled.trace.serving) is None or not self.batches:
            return []
        return attention_times(self.labelled, serving.engine, self.batches, self.step_kinds, self.limits)

    @property
    def has_true_time(self) -> bool:
        return bool(self.true_step or self.server_steps)

    @cached_property
    def _true_step_or_why_not(self) -> TrueStep | NoTrueTimeError | None:
        if self.step_times is None or self.labelled.trace.run is None or self.batches:
            return None
        try:
            return TrueStep(self.labelled, self.launch_calls, self.idle_time, self.step_times, self.labelled.trace.run)
        except NoTrueTimeError as error:
            return error

    @property
    def true_step(self) -> TrueStep | None:
        """The steps as they are without a profiler, where the trace has a run that tells."""
        return self._true_step_or_why_not if isinstance(self._true_step_or_why_not, TrueStep) else None

    @property
    def why_no_true_step(self) -> NoTrueTimeError | None:
        """Why a trace that has steps and a run has no `true_step`."""
        return self._true_step_or_why_not if isinstance(self._true_step_or_why_not, NoTrueTimeError) else None

    @cached_property
    def stalls(self) -> list[Stall]:
        """The stalls of the watched steps. In true time there are none, since the run has them as parts of its own."""
        return find_stalls(self.idle_time) if self.steps and not self.has_true_time else []

    @cached_property
    def between_steps(self) -> BetweenSteps | None:
        return between_steps(self.labelled.steps, self.idle_time) if self.steps else None

    @cached_property
    def reported_steps(self) -> StepSummary | None:
        """The steps in true time where that is known, and otherwise as watched."""
        if self.step_summary is None:
            return None
        if self.server_steps:
            return self.server_steps.summary(self.step_summary)
        if self.true_step:
            return self.true_step.summary(self.step_summary)
        return with_stalls_named(self.step_summary, self.stalls)

    @cached_property
    def recurring_idle(self) -> Idle:
        """The idle time of `reported_steps` without their stalls, or with no steps that of the whole trace."""
        if self.reported_steps is None or self.steps is None:
            return self.idle
        if self.server_steps:
            return self.server_steps.idle(self.reported_steps)
        if self.true_step:
            return self.true_step.idle(self.reported_steps, self.grouping(), self.steps)
        return without_stalls(self.idle_in_steps or self.idle, self.stalls)

    @cached_property
    def collectives(self) -> CollectiveCalls:
        return collective_calls(self.labelled, self._collective_kernels)

    def communication(self, *, folded: bool) -> communication.Communication | None:
        return communication.communication(self.labelled.trace, self.collectives, folded=folded)


def _names(graphs: Iterable[str]) -> str:
    return listed([repr(name) for name in sorted(set(graphs), key=natural_order)], 20)
