"""The scope, or without scopes the kernel, that takes the most time.

It need not be slow, but it is where a faster kernel gains most: `layers.*/mlp` with 60% of a replay, say. In a graph
with branches the gain stops where another branch takes over, and off the critical path there is none.
"""

import numpy as np

from kernelmark.advise.rule import Finding, Subject, brief
from kernelmark.analyse.columns import sums
from kernelmark.analyse.grouping import KERNEL
from kernelmark.analyse.table import TimeRow, TimeTable
from kernelmark.model.fields import OP
from kernelmark.model.kernel_names import short_kernel
from kernelmark.model.trace import Ints
from kernelmark.model.units import percent, time


def check(subject: Subject) -> Finding | None:
    analysis, part, table = subject.analysis, subject.part, subject.table
    hot = _hot_kernel(table) if table.by == KERNEL else _hot_scope(table)
    if hot is None:
        return None
    name = f"The kernel {short_kernel(hot.label)}" if table.by == KERNEL else brief(hot.label)
    share = percent(hot.median_ns, table.summed.median_ns)
    text = f"{name} takes {share} of the GPU time in {subject.where} ({time(hot.median_ns)})"
    if table.by == KERNEL:
        return Finding("hot_spot", text + ".", hot.label, hot.sum_ns // 2)
    events = part.typical[analysis.grouping().within(hot.label)[part.typical]]
    text += _main_op_or_kernel(subject, events)
    plan = analysis.schedule(part)
    if plan is None or not len(events):
        return Finding("hot_spot", text + ".", hot.label, hot.sum_ns // 2)
    saved = plan.elapsed_ns - analysis.predict(part, hot.label, 2)
    if not saved:
        text += ", but it is off the critical path: making it faster would save nothing."
        return Finding("off_path", text, hot.label, 0)
    text += f". Twice as fast, it would save about {time(saved)} ({percent(saved, plan.elapsed_ns)} of the replay)."
    return Finding("hot_spot", text, hot.label, saved * part.samples)


def _hot_kernel(table: TimeTable) -> TimeRow | None:
    """By the median, which the finding quotes. Rows come by their sums, which one slow replay can turn around."""
    rows = (row for row in table.rows if row.median_ns and not row.rest)
    return max(rows, key=lambda row: row.median_ns, default=None)


def _hot_scope(table: TimeTable) -> TimeRow | None:
    """Go down the heaviest scopes for as long as a child holds much of its parent, or the parent is nearly all."""
    hot = None
    for row in table.rows:
        if hot and (row.path[:-1] != hot.path or row.rest or row.sum_ns < hot.self_ns):
            break
        if hot and row.sum_ns < (0.4 if hot.sum_ns < 0.8 * table.summed.sum_ns else 0.15) * hot.sum_ns:
            break
        hot = row
    return hot if hot and hot.median_ns and not hot.rest else None


def _main_op_or_kernel(subject: Subject, events: Ints) -> str:
    duration = np.maximum(subject.analysis.gpu.duration[events], 0)
    for grouping in map(subject.analysis.grouping, (OP, KERNEL)) if duration.any() else ():
        times = sums(grouping.key[events], duration, len(grouping.keys))
        if (most := int(times.argmax())) and times.sum() / 4 < times[most] < times.sum():
            return f", {percent(times[most], times.sum())} of that in {short_kernel(grouping.keys[most][0])}"
    return ""
