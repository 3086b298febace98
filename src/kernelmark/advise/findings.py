"""The few things worth saying first, in plain words, ranked by the time at stake."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.columns import sums
from kernelmark.analyse.grouping import KERNEL, PATH
from kernelmark.analyse.idle import OUTSIDE
from kernelmark.analyse.outliers import slowest_sibling
from kernelmark.analyse.parts import Part
from kernelmark.analyse.table import TableSize, TimeRow, TimeTable
from kernelmark.model.fields import OP
from kernelmark.model.kernel_names import short_kernel
from kernelmark.model.text import counted
from kernelmark.model.units import count, percent, time

WORTH_A_WORD = 0.02
"""The share of the time below which exposed communication or a launch-bound region is no finding."""

_MOST = 4
_LONGEST_LABEL = 72
_NOTABLE = 0.1
"""The share of the time below which idling is no finding."""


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
    # A layer that is slower than its twins is likely a fault, whereas some scope has to be the hot spot.
    return sorted(found, key=lambda finding: (finding.kind != "outlier", -finding.stake_ns))[:_MOST]


def _brief(label: str) -> str:
    """The end of a long path tells the most."""
    steps = label.split("/")
    while len(steps) > 1 and len("/".join(steps)) > _LONGEST_LABEL:
        steps.pop(0)
    return label if "/".join(steps) == label else "…/" + "/".join(steps)


def _hot_kernel(table: TimeTable) -> TimeRow | None:
    """By the median, which the finding quotes. Rows come by their sums, which one slow replay can turn around."""
    rows = (row for row in table.rows if row.median_ns and not row.rest)
    return max(rows, key=lambda row: row.median_ns, default=None)


def _hot_row(table: TimeTable) -> TimeRow | None:
    """Go down the heaviest scopes for as long as a child holds much of its parent, or the parent is nearly all."""
    hot = None
    for row in table.rows:
        if hot and (row.path[:-1] != hot.path or row.rest or row.sum_ns < hot.self_ns):
            break
        if hot and row.sum_ns < (0.4 if hot.sum_ns < 0.8 * table.summed.sum_ns else 0.15) * hot.sum_ns:
            break
        hot = row
    return hot if hot and hot.median_ns and not hot.rest else None


def _in_part(analysis: Analysis, part: Part, where: str) -> Iterator[Finding]:
    table = analysis.table(part, PATH, TableSize(short=True))
    if 2 * table.unlabelled.sum_ns > table.summed.sum_ns:
        table = analysis.table(part, KERNEL, TableSize(short=True))
    elif odd := slowest_sibling(analysis.table(part, PATH, TableSize())):
        text = (
            f"{_brief(odd.label)} takes {time(odd.median_ns)}, {odd.median_ns / odd.usual_ns:.1f} times as long "
            f"as its {odd.siblings:,} numbered siblings ({time(odd.usual_ns)} each)."
        )
        yield Finding("outlier", text, odd.label, odd.excess_ns * part.samples)
    if hot := _hot_kernel(table) if table.by == KERNEL else _hot_row(table):
        yield _hot_spot(analysis, part, table, hot, where)
    yield from _unevenness(part, table, where)


def _hot_spot(analysis: Analysis, part: Part, table: TimeTable, hot: TimeRow, where: str) -> Finding:
    name = f"The kernel {short_kernel(hot.label)}" if table.by == KERNEL else _brief(hot.label)
    text = f"{name} takes {percent(hot.median_ns, table.summed.median_ns)} of the GPU time in {where}"
    text += f" ({time(hot.median_ns)})"
    if table.by == KERNEL:
        return Finding("hot_spot", text + ".", hot.label, hot.sum_ns // 2)
    inside = analysis.grouping().within(hot.label)
    events = part.typical[inside[part.typical]]
    duration = np.maximum(analysis.gpu.duration[events], 0)
    for grouping in map(analysis.grouping, (OP, KERNEL)) if duration.any() else ():
        times = sums(grouping.key[events], duration, len(grouping.keys))
        if (most := int(times.argmax())) and times.sum() / 4 < times[most] < times.sum():
            text += f", {percent(times[most], times.sum())} of that in {short_kernel(grouping.keys[most][0])}"
            break
    plan = analysis.schedule(part)
    if plan is None or not len(events):
        return Finding("hot_spot", text + ".", hot.label, hot.sum_ns // 2)
    saved = plan.elapsed_ns - analysis.predict(part, hot.label, 2)
    if not saved:
        text += ", but it is off the critical path: making it faster would save nothing."
        return Finding("off_path", text, hot.label, 0)
    text += f". Twice as fast, it would save about {time(saved)} ({percent(saved, plan.elapsed_ns)} of the replay)."
    return Finding("hot_spot", text, hot.label, saved * part.samples)


def _unevenness(part: Part, table: TimeTable, where: str) -> Iterator[Finding]:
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
        text = f"The GPU idles {percent(lost, idle.span_ns)} of the time ({time(lost)}) "
        if not len(analysis.labelled.trace.calls):
            text += "between replays or kernels. The trace lacks their launches, so it cannot tell why."
        else:
            text += "with its next work launched but not begun: latency, or a wait for an event or another process."
        yield Finding("between_launches", text, None, lost)
    if idle.launch_bound and (region := idle.launch_bound[0]).wait_ns > WORTH_A_WORD * idle.span_ns:
        text = (
            f"{_brief(region.label)} is launch-bound: its {counted(region.events, 'eager kernel')} run for "
            f"{time(region.sum_ns)} and wait {time(region.wait_ns)} for their launches. "
            "A CUDA graph could remove that wait."
        )
        yield Finding("launch_bound", text, region.label, region.wait_ns)


def _communication(analysis: Analysis) -> Iterator[Finding]:
    talk = analysis.communication(folded=True)
    if talk and talk.exposed_ns > WORTH_A_WORD * analysis.totals.span_ns:
        worst = talk.collectives[0]
        text = (
            f"{percent(talk.exposed_ns, talk.busy_ns)} of communication is exposed: {time(talk.exposed_ns)}, or "
            f"{percent(talk.exposed_ns, analysis.totals.span_ns)} of the trace, with no computation beside it."
        )
        if len(talk.collectives) > 1:
            text += f" The largest part is {_brief(worst.label) or worst.name} ({time(worst.exposed_ns)})."
        yield Finding("communication", text, worst.label or None, talk.exposed_ns)
