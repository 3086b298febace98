"""The page of a report on one trace."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from kernelmark.analyse.grouping import KERNEL, PATH
from kernelmark.analyse.launches import Launches
from kernelmark.analyse.table import TimeRow, TimeTable
from kernelmark.model import fields
from kernelmark.model.kernel_names import short_kernel
from kernelmark.model.text import counted, printable
from kernelmark.model.units import percent, time
from kernelmark.render import grids
from kernelmark.render.blocks import Grid, Heading
from kernelmark.render.html.charts import FOLDED, MOST_VIEWS, Charts, Column, Replay, Tree, View
from kernelmark.render.html.page import Figure, Page, file_name, markup

if TYPE_CHECKING:
    from kernelmark.render.report import Report, Timeline

_LISTED = 12
_CROWDED = 60
"""With more rows than this, a page opens on the folded ones."""


def report_page(report: Report) -> str:
    gpu = report.gpu
    figures = [Figure(f"{gpu.events:,}", "GPU events")]
    charts = Charts("Where the time went")
    note = report.coverage if report.graphs.launches else ""
    details = []
    if gpu.sum_ns:
        figures += [Figure(percent(gpu.busy_ns, gpu.span_ns), f"GPU busy, of {time(gpu.span_ns)}")]
        figures[:0] = _graph_figures(report)
        groupings = _groupings(report)
        for index in range(min(len(report.tables), MOST_VIEWS)):
            charts.views.append(_view(charts, groupings, index))
        if len(report.tables) > MOST_VIEWS:
            note += f" The charts have the {MOST_VIEWS} costliest graphs; --graph picks any other."
        details = list(_details(report))
    findings = [finding.text for finding in report.findings]
    title = file_name(report.name)
    return Page("report", title, findings, figures, report.warnings, charts, note, details=details).render()


def _graph_figures(report: Report) -> list[Figure]:
    graphs = [table for table in report.tables if table.unit == "replay"]
    figures = []
    if (first := report.tables[0]).unit != "trace":
        of = f" of {first.name}" if first.unit == "replay" and len(graphs) > 1 else ""
        figures.append(Figure(time(first.elapsed.median_ns), f"median {first.unit}{of}"))
    if report.graphs.launches:
        of = f" of {counted(len(graphs), 'graph')}" if len(graphs) > 1 else ""
        figures.append(Figure(f"{report.graphs.launches:,}", "replay" + "s" * (report.graphs.launches > 1) + of))
    return figures


def _groupings(report: Report) -> list[Report]:
    """The report that was asked for, then the same by whatever else is worth a button."""
    from kernelmark.render.report import Report

    view = report._view
    views = [view, replace(view, by=PATH)]
    if view.fold is None:
        views.append(replace(view, by=PATH, fold=True))
    views += [replace(view, by=by, fold=None) for by in (fields.CLASS, fields.OP, KERNEL) if by != view.by]
    return [report, *(Report(report._analysis, other) for other in list(dict.fromkeys(views))[1:])]


def _view(charts: Charts, groupings: list[Report], index: int) -> View:
    report = groupings[0]
    table = report.tables[index]
    trees = []
    for grouped in groupings:
        own = grouped.tables[index]
        folded = any(row.folded for row in own.rows)
        if own.rows and (folded or grouped is report or not grouped._view.fold):
            trees.append(_tree(charts, grouped, own, folded))
    if len(table.rows) > _CROWDED:
        trees.sort(key=lambda tree: tree.by != table.by or not tree.title.endswith(FOLDED))
    if table.by == PATH and 2 * table.unlabelled.sum_ns > table.summed.sum_ns:
        trees.sort(key=lambda tree: tree.by != KERNEL)  # Scopes that cover little of the time do not say where it went.
    timeline = report.timeline(table)
    return View(printable(table.name), _caption(table), trees, _replay(charts, timeline, table) if timeline else None)


def _caption(table: TimeTable) -> str:
    def mean(sum_ns: int) -> str:
        return time(sum_ns / table.samples)

    per = f"Mean of {counted(table.samples, table.unit)}" if table.samples > 1 else f"The whole {table.unit}"
    left_out = f" ({table.left_out:,} partial left out)" if table.left_out else ""
    overlap = f" – {mean(table.overlap.sum_ns)} overlap" if table.overlap.sum_ns else ""
    return (
        f"{per}{left_out}: {mean(table.summed.sum_ns)} summed{overlap} + {mean(table.gaps.sum_ns)} gaps "
        f"= {mean(table.elapsed.sum_ns)} elapsed."
    )


def _tree(charts: Charts, report: Report, table: TimeTable, folded: bool) -> Tree:
    rows = [*table.rows, *([table.unlabelled] if table.unlabelled.events else [])]
    samples = table.samples
    parents = {row.path[:-1] for row in rows} - {()}

    def mean(value: int) -> int:
        return round(value / samples)

    def when(known: object, value: float) -> float | None:
        return value if known else None

    columns = [
        Column("share", "share", [round(row.sum_ns / (table.summed.sum_ns or 1), 6) for row in rows], "Of summed time"),
        Column("median" if samples > 1 else "time", "time", [row.median_ns for row in rows]),
        Column("±", "time", [row.spread_ns for row in rows], "Half the distance between the quartiles"),
        Column(
            "self",
            "time",
            [when(row.path in parents and row.self_ns, mean(row.self_ns)) for row in rows],
            "In no inner scope",
        ),
        Column("forward", "time", [when(row.backward_ns, mean(row.sum_ns - row.backward_ns)) for row in rows]),
        Column("backward", "time", [when(row.backward_ns, mean(row.backward_ns)) for row in rows]),
        *_critical_columns(report, table, rows),
        Column("kernels", "count", [round(row.events / samples, 1) for row in rows]),
        Column("TFLOP/s", "rate", [row.flops_per_s and round(row.flops_per_s / 1e12, 4) for row in rows]),
        Column("GB/s", "rate", [row.bytes_per_s and round(row.bytes_per_s / 1e9, 4) for row in rows]),
    ]
    sizes = [mean(row.sum_ns) for row in rows]
    return charts.tree(table.by, [row.path for row in rows], sizes, columns, folded=folded)


def _critical_columns(report: Report, table: TimeTable, rows: list[TimeRow]) -> Iterator[Column]:
    if table.by != PATH or table.unit != "replay":
        return
    for path in report.critical_paths:
        # In a chain, the path is the table over again.
        if path.graph == table.name and path.events_on_path < path.events:
            known = {scope.path: scope for scope in path.scopes}
            scopes = [known.get(row.path) for row in rows]
            hint = "Time on a typical replay's critical path"
            yield Column("critical", "time", [scope.on_path_ns if scope else None for scope in scopes], hint)
            hint = "How much shorter a replay would be if this ran twice as fast"
            yield Column("2× saves", "time", [scope.saving_2x_ns if scope else None for scope in scopes], hint)


def _replay(charts: Charts, timeline: Timeline, table: TimeTable) -> Replay:
    events = timeline.events
    on_path = sum(event.critical for event in events)
    note = f"{on_path:,} of {counted(len(events), 'kernel')} are on the critical path."
    if on_path == len(events):
        note = "The kernels form one chain, so all are on the critical path."
    if timeline.no_critical_path:
        note = f"No critical path is marked: {timeline.no_critical_path}." if table.unit == "replay" else ""
    return Replay(
        "The trace" if table.unit == "trace" else f"A typical {table.unit}",
        note,
        timeline.elapsed_ns,
        [event.start_ns for event in events],
        [event.duration_ns for event in events],
        [charts.string(short_kernel(event.name)) for event in events],
        [charts.string(event.name) for event in events],
        [charts.string(event.label) for event in events],
        [charts.string(event.lane) for event in events],
        [int(event.critical) for event in events],
    )


def _details(report: Report) -> Iterator[str]:
    if report.communication:
        yield markup(grids.communication_blocks(report.communication, _LISTED))
    if report.idle.idle_ns:
        yield markup(grids.idle_blocks(report.idle, _LISTED // 2))
    if report.launches.launches:
        blocks = [block for block in grids.launch_blocks(report.launches) if isinstance(block, Heading | Grid)]
        yield markup(blocks) + _queue_chart(report.launches)


def _queue_chart(launches: Launches) -> str:
    depths, most = [point.depth for point in launches.queue], max(launches.max_depth, 1)
    steps = "".join(f"V{most - depth}h1" for depth in depths)
    return (
        f'<p class="note">Launches waiting for the GPU, over time: {launches.mean_depth:,.1f} on average, '
        f"{launches.max_depth:,} at most.</p>"
        f'<svg class="queue" viewBox="0 0 {max(len(depths), 1)} {most}" preserveAspectRatio="none" role="img" '
        f'aria-label="Queue depth over time"><path d="M0 {most}{steps}V{most}z"/></svg>'
    )
