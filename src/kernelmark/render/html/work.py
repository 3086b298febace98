"""What a picked row consists of: the events of a table, gathered by everything that the page can tell apart."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.columns import sums
from kernelmark.analyse.grouping import KERNEL
from kernelmark.analyse.parts import Part
from kernelmark.analyse.table import TableSize, place
from kernelmark.analyse.tree import Path
from kernelmark.model.arrays import Bools, Ints, distinct, filled
from kernelmark.model.fields import OP, SHAPES, SOURCE
from kernelmark.model.kernel_names import short_kernel
from kernelmark.render.html.charts import Charts, ChartWork


class Work:
    def __init__(self, analysis: Analysis, part: Part, groupings: Iterable[str], wanted: Bools | None) -> None:
        self._analysis, self._samples = analysis, part.samples
        shown = part if wanted is None else part.only(wanted, part.name)
        keys = [analysis.grouping(by).key[shown.events] for by in sorted({*groupings, KERNEL, OP, SHAPES, SOURCE})]
        first, entry = distinct(*keys)
        self._events, self._entry, self._examples = shown.events, entry, shown.events[first]
        self._times, self._counts = sums(entry, shown.durations(), len(first)), sums(entry, None, len(first))

    def entries_of(self, events: Ints) -> list[int]:
        """-1 for an event that was filtered out."""
        entry = filled(len(self._analysis.gpu))
        entry[self._events] = self._entry
        found: list[int] = entry[events].tolist()
        return found

    def rows_in(self, by: str, size: TableSize, paths: Sequence[Path]) -> list[int]:
        """For each entry, the innermost of a table's rows that holds it."""
        placed = place(self._analysis.grouping(by), self._examples, self._times, size)
        row = {path: at for at, path in enumerate(paths)}
        return [row[placed.tree.paths[node]] for node in placed.node.tolist()]

    def chart(self, charts: Charts) -> ChartWork:
        kernels, *fields = (self._analysis.grouping(by).labels(self._examples) for by in (KERNEL, OP, SHAPES, SOURCE))
        columns = list(map(short_kernel, kernels)), kernels, *fields
        kernel, whole, op, shapes, source = ([charts.string(name) for name in column] for column in columns)
        times, runs = np.rint(self._times / self._samples).astype(np.int64), np.round(self._counts / self._samples, 4)
        return ChartWork(kernel, whole, op, shapes, source, times.tolist(), runs.tolist())
