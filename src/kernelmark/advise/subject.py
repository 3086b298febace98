"""What a rule is given."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kernelmark.advise import remedies
from kernelmark.advise.changes import TypicalWork
from kernelmark.advise.explained import Explained
from kernelmark.advise.finding import with_line
from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.capturing import Obstacle, causes_between_launches, changing_shapes, with_varying_sizes
from kernelmark.analyse.grouping import KERNEL, PATH
from kernelmark.analyse.host import LAUNCHING_GRAPHS, LAUNCHING_KERNELS, IdleCause
from kernelmark.analyse.idle import CauseTime, Idle
from kernelmark.analyse.parts import Part
from kernelmark.analyse.steps import StepSummary
from kernelmark.analyse.table import TableSize, TimeTable
from kernelmark.analyse.true_time.groups import ContradictionError
from kernelmark.model.arrays import Ints
from kernelmark.model.compiling import CompilerEvent, CompilerEventKind
from kernelmark.model.kernel_traits import KernelTrait
from kernelmark.model.kinds import RangeKind
from kernelmark.model.run import Run
from kernelmark.model.units import percent, time


@dataclass
class Subject:
    """A trace, and the most costly of the parts that its report shows."""

    analysis: Analysis
    part: Part
    one_graph: bool = False
    """The user asked about this graph alone."""
    explained: Explained = field(default_factory=Explained)

    @property
    def waits(self) -> list[CauseTime]:
        """The causes of `idle` that no rule has explained yet, the longest first."""
        # As watched, `idle` may be more than the run's true step has room for.
        is_refuted = isinstance(self.analysis.why_no_true_step, ContradictionError)
        return [] if is_refuted else self.explained.rest(self.idle.causes)

    @property
    def host_waits(self) -> list[CauseTime]:
        return [cause for cause in self.waits if cause.by_host]

    @cached_property
    def dialect(self) -> remedies.Dialect:
        return remedies.Dialect.of(self.analysis.labelled)

    @cached_property
    def has_data_loader(self) -> bool:
        return bool((self.analysis.labelled.trace.ranges.kind == RangeKind.DATA_LOADER).any())

    @property
    def how_to_fuse(self) -> str:
        """The advice to fuse ops, with no full stop. It does not advise a compiler that is on already."""
        why = self.compilers_trouble
        if not self.work.has(KernelTrait.COMPILED_BY_PYTORCH):
            return f"torch.compile would fuse them, but {why}" if why else self.dialect.say(remedies.FUSE)
        how = self.dialect.say(remedies.FUSE_WITH_A_COMPILER_ON, remedies.FUSE)
        return f"{how}. It {why}" if why else how

    @property
    def compilers_trouble(self) -> str | None:
        """What kept torch.compile from some of the work, as in "gave up on forward: too many recompilations"."""
        if gave_up := self.compiler_event("not_compiled"):
            return f"gave up on {with_line(gave_up.function or 'a function', gave_up.source)}: {gave_up.reason}"
        broke = self.compiler_event("graph_break")
        if broke and broke.source and self.work.has(KernelTrait.COMPILED_BY_PYTORCH):
            return f"breaks its graph at {os.path.basename(broke.source)}: {broke.reason}"
        return None

    def compiler_event(self, kind: CompilerEventKind) -> CompilerEvent | None:
        """Find the compiler's first event of a kind in the run."""
        return next((event for event in self.run.compiler_events if event.kind == kind), None) if self.run else None

    @cached_property
    def changing_shapes(self) -> Obstacle | None:
        steps = self.analysis.steps
        return changing_shapes(self.analysis.labelled, steps) if steps else None

    @cached_property
    def varying(self) -> Ints:
        """The eager kernels whose sizes differ from step to step."""
        steps = self.analysis.steps
        return with_varying_sizes(self.analysis.labelled, steps) if steps else np.empty(0, np.int64)

    @property
    def most_padding_ns(self) -> float:
        """What padding may add to a step. The kernels whose shapes change may get as much of it as they have data."""
        if not self.changing_shapes:
            return 0
        return float(np.maximum(self.analysis.gpu.duration[self.varying], 0).sum()) / self.samples

    @cached_property
    def between_launches(self) -> set[IdleCause]:
        """The causes that are eager launches, or the Python between them. A graph replaces both."""
        causes = causes_between_launches(self.analysis.idle_time, has_steps=self.steps is not None)
        causes = {cause for cause in causes if cause.kind not in ("data_loader", "gc")}
        return (causes | {LAUNCHING_KERNELS}) - {LAUNCHING_GRAPHS}

    @cached_property
    def table(self) -> TimeTable:
        """The part by scope, or by kernel where scopes cover less than half of it."""
        table = self.analysis.table(self.part, PATH, TableSize(short=True))
        if 2 * table.unlabelled.sum_ns > table.summed.sum_ns:
            return self.analysis.table(self.part, KERNEL, TableSize(short=True))
        return table

    @cached_property
    def work(self) -> TypicalWork:
        """A step of the most costly kind; without steps, a sample of the part."""
        kinds = self.analysis.step_kinds if self.steps and not self.one_graph else []
        shares = {kind.name: kind.share for kind in self.steps.kinds} if self.steps else {}

        def cost(kind: Part) -> float:
            return shares.get(kind.name, 0) * float(kind.timing.summed.mean())

        return TypicalWork(self.analysis, max(kinds, key=cost, default=self.part), self.explained)

    @property
    def run(self) -> Run | None:
        return None if self.one_graph else self.analysis.labelled.trace.run

    @property
    def steps(self) -> StepSummary | None:
        """The steps, in true time where that is known."""
        return self.analysis.reported_steps

    @property
    def idle(self) -> Idle:
        """The idle time in `steps` without their stalls, or with no steps that of the whole trace."""
        return self.analysis.recurring_idle

    @property
    def samples(self) -> int:
        """What divides a figure of `idle` to give that of one GPU in one step."""
        return sum(device.count for device in self.steps.devices) if self.steps else 1

    def amount(self, ns: int) -> str:
        """Word a part of `idle`, as a time for each step and as a share."""
        share = percent(ns, self.idle.span_ns)
        if self.steps:
            return f"{time(ns / self.samples)} a {'step' if self.steps.is_true_time else 'watched step'} ({share})"
        gpus = len(self.analysis.devices)
        return f"{share} of the time ({time(ns / gpus)}{' a GPU' if gpus > 1 else ''})"
