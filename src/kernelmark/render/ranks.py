"""The report on several ranks."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernelmark.analyse.analysis import GraphCounts, Totals
from kernelmark.analyse.grouping import PATH
from kernelmark.analyse.table import SHORT_TABLE
from kernelmark.model.text import counted, listed
from kernelmark.ranks.missing import missing_warning
from kernelmark.ranks.spread import LateRank, Spread, SpreadRow, Summary
from kernelmark.render.blocks import Block, Heading, Sentence
from kernelmark.render.document import Document
from kernelmark.render.ranks_finding import ranks_finding
from kernelmark.render.schema import VERSION, Record
from kernelmark.render.schema import ranks as schema
from kernelmark.render.schema.report import gpu_record, graphs_record
from kernelmark.render.tables.outline import no_value
from kernelmark.render.tables.ranks import late_rank_blocks, rank_blocks, spread_blocks
from kernelmark.render.view import View

_SHORT_LIST = 8
"""The most ranks that the terminal lists. Of more, it keeps the stragglers and those that compute most and least."""
_FEW = 4
"""How many late ranks the terminal shows, and how many collectives of each."""


@dataclass
class LeftOut:
    """A file that is not in the report, and a sentence that says why."""

    trace: str
    reason: str


class RanksReport(Document):
    """A report on several ranks: how each label's time varies across them, and which ranks the others wait for."""

    def __init__(self, summaries: list[Summary], view: View, unreadable: list[LeftOut], skipped: list[LeftOut]) -> None:
        self._spread, self._view = Spread(summaries), view
        self.by = view.by
        self.ranks = self._spread.ranks
        self.unit = self._spread.unit
        """What the times of a row's spread are per: "step", "replay" or "trace"."""
        self.unreadable, self.skipped = unreadable, skipped

    @property
    def gpu(self) -> Totals:
        """The totals of all ranks. The span is that of the longest rank, since their clocks need not agree."""
        return Totals(
            events=sum(rank.gpu.events for rank in self.ranks),
            sum_ns=sum(rank.gpu.sum_ns for rank in self.ranks),
            busy_ns=sum(rank.gpu.busy_ns for rank in self.ranks),
            span_ns=max(rank.gpu.span_ns for rank in self.ranks),
        )

    @property
    def graphs(self) -> GraphCounts:
        """The counts of graph work, added up over all ranks."""
        return GraphCounts(*map(sum, zip(*(vars(rank.graphs).values() for rank in self.ranks), strict=True)))

    @cached_property
    def _all_rows(self) -> list[SpreadRow]:
        return self._spread.rows(self._view.depth, self._view.top, bool(self._view.fold))

    @cached_property
    def rows(self) -> list[SpreadRow]:
        """Each label's time on each rank, with its least, median and most."""
        return [row for row in self._all_rows if not row.rest and (row.path or self.by != PATH)]

    @cached_property
    def _late_ranks(self) -> list[LateRank]:
        return self._spread.late_ranks(folded=bool(self._view.fold))

    @property
    def stragglers(self) -> list[LateRank]:
        """The ranks that hold the others up. The one that they wait for longest comes first."""
        return [rank for rank in self._late_ranks if rank.is_straggler]

    @property
    def straggler(self) -> LateRank | None:
        """The first of `stragglers`, if there is one."""
        return self.stragglers[0] if self.stragglers else None

    @cached_property
    def warnings(self) -> list[str]:
        """What is wrong with the set of files and with the options, and then the warnings of each rank."""
        summaries = self._spread.summaries
        fields = sorted({name for summary in summaries for name in summary.fields})
        grouped, matched = any(summary.grouped for summary in summaries), any(summary.own for summary in summaries)
        return [
            *self._file_warnings(),
            *self._view.warnings(fields, grouped=grouped, matched=matched),
            *dict.fromkeys(warning for summary in summaries for warning in summary.warnings),
        ]

    def _file_warnings(self) -> list[str]:
        """Say where the files are not exactly one trace for each rank of one job."""
        warnings = [f"A rank is left out: {file.reason}" for file in self.unreadable]
        if self._spread.world_size and self._spread.missing:
            warnings.append(missing_warning(self._spread.world_size, self._spread.missing))
        if len(sizes := sorted({summary.world_size for summary in self._spread.summaries if summary.world_size})) > 1:
            warnings.append(
                f"The files come from jobs of different sizes ({listed(list(map(str, sizes)))} ranks). "
                "Name the files of one job."
            )
        if len(self.ranks) > 1 and not (sizes or self._spread.communicates):
            warnings.append(
                "The files are taken for the ranks of one job, but none says so or has a collective. "
                "To compare separate runs, use `kernelmark diff`."
            )
        if self.skipped:
            names = [os.path.basename(file.trace) for file in self.skipped]
            warnings.append(f"Skipped {counted(len(names), 'file')} with no single rank's GPU work: {listed(names)}.")
        if repeated := [number for number, files in Counter(rank.rank for rank in self.ranks).items() if files > 1]:
            warnings.append(
                f"Several files have rank {repeated[0]}. Each counts as a rank: name the files that you mean."
            )
        return warnings

    @property
    def finding(self) -> str:
        """Who the stragglers are, in a few sentences."""
        return ranks_finding(self._spread, self.stragglers, self.by)

    def to_dict(self) -> Record:
        return {
            "kernelmark_report": VERSION,
            "by": self.by,
            "unit": self.unit,
            "gpu": gpu_record(self.gpu),
            "graphs": graphs_record(self.graphs),
            "straggler": schema.straggler_record(self.straggler) if self.straggler else None,
            "stragglers": [schema.straggler_record(straggler) for straggler in self.stragglers],
            "bubble_ns": round(self._spread.bubble.ns) if self._spread.bubble else None,
            "world_size": self._spread.world_size,
            "missing_ranks": list(self._spread.missing),
            "ranks": [schema.rank_record(rank) for rank in self.ranks],
            "collectives": self._collective_records(),
            "rows": self._row_records(),
            "unreadable": [{"trace": file.trace, "reason": file.reason} for file in self.unreadable],
            "skipped": [{"trace": file.trace, "reason": file.reason} for file in self.skipped],
            "warnings": self.warnings,
        }

    def _collective_records(self) -> list[Record]:
        records = [schema.late_place_record(rank, place) for rank in self._late_ranks for place in rank.places]
        return sorted(records, key=lambda record: -record["wait_ns"])

    def _row_records(self) -> list[Record]:
        return [schema.row_record(row, row.label if row.path else no_value(self.by)) for row in self.rows]

    def _flat_row_records(self) -> list[Record]:
        """Give each rank's time a column of its own."""
        columns = [f"{rank.name} ns".replace(" ", "_") for rank in self.ranks]
        records = self._row_records()
        for record in records:
            record.update(zip(columns, record.pop("by_rank_ns"), strict=True))
        return records

    def _sections(self) -> dict[str, Callable[[], list[Record]]]:
        return {
            "rows": self._flat_row_records,
            "ranks": lambda: list(map(schema.flat_rank_record, self.ranks)),
            "collectives": self._collective_records,
        }

    def _inputs(self) -> Sequence[str]:
        return [
            *(trace for rank in self.ranks for trace in rank.traces),
            *(file.trace for file in self.unreadable + self.skipped),
        ]

    def _page(self) -> str:
        from kernelmark.render.html.ranks import ranks_page

        rows = [row for row in self._all_rows if not row.rest]
        late = self._shown_late_ranks()
        stragglers = [straggler.name for straggler in self.stragglers]
        return ranks_page(self._spread, rows, late, self.by, stragglers, self.finding, self.warnings)

    def _blocks(self) -> list[Block]:
        ranks = counted(len(self.ranks), "rank")
        if self._spread.missing:
            ranks += f" of {self._spread.world_size:,}"
        if self.unreadable:
            ranks += f" ({len(self.unreadable):,} more unreadable)"
        heading = Heading(f"{ranks}: {counted(self.gpu.events, 'GPU event')}")
        return [
            heading,
            Sentence(self.finding),
            *self._rank_blocks(),
            *late_rank_blocks(self._shown_late_ranks(), self.unit, None if self._view.full else _FEW),
            *self._row_blocks(),
        ]

    def _shown_late_ranks(self) -> list[LateRank]:
        """List the late ranks for people. Unlike in the data, their scopes are folded by default."""
        return self._spread.late_ranks(folded=self._view.folds_lists)

    def _rank_blocks(self) -> list[Block]:
        shown = list(zip(self.ranks, self._spread.repeats, strict=True))
        late = {straggler.name for straggler in self.stragglers}
        if not self._view.full and len(shown) > _SHORT_LIST:
            shown.sort(key=lambda pair: (pair[0].name not in late, -pair[0].computing_ns / pair[1]))
            shown = shown[: _SHORT_LIST - 2] + shown[-2:]
        blocks = rank_blocks(shown, self.unit, late)
        if hidden := len(self.ranks) - len(shown):
            blocks.append(Sentence(f"({hidden:,} more, between those that compute most and least)"))
        return blocks

    def _row_blocks(self) -> list[Block]:
        view = self._view
        top = view.top or (None if view.full else SHORT_TABLE)
        crowded = not view.full and self.by == PATH and len(self.rows) > SHORT_TABLE
        rows = self._spread.rows(view.depth, top, crowded if view.fold is None else view.fold)
        return spread_blocks(rows, self.by, self.unit)
