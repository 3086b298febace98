"""The page of a report on several ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kernelmark.analyse.spread import Rank
from kernelmark.model.text import counted
from kernelmark.model.units import percent, time
from kernelmark.render.html.charts import Charts, Column, View
from kernelmark.render.html.page import Figure, Page, text

if TYPE_CHECKING:
    from kernelmark.render.ranks import RanksReport

_STATES = "computing", "only in collectives", "idle"


def ranks_page(report: RanksReport) -> str:
    rows = report.rows
    charts = Charts("Across ranks", "The redder a box, the more its time differs from rank to rank.")
    spreads = [round((row.max_ns - row.min_ns) / (row.max_ns or 1), 4) for row in rows]
    slowest = [row.slowest + " (waits)" * row.collective if row.max_ns > row.min_ns else "" for row in rows]
    columns = [
        Column("median", "time", [row.median_ns for row in rows]),
        Column("min", "time", [row.min_ns for row in rows]),
        Column("max", "time", [row.max_ns for row in rows]),
        Column("spread", "share", spreads, "From min to max, as a share of max"),
        Column("longest on", "words", [charts.string(name) for name in slowest]),
    ]
    tree = charts.tree(report.by, [row.path for row in rows], [row.median_ns for row in rows], columns)
    tree.tint = [round(spread**2, 4) if spread >= 0.05 else 0 for spread in spreads]
    per = "in the whole trace" if report.unit == "trace" else f"per {report.unit}"
    charts.views = [View("", f"Each rank's mean time {per}. A box is as wide as the median rank's.", [tree])] * bool(
        rows
    )

    gpu = report.gpu
    figures = [
        Figure(f"{len(report.ranks):,}", "ranks"),
        Figure(report.straggler.name, "straggler", "worse") if report.straggler else Figure("none", "straggler"),
        Figure(
            percent(sum(rank.communication_ns for rank in report.ranks), gpu.busy_ns),
            "of busy time only in collectives",
        ),
        Figure(f"{gpu.events:,}", "GPU events"),
    ]
    title = counted(len(report.ranks), "rank")
    page = Page("report", title, [report.finding], figures, report.warnings, charts, cards=[_bars(report, per)])
    return page.render()


def _bars(report: RanksReport, per: str) -> str:
    def repeats(rank: Rank) -> int:
        return {"step": rank.steps, "replay": rank.graphs.launches}.get(report.unit, 1)

    longest = max(rank.gpu.span_ns / repeats(rank) for rank in report.ranks) or 1
    lines = []
    for rank in report.ranks:
        times = [ns / repeats(rank) for ns in (rank.computing_ns, rank.communication_ns, rank.idle_ns)]
        bars = "".join(
            f'<i class="state{index}" style="width:{100 * ns / longest:.3f}%" title="{state}: {time(ns)}"></i>'
            for index, (state, ns) in enumerate(zip(_STATES, times, strict=True))
        )
        late = ' class="worse"' if report.straggler and report.straggler.name == rank.name else ""
        lines.append(
            f'<span{late}>{text(rank.name)}</span><span class="stack">{bars}</span><span>{time(sum(times))}</span>'
        )
    legend = "".join(f'<span><i class="state{index}"></i>{state}</span>' for index, state in enumerate(_STATES))
    return f'<h2>Ranks <small>{per}</small></h2><div class="ranks">{"".join(lines)}</div><p class="legend">{legend}</p>'
