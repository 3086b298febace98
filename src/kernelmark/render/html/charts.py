"""The data of a page's charts, as columns with each string stored once. The scripts read these shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import msgspec

from kernelmark.analyse.grouping import KERNEL, PATH
from kernelmark.analyse.tree import Path
from kernelmark.model.kernel_names import short_kernel
from kernelmark.model.text import printable
from kernelmark.render import grids

MOST_VIEWS = 24
FOLDED = ", folded"

Kind = Literal["time", "change", "growth", "count", "rate", "share", "words"]


class Column(msgspec.Struct):
    title: str
    kind: Kind
    values: Sequence[float | None]
    """Times are nanoseconds, shares and growths are fractions, and words index the strings."""
    hint: str = ""


class Tree(msgspec.Struct):
    """One grouping's rows, each after its parent."""

    title: str
    by: str
    parent: list[int]
    name: list[int]
    whole_name: list[int]
    size: Sequence[float]
    """The width in the icicle chart."""
    columns: list[Column]
    tint: Sequence[float] | None = None
    """From -1 (better) to 1 (worse). Without it, colours go by name."""


class Replay(msgspec.Struct):
    """Events by start time."""

    title: str
    note: str
    elapsed: int
    start: list[int]
    duration: list[int]
    name: list[int]
    whole_name: list[int]
    label: list[int]
    lane: list[int]
    critical: list[int]


class View(msgspec.Struct):
    """One graph, or one pair of graphs."""

    title: str
    caption: str
    trees: list[Tree]
    replay: Replay | None = None
    details: str = ""
    """HTML, already escaped."""


class Charts:
    def __init__(self, heading: str, legend: str = "") -> None:
        self.views: list[View] = []
        self._heading, self._legend = heading, legend
        self._strings = {"": 0}

    def string(self, value: str) -> int:
        return self._strings.setdefault(value, len(self._strings))

    def tree(
        self, by: str, paths: Sequence[Path], size: Sequence[float], columns: list[Column], *, folded: bool = False
    ) -> Tree:
        """The empty path stands for the events that have no value."""
        position = {path: row for row, path in enumerate(paths) if path}
        names = [path[-1] if path else grids.no_value(by) for path in paths]
        whole = [self.string(name) for name in names]
        return Tree(
            grids.title_of(by) + FOLDED * folded,
            by,
            [position.get(path[:-1], -1) for path in paths] if by == PATH else [-1] * len(paths),
            [self.string(short_kernel(name)) for name in names] if by == KERNEL else whole,
            whole if by == KERNEL else [],
            size,
            [column for column in columns if any(column.values)],
        )

    def as_json(self) -> str:
        strings = [printable(value) for value in self._strings]
        data = {"heading": self._heading, "legend": self._legend, "strings": strings, "views": self.views}
        return msgspec.json.encode(data).decode()
