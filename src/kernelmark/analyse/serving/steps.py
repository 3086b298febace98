"""A server's steps in true time: each kind's load, its length, and the time of the host and of the GPU in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from kernelmark.analyse.host import IdleCause
from kernelmark.analyse.idle import Idle, idle_with_causes, ranked
from kernelmark.analyse.serving.batches import BatchColumns
from kernelmark.analyse.serving.gpu_work import GpuWork
from kernelmark.analyse.serving.outside_graphs import OutsideGraphs, outside_graphs
from kernelmark.analyse.serving.pipeline import Pipeline
from kernelmark.analyse.steps import StepSplit, StepSummary, StepTimes, means_adding_up
from kernelmark.analyse.true_time.step import UNSEEN_KINDS
from kernelmark.model.arrays import Bools
from kernelmark.model.labelled import Labelled
from kernelmark.model.server import DECODE, LAUNCHES, MIXED, PREFILL, Batch, Launch, Phase, Serving

ALL_STEPS = "all"
THE_ENGINE = IdleCause("range", "the engine's host work, and gaps between kernels")

_STALL, _LEAST_SHARE_OF_A_STALL = 10, 0.01
"""A stall takes so many times as long for each token as is usual for its kind, and so much of the time of all steps."""

_Split = TypeVar("_Split", bound=StepSplit)


@dataclass
class BatchGroup:
    """Some timed batches. The figures are means, unless their names say otherwise."""

    kind: str
    launch: Launch | None
    """None for all the batches of the kind."""
    steps: int
    requests: float
    tokens: float
    padded_tokens: float
    median_ns: int
    p99_ns: int
    mean_ns: int
    gpu_ns: int | None
    """How long the GPU works. None if the window has no such step."""
    host_ns: dict[Phase, int]
    """They add up to the host's own step. It differs from `mean_ns` where the host waits for the batch before."""


class ServerSteps:
    """A server's steps in true time: the batches that were timed without a profiler, with the window's GPU work."""

    def __init__(self, labelled: Labelled, times: StepTimes, serving: Serving, batches: Sequence[Batch]) -> None:
        """`batches` has that of each step in the window. At least one batch must have been timed."""
        self.engine, self.follows_a_profiler = serving.engine, serving.follows_a_profiler
        self.timed = BatchColumns(serving.timed)
        self.gpu = GpuWork(labelled, times, batches, self.engine, self.timed)
        self.span_ns = serving.timed[-1].end_ns - serving.timed[0].start_ns
        self.no_requests_ns = max(self.span_ns - round(self.timed.host_ns.sum()), 0)
        """The part of `span_ns` in which the scheduler had nothing to run."""

    def group(self, kind: str, launch: Launch | None = None) -> BatchGroup | None:
        """Sum up the batches of one kind, or of `ALL_STEPS`, that were launched in one way or in any. None if none."""
        timed = self.timed
        own = ((timed.kind == kind) | (kind == ALL_STEPS)) & (True if launch is None else timed.launch == launch)
        if not own.any():
            return None
        true_ns, gpu_ns, host_ns = timed.true_ns[own], self.gpu.busy_ns[own].mean(), timed.host_ns[own].mean(axis=0)
        return BatchGroup(
            kind,
            launch,
            steps=int(own.sum()),
            requests=float(timed.requests[own].mean()),
            tokens=float(timed.tokens[own].mean()),
            padded_tokens=float(timed.padded_tokens[own].mean()),
            median_ns=round(np.median(true_ns)),
            p99_ns=round(np.percentile(true_ns, 99, method="inverted_cdf")),
            mean_ns=round(true_ns.mean()),
            gpu_ns=None if np.isnan(gpu_ns) else round(gpu_ns),
            host_ns=dict(zip(Phase, means_adding_up(host_ns.tolist(), round(host_ns.sum())), strict=True)),
        )

    @cached_property
    def whole(self) -> BatchGroup:
        whole = self.group(ALL_STEPS)
        assert whole is not None
        return whole

    @cached_property
    def kinds(self) -> list[BatchGroup]:
        return list(filter(None, map(self.group, (DECODE, MIXED, PREFILL))))

    def launches_of(self, kind: str) -> list[BatchGroup]:
        """Split a kind by how its batches were launched."""
        return [group for launch in LAUNCHES if (group := self.group(kind, launch))]

    @cached_property
    def is_stall(self) -> Bools:
        """Per timed batch, whether it is a stall, such as the first use of a kernel that must be compiled.

        A stall says nothing of what a setting gains."""
        timed, is_stall = self.timed, np.zeros(len(self.timed), np.bool_)
        for has_prefill, launch in set(zip(timed.has_prefill.tolist(), timed.launch.tolist(), strict=True)):
            own = (timed.has_prefill == has_prefill) & (timed.launch == launch)
            larger = np.maximum(timed.tokens[own] / np.median(timed.tokens[own]), 1)
            is_stall[own] = timed.true_ns[own] > _STALL * np.median(timed.true_ns[own]) * larger
        is_stall &= timed.true_ns >= _LEAST_SHARE_OF_A_STALL * timed.true_ns.sum()
        return is_stall

    @cached_property
    def pipeline(self) -> Pipeline:
        """The batches but for the stalls. The GPU's work is 0 where it is not known."""
        usual = ~self.is_stall
        return Pipeline(self.timed.host_ns[usual], np.nan_to_num(self.gpu.busy_ns[usual]), self.engine.overlaps_steps)

    @cached_property
    def outside_graphs(self) -> list[OutsideGraphs]:
        return outside_graphs(self.engine, self.timed, ~self.is_stall, self.pipeline, ~np.isnan(self.gpu.busy_ns))

    @property
    def padding_ns(self) -> int | None:
        """How long the GPU works on padding in the mean step."""
        return None if self.gpu.padding_ns is None else round(self.gpu.padding_ns.mean())

    def summary(self, watched: StepSummary) -> StepSummary:
        """Put true means in the place of the watched ones. Kinds of step that were never timed are left out."""
        timed, every = self.timed, np.ones(len(self.timed), np.bool_)
        whole = self._with_means(watched, every)
        unseen_ns = min(round(timed.true_ns[np.isnan(self.gpu.busy_ns)].sum() / len(timed)), whole.idle_ns)
        return replace(
            whole,
            is_true_time=True,
            unwatched_ns=whole.mean_ns,
            causes=ranked(Counter({THE_ENGINE: whole.idle_ns - unseen_ns, UNSEEN_KINDS: unseen_ns})),
            kinds=[
                replace(self._with_means(kind, own), share=float(own.mean()))
                for kind in watched.kinds
                if (own := timed.kind == kind.name).any()
            ],
            devices=[self._with_means(device, every) for device in watched.devices],
        )

    def idle(self, summary: StepSummary) -> Idle:
        """Describe the idle time of as many true steps as the window has."""
        causes = Counter({cause.cause: summary.count * cause.wait_ns for cause in summary.causes})
        return idle_with_causes(summary.count * summary.mean_ns, causes, [], Counter())

    def _with_means(self, watched: _Split, own: Bools) -> _Split:
        """Put the true means of some batches in the place of a split's watched ones."""
        columns = self.timed.true_ns, self.gpu.busy_ns, self.gpu.graph_ns
        true, busy, graph = (float(np.nan_to_num(column[own]).mean()) for column in columns)
        graph_ns, eager_ns, idle_ns = means_adding_up([graph, busy - graph, true - busy], round(true))
        return replace(watched, mean_ns=round(true), graph_ns=graph_ns, eager_ns=eager_ns, idle_ns=idle_ns)
