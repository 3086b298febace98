"""Makes the page of a report on one trace."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kernelmark.analyse.devices import device_titles
from kernelmark.analyse.grouping import KERNEL
from kernelmark.analyse.launches import Launches
from kernelmark.analyse.peaks import MEMORY, TF32, Peaks
from kernelmark.analyse.steps import StepSummary
from kernelmark.analyse.true_time.step import UNSEEN_KINDS
from kernelmark.model.text import counted
from kernelmark.model.units import percent, size, time
from kernelmark.render.blocks import Block, Grid, GridLine, Heading
from kernelmark.render.document import file_name
from kernelmark.render.failure import check_blocks
from kernelmark.render.html.charts import MOST_VIEWS, ChartRoof, Charts, Target, kernel_title
from kernelmark.render.html.markup import escape, expandable_table, legend, markup, note
from kernelmark.render.html.memory_plot import memory_plot
from kernelmark.render.html.overview import Figure, figures_section, findings_section, section, warnings_section
from kernelmark.render.html.page import Page, Tab
from kernelmark.render.html.run_plot import run_plot
from kernelmark.render.html.targets import Targets
from kernelmark.render.html.views import chart_views, view_parts
from kernelmark.render.report_data import ReportData
from kernelmark.render.tables.communication import communication_blocks
from kernelmark.render.tables.graphs import conditional_blocks
from kernelmark.render.tables.idle import cause_lines, idle_blocks, launch_blocks
from kernelmark.render.tables.memory import MANY_SCOPES, memory_blocks
from kernelmark.render.tables.run import PART_NAMES, part_name, parts_of_kind
from kernelmark.render.tables.serving import attention_blocks
from kernelmark.render.tables.steps import step_blocks, unseen_kinds_ns

_ROOF_TITLES = {"bfloat16": "16-bit", TF32: "TF32", "float32": "float32"}


def report_page(report: ReportData) -> str:
    checks = section(markup(check_blocks(report.check, full=True)), "failure")
    if checks and not report.gpu.events:
        return Page("report", file_name(report.name), [warnings_section(report.warnings), checks], Charts()).render()
    charts, parts = Charts(), view_parts(report) if report.gpu.sum_ns else []
    finding_targets: list[int | None] = []
    table_tabs: list[Tab] = []
    if parts:
        targets = Targets(report, parts[:MOST_VIEWS])
        charts.views = chart_views(charts, report, parts[:MOST_VIEWS])
        charts.opening, charts.roof = targets.opening(), _roof(report._analysis.peaks)
        finding_targets = [
            charts.target(target) if target else None for target in map(targets.of_finding, report.findings)
        ]
        table_tabs = _table_tabs(report, charts, targets.step_view)
    overview = [
        warnings_section(report.warnings),
        checks,
        section(_filter_note(report), "filter"),
        section(_step(report), "step"),
        findings_section([finding.text for finding in report.findings], finding_targets),
        section(markup(_run_blocks(report)), "run"),
        figures_section(_figures(report)),
        section(note(report._coverage_note) + _limits_note(report) + _views_note(len(parts))),
    ]
    plot = run_plot(report.run) if report.run and report._view.graph is None else ""
    chart_tabs = [Tab("run", "Run", plot), Tab("memory", "Memory", memory_plot(report.memory) if report.memory else "")]
    return Page("report", file_name(report.name), overview, charts, chart_tabs, table_tabs).render()


def _filter_note(report: ReportData) -> str:
    if report._view.filter is None:
        return ""
    return note(f"Only the events that match the filter {report._view.filter!r} are in the charts.")


def _limits_note(report: ReportData) -> str:
    reason = report._analysis.why_no_limits
    return note(reason) if reason else ""


def _views_note(views: int) -> str:
    return note("The charts have only the costliest graphs. --graph picks any other.") if views > MOST_VIEWS else ""


def _split_at_second_heading(blocks: list[Block]) -> tuple[list[Block], list[Block]]:
    cut = next((at for at, block in enumerate(blocks) if at and isinstance(block, Heading)), len(blocks))
    return blocks[:cut], blocks[cut:]


def _step(report: ReportData) -> str:
    """Show the step's length, its parts as a bar and as a table, and which clock those are from."""
    steps = report._opening_steps
    if steps is None:
        return ""
    (heading, *blocks), _ = _split_at_second_heading(step_blocks(report._analysis, steps, full=False))
    parts = next(block for block in blocks if isinstance(block, Grid))
    causes = [cause for cause in steps.causes if cause.cause != UNSEEN_KINDS]
    table = expandable_table(parts, cause_lines(causes, top=len(causes)))
    return markup([heading]) + _step_bar(steps) + table + markup(block for block in blocks if block is not parts)


def _step_bar(steps: StepSummary) -> str:
    unseen_ns = unseen_kinds_ns(steps)
    parts = [
        ("graphs", "graphs", steps.graph_ns),
        ("eager", "eager work", steps.eager_ns),
        ("idle", "idle", steps.idle_ns - unseen_ns),
        *([("unseen", UNSEEN_KINDS.name, unseen_ns)] if unseen_ns else []),
    ]
    bars = "".join(
        f'<i class="{colour}" style="flex:{ns}" title="{name}: {time(ns)}"></i>' for colour, name, ns in parts
    )
    return f'<div class="stack">{bars}</div>' + legend((colour, name) for colour, name, _ in parts)


