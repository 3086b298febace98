"""Rows that have paths, as indented lines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from kernelmark.analyse.grouping import KERNEL, PATH
from kernelmark.analyse.side_by_side import ComparedRow
from kernelmark.analyse.table import TimeRow
from kernelmark.analyse.tree import Path
from kernelmark.model.kernel_names import short_kernels
from kernelmark.ranks.spread import SpreadRow
from kernelmark.render.blocks import GridLine
from kernelmark.render.columns import R

_Row = TypeVar("_Row", TimeRow, SpreadRow, ComparedRow)

_LONGEST_CHAIN = 56
"""A scope joins its only child on one line as long as the name and its indent stay below this many characters."""


def no_value(by: str) -> str:
    """Name the row of the events that have no value for the grouping `by`."""
    return "(unlabelled)" if by == PATH else f"(no {by})"


def title_of(by: str) -> str:
    """Return the heading of the first column, for the grouping `by`."""
    return "scope" if by == PATH else by


def outline(
    rows: Sequence[R], paths: Sequence[Path], names: Sequence[str], weights: Sequence[object]
) -> list[GridLine[R]]:
    """Indent rows, which are in depth-first order, by their paths.

    A scope shares a line with its only child, as in `model/layers`, if their `weights` are equal. Callers give counts
    of events as weights, so that means that the scope has no work of its own."""
    children = Counter(path[:-1] for path in paths)
    lines: list[GridLine[R]] = []
    indents: dict[Path, int] = {(): -1}
    for at, (row, path, name) in enumerate(zip(rows, paths, names, strict=True)):
        parent = path[:-1]
        is_whole_parent = (
            at > 0 and paths[at - 1] == parent and children[parent] == 1 and weights[at - 1] == weights[at]
        )
        if is_whole_parent and len(lines[-1].name) + len(name) + 2 * lines[-1].indent < _LONGEST_CHAIN:
            indents[path] = indents[parent]
            lines[-1] = GridLine(f"{lines[-1].name}/{name}", row, indents[path])
        else:
            indents[path] = indents.get(parent, -1) + 1
            lines.append(GridLine(name, row, indents[path]))
    return lines


def outline_of(rows: Sequence[_Row], by: str) -> list[GridLine[_Row]]:
    """Make the lines of a table that may be folded and cut. The row with no path comes last."""
    siblings = Counter(row.path[:-1] for row in rows)

    def is_all_that_was_cut(row: _Row) -> bool:
        """A scope whose children were all cut needs no line "(N more)" to say so."""
        return row.rest and len(row.path) > 1 and siblings[row.path[:-1]] == 1

    kept = [row for row in rows if row.path and not is_all_that_was_cut(row)]
    lines = outline(kept, [row.path for row in kept], _names(kept, by), [row.events for row in kept])
    return lines + [GridLine(no_value(by), row) for row in rows if not row.path and row.events]


def _names(rows: Sequence[_Row], by: str) -> list[str]:
    """Name each row by the last part of its path. Kernels get short names, and a folded row its number of layers."""
    names = [row.path[-1] for row in rows]
    if by == KERNEL:
        names = [row.path[-1] if row.rest else short for row, short in zip(rows, short_kernels(names), strict=True)]
    return [f"{name} ×{row.folded}" if row.folded else name for name, row in zip(names, rows, strict=True)]
