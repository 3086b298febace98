"""Headings, sentences and tables, and how they are laid out as terminal text or Markdown."""

from __future__ import annotations

import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from kernelmark.model.text import printable

_GAP = "  "
_ROOM_FOR_NAMES = 30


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
class Column:
    title: str
    cells: Sequence[str]
    optional: int = 0
    """In a narrow terminal, the columns with the highest number are left out first; 0 always stays."""
    left: bool = False


@dataclass
class Grid:
    """A table whose rows have names. Columns with nothing in them are left out."""

    title: str
    names: Sequence[str]
    columns: list[Column]
    indents: Sequence[int] = ()
    rules: set[int] = field(default_factory=set)
    """The rows above which a line is drawn."""

    def filled(self) -> list[Column]:
        return [column for column in self.columns if any(column.cells)]

    def indent(self, row: int) -> int:
        return self.indents[row] if row < len(self.indents) else 0


Block = Heading | Sentence | Numbered | Grid


def as_text(blocks: Iterable[Block], width: int, bold: Callable[[str], str] = str) -> str:
    lines: list[str] = []
    for block in blocks:
        if isinstance(block, Heading):
            lines += [""] * bool(lines) + [bold(line) for line in _wrapped(block.text, width)]
        elif isinstance(block, Sentence):
            lines += _wrapped(block.text, width)
        elif isinstance(block, Numbered):
            for number, item in enumerate(block.items, 1):
                lines += _wrapped(item, width, f"{number}. ")
        else:
            lines += _grid_lines(block, width)
    return "\n".join(lines)


def _wrapped(text: str, width: int, lead: str = "") -> list[str]:
    # Labels stay in one piece, to be copied or searched for; numbers stay with their units.
    glued = re.sub(r"(?<=\d) (?=(?:[nµm]?s|[kMGT]?B)\b)", "\0", printable(text))
    lines = textwrap.wrap(
        glued,
        width,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ") for line in lines]


def _cells(text: str) -> int:
    """How many columns of a terminal the text fills."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _padded(text: str, width: int, left: bool) -> str:
    padding = " " * (width - _cells(text))
    return text + padding if left else padding + text


def _fitted(text: str, width: int) -> str:
    """A path loses its outer scopes; a single name is cut in the middle, because both its ends tell more."""
    while _cells(text) > width and "/" in text.removeprefix("…/"):
        text = "…/" + text.removeprefix("…/").partition("/")[2]
    short, keep = text, width
    while _cells(short) > width and keep > 2:
        keep -= 1
        short = text[: keep // 2] + "…" + text[keep // 2 - keep :]
    return short


def _grid_lines(grid: Grid, width: int) -> list[str]:
    names = [printable(name) for name in grid.names]
    indents = [2 * grid.indent(row) for row in range(len(names))]
    wanted = max([_cells(grid.title), *(indent + _cells(name) for indent, name in zip(indents, names, strict=True))])
    columns = []
    for column in grid.filled():
        cells = [_fitted(printable(cell), max(width // 3, 16)) for cell in (column.title, *column.cells)]
        columns.append((column, cells, max(map(_cells, cells))))

    def room() -> int:
        return width - sum(len(_GAP) + size for _, _, size in columns)

    def dispensable() -> int:
        # A column that only decorates gives way to any name; the others only to a name of ordinary length.
        last = max((column.optional for column, _, _ in columns), default=0)
        return last if room() < (wanted if last >= 9 else min(wanted, max(_ROOM_FOR_NAMES, 2 * width // 5))) else 0

    while last := dispensable():
        columns = [each for each in columns if each[0].optional != last]
    first = max(min(wanted, room()), min(wanted, 16))
    lines = []
    for row, (indent, name) in enumerate(zip([0, *indents], [printable(grid.title), *names], strict=True)):
        if row - 1 in grid.rules:
            lines.append("─" * (first + width - room()))
        indent = min(indent, first // 2)
        line = [_padded(" " * indent + _fitted(name, first - indent), first, True)]
        line += [_padded(cells[row], size, column.left) for column, cells, size in columns]
        lines.append(_GAP.join(line).rstrip())
    return lines


def _escaped(text: str) -> str:
    """Inert in CommonMark and on GitHub: no markup, link, mention, formula or table cell comes of a name."""
    text = re.sub(
        r"[\\`*\[\]|~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.",
        r"\\\g<0>",
        printable(text).replace("&", "&amp;"),
    )
    return text.replace("<", "&lt;").replace(">", "&gt;")


def _paragraph(text: str) -> str:
    """At the start of a line, more characters mean something."""
    return re.sub(r"^(?:[-+=]|\d+[.)](?= ))", lambda found: f"{found[0][:-1]}\\{found[0][-1]}", _escaped(text).lstrip())


def as_markdown(blocks: Iterable[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts.append(f"### {_escaped(block.text)}")
        elif isinstance(block, Sentence):
            parts.append(_paragraph(block.text))
        elif isinstance(block, Numbered):
            parts.append("\n".join(f"{number}. {_paragraph(item)}" for number, item in enumerate(block.items, 1)))
        else:
            columns = [column for column in block.filled() if column.title]
            rows = [
                [_escaped(block.title), *(_escaped(column.title) for column in columns)],
                [":--", *(":--" if column.left else "--:" for column in columns)],
            ]
            for row, name in enumerate(block.names):
                rows.append(["&emsp;" * block.indent(row) + _escaped(name), *(_escaped(c.cells[row]) for c in columns)])
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(parts)
