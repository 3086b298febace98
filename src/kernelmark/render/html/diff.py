"""The page of a comparison."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kernelmark.analyse.compare import Change, Comparison
from kernelmark.model.kernel_names import short_kernel
from kernelmark.model.text import counted, printable
from kernelmark.model.units import Scale, count, time
from kernelmark.render import blocks
from kernelmark.render.html.charts import MOST_VIEWS, Charts, Column, View
from kernelmark.render.html.page import Figure, Page, file_name, markup

if TYPE_CHECKING:
    from kernelmark.render.diff import Diff

_TONES = {"slower": "worse", "added": "worse", "faster": "better", "removed": "better", "same": ""}
_LISTED = 50
_FULL_TINT_PERCENT = 50


def diff_page(diff: Diff) -> str:
    names = file_name(diff.before), file_name(diff.after)
    title = " → ".join(names if names[0] != names[1] else (diff.before, diff.after))
    ranked = sorted(diff.comparisons, key=lambda each: -abs(each.summed.change_ns) * each.after.samples)
    charts = Charts("What changed", "Red is slower or new, blue is faster or gone, and grey is within the noise.")
    charts.views = [_view(charts, each, diff.by) for each in ranked[:MOST_VIEWS]]
    page = Page("comparison", title, diff.findings, _figures(ranked), diff.warnings, charts)
    if len(ranked) > MOST_VIEWS:
        page.note = f"The charts have the {MOST_VIEWS} graphs that changed most, of {len(ranked):,}."
    if diff.fail_above is not None:
        limit = f"by more than {diff.fail_above:g}%, beyond the noise."
        page.verdict = Figure("Passed.", f"No label grew {limit}", "better")
        if grown := [each.text for each in diff.regressions]:
            page.verdict = Figure("Failed.", f"{counted(len(grown), 'label')} grew {limit}", "worse")
            page.cards.append(
                markup([blocks.Heading("Regressions"), blocks.Numbered(grown[:_LISTED]), *_more(len(grown))])
            )
    return page.render()


def _figures(ranked: list[Comparison]) -> list[Figure]:
    if not ranked:
        return []
    main = ranked[0]
    per = f"per {main.after.unit}" + f" of {main.after.name}" * (len(ranked) > 1 and main.after.unit == "replay")
    figures = []
    for what, change in ("summed", main.summed), ("elapsed", main.elapsed):
        growth = f"{change.change_percent:+.1f}%" if change.change_percent is not None else change.verdict
        noise = ", within noise" * (change.verdict == "same")
        figures += [
            Figure(f"{time(change.before_ns)} → {time(change.after_ns)}", f"{what} time {per}"),
            Figure(growth, f"change in {what} time{noise}", _TONES[change.verdict]),
        ]
    return figures


def _view(charts: Charts, comparison: Comparison, by: str) -> View:
    rest = comparison.unlabelled
    rows = [*comparison.rows, *([rest] if rest.before_events or rest.after_events else [])]
    both = [bool(row.before_events and row.after_events) for row in rows]
    verdicts = [None if row.verdict == "same" else charts.string(row.verdict) for row in rows]
    columns = [
        Column("change", "change", [row.change_ns for row in rows]),
        Column("%", "growth", [None if row.change_percent is None else row.change_percent / 100 for row in rows]),
        Column("before", "time", [row.before_ns if row.before_events else None for row in rows]),
        Column("after", "time", [row.after_ns if row.after_events else None for row in rows]),
        Column("noise", "time", [row.noise_ns if known else None for row, known in zip(rows, both, strict=True)]),
        Column("verdict", "words", verdicts),
    ]
    tree = charts.tree(by, [row.path for row in rows], [max(row.before_ns, row.after_ns) for row in rows], columns)
    tree.tint = [_tint(row) for row in rows]
    before, after = comparison.before, comparison.after
    caption = (
        f"Medians of {counted(before.samples, before.unit)} before and {counted(after.samples, after.unit)} after. "
        "A box is as wide as the longer of its two times."
    )
    title = after.name if before.name == after.name else f"{before.name} → {after.name}"
    return View(printable(title), caption, [tree], details=_kernels(comparison))


def _tint(row: Change) -> float:
    if row.verdict == "same":
        return 0
    strength = 1 if row.change_percent is None else min(abs(row.change_percent) / _FULL_TINT_PERCENT, 1)
    return round(max(strength, 0.01), 2) * (1 if _TONES[row.verdict] == "worse" else -1)


def _kernels(comparison: Comparison) -> str:
    kernels = comparison.kernels[:_LISTED]
    if not kernels:
        return ""
    scale = Scale.reaching(max(max(each.before_ns, each.after_ns) for each in kernels))
    columns = [
        blocks.Column("scope", [each.label for each in kernels], left=True),
        blocks.Column("runs before", [count(each.before_events) for each in kernels]),
        blocks.Column("runs after", [count(each.after_events) for each in kernels]),
        blocks.Column("change", [f"{scale(each.after_ns - each.before_ns, '+')} {scale.unit}" for each in kernels]),
    ]
    grid = blocks.Grid("kernel", [short_kernel(each.kernel) for each in kernels], columns)
    heading = blocks.Heading(f"Kernels added or removed: per {comparison.after.unit}")
    return markup([heading, grid, *_more(len(comparison.kernels))])


def _more(total: int) -> list[blocks.Block]:
    return [blocks.Sentence(f"The JSON has {total - _LISTED:,} more.")] if total > _LISTED else []
