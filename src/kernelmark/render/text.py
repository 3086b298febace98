"""Blocks laid out for a terminal."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from rich.cells import cell_len

from kernelmark.model.text import printable
from kernelmark.render.blocks import Block, Grid, GridLine, Heading, Numbered, Sentence

_GAP = "  "
_ROOM_FOR_NAMES = 30


def as_text(blocks: Iterable[Block], width: int, bold: Callable[[str], str] = str) -> str:
    lines: list[str] = []
    for block in blocks:
        if isinstance(block, Heading):
            lines += [""] if lines else []
            lines += map(bold, _wrapped(block.text, width))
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


def _padded(text: str, width: int, left: bool) -> str:
    padding = " " * (width - cell_len(text))
    return text + padding if left else padding + text


def _fitted(text: str, width: int) -> str:
    """A path loses its outer scopes; a single name is cut in the middle, because both its ends tell more."""
    while cell_len(text) > width and "/" in text.removeprefix("…/"):
        text = "…/" + text.removeprefix("…/").partition("/")[2]
    short, keep = text, width
    while cell_len(short) > width and keep > 2:
        keep -= 1
        short = text[: keep // 2] + "…" + text[keep // 2 - keep :]
    return short


def _grid_lines(grid: Grid[Any], width: int) -> list[str]:
    lines = [GridLine(grid.title, None), *grid.lines]
    names = [printable(line.name) for line in lines]
    wanted = max(2 * line.indent + cell_len(name) for line, name in zip(lines, names, strict=True))
    columns = []
    for column, cells in grid.filled("text"):
        cells = [_fitted(printable(cell), max(width // 3, 16)) for cell in (column.title, *cells)]
        columns.append((column, cells, max(map(cell_len, cells))))

    def room() -> int:
        return width - sum(len(_GAP) + size for _, _, size in columns)

    def dispensable() -> int:
        # A column that only decorates gives way to any name; the others only to a name of ordinary length.
        last = max((column.optional for column, _, _ in columns), default=0)
        return last if room() < (wanted if last >= 9 else min(wanted, max(_ROOM_FOR_NAMES, 2 * width // 5))) else 0

    titles = [column.title for column, _, _ in columns]
    while last := dispensable():
        columns = [each for each in columns if each[0].optional != last]
    first = max(min(wanted, room()), min(wanted, 16))
    laid_out = []
    for row, (line, name) in enumerate(zip(lines, names, strict=True)):
        if line.ruled:
            laid_out.append("─" * (first + width - room()))
        indent = min(2 * line.indent, max(first // 2, first - cell_len(name)))
        parts = [_padded(" " * indent + _fitted(name, first - indent), first, True)]
        parts += [_padded(cells[row], size, column.left) for column, cells, size in columns]
        laid_out.append(_GAP.join(parts).rstrip())
    if grid.all_matter and len(columns) < len(titles):
        kept = {column.title for column, _, _ in columns}
        laid_out += _wrapped(f"No room for: {'; '.join(title for title in titles if title not in kept)}.", width)
    return laid_out
