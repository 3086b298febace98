"""The few things worth saying first, in plain words, ranked by the time at stake."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.grouping import KERNEL, PATH
from kernelmark.analyse.idle import OUTSIDE
from kernelmark.analyse.outliers import slowest_sibling
from kernelmark.analyse.parts import Part
from kernelmark.analyse.table import Row, Shape, Table
from kernelmark.model.text import counted
from kernelmark.present.names import short_kernel
from kernelmark.present.units import count, percent, time

_MOST = 4
_NOTABLE = 0.1
"""The share of the time below which idling or communication is no finding."""


@dataclass
class Finding:
    kind: str
    """hot_spot, outlier, off_path, gaps, unsteady, host_wait, between_launches, launch_bound or communication."""
    text: str
    label: str | None
    """The scope or kernel that it is about."""
    stake_ns: int
    """Roughly what could be gained over the whole trace; for a hot spot, by making it twice as fast."""


def findings(analysis: Analysis, parts: list[Part]) -> list[Finding]:
    """`parts` are the ones on show. The most costly of them is searched for hot spots."""
    if not analysis.totals.sum_ns:
        return []
    main = max(parts, key=lambda part: int(part.timing.summed.sum()))
    where = {"replay": f"a replay of {main.name}" if len(analysis.graphs) > 1 else "a replay", "step": "a step"}
    found = [
        *_in_part(analysis, main, where.get(main.unit, "the trace")),
        *_idling(analysis),
        *_communication(analysis),
    ]
    return sorted(found, key=lambda finding: -finding.stake_ns)[:_MOST]


def _hot_row(table: Table) -> Row | None:
    """Go down from the heaviest outermost scope for as long as one child holds much of its parent."""
    hot = None
    for row in table.rows:
        if hot and (row.path[:-1] != hot.path or row.sum_ns < 0.4 * hot.sum_ns):
            break
        hot = row
    return hot


def _in_part(analysis: Analysis, part: Part, where: str) -> Iterator[Finding]:
    shape = Shape(short=True)
    table = analysis.table(part, PATH, shape)
    if 2 * table.unlabelled.sum_ns > table.summed.sum_ns:
        table = analysis.table(part, KERNEL, shape)
    elif any(row.folded for row in table.rows) and (odd := slowest_sibling(analysis.table(part, PATH, Shape()))):
        text = (
            f"{odd.label} takes {time(odd.median_ns)}, {odd.median_ns / odd.usual_ns:.1f} times as long as its "
            f"counterpart in the other layers ({time(odd.usual_ns)})."
        )
        # An oddity is more likely to be a fault than a hot spot is, and so more likely to be mended.
        yield Finding("outlier", text, odd.label, odd.excess_ns * part.samples)

    hot = _hot_row(table)
    if hot and not hot.rest and hot.sum_ns:
        name = f"The kernel {short_kernel(hot.label)}" if table.by == KERNEL else hot.label
        text = f"{name} takes {percent(hot.sum_ns, table.summed.sum_ns)} of the GPU time in {where}"
        text += f" ({time(hot.median_ns)})."
        kind, stake = "hot_spot", hot.sum_ns // 2
        path = (
            analysis.critical_path(part, Shape(fold=any(row.folded for row in table.rows)))
            if part.unit == "replay"
            else None
        )
        scope = next((each for each in path.scopes if each.path == hot.path), None) if path else None
        if path and scope and scope.saving_2x_ns is not None and table.by == PATH:
            stake = scope.saving_2x_ns * part.samples
            text += f" Twice as fast, it would save about {time(scope.saving_2x_ns)}"
            text += f" ({percent(scope.saving_2x_ns, path.elapsed_ns)})."
            if not scope.on_path_ns:
                kind, text = (
                    "off_path",
                    text.partition(" Twice as fast")[0]
                    + " It is off the critical path: making it faster would save nothing.",
                )
        yield Finding(kind, text, hot.label, stake)

    elapsed = table.elapsed
    if part.unit == "replay" and table.gaps.median_ns > _NOTABLE * elapsed.median_ns:
        kernels = table.events / table.samples
        text = (
            f"Gaps between kernels are {percent(table.gaps.median_ns, elapsed.median_ns)} of {where} "
            f"({time(table.gaps.median_ns)} around {count(kernels)} kernels). Fewer, larger kernels would close them; "
            "profiling widens them."
        )
        yield Finding("gaps", text, None, table.gaps.median_ns * part.samples)
    if part.samples > 2 and elapsed.max_ns > 1.5 * elapsed.median_ns > 0:
        excess = elapsed.sum_ns - part.samples * elapsed.median_ns
        if excess > _NOTABLE * elapsed.sum_ns:
            text = (
                f"The slowest {part.unit} took {time(elapsed.max_ns)} and the median one {time(elapsed.median_ns)}: "
                "trust medians over means and shares."
            )
            yield Finding("unsteady", text, None, excess)


def _idling(analysis: Analysis) -> Iterator[Finding]:
    idle = analysis.idle
    if idle.waiting_for_host_ns > _NOTABLE * idle.span_ns:
        first, waited = idle.host[0], idle.waiting_for_host_ns
        doing = "outside any op or range" if first.name == OUTSIDE else f"in {first.name}"
        text = (
            f"The GPU waits for the host {percent(waited, idle.span_ns)} of the time ({time(waited)}); "
            f"for {percent(first.wait_ns, waited)} of that the host is {doing}."
        )
        if first.name.endswith("GraphLaunch") or "GraphLaunch_" in first.name:
            text += " Profiling slows graph launches, so this may not happen unobserved."
        yield Finding("host_wait", text, None, waited)
    if idle.between_launches_ns > _NOTABLE * idle.span_ns:
        lost = idle.between_launches_ns
        text = f"The GPU idles {percent(lost, idle.span_ns)} of the time ({time(lost)}) between launches."
        yield Finding("between_launches", text, None, lost)
    if idle.launch_bound and (region := idle.launch_bound[0]).wait_ns > _NOTABLE / 5 * idle.span_ns:
        text = (
            f"{region.label} is launch-bound: its {counted(region.events, 'eager kernel')} run for "
            f"{time(region.sum_ns)} and wait {time(region.wait_ns)} for their launches. "
            "A CUDA graph could remove that wait."
        )
        yield Finding("launch_bound", text, region.label, region.wait_ns)


def _communication(analysis: Analysis) -> Iterator[Finding]:
    talk = analysis.communication(folded=True)
    if talk and talk.exposed_ns > _NOTABLE / 5 * analysis.totals.span_ns:
        worst = talk.collectives[0]
        text = (
            f"{percent(talk.exposed_ns, talk.busy_ns)} of communication is exposed: {time(talk.exposed_ns)}, or "
            f"{percent(talk.exposed_ns, analysis.totals.span_ns)} of the trace, with no computation beside it."
        )
        if len(talk.collectives) > 1:
            text += f" The largest part is {worst.label or worst.name} ({time(worst.exposed_ns)})."
        yield Finding("communication", text, worst.label or None, talk.exposed_ns)
