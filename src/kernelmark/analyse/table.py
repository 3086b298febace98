"""The table: time by scope or by any other grouping, with statistics over replays or steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelmark.analyse.amounts import Amount, Amounts
from kernelmark.analyse.columns import compact, firsts, median, narrow, quartiles, sums
from kernelmark.analyse.counters import Measured, RowCounters, row_counters
from kernelmark.analyse.grouping import PATH, Grouping
from kernelmark.analyse.limits import Bound, Limits, row_limits
from kernelmark.analyse.parts import Part, Unit
from kernelmark.analyse.tree import Path, Tree, cut, fold
from kernelmark.model import fields
from kernelmark.model.arrays import blocks, concatenated
from kernelmark.model.trace import Bools, Ints

SHORT_TABLE = 20
"""The rows that people get unless they ask for more. With its heading and totals, that fits a screen."""

_FEWEST_SAMPLES = 100
"""Thinning leaves at least so many, which a 99th percentile needs."""
_MOST_CELLS = 2_000_000
"""Bounds a matrix of rows by samples to 16 MB. Beyond that, medians are of evenly spaced samples."""


@dataclass(frozen=True)
class TableSize:
    """How to make a table smaller."""

    depth: int | None = None
    top: int | None = None
    fold: bool | None = None
    short: bool = False
    """Where `fold` or `top` is None, fold and cut as far as it takes to fit a screen."""


@dataclass(slots=True)
class Stat:
    """A time over all the samples, and per sample."""

    sum_ns: int
    median_ns: int
    spread_ns: int
    """Half the distance between the quartiles."""
    min_ns: int
    max_ns: int
    p99_ns: int


@dataclass(slots=True)
class TimeRow(Stat):
    """A scope with its children, or one value of another grouping. Counts and sums are over all the samples."""

    path: Path
    events: int
    self_ns: int
    """The part of `sum_ns` that is in no child."""
    forward_ns: int
    backward_ns: int
    flops_per_s: float | None
    bytes_per_s: float | None
    bound: Bound | None
    """What limits most of its time. None unless the size of half of its work and the GPU's peaks are known."""
    of_peak: float | None
    """How near that part comes to its peak, up to 1."""
    headroom_ns: int | None
    """How much less its work of known size would take at the peaks."""
    shares_a_size: bool
    """It would have a bound, but for holding only some of the kernels that share a size, as those of one op do."""
    dram_read_bytes: int | None
    """This and the next four are from the hardware's counters, where those cover nearly all of its time."""
    dram_write_bytes: int | None
    sm_active: float | None
    tensor_active: float | None
    counters_rough: bool | None
    """Its kernels overlap those of other scopes, or are too short for the samples to tell them apart."""
    folded: int
    """How many siblings the `*` in this row's name stands for; otherwise 0."""
    rest: bool
    """The row gathers siblings that were cut."""
    peak_bytes: int | None = None
    """The activations that it holds at the peak of memory."""

    @property
    def label(self) -> str:
        return "/".join(self.path)


@dataclass
class TimeTable:
    """A part's time by row, with the totals that lead from the rows to its elapsed time.

    In `sum_ns`, exactly: outermost rows + unlabelled + filtered = summed, and summed - overlap + gaps = elapsed."""

    name: str
    by: str
    unit: Unit
    samples: int
    left_out: int
    events: int
    rows: list[TimeRow]
    """Depth first, with siblings by falling time."""
    unlabelled: TimeRow
    """Events with no path, or no value for the grouping."""
    filtered: Stat
    summed: Stat
    overlap: Stat
    busy: Stat
    gaps: Stat
    elapsed: Stat
    period_ns: int | None
    """The median time from the end of one sample to the end of the next."""
    monitored: bool = False
    """The events are the times between a monitor's timers, and not kernels."""


class EventWork(NamedTuple):
    """What the events did, as declared, as the hardware allows, and as measured."""

    amounts: Amounts
    limits: Limits | None
    measured: Measured | None


@dataclass
class Placement:
    """Events placed in the nodes of a tree."""

    tree: Tree
    node: Ints
    """Per event."""
    folded: dict[Path, int]
    """For each path that ends in a `*`, how many siblings that stands for."""
    rests: set[Path]
    """The paths that gather siblings which were cut, such as `(3 more)`."""

    def total(self, values: Ints) -> Ints:
        """Sum a value for each event by node, with the node's descendants."""
        return self.tree.roll_up(sums(self.node, values, len(self.tree)))

    def own_by_sample(self, values: Ints, sample: Ints, samples: int) -> Ints:
        """Sum a value for each event in a matrix of nodes by samples, without the descendants. `sample` is in order."""
        matrix = np.zeros((len(self.tree), samples), np.int64)
        for block in blocks(len(sample)):
            first, width = int(sample[block][0]), int(sample[block][-1] - sample[block][0]) + 1
            cell = self.node[block].astype(np.int64) * width + (sample[block] - first)
            matrix[:, first : first + width] += sums(cell, values[block], len(self.tree) * width).reshape(-1, width)
        return matrix


