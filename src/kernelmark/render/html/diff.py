"""Makes the page of a comparison."""

from __future__ import annotations

from kernelmark.diffing.change import Change
from kernelmark.diffing.compare import Comparison, KernelChange
from kernelmark.diffing.gate import Gate
from kernelmark.diffing.step_changes import StepComparison
from kernelmark.model.text import printable
from kernelmark.model.units import time
from kernelmark.render.blocks import Grid, GridLine, Heading, Numbered, capitalised
from kernelmark.render.html.charts import MOST_VIEWS, Charts, ChartView, kernel_title
from kernelmark.render.html.markup import escape, expandable_table, markup, note
from kernelmark.render.html.overview import (
    Figure,
    Tone,
    figures_section,
    findings_section,
    section,
    verdict_section,
    warnings_section,
)
from kernelmark.render.html.page import Page, Tab
from kernelmark.render.tables.changes import (
    change_columns,
    kernel_grid,
    part_title,
    sample_sizes,
    shared_rows,
    step_blocks,
)

_TONES: dict[str, Tone] = {"slower": "worse", "added": "worse", "faster": "better", "removed": "better"}
_GATE_TONES: dict[str, Tone] = {"slower": "worse", "not_slower": "better"}
_FULL_TINT_PERCENT = 50
"""A change of this size gets the strongest colour, so that the usual ones of 5 to 30% can be told apart."""
_LEAST_TINT = 0.01
"""A tint of 0 is drawn grey, which would hide a change that is small but certain."""


def diff_page(
    title: str,
    by: str,
    steps: list[StepComparison],
    comparisons: list[Comparison],
    findings: list[str],
    warnings: list[str],
    gate: Gate | None,
) -> str:
    """Make the page's HTML. `gate` is None if no limit was given."""
    ranked = sorted(comparisons, key=lambda comparison: -comparison.weight)
    charts = Charts("Red is slower or new, blue is faster or gone, and grey is neither.")
    charts.views = [_view(charts, comparison, by) for comparison in ranked[:MOST_VIEWS]]
    # The icicle chart has only the GPU's work, so it cannot show a change in idle time.
    if steps and abs(steps[0].idle.change_ns) > abs(steps[0].work.change_ns) and steps[0].idle.verdict != "same":
        charts.opening.tab = "step"
    views_note = f"The charts have the {MOST_VIEWS} graphs that changed most, of {len(ranked):,}."
    overview = [
        _verdict(gate) if gate else "",
        warnings_section(warnings),
        figures_section(_figures(steps, ranked)),
        findings_section(findings),
        _regressions(gate) if gate else "",
        section(note(views_note)) if len(ranked) > MOST_VIEWS else "",
    ]
    return Page("comparison", title, overview, charts, [Tab("step", "Step", _steps(steps))]).render()


def _verdict(gate: Gate) -> str:
    word, reason = gate.headline
    explanation = " ".join([f"{capitalised(reason)}.", *gate.caveats])
    return verdict_section(f"{word.capitalize()}.", explanation, _GATE_TONES.get(gate.verdict, ""))


def _regressions(gate: Gate) -> str:
    texts = [regression.text for regression in gate.regressions]
    heading = Heading("Regressions" if gate.verdict == "slower" else "What cannot be told")
    return section(markup([heading, Numbered(texts)])) if texts else ""


def _steps(steps: list[StepComparison]) -> str:
    """Show how the parts of the step changed, with the minor causes of idle time folded, and then the other tables."""
    if not steps:
        return ""
    blocks = step_blocks(steps, full=False)
    parts = next(block for block in blocks if isinstance(block, Grid))
    causes = [GridLine(cause.path[-1], cause) for cause in steps[0].causes]
    return "".join(expandable_table(parts, causes) if block is parts else markup([block]) for block in blocks)


def _figures(steps: list[StepComparison], ranked: list[Comparison]) -> list[Figure]:
    """Give the step and its idle time, or without steps the graph that changed most: before, after, and the change."""
    if steps:
        changes = [("step", "", steps[0].step), ("idle", " per step", steps[0].idle)]
    else:
        main = ranked[0]
        of_graph = f" of {main.after.name}" if len(ranked) > 1 and main.after.unit == "replay" else ""
        per = f" per {main.after.unit}{of_graph}"
        changes = [("summed", per, main.summed), ("elapsed", per, main.elapsed)]
    figures = []
    for what, per, change in changes:
        growth = f"{change.change_percent:+.1f}%" if change.change_percent is not None else change.verdict
        noise = ", too noisy to tell" if change.unsure else ", within noise" if change.verdict == "same" else ""
        figures += [
            Figure(f"{time(change.before_ns)} → {time(change.after_ns)}", f"{what} time{per}"),
            Figure(growth, f"change in {what} time{noise}", _TONES.get(change.verdict, "")),
        ]
    return figures


def _view(charts: Charts, comparison: Comparison, by: str) -> ChartView:
    unlabelled = comparison.unlabelled
    rows = [*shared_rows(comparison), *([unlabelled] if unlabelled.before_events or unlabelled.after_events else [])]
    sizes = [max(row.before_ns, row.after_ns) for row in rows]
    tree = charts.tree(by, rows, [row.path for row in rows], sizes, change_columns(rows))
    tree.tint = [_tint(row) for row in rows]
    before, after = comparison.before, comparison.after
    caption = f"Means of {sample_sizes(before, after)}. A box is as wide as the longer of its two times."
    title = part_title(comparison) if before.name == after.name else f"{before.name} → {after.name}"
    return ChartView(printable(title), caption, [tree], kernel_changes=_kernel_changes(comparison))


def _tint(row: Change) -> float:
    """Rate a change from -1 (much better) to 1 (much worse). It is 0 within the noise."""
    if row.verdict not in _TONES:
        return 0
    strength = 1 if row.change_percent is None else min(abs(row.change_percent) / _FULL_TINT_PERCENT, 1)
    return round(max(strength, _LEAST_TINT), 2) * (1 if _TONES[row.verdict] == "worse" else -1)


def _kernel_changes(comparison: Comparison) -> str:
    if not comparison.kernels:
        return ""
    heading = Heading(f"Kernels added or removed: per {comparison.after.unit}")
    return markup([heading, kernel_grid(comparison.kernels)], _kernel_name)


def _kernel_name(line: GridLine[KernelChange]) -> str:
    """Name a kernel. Where its name was shortened, it opens to show the whole."""
    whole = line.row.kernel
    title = kernel_title(whole)
    if title == whole:
        return escape(whole)
    return f'<details><summary class="kernel">{escape(title)}</summary><p class="note">{escape(whole)}</p></details>'
