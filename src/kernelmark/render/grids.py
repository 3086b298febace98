"""The tables of a report, as people see them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from kernelmark.analyse.analysis import EAGER_WORK
from kernelmark.analyse.communication import Communication
from kernelmark.analyse.critical import CriticalPath
from kernelmark.analyse.grouping import KERNEL, PATH
from kernelmark.analyse.idle import Idle
from kernelmark.analyse.launches import Launches
from kernelmark.analyse.spread import SpreadRow
from kernelmark.analyse.table import Stat, TimeRow, TimeTable
from kernelmark.analyse.tree import Path
from kernelmark.model.kernel_names import short_kernels
from kernelmark.model.text import counted
from kernelmark.model.units import Scale, count, percent, rate, size, time
from kernelmark.render.blocks import Block, Column, Grid, Heading, Sentence

_Row = TypeVar("_Row", TimeRow, SpreadRow)

_BAR = 10
_LONGEST_CHAIN = 56


def no_value(by: str) -> str:
    return "(unlabelled)" if by == PATH else f"(no {by})"


def more(hidden: int) -> list[Block]:
    return [Sentence(f"({hidden:,} more)")] if hidden else []


def title_of(by: str) -> str:
    return "scope" if by == PATH else by


def outline(paths: Sequence[Path], names: Sequence[str], weights: Sequence[object]) -> list[tuple[int, str, int]]:
    """For rows in depth-first order, the lines to show: (row, name, indent).

    A scope that weighs the same as its only child shares its line, as `model/layers`."""
    children = Counter(path[:-1] for path in paths)
    lines: list[tuple[int, str, int]] = []
    indents: dict[Path, int] = {(): -1}
    for row, path in enumerate(paths):
        above = path[:-1]
        only = row > 0 and paths[row - 1] == above and children[above] == 1 and weights[row - 1] == weights[row]
        if only and len(lines[-1][1]) + len(names[row]) + 2 * lines[-1][2] < _LONGEST_CHAIN:
            indents[path] = indents[above]
            lines[-1] = row, f"{lines[-1][1]}/{names[row]}", indents[path]
        else:
            indents[path] = indents.get(above, -1) + 1
            lines.append((row, names[row], indents[path]))
    return lines


def outline_of(rows: Sequence[_Row], by: str) -> list[tuple[_Row, str, int]]:
    """The lines of a table that may be folded and cut. A row with no path stays last."""
    siblings = Counter(row.path[:-1] for row in rows)
    # A scope whose children were all cut needs no line to say so.
    kept = [row for row in rows if row.path and not (row.rest and siblings[row.path[:-1]] == 1 and len(row.path) > 1)]
    names = [row.path[-1] for row in kept]
    if by == KERNEL:
        names = [
            whole if row.rest else short for row, whole, short in zip(kept, names, short_kernels(names), strict=True)
        ]
    names = [f"{name} ×{row.folded}" if row.folded else name for name, row in zip(names, kept, strict=True)]
    lines = outline([row.path for row in kept], names, [row.events for row in kept])
    pathless = [(row, no_value(by), 0) for row in rows if not row.path and row.events]
    return [(kept[row], name, indent) for row, name, indent in lines] + pathless


def _bar(share: float) -> str:
    full, eighths = divmod(round(share * _BAR * 8), 8)
    return "█" * full + " ▏▎▍▌▋▊▉"[eighths].strip()


def table_heading(table: TimeTable, scale: Scale) -> str:
    name = table.name[0].upper() + table.name[1:]
    if table.unit == "replay":
        name = name if table.name.startswith("graph ") else f"Graph {table.name}"
    if table.unit == "trace":
        return f"{name}: {scale.unit} in the whole trace"
    partial = f" ({table.left_out:,} partial left out)" if table.left_out else ""
    return f"{name}: {scale.unit} per {table.unit}, over {counted(table.samples, table.unit)}{partial}"


def table_blocks(table: TimeTable) -> list[Block]:
    samples, whole = table.samples, table.summed.sum_ns
    # The gaps of eager work alone are mostly the replays.
    has_gaps = table.name != EAGER_WORK or table.unit == "replay"
    scale = Scale.reaching(max(table.elapsed.median_ns * has_gaps, table.summed.median_ns))
    lines = outline_of([*table.rows, table.unlabelled], table.by)
    rows, names = [row for row, _, _ in lines], [name for _, name, _ in lines]
    account = [("(filtered out)", table.filtered)] if table.filtered.sum_ns else []
    rule = len(rows) + len(account)
    account.append(("summed", table.summed))
    if scale(table.overlap.sum_ns / samples) != scale(0):
        account += [("- overlap", table.overlap), ("= busy", table.busy)]
    if has_gaps:
        account += [("+ gaps", table.gaps), ("= elapsed", table.elapsed)]
    stats: list[Stat] = [*rows, *(stat for _, stat in account)]
    blank = [""] * len(account)
    parents = {row.path[:-1] for row in rows if len(row.path) > 1}

    def means(values: Sequence[int | None]) -> list[str]:
        return [*(scale(None if value is None else value / samples) for value in values), *blank]

    kernels = [*(count(row.events / samples) for row in rows), *blank]
    kernels[rule] = count(table.events / samples)
    columns = [Column("median" if samples > 1 else "time", [scale(stat.median_ns) for stat in stats])]
    if samples > 1:
        columns += [
            Column("±", [scale(stat.spread_ns) for stat in stats], 2),
            Column("mean", [scale(stat.sum_ns / samples) for stat in stats], 5),
        ]
    columns += [
        Column("self", means([row.self_ns if row.path in parents and row.self_ns else None for row in rows]), 4),
        Column(
            "forward",
            means([row.sum_ns - row.backward_ns if 0 < row.backward_ns < row.sum_ns else None for row in rows]),
            1,
        ),
        Column("backward", means([row.backward_ns or None for row in rows]), 1),
        Column("kernels", kernels),
        Column("TFLOP/s", [*(rate(row.flops_per_s, 1e12) for row in rows), *blank], 3),
        Column("GB/s", [*(rate(row.bytes_per_s, 1e9) for row in rows), *blank], 3),
        Column("share", [*(percent(row.sum_ns, whole, 1) for row in rows), *blank]),
        Column("", [*(_bar(row.sum_ns / (whole or 1)) for row in rows), *blank], 9, left=True),
    ]
    names += [name for name, _ in account]
    grid = Grid(title_of(table.by), names, columns, [indent for _, _, indent in lines], {rule})
    blocks: list[Block] = [Heading(table_heading(table, scale)), grid]
    if has_gaps and table.period_ns is not None and table.period_ns < 0.9 * table.elapsed.median_ns:
        overlapping = f"These {table.unit}s overlap on the GPU, where one ends every {time(table.period_ns)}"
        blocks.append(Sentence(f"{overlapping}: the gaps of one may hold the work of another."))
    return blocks


def graph_list_blocks(tables: Sequence[TimeTable], others: int) -> list[Block]:
    scale = Scale.reaching(max(table.elapsed.median_ns for table in tables))
    columns = [
        Column("replays", [count(table.samples) for table in tables]),
        Column("kernels", [count(table.events / table.samples) for table in tables]),
        Column("elapsed", [scale(table.elapsed.median_ns) for table in tables]),
        Column("±", [scale(table.elapsed.spread_ns) if table.samples > 1 else "" for table in tables], 1),
        Column("busy", [scale(table.busy.median_ns) for table in tables], 2),
        Column("summed", [scale(table.summed.median_ns) for table in tables], 2),
    ]
    return [
        Heading(f"Graphs: median {scale.unit} per replay"),
        Grid("graph", [t.name for t in tables], columns),
        *more(others),
    ]


def critical_blocks(path: CriticalPath, top: int | None) -> list[Block]:
    scale = Scale.reaching(path.elapsed_ns)
    ranked = sorted(path.scopes, key=lambda scope: -scope.on_path_ns)[:top]
    chosen = {scope.path for scope in ranked if scope.on_path_ns}
    scopes = [scope for scope in path.scopes if scope.path in chosen]
    lines = outline([s.path for s in scopes], [s.path[-1] for s in scopes], [s.sum_ns for s in scopes])
    scopes = [scopes[row] for row, _, _ in lines]
    columns = [
        Column("on path", [scale(scope.on_path_ns) for scope in scopes]),
        Column("of its", [scale(scope.sum_ns) for scope in scopes], 2),
        Column("saved if 2× faster", [scale(scope.saving_2x_ns) for scope in scopes]),
        Column("if free", [scale(scope.saving_max_ns) for scope in scopes], 1),
    ]
    told = (
        f"{path.events_on_path:,} of {counted(path.events, 'kernel')} are on it: {time(path.running_ns)} running + "
        f"{time(path.waiting_ns)} waiting = {time(path.elapsed_ns)}."
    )
    if path.basis == "stream":
        told += " The edges are unknown, so this follows the one stream on which it ran."
    grid = Grid("scope", [name for _, name, _ in lines], columns, [indent for _, _, indent in lines])
    heading = Heading(f"Critical path of {path.graph}: {scale.unit} in a typical replay")
    return [heading, Sentence(told), *([grid] if scopes else [])]


def idle_blocks(idle: Idle, top: int | None, least: float = 0) -> list[Block]:
    """`least` is the share of the idle time below which a host range or a region is left out."""
    lines = [
        ("inside replays", idle.inside_replays_ns, 0),
        ("between replays or kernels", idle.between_launches_ns, 0),
        ("waiting for the host", idle.waiting_for_host_ns, 0),
        *((wait.name, wait.wait_ns, 1) for wait in idle.host[:top] if wait.wait_ns >= least * idle.idle_ns),
    ]
    lines = [line for line in lines if line[1]]
    columns = [
        Column("time", [time(ns) for _, ns, _ in lines]),
        Column("of idle", [percent(ns, idle.idle_ns) for _, ns, _ in lines]),
    ]
    heading = Heading(f"Idle: {time(idle.idle_ns)} of {time(idle.span_ns)} ({percent(idle.idle_ns, idle.span_ns)})")
    blocks: list[Block] = [heading, Grid("cause", [line[0] for line in lines], columns, [line[2] for line in lines])]
    if regions := [region for region in idle.launch_bound[:top] if region.wait_ns >= least * idle.idle_ns]:
        columns = [
            Column("kernels", [count(region.events) for region in regions]),
            Column("running", [time(region.sum_ns) for region in regions]),
            Column("waiting", [time(region.wait_ns) for region in regions]),
        ]
        blocks += [
            Heading("Launch-bound: would gain from a graph"),
            Grid("region", [r.label for r in regions], columns),
        ]
    return blocks


def launch_blocks(launches: Launches) -> list[Block]:
    kinds = launches.kinds
    columns = [
        Column("launches", [count(kind.launches) for kind in kinds]),
        Column("kernels", [count(kind.events) for kind in kinds], 2),
        Column("median call", [time(kind.median_call_ns) for kind in kinds]),
        Column("median delay", [time(kind.median_delay_ns) for kind in kinds]),
        Column("max delay", [time(kind.max_delay_ns) for kind in kinds], 1),
    ]
    depths = [point.depth for point in launches.queue]
    peaks = [max(depths[start : start + 4]) for start in range(0, len(depths), 4)]
    chart = "".join("_▁▂▃▄▅▆▇█"[-(-8 * peak // max(launches.max_depth, 1))] for peak in peaks)
    return [
        Heading("Launches"),
        Grid("call", [kind.name for kind in kinds], columns),
        Sentence(f"Queue depth: mean {launches.mean_depth:,.1f}, most {launches.max_depth:,}. Over time: {chart}"),
    ]


def communication_blocks(talk: Communication, top: int | None) -> list[Block]:
    shown = talk.collectives[:top]
    columns = [
        Column("collective", [each.name if each.label else "" for each in shown], 2, left=True),
        Column("calls", [count(each.calls) for each in shown]),
        Column("size", [size(each.bytes) for each in shown]),
        Column("median", [time(each.median_ns) for each in shown], 1),
        Column("alg GB/s", [rate(each.algorithm_bytes_per_s, 1e9) for each in shown], 3),
        Column("bus GB/s", [rate(each.bus_bytes_per_s, 1e9) for each in shown]),
        Column("total", [time(each.sum_ns) for each in shown]),
        Column("exposed", [time(each.exposed_ns) for each in shown]),
    ]
    exposed = f"{time(talk.exposed_ns)} ({percent(talk.exposed_ns, talk.busy_ns)}) exposed"
    hidden = len(talk.collectives) - len(shown)
    return [
        Heading(f"Communication: {time(talk.busy_ns)} in the whole trace, {exposed}"),
        Grid("scope", [each.label or each.name for each in shown], columns),
        *more(hidden),
    ]