def _run_blocks(report: ReportData) -> list[Block]:
    """List the parts of the run. The terminal gathers the minor ones of a kind in one line; here each has its own."""
    blocks = report._run_blocks()
    if report.run is None or not blocks or not isinstance(table := blocks[-1], Grid):
        return blocks
    parts = report.run.parts
    lines = [GridLine(part_name(part, parts), part) for kind in PART_NAMES for part in parts_of_kind(kind, parts)]
    return [*blocks[:-1], replace(table, lines=lines)]


def _figures(report: ReportData) -> list[Figure]:
    events = Figure(f"{report.gpu.events:,}", "GPU events")
    if not report.gpu.sum_ns:
        return [events]
    return [*_graph_figures(report), events, *_busy_figures(report), *_memory_figures(report)]


def _memory_figures(report: ReportData) -> list[Figure]:
    if (memory := report.memory) is None:
        return []
    share = percent(memory.peak_bytes, memory.capacity_bytes)
    return [Figure(size(memory.peak_bytes), f"peak memory, {share} of {size(memory.capacity_bytes)}")]


def _graph_figures(report: ReportData) -> list[Figure]:
    graphs = [table for table in report.tables if table.unit == "replay"]
    figures = []
    if (first := report.tables[0]).unit == "replay":
        typical = report.timeline(first)
        caption = f"typical replay of {first.name}" if len(graphs) > 1 else "typical replay"
        figures.append(Figure(time(typical.elapsed_ns if typical else first.elapsed.median_ns), caption))
    if launches := report.graphs.launches:
        of_graphs = f" of {counted(len(graphs), 'graph')}" if len(graphs) > 1 else ""
        figures.append(Figure(f"{launches:,}", ("replays" if launches > 1 else "replay") + of_graphs))
    return figures


def _busy_figures(report: ReportData) -> list[Figure]:
    # A monitor sees no idle time. In true time the step says how busy the GPU is, and the window would disagree.
    if report.monitored_launches is not None or report._analysis.has_true_time:
        return []
    titles = device_titles(report.devices) if len(report.devices) > 1 else ["GPU"]
    return [
        Figure(percent(device.busy_ns, device.span_ns), f"{title} busy, of {time(device.span_ns)}")
        for title, device in zip(titles, report.devices, strict=True)
    ]


def _roof(peaks_of_devices: list[Peaks]) -> ChartRoof | None:
    """Give the roofline its peaks. There are none if they are unknown, or if the GPUs differ."""
    peaks = peaks_of_devices[0]
    compute = {title: peaks[name] / 1e12 for name, title in _ROOF_TITLES.items() if name in peaks}
    if not (compute and MEMORY in peaks) or any(other != peaks for other in peaks_of_devices):
        return None
    return ChartRoof(peaks[MEMORY] / 1e12, compute)


def _table_tabs(report: ReportData, charts: Charts, step_view: int | None) -> list[Tab]:
    """Make the tabs beside the main table. Each scrolls, so unlike in the terminal, no list is cut short."""
    steps, communication = report._opening_steps, report.communication
    splits = _split_at_second_heading(step_blocks(report._analysis, steps, full=True))[1] if steps else []
    splits += attention_blocks(report._analysis.server_attention) if steps else []
    has_kinds = steps and (len(steps.kinds) > 1 or report._analysis.batches)
    idle = idle_blocks(report.idle, len(report.devices), top=None) if report.idle.idle_ns and not steps else []
    return [
        Tab("splits", "Kinds of step" if has_kinds else "Each GPU", markup(splits)),
        _side_by_side_tab(report, charts, step_view),
        Tab("conditionals", "Conditional nodes", markup(conditional_blocks(report._conditionals, top=None))),
        Tab(
            "communication", "Communication", markup(communication_blocks(communication, None) if communication else [])
        ),
        Tab("holders", "Who holds memory", markup(memory_blocks(report.memory, MANY_SCOPES) if report.memory else [])),
        Tab("idle", "Idle time", markup(idle)),
        Tab("launches", "Launches", _launches(report.launches)),
    ]


def _side_by_side_tab(report: ReportData, charts: Charts, step_view: int | None) -> Tab:
    """Show the rows by kind of step or by size. A row's name picks it in the charts."""

    def link(line: GridLine[Any]) -> str:
        if not line.row.path:
            return escape(line.name)
        target = charts.target(Target(step_view, label="/".join(line.row.path)))
        name = kernel_title(line.row.path[-1]) if report.by == KERNEL else line.name
        return f'<button class="link" data-target="{target}" disabled>{escape(name)}</button>'

    shape = report._view.for_data
    blocks = report._side_by_side_blocks(replace(shape, fold=shape.fold is not False), most=None)
    title = "By kind of step" if step_view is not None and len(report._analysis.step_kinds) > 1 else "By size"
    return Tab("side-by-side", title, markup(blocks, link))


def _launches(launches: Launches) -> str:
    """Show the calls that launch, and plot how many launches were waiting for the GPU."""
    if not launches.launches:
        return ""
    depths, height = [point.depth for point in launches.queue], max(launches.max_depth, 1)
    outline = "".join(f"V{height - depth}h1" for depth in depths)
    depth_text = f"{launches.mean_depth:,.1f} on average, {launches.max_depth:,} at most"
    plot = (
        f'<svg class="queue" viewBox="0 0 {max(len(depths), 1)} {height}" preserveAspectRatio="none" role="img" '
        f'aria-label="Queue depth over time"><path d="M0 {height}{outline}V{height}z"/></svg>'
    )
    return markup(launch_blocks(launches)) + note(f"Launches waiting for the GPU, over time: {depth_text}.") + plot
