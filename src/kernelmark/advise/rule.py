"""What a rule is given, and what it returns."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.grouping import KERNEL, PATH
from kernelmark.analyse.idle import Idle
from kernelmark.analyse.parts import Part
from kernelmark.analyse.steps import StepSummary
from kernelmark.analyse.table import Stat, TableSize, TimeTable
from kernelmark.model.units import percent, time

NOTABLE = 0.1
"""The share of the time below which idling is no finding."""
WORTH_A_WORD = 0.02
"""The share of the time below which exposed communication or a launch-bound region is no finding."""

_LONGEST_LABEL = 72


@dataclass
class Finding:
    kind: str
    """The name of the rule's file, or "off_path" for a hot spot that is off the critical path."""
    text: str
    label: str | None
    """The scope or kernel that it is about."""
    stake_ns: int
    """Roughly what could be gained over the whole trace; for a hot spot, by making it twice as fast."""
    source: str | None = None
    """The line of the program that it is about."""


@dataclass
class Subject:
    """A trace, and the most costly of the parts that its report shows."""

    analysis: Analysis
    part: Part

    @cached_property
    def table(self) -> TimeTable:
        """The part by scope, or by kernel where scopes cover less than half of it."""
        table = self.analysis.table(self.part, PATH, TableSize(short=True))
        if 2 * table.unlabelled.sum_ns > table.summed.sum_ns:
            return self.analysis.table(self.part, KERNEL, TableSize(short=True))
        return table

    @property
    def steps(self) -> StepSummary | None:
        return self.analysis.step_summary

    @property
    def idle(self) -> Idle:
        """In the whole steps, if there are any."""
        return self.analysis.idle_in_steps if self.steps and self.analysis.idle_in_steps else self.analysis.idle

    @property
    def samples(self) -> int:
        """What divides a figure of `idle` to give that of one GPU in one step."""
        return sum(device.count for device in self.steps.devices) if self.steps else 1

    @property
    def watching_ns(self) -> int:
        """The part of `idle` that the program does not have when nobody watches."""
        return self.steps.watching_ns * self.samples if self.steps else 0

    def amount(self, ns: int) -> str:
        """A part of `idle`, in words."""
        share = percent(ns, self.idle.span_ns)
        return f"{time(ns / self.samples)} a step ({share})" if self.steps else f"{share} of the time ({time(ns)})"

    @property
    def mixed(self) -> bool:
        """The part's samples are steps of several kinds, whose median means little."""
        return self.part.unit == "step" and len(self.analysis.step_kinds) > 1

    def usual_ns(self, times: Stat) -> float:
        return times.sum_ns / self.part.samples if self.mixed else times.median_ns

    @property
    def where(self) -> str:
        """One sample of the part, in words."""
        if self.part.unit == "replay":
            return f"a replay of {self.part.name}" if len(self.analysis.graphs) > 1 else "a replay"
        if self.part.unit == "step":
            return "the mean step" if self.mixed else "a step"
        return "the trace"


def brief(label: str, longest: int = _LONGEST_LABEL) -> str:
    """The end of a long path tells the most."""
    steps = label.split("/")
    while len(steps) > 1 and len("/".join(steps)) > longest:
        steps.pop(0)
    return label if "/".join(steps) == label else "…/" + "/".join(steps)
