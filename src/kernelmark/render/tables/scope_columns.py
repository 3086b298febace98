"""The columns of the main table, for the terminal and for the page alike.

The table's lines are `TimeRow`s, and the totals below them are plain `Stat`s. A cell whose value is None stays empty,
and a column with only empty cells is left out, so each function here can offer columns that most traces cannot fill.
In a narrow terminal, the columns that say what limits a row are the last of the optional ones to go.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kernelmark.analyse.critical import CriticalPath, CriticalScope
from kernelmark.analyse.grouping import PATH
from kernelmark.analyse.limits import Bound
from kernelmark.analyse.table import Stat, TimeRow, TimeTable
from kernelmark.model.units import percent
from kernelmark.render.columns import BAR, COUNT, GIGA, ROUGH_SHARE, SHARE, SIZE, TERA, Column, Format, Medium

_Columns = list[Column[Stat]]


def scope_columns(
    table: TimeTable, rows: Sequence[TimeRow], times: Format, critical: CriticalPath | None = None, *, mixed: bool
) -> _Columns:
    """Make all the columns, in order. `rows` are those on show, and `times` spells a time in the table's unit.

    Samples that are `mixed` are steps of several kinds. Their median means little, so the mean takes its place."""
    share = _of_rows(lambda row: row.sum_ns / (table.summed.sum_ns or 1))
    return [
        *_time_columns(table, times, mixed),
        *_part_columns(table, rows, times),
        *(_critical_path_columns(critical, times) if critical else []),
        *_size_columns(table, rows),
        *_counter_columns(),
        *_limit_columns(table, rows, times),
        Column("share", share, SHARE, hint="Of summed time", leads=True),
        Column("", share, BAR, optional=9, only="text"),
    ]


def bound_text(bound: Bound | None, of_peak: float | None) -> str | None:
    """Say what limits some work and how near it comes to that peak, as in "memory 85%". Latency has no peak."""
    return bound if of_peak is None or bound == "latency" else f"{bound} {percent(of_peak, 1)}"


def _of_rows(value: Callable[[TimeRow], object]) -> Callable[[Stat], object]:
    """Make a column's function from one that only rows have a value for, and not the totals."""
    return lambda stat: value(stat) if isinstance(stat, TimeRow) else None


def _time_columns(table: TimeTable, times: Format, mixed: bool) -> _Columns:
    """Make the columns of a line's time in one replay or step."""
    if table.samples <= 1:
        return [Column("time", lambda stat: stat.median_ns, times)]
    if mixed:
        return [Column("mean", lambda stat: stat.sum_ns / table.samples, times)]
    columns: _Columns = [
        Column("median", lambda stat: stat.median_ns, times),
        Column("±", lambda stat: stat.spread_ns, times, optional=3, hint="Half the distance between the quartiles"),
    ]
    if table.monitored:
        columns.append(Column("p99", lambda stat: stat.p99_ns, times, hint="99th percentile"))
    return [*columns, Column("mean", lambda stat: stat.sum_ns / table.samples, times, optional=6, only="text")]


def _part_columns(table: TimeTable, rows: Sequence[TimeRow], times: Format) -> _Columns:
    """Make the columns that split a row's mean: its time outside inner scopes, and its time in each pass."""
    parents = {row.path[:-1] for row in rows if len(row.path) > 1}
    # A model that does not train, such as a teacher, has no passes to tell apart. By path, a model is a root.
    depth = 1 if table.by == PATH else 0
    trained_models = {row.path[:depth] for row in rows if row.backward_ns}

    def own(row: TimeRow) -> float | None:
        return row.self_ns / table.samples if row.self_ns and row.path in parents else None

    def forward(row: TimeRow) -> float | None:
        is_trained = row.backward_ns or (row.path and row.path[:depth] in trained_models)
        return row.forward_ns / table.samples if row.forward_ns and is_trained else None

    return [
        Column("self", _of_rows(own), times, optional=5, hint="In no inner scope"),
        Column("forward", _of_rows(forward), times, optional=2),
        Column("backward", _of_rows(lambda row: row.backward_ns / table.samples or None), times, optional=2),
    ]


def _critical_path_columns(critical: CriticalPath, times: Format) -> _Columns:
    on_path = {scope.path: scope for scope in critical.scopes}

    def column(title: str, value: Callable[[CriticalScope], int | None], hint: str) -> Column[Stat]:
        cell = _of_rows(lambda row: value(on_path[row.path]) if row.path in on_path else None)
        return Column(title, cell, times, hint=hint)

    saving = "How much shorter a replay would be if this ran twice as fast"
    return [
        column("critical", lambda scope: scope.on_path_ns, "Time on a typical replay's critical path"),
        column("2× saves", lambda scope: scope.saving_2x_ns, saving),
    ]


def _size_columns(table: TimeTable, rows: Sequence[TimeRow]) -> _Columns:
    """Make the columns of how much work a row does: its kernels, its memory, and its rates."""

    def kernels(stat: Stat) -> float | None:
        if table.monitored:  # The monitor times scopes, and sees no kernels.
            return None
        if stat is table.summed:
            return table.events / table.samples
        return stat.events / table.samples if isinstance(stat, TimeRow) else None

    # In the terminal, the column "bound" says the same in less room.
    rates: Medium | None = "page" if table.by == PATH and any(row.bound for row in rows) else None
    held = "The activations that it holds at the peak of memory"
    return [
        Column("kernels", kernels, COUNT),
        Column("memory", _of_rows(lambda row: row.peak_bytes or None), SIZE, optional=3, hint=held),
        Column("TFLOP/s", _of_rows(lambda row: row.flops_per_s), TERA, optional=4, key="flops_per_s", only=rates),
        Column("GB/s", _of_rows(lambda row: row.bytes_per_s), GIGA, optional=4, key="bytes_per_s", only=rates),
    ]


def _counter_columns() -> _Columns:
    """Make the columns of the hardware counters."""

    def dram_rate(row: TimeRow) -> float | None:
        if row.dram_read_bytes is None or row.dram_write_bytes is None or not row.sum_ns:
            return None
        return 1e9 * (row.dram_read_bytes + row.dram_write_bytes) / row.sum_ns

    active = "The share of its time in which they were active"
    rough = "Its kernels overlap others, or are shorter than a sample"
    return [
        Column("DRAM GB/s", _of_rows(dram_rate), GIGA, optional=1, hint="Read and written, as measured"),
        Column("tensor", _of_rows(lambda row: row.tensor_active), ROUGH_SHARE, optional=4, hint=active),
        Column("SMs", _of_rows(lambda row: row.sm_active), ROUGH_SHARE, optional=5, hint=active),
        Column("counters", _of_rows(lambda row: "rough" if row.counters_rough else None), optional=1, hint=rough),
    ]


def _limit_columns(table: TimeTable, rows: Sequence[TimeRow], times: Format) -> _Columns:
    """Make the columns of how far a row is from the GPU's peaks."""
    has_bounds = any(row.bound for row in rows)

    def bound(row: TimeRow) -> str | None:
        if row.bound is None:
            why = "size shared" if row.shares_a_size else "size unknown"
            return why if has_bounds and not row.rest else None
        return bound_text(row.bound, row.of_peak)

    def headroom(row: TimeRow) -> float | None:
        return None if row.headroom_ns is None else row.headroom_ns / table.samples

    return [
        Column("bound", _of_rows(bound), optional=1, hint="What limits it, and its share of that peak"),
        Column("headroom", _of_rows(headroom), times, only="page", hint="What it would save at the peaks"),
    ]
