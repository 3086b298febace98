"""What a report was asked to show."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.grouping import BUILT_IN, PATH
from kernelmark.analyse.peaks import Peaks, check_peaks
from kernelmark.analyse.table import TableSize
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.trace import Bools


@dataclass(frozen=True)
class View:
    """The options of a report, checked. `Result.report` describes each of them."""

    by: str = PATH
    depth: int | None = None
    top: int | None = None
    filter: str | None = None
    fold: bool | None = None
    graph: str | None = None
    full: bool = False
    collectives: tuple[str, ...] = ()
    peaks: Peaks | None = None
    step: str | None = None
    """As `km.load` takes it. It applies where a report reads its own files."""

    def __post_init__(self) -> None:
        check_peaks(self.peaks or {})
        for name, value in ("depth", self.depth), ("top", self.top):
            if value is not None and not (isinstance(value, Integral) and value >= 1):
                raise KernelmarkError(f"{name} is {value!r}. Give 1 or more, or leave it out.")
        for name, text in ("by", self.by), ("filter", self.filter or ""), ("graph", self.graph or ""):
            if not isinstance(text, str):
                raise KernelmarkError(f"{name} is {text!r}. Give a string, or leave it out.")

    @property
    def for_data(self) -> TableSize:
        """How to cut a table for JSON, CSV and data frames: only as the user asked."""
        return TableSize(self.depth, self.top, self.fold)

    @property
    def for_people(self) -> TableSize:
        """How to cut a table for reading: it is also kept short, unless the user asked for everything."""
        return replace(self.for_data, short=not self.full)

    @property
    def folds_lists(self) -> bool:
        """Whether the lists that people read, such as that of the collectives, sum repeated layers in one row."""
        return not self.full if self.fold is None else self.fold

    def warnings(self, fields: Sequence[str], *, grouped: bool, matched: bool) -> list[str]:
        """Warn of a grouping or a filter that found nothing. `fields` are the trace's, to offer in its place.

        `grouped` says whether any event has a value for `by`, and `matched` whether the filter lets any through."""
        warnings = []
        if not grouped and self.by not in BUILT_IN:
            choices = ", ".join([*BUILT_IN, *fields[:30]])
            warnings.append(f"No event has the field {self.by!r}. This trace can be grouped by: {choices}.")
        if self.filter is not None and not matched:
            warnings.append(f"The filter {self.filter!r} matches nothing.")
        return warnings

    def wanted(self, analysis: Analysis) -> Bools | None:
        """Say for each GPU event whether the filter lets it through, or return None if there is no filter."""
        if self.filter is None:
            return None
        return analysis.grouping(PATH).matching(self.filter) | analysis.grouping(self.by).matching(self.filter)


def texts(given: str | Sequence[str]) -> tuple[str, ...]:
    """Turn an argument that is one string or several into a tuple."""
    return (given,) if isinstance(given, str) else tuple(given)
