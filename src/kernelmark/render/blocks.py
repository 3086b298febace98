"""The blocks that a report is made of, in no format: headings, sentences, numbered lists and tables.

`text.py` lays them out for a terminal, and `markdown.py` as Markdown. The page draws the same tables.
"""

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
    """One line of a table: its name, and the row from which each column reads its cell."""

    name: str
    row: R
    indent: int = 0
    ruled: bool = False
    """A rule is drawn above it."""


@dataclass
class Grid(Generic[R]):
    """A table. Its first column holds the lines' names, and `columns` describes the others."""

    title: str
    """The heading of the first column."""
    lines: Sequence[GridLine[R]]
    columns: Sequence[Column[R]]
    all_matter: bool = False
    """The columns are equally important, so a terminal too narrow for them all says which it left out."""

    def filled(self, medium: Medium) -> list[tuple[Column[R], list[str]]]:
        """Return the columns that are for this medium and have anything in them, each with its formatted cells."""
        columns = [column for column in self.columns if column.only in (None, medium)]
        formatted = [(column, [column.cell(line.row) for line in self.lines]) for column in columns]
        return [(column, cells) for column, cells in formatted if any(cells)]


Block = Heading | Sentence | Numbered | Grid[Any]


def more(hidden: int) -> list[Block]:
    """Make the line "(N more)" that follows a table whose rows were cut, or nothing if none was."""
    return [Sentence(f"({hidden:,} more)")] if hidden else []


def capitalised(text: str) -> str:
    """Make the first letter a capital. Unlike `str.capitalize`, this leaves a name such as `GPU` or `Net` as it is."""
    return text[:1].upper() + text[1:]
