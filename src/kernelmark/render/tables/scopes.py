"""The main table, of GPU time by scope or by another grouping, and the table of a graph's critical path."""

from __future__ import annotations

from kernelmark.analyse.critical import CriticalPath, CriticalScope
from kernelmark.analyse.grouping import PATH
from kernelmark.analyse.parts import ALL_WORK
from kernelmark.analyse.steps import StepTotals
from kernelmark.analyse.table import Stat, TimeTable
from kernelmark.model.text import counted
from kernelmark.model.units import time
from kernelmark.render.blocks import Block, Grid, GridLine, Heading, Sentence, capitalised
from kernelmark.render.columns import Column, Scale
from kernelmark.render.tables.outline import outline, outline_of, title_of
from kernelmark.render.tables.scope_columns import scope_columns

_OVERLAPPING = 0.9
"""Replays overlap if they end more often than this share of their length. The margin is for two medians' noise."""


def _has_gaps(table: TimeTable) -> bool:
    """Whether a table's totals go on to its gaps and its elapsed time.

    A step has idle time instead. Eager work alone has none either, since its gaps are mostly the replays."""
    return not table.monitored and (table.unit == "replay" or (table.unit == "trace" and table.name == ALL_WORK))


def scale_of(table: TimeTable) -> Scale:
    """Choose the unit for a table's times, by the longest of its totals."""
    return Scale.reaching(max(table.elapsed.median_ns if _has_gaps(table) else 0, table.summed.median_ns))


def _heading(table: TimeTable) -> Heading:
    name, unit = capitalised(table.name), scale_of(table).unit
    if table.unit == "replay" and not table.name.startswith("graph "):
        name = f"Graph {table.name}"
    if table.by != PATH:
        name += f", by {table.by}"
    if table.unit == "trace":
        return Heading(f"{name}: {unit} in the whole trace")
    partial = f" ({table.left_out:,} partial left out)" if table.left_out and table.unit == "replay" else ""
    return Heading(f"{name}: {unit} per {table.unit}, over {counted(table.samples, table.unit)}{partial}")


def _totals(table: TimeTable, split: StepTotals | None) -> list[GridLine[Stat]]:
    """Make the lines that lead from the summed time to the elapsed time, or with `split` to the step's time."""
    if split is None and table.unit == "step":
        return []
    overlap, busy = (split.overlap, split.busy) if split else (table.overlap, table.busy)
    spell, lines = scale_of(table).time.spell, []
    # An overlap that would be printed as zero gets no line.
    if spell(abs(overlap.sum_ns) / table.samples) != spell(0):
        lines += [GridLine("- overlap", overlap), GridLine("= busy", busy)]
    if split:
        lines += [GridLine("+ idle", split.idle), GridLine("= step", split.total)]
    elif _has_gaps(table):
        lines += [GridLine("+ gaps", table.gaps), GridLine("= elapsed", table.elapsed)]
    return lines


def scope_blocks(table: TimeTable, split: StepTotals | None = None, *, mixed: bool = False) -> list[Block]:
    """Make the main table with its heading and totals. `mixed` says that its steps are of several kinds."""
    scopes = outline_of([*table.rows, table.unlabelled], table.by)
    lines = [GridLine[Stat](line.name, line.row, line.indent) for line in scopes]
    if table.filtered.sum_ns:
        lines.append(GridLine("(filtered out)", table.filtered))
    lines.append(GridLine("summed", table.summed, ruled=True))
    lines += _totals(table, split)
    columns = scope_columns(table, [line.row for line in scopes], scale_of(table).time, mixed=mixed)
    blocks: list[Block] = [_heading(table), Grid(title_of(table.by), lines, columns)]
    if _has_gaps(table) and table.period_ns is not None and table.period_ns < _OVERLAPPING * table.elapsed.median_ns:
        overlapping = f"These {table.unit}s overlap on the GPU, where one ends every {time(table.period_ns)}"
        blocks.append(Sentence(f"{overlapping}: the gaps of one may hold the work of another."))
    return blocks


def critical_blocks(path: CriticalPath, top: int | None) -> list[Block]:
    """Make the table of the `top` scopes with the most time on a critical path, and what speeding each up saves."""
    scale = Scale.reaching(path.elapsed_ns)
    ranked = sorted(path.scopes, key=lambda scope: -scope.on_path_ns)[:top]
    chosen = {scope.path for scope in ranked if scope.on_path_ns}
    scopes = [scope for scope in path.scopes if scope.path in chosen]
    paths = [scope.path for scope in scopes]
    lines = outline(scopes, paths, [path[-1] for path in paths], [scope.sum_ns for scope in scopes])
    columns: list[Column[CriticalScope]] = [
        Column("on path", lambda scope: scope.on_path_ns, scale.time),
        Column("of its", lambda scope: scope.sum_ns, scale.time, optional=2),
        Column("saved if 2× faster", lambda scope: scope.saving_2x_ns, scale.time),
        Column("if free", lambda scope: scope.saving_max_ns, scale.time, optional=1),
    ]
    told = (
        f"{path.events_on_path:,} of {counted(path.events, 'kernel')} are on it: {time(path.running_ns)} running + "
        f"{time(path.waiting_ns)} waiting = {time(path.elapsed_ns)}."
    )
    if path.basis == "stream":
        told += " The edges are unknown, so this follows the one stream on which it ran."
    heading = Heading(f"Critical path of {path.graph}: {scale.unit} in a typical replay")
    return [heading, Sentence(told), *([Grid("scope", lines, columns)] if lines else [])]
