"""The few things worth saying first, ranked by the time at stake."""

from __future__ import annotations

from kernelmark.advise.rule import Finding, Subject
from kernelmark.advise.rules import (
    between_launches,
    communication,
    gaps,
    host_wait,
    hot_spot,
    launch_bound,
    outlier,
    straggler,
    synchronisation,
    unsteady,
)
from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.parts import Part

RULES = (
    outlier,
    hot_spot,
    gaps,
    unsteady,
    host_wait,
    synchronisation,
    between_launches,
    launch_bound,
    communication,
    straggler,
)

_MOST = 5


def findings(analysis: Analysis, parts: list[Part]) -> list[Finding]:
    """`parts` are the ones on show."""
    if not analysis.totals.sum_ns:
        return []
    subject = Subject(analysis, max(parts, key=lambda part: int(part.timing.summed.sum())))
    found: list[Finding] = [finding for rule in RULES if (finding := rule.check(subject))]
    # A layer that is slower than its twins is likely a fault, whereas some scope has to be the hot spot.
    return sorted(found, key=lambda finding: (finding.kind != "outlier", -finding.stake_ns))[:_MOST]
