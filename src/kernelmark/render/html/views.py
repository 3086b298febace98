"""Makes the views of a report's page: one for the step and one for each graph, each in several groupings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernelmark.analyse.grouping import KERNEL, PATH
from kernelmark.analyse.parts import Part
from kernelmark.analyse.table import TimeRow, TimeTable
from kernelmark.model import fields
from kernelmark.model.text import counted, printable
from kernelmark.model.units import time
from kernelmark.render.columns import TIME, Column
from kernelmark.render.html.charts import Charts, ChartTree, ChartView
from kernelmark.render.html.timeline import timeline_chart
from kernelmark.render.html.work import Work
from kernelmark.render.report_data import ReportData
from kernelmark.render.tables.scope_columns import scope_columns
from kernelmark.render.tables.scopes import scale_of

_FOLDED = ", folded"
_CROWDED = 60
"""With more rows than this, which is about three screens of the table, a view opens on the folded ones."""


def view_parts(report: ReportData) -> list[Part]:
    """List what could get a view: all that the report has a table for, and the step."""
    analysis = report._analysis
    parts = [analysis.graph(table.name) if table.unit == "replay" else analysis.overall for table in report.tables]
    # A graph that is all of the step needs no second table, but only the step's timeline has the waits.
    if report._opening_steps and analysis.overall not in parts:
        parts.insert(0, analysis.overall)
    return parts


def chart_views(charts: Charts, report: ReportData, parts: Sequence[Part]) -> list[ChartView]:
    groupings = _groupings(report)
    return [_view(charts, groupings, part) for part in parts]


def _groupings(report: ReportData) -> list[ReportData]:
    """List the report that was asked for, and then the same in each other grouping that gets a button."""
    asked = report._view
    choices = [(PATH, asked.fold), (PATH, not asked.fold), (fields.CLASS, None), (fields.OP, None), (KERNEL, None)]
    others = [
        ReportData(report._analysis, replace(asked, by=by, fold=fold))
        for by, fold in choices
        if by != asked.by or (by == PATH and fold != asked.fold)
    ]
    # A filter also matches the names of a grouping, but every button must show the same events.
    for other in others:
        other._wanted = report._wanted
    return [report, *others]


def _view(charts: Charts, groupings: list[ReportData], part: Part) -> ChartView:
    report = groupings[0]
    table = report._table(part)
    work = Work(report._analysis, part, (grouping.by for grouping in groupings), report._wanted)
    # Where no layers repeat, folding changes nothing, and gets no button.
    trees: dict[tuple[str, bool], ChartTree] = {}
    for grouping in groupings:
        grouped = table if grouping is report else grouping._table(part)
        is_folded = any(row.folded for row in grouped.rows)
        if grouped.rows and (grouped.by, is_folded) not in trees:
            tree = trees[grouped.by, is_folded] = _tree(charts, grouping, grouped, work)
            tree.title += _FOLDED if is_folded else ""
    first = _opening_grouping(report, table)
    return ChartView(
        title="the whole step" if table.unit == "step" else printable(table.name),
        caption=_caption(report, table),
        trees=[trees[key] for key in sorted(trees, key=lambda key: key != first)],
        timeline=timeline_chart(charts, report, table, work),
        work=work.chart(charts),
    )


def _opening_grouping(report: ReportData, table: TimeTable) -> tuple[str, bool] | None:
    """Choose a grouping, and whether it is folded, that says more than the one asked for. None keeps that one."""
    if table.by == PATH and 2 * table.unlabelled.sum_ns > table.summed.sum_ns:
        return KERNEL, False  # Scopes that cover under half of the time do not say where it went.
    if len(table.rows) > _CROWDED and report._view.fold is None:
        return table.by, True
    return None


def _caption(report: ReportData, table: TimeTable) -> str:
    """Say what the icicle chart shows, and how its summed time adds up to the replay or the step."""

    def mean(sum_ns: int) -> str:
        return time(sum_ns / table.samples)

    def less(overlap_ns: int) -> str:
        return f" – {mean(overlap_ns)} overlap" if overlap_ns else ""

    samples = f"Mean of {counted(table.samples, table.unit)}" if table.samples > 1 else f"The whole {table.unit}"
    left_out = f" ({table.left_out:,} partial left out)" if table.left_out else ""
    summed = f"{samples}{left_out}: {mean(table.summed.sum_ns)} summed"
    if table.unit != "step":
        gaps, elapsed = mean(table.gaps.sum_ns), mean(table.elapsed.sum_ns)
        return f"{summed}{less(table.overlap.sum_ns)} + {gaps} gaps = {elapsed} elapsed."
    if step := report._step_totals:
        return (
            f"{summed}{less(step.overlap.sum_ns)} + {mean(step.idle.sum_ns)} idle = {mean(step.total.sum_ns)} a step."
        )
    return f"{summed}."


def _tree(charts: Charts, report: ReportData, table: TimeTable, work: Work) -> ChartTree:
    rows = [*table.rows, table.unlabelled] if table.unlabelled.events else table.rows
    paths = [row.path for row in rows]
    critical_paths = report.critical_paths if table.by == PATH and table.unit == "replay" else []
    # In a chain every kernel is on the critical path, and its columns would repeat the others.
    branched = (path for path in critical_paths if path.graph == table.name and path.events_on_path < path.events)
    columns = scope_columns(table, rows, scale_of(table).time, next(branched, None), mixed=report._is_mixed(table))
    tree = charts.tree(table.by, rows, paths, [round(row.sum_ns / table.samples) for row in rows], columns)
    tree.row_of_work = work.rows_in(table.by, report._view.for_data, paths)
    if table.samples > 1:
        # The table has one of these. The details name both, since a finding may quote the median, and the kernels'
        # times add up to the mean.
        averages: list[Column[TimeRow]] = [
            Column("median", lambda row: row.median_ns, TIME),
            Column("mean", lambda row: row.sum_ns / table.samples, TIME),
        ]
        in_table = {column.title for column in tree.columns}
        tree.detail_columns = charts.columns([column for column in averages if column.title not in in_table], rows)
    return tree
