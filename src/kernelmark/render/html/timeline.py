"""The data of the page's timeline: a typical replay, or a typical step with what the host did in its waits."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.grouping import KERNEL, PATH
from kernelmark.analyse.table import TimeTable
from kernelmark.model.kernel_names import short_kernel
from kernelmark.model.text import counted
from kernelmark.model.units import time
from kernelmark.render.html.charts import Charts, ChartTimeline
from kernelmark.render.report_data import ReportData, TimelineEvent, TypicalRun
from kernelmark.render.tables.outline import no_value

_HOST_LANE = "host"


def timeline_chart(
    charts: Charts, report: ReportData, table: TimeTable, groupings: Iterable[str]
) -> ChartTimeline | None:
    """`groupings` are those in which a row can be picked."""
    analysis, run = report._analysis, report.timeline(table)
    if run is None:
        return None
    part, order = report._typical_events(table)
    positions, elapsed, shift, waits = part.typical[order], run.elapsed_ns, 0, []
    note = _path_note(report, table, run)
    if table.unit == "step":
        step, first = int(analysis.labelled.step[positions[0]]), int(analysis.gpu.start[positions[0]])
        begin = min(first, int(analysis.labelled.steps.start[step]))
        shift, waits = first - begin, _waits(analysis, step, begin)
        elapsed = max(shift + elapsed, int(analysis.labelled.steps.end[step]) - begin)
        note = "The host's row shows what it was doing while the GPU waited for it." if waits else ""
    events, rows = [*run.events, *waits], {}
    for by in dict.fromkeys(by for by in groupings if by not in (PATH, KERNEL)):
        grouping = analysis.grouping(by)
        names = ("/".join(grouping.keys[key]) or no_value(by) for key in grouping.key[positions].tolist())
        rows[by] = [charts.string(name) for name in names]
    return ChartTimeline(
        "The trace" if table.unit == "trace" else f"A typical {table.unit}",
        note,
        elapsed,
        [event.start_ns + shift for event in run.events] + [wait.start_ns for wait in waits],
        [event.duration_ns for event in events],
        [charts.string(short_kernel(event.name)) for event in run.events] + [charts.string(w.name) for w in waits],
        [charts.string(event.name) for event in events],
        [charts.string(event.label) for event in events],
        [charts.string(event.lane) for event in events],
        [int(event.critical) for event in events],
        len(run.events),
        rows,
    )


def _path_note(report: ReportData, table: TimeTable, run: TypicalRun) -> str:
    if run.no_critical_path:
        return f"No critical path is marked: {run.no_critical_path}." if table.unit == "replay" else ""
    path = next(path for path in report.critical_paths if path.graph == table.name)
    times = f"{time(path.running_ns)} running + {time(path.waiting_ns)} waiting = {time(path.elapsed_ns)}."
    if path.events_on_path == path.events:
        return f"The kernels form one chain, so all are on the critical path: {times}"
    return f"{path.events_on_path:,} of {counted(path.events, 'kernel')} are on the critical path: {times}"


def _waits(analysis: Analysis, step: int, origin: int) -> list[TimelineEvent]:
    """Those of the step's first GPU, with stretches that follow each other for one cause joined."""
    found, steps = analysis.idle_time, analysis.labelled.steps
    device = next((device for device in found.devices if step in device.steps), None)
    pieces = list(found.activity(device, step)) if device else []
    if not pieces:
        return []
    begin, length, cause = np.hstack([np.stack([piece.begin, piece.length, piece.cause]) for piece in pieces])
    order = np.argsort(begin)
    order = order[(steps.start[step] <= begin[order]) & (begin[order] < steps.end[step])]
    begin, length, cause = begin[order], length[order], cause[order]
    goes_on = np.append(False, (begin[1:] == (begin + length)[:-1]) & (cause[1:] == cause[:-1]))
    heads = np.flatnonzero(~goes_on)
    columns = (begin[heads] - origin).tolist(), np.add.reduceat(length, heads).tolist(), cause[heads].tolist()
    causes = found.causes
    return [
        TimelineEvent(at, ns, causes[why].text, "", _HOST_LANE, False) for at, ns, why in zip(*columns, strict=True)
    ]
