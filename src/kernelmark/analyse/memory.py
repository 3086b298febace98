"""Puts the memory that scopes hold at the peak into the rows of a table."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator

from kernelmark.analyse.grouping import PATH
from kernelmark.analyse.table import TimeTable
from kernelmark.analyse.tree import Path
from kernelmark.model.memory import Memory

_NUMBER_AT_END = re.compile(r"\d+\Z")


def add_held_bytes(table: TimeTable, memory: Memory | None, *, is_all_work: bool) -> None:
    """Set each row's `peak_bytes`. The peak is one moment, so only tables of all work or of a graph have it."""
    if memory is None or table.by != PATH or not (is_all_work or table.unit == "replay"):
        return
    held = dict.fromkeys((row.path for row in table.rows), 0)
    rests = {row.path[:-1]: row.path for row in table.rows if row.rest}
    for holder in memory.holders:
        if is_all_work or holder.graph == table.name:
            for path in _rows_around(holder.path, held, rests):
                held[path] += holder.bytes
    for row in table.rows:
        row.peak_bytes = held[row.path]


def _rows_around(scope: Path, rows: Container[Path], rests: dict[Path, Path]) -> Iterator[Path]:
    """Yield the rows that hold a scope, outermost first. A name may have been folded, or cut into its parent's rest."""
    parent: Path = ()
    for name in scope:
        choices = (*parent, name), (*parent, _NUMBER_AT_END.sub("*", name))
        row = next((path for path in choices if path in rows), rests.get(parent))
        if row is None:
            return
        yield row
        parent = row
