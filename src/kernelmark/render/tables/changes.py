"""What changed from one run to another: by scope, and kernels added or removed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kernelmark.analyse.analysis import EAGER_WORK
from kernelmark.analyse.compare import Change, Comparison, KernelChange
from kernelmark.analyse.grouping import KERNEL
from kernelmark.analyse.table import SHORT_TABLE
from kernelmark.model.kernel_names import short_kernel, short_kernels
from kernelmark.model.text import counted
from kernelmark.render.blocks import Block, Grid, GridLine, Heading, Sentence
from kernelmark.render.columns import COUNT, Column, Format, Scale
from kernelmark.render.tables.outline import no_value, outline, title_of

GROWTH = Format(lambda percent: f"{percent:+,.1f}%" if percent > -100 else "", "growth", lambda percent: percent / 100)


def _scale(rows: Sequence[Change | KernelChange]) -> Scale:
    return Scale.reaching(max((max(row.before_ns, row.after_ns) for row in rows), default=0))


def change_columns(rows: Sequence[Change]) -> list[Column[Change]]:
    scale = _scale(rows)
    return [
        Column("before", lambda row: row.before_ns if row.before_events else None, scale.time),
        Column("after", lambda row: row.after_ns if row.after_events else None, scale.time),
        Column("change", lambda row: row.change_ns, scale.change, optional=2, leads=True),
        Column("%", lambda row: row.change_percent, GROWTH, leads=True),
        Column(
            "noise",
            lambda row: row.noise_ns if row.before_events and row.after_events else None,
            scale.time,
            optional=1,
        ),
        Column("", lambda row: None if row.verdict == "same" else row.verdict, page_title="verdict"),
    ]


def change_blocks(comparison: Comparison, by: str, full: bool) -> list[Block]:
    rows = comparison.rows if full or len(comparison.rows) <= SHORT_TABLE // 2 else _largest_changes(comparison.rows)
    names = [row.path[-1] for row in rows]
    weights = [(row.before_events, row.after_events) for row in rows]
    lines = outline(rows, [row.path for row in rows], short_kernels(names) if by == KERNEL else names, weights)
    if comparison.unlabelled.before_events or comparison.unlabelled.after_events:
        lines.append(GridLine(no_value(by), comparison.unlabelled))
    lines.append(GridLine("summed", comparison.summed, ruled=True))
    if comparison.after.name != EAGER_WORK:
        lines.append(GridLine("elapsed", comparison.elapsed))
    shown = [line.row for line in lines]
    one, other = comparison.before, comparison.after
    name = other.name if one.name == other.name else f"{one.name} against {other.name}"
    sizes = f"{counted(one.samples, one.unit)} against {counted(other.samples, other.unit)}"
    heading = Heading(f"{name}: median {_scale(shown).unit} per {other.unit}, {sizes}")
    blocks: list[Block] = [heading, Grid(title_of(by), lines, change_columns(shown))]
    hidden = Counter(row.verdict == "same" for row in comparison.rows) - Counter(row.verdict == "same" for row in rows)
    kinds = (hidden[True], "within their noise"), (hidden[False], "smaller changes")
    if left_out := ", ".join(f"{number:,} {kind}" for number, kind in kinds if number):
        blocks.append(Sentence(f"Rows not shown: {left_out}."))
    return blocks


def _largest_changes(rows: list[Change]) -> list[Change]:
    """With the scopes around them."""
    changed = sorted((row for row in rows if row.verdict != "same"), key=lambda row: -abs(row.change_ns))
    whole = {row.path for row in changed if row.verdict in ("added", "removed")}
    changed = [row for row in changed if row.path[:-1] not in whole][:SHORT_TABLE]
    kept = {row.path[:depth] for row in changed for depth in range(1, len(row.path) + 1)}
    return [row for row in rows if row.path in kept]


def kernel_grid(kernels: Sequence[KernelChange]) -> Grid[KernelChange]:
    scale = _scale(kernels)
    with_unit = replace(scale.change, spell=lambda ns: f"{scale.change.spell(ns)} {scale.unit}")
    columns: list[Column[KernelChange]] = [
        Column("scope", lambda each: each.label),
        Column("before", lambda each: each.before_events, COUNT, page_title="runs before"),
        Column("after", lambda each: each.after_events, COUNT, page_title="runs after"),
        Column(scale.unit, lambda each: each.after_ns - each.before_ns, scale.change, only="text"),
        Column("change", lambda each: each.after_ns - each.before_ns, with_unit, only="page"),
    ]
    return Grid("kernel", [GridLine(short_kernel(each.kernel), each) for each in kernels], columns)
