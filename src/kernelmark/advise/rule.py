"""What a rule is given, and what it returns."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.grouping import KERNEL, PATH
from kernelmark.analyse.parts import Part
from kernelmark.analyse.table import TableSize, TimeTable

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
    def where(self) -> str:
        """One sample of the part, in words."""
        if self.part.unit == "replay":
            return f"a replay of {self.part.name}" if len(self.analysis.graphs) > 1 else "a replay"
        return "a step" if self.part.unit == "step" else "the trace"


def brief(label: str) -> str:
    """The end of a long path tells the most."""
    steps = label.split("/")
    while len(steps) > 1 and len("/".join(steps)) > _LONGEST_LABEL:
        steps.pop(0)
    return label if "/".join(steps) == label else "…/" + "/".join(steps)
