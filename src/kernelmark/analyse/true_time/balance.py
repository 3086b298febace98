"""Makes the parts of a played step add up to its true length."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from kernelmark.analyse.host import IdleCause
from kernelmark.analyse.true_time.groups import KERNEL_SLOWDOWN

UNEXPLAINED = IdleCause("missing", "time that the window does not explain")

_INFLATED_BY_PROFILERS = ("gaps", "queued"), ("launch",)
"""Kinds of cause, in the order in which they give way."""


@dataclass
class Split:
    """The mean step of one kind on one GPU."""

    graph_ns: float = 0
    eager_ns: float = 0
    causes: defaultdict[IdleCause, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def idle_ns(self) -> float:
        return sum(self.causes.values())

    @property
    def total_ns(self) -> float:
        return self.graph_ns + self.eager_ns + self.idle_ns

    @classmethod
    def weighted_sum(cls, splits: Iterable[tuple[float, Split]]) -> Split:
        total = cls()
        for weight, split in splits:
            total.graph_ns += weight * split.graph_ns
            total.eager_ns += weight * split.eager_ns
            for cause, wait_ns in split.causes.items():
                total.causes[cause] += weight * wait_ns
        return total


def balance(split: Split, true_ns: float, unplaced: Mapping[IdleCause, float]) -> None:
    """Change a split so that it adds up to `true_ns`. `unplaced` is host work of the run that the window lacks."""
    if true_ns >= split.total_ns:
        _lengthen(split, true_ns - split.total_ns, unplaced)
    else:
        _shorten(split, true_ns)


def _lengthen(split: Split, missing_ns: float, unplaced: Mapping[IdleCause, float]) -> None:
    """Add time to a split: as much of the unplaced work as the GPU's queue does not hide, and then unexplained time."""
    unplaced_ns = sum(unplaced.values())
    exposed_ns = min(missing_ns, unplaced_ns)
    for cause, work_ns in unplaced.items():
        split.causes[cause] += exposed_ns * work_ns / unplaced_ns
    split.causes[UNEXPLAINED] += missing_ns - exposed_ns


def _shorten(split: Split, true_ns: float) -> None:
    """Take time off a split. The host's lines are true already, so what was timed under the profiler gives way
    first."""
    for kinds in _INFLATED_BY_PROFILERS:
        causes = [cause for cause in split.causes if cause.kind in kinds]
        kept = _kept(sum(split.causes[cause] for cause in causes), split.total_ns - true_ns)
        for cause in causes:
            split.causes[cause] *= kept

    kept = max(_kept(split.graph_ns + split.eager_ns, split.total_ns - true_ns), 1 / (1 + KERNEL_SLOWDOWN))
    split.graph_ns, split.eager_ns = kept * split.graph_ns, kept * split.eager_ns
    kept = _kept(split.idle_ns, split.total_ns - true_ns)
    for cause in split.causes:
        split.causes[cause] *= kept
    # This kind's steps did more work in the window than in the run.
    kept = _kept(split.graph_ns + split.eager_ns, split.total_ns - true_ns)
    split.graph_ns, split.eager_ns = kept * split.graph_ns, kept * split.eager_ns


def _kept(part_ns: float, excess_ns: float) -> float:
    """Compute the share of a part that is left once an excess has been taken from it."""
    return min(max(1 - excess_ns / part_ns, 0), 1) if part_ns > 0 else 1
