"""Makes the data of the page's timeline: a typical replay, or a typical step with what the host did in it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.columns import median
from kernelmark.analyse.host import IdleCause
from kernelmark.analyse.table import TimeTable
from kernelmark.model.arrays import Ints, concatenated
from kernelmark.model.fields import SOURCE
from kernelmark.model.kinds import RangeKind, among
from kernelmark.model.text import counted
from kernelmark.model.units import time
from kernelmark.render.html.charts import ChartCounter, Charts, ChartTimeline, kernel_title
from kernelmark.render.html.work import Work
from kernelmark.render.report_data import ReportData, TimelineEvent, TypicalSample
from kernelmark.timeline.counters import sampled_tracks

_HOST_LANE = "host"
_WAITS_LANE = "idle"
_WAITS_NOTE = f'The row "{_WAITS_LANE}" shows what the host did while the GPU waited for it.'
_MOST_COUNTER_BINS = 4000
"""About the width of the widest screen, in pixels."""


def timeline_chart(charts: Charts, report: ReportData, table: TimeTable, work: Work) -> ChartTimeline | None:
    """Make the timeline of a table's typical sample. There is none if that has no events, or too many to draw."""
    analysis, typical = report._analysis, report.timeline(table)
    if typical is None:
        return None
    part, order = report._typical_events(table)
    gpu_events = part.typical[order]
    first_start = int(analysis.gpu.start[gpu_events[0]])
    origin, end = first_start, first_start + typical.elapsed_ns
    functions, waits = [], []
    if table.unit == "step":
        # A step can begin before its first kernel and end after its last.
        steps, step = analysis.labelled.steps, int(analysis.labelled.step[gpu_events[0]])
        origin, end = min(origin, int(steps.start[step])), max(end, int(steps.end[step]))
        functions, waits = _host_functions(analysis, step, origin), _waits(analysis, step, origin)
        # A finding counts the waits of all steps, and may be about some that this one lacks.
        note = _WAITS_NOTE if waits else "In this step, no wait for the host was found."
    else:
        note = _critical_path_note(report, table, typical)

    kernels = [replace(event, start_ns=event.start_ns + first_start - origin) for event in typical.events]
    events = [*kernels, *functions, *waits]
    names = [*(kernel_title(event.name) for event in kernels), *(event.name for event in (*functions, *waits))]
    return ChartTimeline(
        title=_title(analysis, table),
        note=note,
        elapsed=end - origin,
        start=[event.start_ns for event in events],
        duration=[event.duration_ns for event in events],
        name=[charts.string(name) for name in names],
        whole_name=[charts.string(event.name) for event in events],
        label=[charts.string(event.label) for event in events],
        lane=[charts.string(event.lane) for event in events],
        critical=[int(event.critical) for event in events],
        work=work.entries_of(gpu_events),
        first_wait=len(events) - len(waits),
        counters=list(_counters(analysis, gpu_events, origin, end - origin)),
    )


def _title(analysis: Analysis, table: TimeTable) -> str:
    if table.unit == "trace":
        return "The trace"
    # Where the page's step is in true time, the one drawn here is longer, and must not pass for it.
    return "A typical watched step" if table.unit == "step" and analysis.has_true_time else f"A typical {table.unit}"


def _critical_path_note(report: ReportData, table: TimeTable, typical: TypicalSample) -> str:
    if typical.no_critical_path:
        return f"No critical path is marked: {typical.no_critical_path}." if table.unit == "replay" else ""
    path = next(path for path in report.critical_paths if path.graph == table.name)
    times = f"{time(path.running_ns)} running + {time(path.waiting_ns)} waiting = {time(path.elapsed_ns)}."
    if path.events_on_path == path.events:
        return f"The kernels form one chain, so all are on the critical path: {times}"
    return f"{path.events_on_path:,} of {counted(path.events, 'kernel')} are on the critical path: {times}"


