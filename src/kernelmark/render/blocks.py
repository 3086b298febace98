"""What people read, in no format: headings, sentences and tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic

from kernelmark.render.columns import Column, Medium, R


@dataclass
class Heading:
    text: str


@dataclass
class Sentence:
    text: str


@dataclass
class Numbered:
    items: list[str]


@dataclass
class GridLine(Generic[R]):
    name: str
    row: R
    indent: int = 0
    ruled: bool = False
    """A rule is drawn above it."""


@dataclass
class Grid(Generic[R]):
    title: str
    """Of the lines' names."""
    lines: Sequence[GridLine[R]]
    columns: Sequence[Column[R]]
    all_matter: bool = False
    """The columns are equally important, so a terminal too narrow for them all says which it left out."""

    def filled(self, medium: Medium) -> list[tuple[Column[R], list[str]]]:
        """The columns that have anything in them, each with its cells."""
        columns = [column for column in self.columns if column.only in (None, medium)]
        spelled = [(column, [column.cell(line.row) for line in self.lines]) for column in columns]
        return [(column, cells) for column, cells in spelled if any(cells)]


Block = Heading | Sentence | Numbered | Grid[Any]


def more(hidden: int) -> list[Block]:
    return [Sentence(f"({hidden:,} more)")] if hidden else []