def place(grouping: Grouping, events: Ints, weight: Ints, shape: TableSize) -> Placement:
    """Place some events in the tree of their keys, folded and cut to a size. The lightest by `weight` are cut."""
    present, key = compact(grouping.key.take(events), len(grouping.keys))
    paths = [grouping.keys[index][: shape.depth] for index in present.tolist()]
    folded: dict[Path, int] = {}
    rests: set[Path] = set()
    top = SHORT_TABLE if shape.top is None and shape.short else shape.top
    crowded = shape.fold is None and shape.short and grouping.by in (PATH, fields.MODULE)
    if shape.fold or (crowded and (len(paths) > SHORT_TABLE or len(Tree(paths)) > SHORT_TABLE)):
        paths, folded = fold(paths) if grouping.by != fields.MODULE else _fold_dotted(paths)
    if top is not None:
        paths, rests = cut(paths, sums(key, weight, len(paths)), top, tidy=shape.top is None)
    tree = Tree(paths)
    return Placement(tree, narrow(tree.nodes(paths)).take(key), folded, rests)


def _fold_dotted(paths: list[Path]) -> tuple[list[Path], dict[Path, int]]:
    """Replace the numbers in dotted module names, so that `layers.0.mlp` becomes `layers.*.mlp`."""
    return [tuple(".".join("*" if s.isdigit() else s for s in name.split(".")) for name in p) for p in paths], {}


def tabulate(
    part: Part, grouping: Grouping, work: EventWork, shape: TableSize, wanted: Bools | None = None
) -> TimeTable:
    """Make the table of a part. `wanted` is a column over all GPU events, and the others count as filtered."""
    timing = part.timing
    shown = part if wanted is None else part.only(wanted, part.name)
    duration = shown.durations()
    placed = place(grouping, shown.events, duration, shape)
    hidden = part.events[:0] if wanted is None else part.events[~wanted[part.events]]
    rows = _rows(shown, duration, placed, work, hidden)
    weight = [-1 if row.rest else row.sum_ns for row in rows]
    filtered = np.zeros(part.samples, np.int64)
    if wanted is not None:
        filtered = timing.summed - sums(shown.sample, duration, part.samples)
    overlap, gaps = timing.summed - timing.busy, timing.elapsed - timing.busy
    ends = np.sort(timing.end)
    stats = stat(filtered), stat(timing.summed), stat(overlap), stat(timing.busy), stat(gaps), stat(timing.elapsed)
    return TimeTable(
        part.name,
        grouping.by,
        part.unit,
        part.samples,
        part.left_out,
        len(part.events),
        [rows[node] for node in placed.tree.heaviest_first(weight)],
        rows[0],
        *stats,
        median(ends[1:] - ends[:-1]) if part.samples > 1 else None,
    )


