"""The description of a table's column, from which text, Markdown, CSV and the page are all made."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, Literal, TypeVar

from kernelmark.model.units import count, percent, rate, size, time

R = TypeVar("R")

Medium = Literal["text", "page"]
"""Markdown counts as text."""
Quantity = Literal["time", "change", "growth", "count", "size", "rate", "share", "words"]


@dataclass(frozen=True)
class Format:
    """How a column's values are written.

    Text gets what `spell` returns. The page's charts get numbers from `for_charts`, so that they can sort them, and
    spell those themselves by their `quantity`."""

    spell: Callable[[Any], str]
    quantity: Quantity
    for_charts: Callable[[Any], float] = round


def _bar(share: float, width: int = 10) -> str:
    """Draw a share as a bar of up to `width` characters, to an eighth of a character."""
    full, eighths = divmod(round(share * width * 8), 8)
    return "█" * full + " ▏▎▍▌▋▊▉"[eighths].strip()


BAR = Format(_bar, "words")
WORDS = Format(str, "words")
TIME = Format(time, "time")
SIZE = Format(size, "size")
COUNT = Format(count, "count", lambda value: round(value, 1))
SHARE = Format(lambda share: percent(share, 1, 1), "share", lambda share: round(share, 6))
ROUGH_SHARE = Format(lambda share: percent(share, 1), "share", lambda share: round(share, 4))
TERA = Format(lambda per_s: rate(per_s, 1e12), "rate", lambda per_s: round(per_s / 1e12, 4))
GIGA = Format(lambda per_s: rate(per_s, 1e9), "rate", lambda per_s: round(per_s / 1e9, 4))


@dataclass(frozen=True)
class Scale:
    """One unit for all the times in a table, so that they compare by eye."""

    unit: str
    ns: int
    decimals: int

    @classmethod
    def reaching(cls, longest_ns: float) -> Scale:
        """Choose the smallest unit in which the longest time is under 10,000, with decimals for about five digits."""
        unit, ns = ("µs", 10**3) if longest_ns < 1e7 else ("ms", 10**6) if longest_ns < 1e10 else ("s", 10**9)
        longest = longest_ns / ns
        if unit == "µs":  # A third decimal would be single nanoseconds, which are noise.
            return cls(unit, ns, 2 if longest < 100 else 1)
        return cls(unit, ns, 3 if longest < 100 else 2 if longest < 1000 else 1)

    @classmethod
    def of_step(cls, step_ns: float) -> Scale:
        """Choose the unit for a step's parts. People think of steps in milliseconds, so that unit begins at 1 ms."""
        return cls.reaching(10 * step_ns)

    @property
    def time(self) -> Format:
        return Format(lambda ns: f"{ns / self.ns:,.{self.decimals}f}", "time")

    @property
    def change(self) -> Format:
        return Format(lambda ns: f"{ns / self.ns:+,.{self.decimals}f}", "change")


@dataclass(frozen=True)
class Column(Generic[R]):
    """One column of a table whose rows are of the type `R`."""

    title: str
    value: Callable[[R], Any]
    """None leaves the cell empty, and a column of empty cells is left out."""
    format: Format = WORDS
    _: KW_ONLY
    optional: int = 0
    """In a narrow terminal, the columns with the highest number are left out first; 0 always stays."""
    key: str | None = None
    """The name by which the page's scripts find this column."""
    only: Medium | None = None
    """The one medium that shows it, if not both do."""
    page_title: str | None = None
    hint: str = ""
    """The page's tooltip for the title."""
    leads: bool = False
    """The page puts it first, and sorts by it."""

    @property
    def left(self) -> bool:
        """Whether the cells are aligned to the left."""
        return self.format.quantity == "words"

    def title_in(self, medium: Medium) -> str:
        return self.page_title if medium == "page" and self.page_title else self.title

    def cell(self, row: R) -> str:
        value = self.value(row)
        return "" if value is None else self.format.spell(value)
