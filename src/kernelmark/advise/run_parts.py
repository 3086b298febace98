"""What the rules on the whole run share: picking a part of its wall time that is large, and wording it."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from kernelmark.advise.finding import Finding
from kernelmark.model.run import PartKind, Run, RunPart
from kernelmark.model.units import long_time, percent

_LARGE = 0.05
"""The share of the loop's time from which a part of the run is a finding. Most runs spend a little on each."""
_NOT_THE_LOOP = "startup", "warm_up", "shutdown", "profiling"


@dataclass
class LargePart:
    """All parts of one kind."""

    wall_ns: int
    loop_ns: int
    """The time from the first warm step to the last, without what profiling added."""
    count: int | None
    source: str | None
    """The line with the most time."""
    has_other_sources: bool

    @property
    def amount(self) -> str:
        return f"{long_time(self.wall_ns)} ({percent(self.wall_ns, self.loop_ns)} of the loop's time)"

    @property
    def place(self) -> str:
        """Words to follow `amount`, which are empty if no line is known."""
        if self.source is None:
            return ""
        return f", {'longest ' if self.has_other_sources else ''}at {os.path.basename(self.source)}"

    def finding(self, kind: str, text: str) -> Finding:
        return Finding(kind, text, None, self.wall_ns, self.source, is_about_run=True)


def large_part(
    run: Run | None, kind: PartKind, time_of: Callable[[RunPart], int] = attrgetter("wall_ns")
) -> LargePart | None:
    """Sum the parts of one kind, if they are large. `time_of` gives the time of each that counts."""
    if run is None or not run.steps:
        return None
    parts = sorted((part for part in run.parts if part.kind == kind and time_of(part) > 0), key=time_of, reverse=True)
    wall_ns = sum(map(time_of, parts))
    loop_ns = max(sum(map(_time_in_the_loop, run.parts)), wall_ns)
    if wall_ns <= _LARGE * loop_ns:
        return None
    count = sum(part.count or 0 for part in parts) if all(part.count for part in parts) else None
    source = next((part.source for part in parts if part.source), None)
    return LargePart(wall_ns, loop_ns, count, source, any(part.source != source for part in parts))


def _time_in_the_loop(part: RunPart) -> int:
    """Find how much of a part counts as the loop's time. A slow start must not make the loop's costs look small."""
    if part.kind == "compilation":
        return part.mid_run_ns
    return 0 if part.kind in _NOT_THE_LOOP else part.wall_ns
