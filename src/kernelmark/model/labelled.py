"""A trace joined with its labels: the input of every analysis and every writer."""

from __future__ import annotations

from dataclasses import dataclass, field

from kernelmark.model.arrays import Ints
from kernelmark.model.attribution import Attribution, Label, Match, Replays, Verdict
from kernelmark.model.kinds import CallKind
from kernelmark.model.trace import Trace

__all__ = ["Attribution", "Label", "Labelled", "Match", "Replays", "Verdict"]


@dataclass
class Labelled:
    trace: Trace
    attribution: Attribution
    replay: Ints
    """Per GPU event, the row in `replays`; -1 for eager work."""
    replays: Replays
    warnings: list[str] = field(default_factory=list)
    """The trace's warnings, then the matcher's."""

    @property
    def shows_only_a_capture(self) -> bool:
        return not len(self.replays) and bool((self.trace.calls.kind == CallKind.BEGIN_CAPTURE).any())
