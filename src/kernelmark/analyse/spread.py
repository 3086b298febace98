"""Ranks: the small summary of each, each label's spread across them, and the one that the others wait for."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from kernelmark.analyse.analysis import Analysis, GraphCounts, Totals
from kernelmark.analyse.columns import extent, sums
from kernelmark.analyse.table import TableSize, place
from kernelmark.analyse.tree import Path, Tree, cut, fold
from kernelmark.model.trace import UNTIMED, Bools

_NOTABLE = 0.05


@dataclass
class Rank:
    """Times are over its whole trace."""

    rank: int
    name: str
    """"rank 3", with more where several files have that rank."""
    trace: str
    gpu: Totals
    graphs: GraphCounts
    steps: int
    """Those that launched GPU work; 0 where the trace has none."""
    computing_ns: int
    """Something other than a collective ran."""
    communication_ns: int
    """Only collectives ran. This includes their waiting for other ranks."""
    idle_ns: int


@dataclass
class Summary:
    """All that is kept of one rank's trace. Its size does not grow with the trace's length."""

    rank: Rank
    own: dict[Path, tuple[int, int, int]]
    """Per path, without its children: events, their time, and the part of it in collectives."""
    warnings: list[str]


def summarise(analysis: Analysis, rank: int, by: str, wanted: Bools | None) -> Summary:
    gpu, totals, is_collective = analysis.gpu, analysis.totals, analysis.collectives.is_collective
    computing = extent(gpu.start, np.where(is_collective, UNTIMED, gpu.duration))[0]
    steps = analysis.steps.samples + analysis.steps.left_out if analysis.steps else 0
    times = computing, totals.busy_ns - computing, totals.span_ns - totals.busy_ns
    about = Rank(rank, f"rank {rank}", analysis.labelled.trace.name, totals, analysis.graph_counts, steps, *times)
    part = analysis.whole if wanted is None else analysis.whole.only(wanted, "")
    duration = part.durations()
    placed = place(analysis.grouping(by), part.events, duration, TableSize())
    weights = None, duration, duration * is_collective[part.events]
    columns = (sums(placed.node, each, len(placed.tree)).tolist() for each in weights)
    own = {path: (n, ns, collective) for path, n, ns, collective in zip(placed.tree.paths, *columns, strict=True) if n}
    return Summary(about, own, analysis.warnings)


@dataclass(slots=True)
class SpreadRow:
    """`events` and `sum_ns` add up all the ranks. The other times are per step or replay, one value a rank."""

    path: Path
    events: int
    sum_ns: int
    min_ns: int
    median_ns: int
    max_ns: int
    slowest: str
    by_rank_ns: list[int]
    collective: bool
    """Mostly collectives, in which the slowest rank is the one that waits longest for the others."""
    folded: int
    rest: bool

    @property
    def label(self) -> str:
        return "/".join(self.path)


@dataclass
class Straggler:
    rank: int
    name: str
    cause: Literal["computation", "host", "unknown"]
    """Unknown where the others wait for it, but its own trace does not show why."""
    excess_ns: int
    """Per step or replay: how much longer it computes, or idles, than the median of the others."""
    peers_wait_ns: int
    """How much longer the others, by their median, are in collectives with nothing beside them."""
    label: str | None
    """The scope that explains most of its excess computation."""


class Spread:
    def __init__(self, summaries: Sequence[Summary]) -> None:
        self.summaries = summaries
        self.ranks = ranks = [summary.rank for summary in summaries]
        self.unit, self.repeats = "trace", [1] * len(ranks)
        # Ranks' windows can differ in length.
        if all(rank.steps for rank in ranks):
            self.unit, self.repeats = "step", [rank.steps for rank in ranks]
        elif all(rank.graphs.launches for rank in ranks):
            self.unit, self.repeats = "replay", [rank.graphs.launches for rank in ranks]

    def rows(self, depth: int | None = None, top: int | None = None, folding: bool = False) -> list[SpreadRow]:
        """Depth first, with siblings by falling time; then the events with no path, if there are any."""
        keys = list(dict.fromkeys(path for summary in self.summaries for path in summary.own))
        paths, folded, rests = [key[:depth] for key in keys], dict[Path, int](), set[Path]()
        if folding:
            paths, folded = fold(paths)
        if top is not None:
            weight = [sum(summary.own[key][1] for summary in self.summaries if key in summary.own) for key in keys]
            paths, rests = cut(paths, np.array(weight), top)
        tree = Tree(paths)
        node = dict(zip(keys, tree.nodes(paths).tolist(), strict=True))
        own = np.zeros((len(tree), len(self.ranks), 3), np.int64)
        for column, summary in enumerate(self.summaries):
            if summary.own:
                np.add.at(own[:, column], [node[key] for key in summary.own], list(summary.own.values()))
        total = tree.roll_up(own)
        total[0] = own[0]
        rows = []
        each_rank = (total[:, :, 1] // np.array(self.repeats)).tolist()
        for path, (events, time, collective), times in zip(
            tree.paths, total.sum(axis=1).tolist(), each_rank, strict=True
        ):
            spread = min(times), int(statistics.median(times)), max(times), self.ranks[times.index(max(times))].name
            marks = 2 * collective > time, folded.get(path, 0), path in rests
            rows.append(SpreadRow(path, events, time, *spread, times, *marks))
        order = tree.heaviest_first([-1 if row.rest else row.sum_ns for row in rows])
        return [rows[node] for node in [*order, 0] if rows[node].events]

    def straggler(self) -> Straggler | None:
        """A rank that is late makes its peers wait in their collectives, so a long collective marks a victim."""
        if len(self.ranks) < 2:
            return None
        computing, communicating, idle = (
            [getattr(rank, name) // repeats for rank, repeats in zip(self.ranks, self.repeats, strict=True)]
            for name in ("computing_ns", "communication_ns", "idle_ns")
        )
        summed = [
            sum(time - collective for _, time, collective in summary.own.values()) // repeats
            for summary, repeats in zip(self.summaries, self.repeats, strict=True)
        ]
        latest = communicating.index(min(communicating))
        waited_for = -_excess(communicating, latest) > _NOTABLE * (
            computing[latest] + communicating[latest] + idle[latest]
        )
        busiest, work = computing.index(max(computing)), computing
        # Kernels that are slow behind other kernels show only in the sum. But a collective that waits slows the
        # kernels beside it too, so the sum must not accuse a rank that is kept waiting.
        if _excess(work, busiest) <= _NOTABLE * work[busiest] and (not waited_for or summed[latest] == max(summed)):
            busiest, work = summed.index(max(summed)), summed
        slow = _excess(work, busiest) > _NOTABLE * work[busiest]
        lateness = _excess(idle, latest)
        held_up = waited_for and lateness > -_excess(communicating, latest) / 2
        if held_up and not (slow and lateness < 4 * _excess(work, busiest)):
            rank = self.ranks[latest]
            return Straggler(rank.rank, rank.name, "host", lateness, -_excess(communicating, latest), None)
        if slow:
            rank, wait = self.ranks[busiest], max(-_excess(communicating, busiest), 0)
            return Straggler(rank.rank, rank.name, "computation", _excess(work, busiest), wait, self._cause(busiest))
        if waited_for:
            return Straggler(
                self.ranks[latest].rank, self.ranks[latest].name, "unknown", 0, -_excess(communicating, latest), None
            )
        return None

    def _cause(self, column: int) -> str | None:
        computation = [
            replace(
                summary, own={path: (n, time - collective, 0) for path, (n, time, collective) in summary.own.items()}
            )
            for summary in self.summaries
        ]
        excess = {row.path: _excess(row.by_rank_ns, column) for row in Spread(computation).rows() if row.path}
        most = max(excess.values(), default=0)
        found = [path for path, each in excess.items() if each >= 0.7 * most > 0]
        return "/".join(max(found, key=lambda path: (len(path), excess[path]))) if found else None


def _excess(values: list[int], one: int) -> int:
    return values[one] - int(statistics.median(values[:one] + values[one + 1 :]))