def _counters(analysis: Analysis, events: Ints, origin: int, elapsed: int) -> Iterator[ChartCounter]:
    """Resample the hardware counters of the GPUs on which `events` ran, into equal bins of the timeline."""
    trace = analysis.labelled.trace
    devices = {trace.tracks[track].device for track in np.unique(trace.gpu.track[events]).tolist()}
    for samples in trace.counters:
        start = samples.start.astype(np.int64) - origin
        end = start + samples.duration
        in_view = (end > 0) & (start < elapsed)
        if samples.device not in devices or not (elapsed and in_view.any()):
            continue
        # Bins that are shorter than a sample would show detail that was never measured.
        sample_ns = max(median(samples.duration[in_view]), 1)
        bin_edges = np.linspace(0, elapsed, min(max(elapsed // sample_ns, 1), _MOST_COUNTER_BINS) + 1)
        sample_edges = np.stack([start[in_view], end[in_view]], axis=1).ravel()
        for metric, (title, unit, scale) in sampled_tracks(samples).items():
            # Interpolating the running total shares each sample out among the bins that it overlaps.
            amount = getattr(samples, metric)[in_view]
            total_after = np.cumsum(amount, dtype=np.int64)
            total_at_edges = np.stack([total_after - amount, total_after], axis=1).ravel()
            per_bin = np.diff(np.interp(bin_edges, sample_edges, total_at_edges))
            values = np.round(scale * per_bin / np.diff(bin_edges), 1).tolist()
            name = title if len(devices) == 1 else f"{title} {samples.device}"
            yield ChartCounter(name, unit, 100 if unit == "%" else max(*values, 1), values)


def _host_functions(analysis: Analysis, step: int, origin: int) -> list[TimelineEvent]:
    """List what stack samples found during the step. The host may be launching a later step by then."""
    trace, steps = analysis.labelled.trace, analysis.labelled.steps
    ranges = trace.ranges
    in_process = np.array([track.process == steps.process[step] for track in trace.tracks])[ranges.track]
    rows = np.flatnonzero(in_process & among(ranges.kind, (RangeKind.PYTHON, RangeKind.GC)))
    rows = rows[np.argsort(ranges.start[rows], kind="stable")]
    start = ranges.start[rows].astype(np.int64)
    begins, ends = np.maximum(start, origin), np.minimum(start + ranges.duration[rows], steps.end[step])
    in_step = begins < ends
    functions = []
    for row, begin, end in zip(rows[in_step].tolist(), begins[in_step].tolist(), ends[in_step].tolist(), strict=True):
        source = trace.field_sets[ranges.fields[row]].get(SOURCE) if ranges.fields[row] >= 0 else None
        name = IdleCause("python", trace.names[ranges.name[row]], source if isinstance(source, str) else None).text
        functions.append(TimelineEvent(begin - origin, end - begin, name, "", _HOST_LANE, critical=False))
    return functions


def _waits(analysis: Analysis, step: int, origin: int) -> list[TimelineEvent]:
    """List the waits of the step's first GPU, each named for its cause. Neighbours with one cause are joined."""
    idle, steps = analysis.idle_time, analysis.labelled.steps
    device = next((device for device in idle.devices if step in device.steps), None)
    pieces = list(idle.activity(device, step)) if device else []
    if not pieces:
        return []
    begin, length, cause = np.hstack([np.stack([piece.begin, piece.length, piece.cause]) for piece in pieces])
    order = np.argsort(begin)
    order = order[(steps.start[step] <= begin[order]) & (begin[order] < steps.end[step])]
    begin, length, cause = begin[order], length[order], cause[order]
    continues_previous = concatenated(False, (begin[1:] == (begin + length)[:-1]) & (cause[1:] == cause[:-1]))
    heads = np.flatnonzero(~continues_previous)
    joined = (begin[heads] - origin).tolist(), np.add.reduceat(length, heads).tolist(), cause[heads].tolist()
    causes = idle.causes
    return [
        TimelineEvent(start_ns, duration_ns, causes[number].text, "", _WAITS_LANE, critical=False)
        for start_ns, duration_ns, number in zip(*joined, strict=True)
    ]
