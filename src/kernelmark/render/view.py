"""What a report was asked to show."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.grouping import PATH
from kernelmark.analyse.table import TableSize
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.trace import Bools


@dataclass(frozen=True)
class View:
    """`Result.report` describes each."""

    by: str = PATH
    depth: int | None = None
    top: int | None = None
    filter: str | None = None
    fold: bool | None = None
    graph: str | None = None
    full: bool = False

    def __post_init__(self) -> None:
        for name, value in ("depth", self.depth), ("top", self.top):
            if value is not None and value < 1:
                raise KernelmarkError(f"{name} is {value}. Give 1 or more, or leave it out.")

    @property
    def for_data(self) -> TableSize:
        return TableSize(self.depth, self.top, self.fold)

    @property
    def for_people(self) -> TableSize:
        return replace(self.for_data, short=not self.full)

    def wanted(self, analysis: Analysis) -> Bools | None:
        """Per GPU event, whether the filter lets it through."""
        if self.filter is None:
            return None
        return analysis.grouping(PATH).matching(self.filter) | analysis.grouping(self.by).matching(self.filter)