def stat(values: Ints) -> Stat:
    """Summarise a time that has one value for each sample."""
    ordered = np.sort(values)[None]
    low, first, middle, third, high = (int(column[0]) for column in quartiles(ordered))
    return Stat(int(values.sum()), middle, (third - first) // 2, low, high, int(_p99(ordered)[0]))


def _p99(ordered: Ints) -> Ints:
    """Return the 99th percentile of each sorted row, by the nearest-rank method."""
    return ordered[:, -1 - ordered.shape[1] // 100]


def thinned(part: Part, rows: int) -> tuple[Bools | slice, Ints, int]:
    """Pick evenly spaced samples, if a matrix of all by `rows` would outgrow the trace's own columns.

    Returns which of the part's events to use for statistics, their samples, and the number of samples."""
    stride = min(-(-rows * part.samples // _MOST_CELLS), max(part.samples // _FEWEST_SAMPLES, 1))
    if stride <= 1:
        return slice(None), part.sample, part.samples
    used = part.sample % stride == 0
    return used, part.sample[used] // stride, -(-part.samples // stride)


def _rows(part: Part, duration: Ints, placed: Placement, work: EventWork, hidden: Ints) -> list[TimeRow]:
    """Make a row for each node. The root's has only its own events: the unlabelled ones. `hidden` were filtered out."""
    tree, size, total = placed.tree, len(placed.tree), placed.tree.row_totals
    own_ns = sums(placed.node, duration, size)
    sum_ns = total(own_ns)
    passes = work.amounts.forward.take(part.events), work.amounts.backward.take(part.events)
    # In the order of the fields of `TimeRow`.
    columns = (
        sum_ns.tolist(),
        *(column.tolist() for column in _times_per_sample(part, duration, placed, sum_ns)),
        tree.paths,
        total(sums(placed.node, None, size)).tolist(),
        own_ns.tolist(),
        *(total(sums(placed.node[in_pass], duration[in_pass], size)).tolist() for in_pass in passes),
        *_work_columns(part.events, duration, placed, work, hidden, sum_ns),
        [placed.folded.get(path, 0) for path in tree.paths],
        [path in placed.rests for path in tree.paths],
    )
    return [TimeRow(*values) for values in zip(*columns, strict=True)]


def _times_per_sample(part: Part, duration: Ints, placed: Placement, sum_ns: Ints) -> tuple[Ints, ...]:
    """Compute each row's median, spread, minimum, maximum and 99th percentile over the samples."""
    used, sample, samples = thinned(part, len(placed.tree))
    if samples == 1:
        matrix = sum_ns[:, None]
    else:
        some = Placement(placed.tree, placed.node[used], {}, set())
        matrix = placed.tree.row_totals(some.own_by_sample(duration[used], sample, samples))
        matrix.sort(axis=1)
    low, first, middle, third, high = quartiles(matrix)
    return middle, (third - first) // 2, low, high, _p99(matrix)


def _work_columns(
    events: Ints, duration: Ints, placed: Placement, work: EventWork, hidden: Ints, sum_ns: Ints
) -> list[Sequence[Any]]:
    """Compute the columns of the rows from `flops_per_s` to `counters_rough`."""
    size, total, (amounts, limits, measured) = len(placed.tree), placed.tree.row_totals, work

    def by_row(values: NDArray[Any]) -> NDArray[Any]:
        return total(np.bincount(placed.node, values, size))

    # A row that has only some of the events which share an amount gets no rates and no bound.
    splits_a_pool = np.zeros(size, bool)
    for amount in filter(None, (amounts.flops, amounts.moved_bytes)):
        splits_a_pool |= total(_split_pools(placed, amount.pool[events], amount.pool[hidden])) > 0

    def rates(amount: Amount | None) -> list[float | None]:
        if amount is None:
            return [None] * size
        done = np.where(splits_a_pool, 0, by_row(amount.value[events])).tolist()
        # Rolling up doubles leaves rounding errors in rows that have no work.
        return [1e9 * own / ns if own > 0.5 and ns else None for own, ns in zip(done, sum_ns.tolist(), strict=True)]

    bounds = row_limits(limits, events, duration, by_row) if limits else [(None, None, None)] * size
    shares_a_size = [False] * size
    for node in np.flatnonzero(splits_a_pool).tolist():
        shares_a_size[node], bounds[node] = bounds[node][0] is not None, (None, None, None)
    counters = row_counters(measured, events, duration, by_row) if measured else [None] * size
    return [
        rates(amounts.flops),
        rates(amounts.moved_bytes),
        *zip(*bounds, strict=True),
        shares_a_size,
        *zip(*(row or (None,) * len(RowCounters._fields) for row in counters), strict=True),
    ]


def _split_pools(placed: Placement, pool: Ints, hidden_pools: Ints) -> Ints:
    """Give each node a number whose sum over a subtree is positive just where that holds only part of a pool.

    A pool is the events that share one amount: see `Amount.pool`."""
    size = len(placed.tree)
    pools, nodes = np.divmod(np.unique(pool[pool >= 0].astype(np.int64) * size + placed.node[pool >= 0]), size)
    count = sums(nodes, None, size)
    begins = firsts(pools)
    ends = concatenated(begins, len(pools))[1:]
    whole = ~np.isin(pools[begins], hidden_pools)
    # Nodes are numbered depth first, so the subtree that holds the first and the last holds them all.
    for first, last, held in zip(
        *(column[whole].tolist() for column in (nodes[begins], nodes[ends - 1], ends - begins)), strict=True
    ):
        ancestor = placed.tree.common_ancestor(first, last)
        # The root's row has only its own events.
        if ancestor or not last:
            count[ancestor] -= held
    return count
