"""Idle time and launches."""

from __future__ import annotations

from kernelmark.analyse.idle import Idle, LaunchBound
from kernelmark.analyse.launches import Launches, LaunchKind
from kernelmark.model.units import percent, time
from kernelmark.render.blocks import Block, Grid, GridLine, Heading, Sentence
from kernelmark.render.columns import COUNT, ROUGH_SHARE, TIME, Column

_REGION_COLUMNS: list[Column[LaunchBound]] = [
    Column("kernels", lambda region: region.events, COUNT),
    Column("running", lambda region: region.sum_ns, TIME),
    Column("waiting", lambda region: region.wait_ns, TIME),
]
_LAUNCH_COLUMNS: list[Column[LaunchKind]] = [
    Column("launches", lambda kind: kind.launches, COUNT),
    Column("kernels", lambda kind: kind.events, COUNT, optional=2),
    Column("median call", lambda kind: kind.median_call_ns, TIME),
    Column("median delay", lambda kind: kind.median_delay_ns, TIME),
    Column("max delay", lambda kind: kind.max_delay_ns, TIME, optional=1),
]


def idle_blocks(idle: Idle, top: int | None, least: float = 0) -> list[Block]:
    """`least` is the share of the idle time below which a host range or a region is left out."""
    lines = [
        GridLine("inside replays", idle.inside_replays_ns),
        GridLine("between replays or kernels", idle.between_launches_ns),
        GridLine("waiting for the host", idle.waiting_for_host_ns),
        *(GridLine(wait.name, wait.wait_ns, 1) for wait in idle.host[:top] if wait.wait_ns >= least * idle.idle_ns),
    ]
    columns: list[Column[int]] = [
        Column("time", int, TIME),
        Column("of idle", lambda ns: ns / idle.idle_ns, ROUGH_SHARE),
    ]
    heading = Heading(f"Idle: {time(idle.idle_ns)} of {time(idle.span_ns)} ({percent(idle.idle_ns, idle.span_ns)})")
    blocks: list[Block] = [heading, Grid("cause", [line for line in lines if line.row], columns)]
    if regions := [GridLine(r.label, r) for r in idle.launch_bound[:top] if r.wait_ns >= least * idle.idle_ns]:
        blocks += [Heading("Launch-bound: would gain from a graph"), Grid("region", regions, _REGION_COLUMNS)]
    return blocks


def launch_blocks(launches: Launches) -> list[Block]:
    return [Heading("Launches"), Grid("call", [GridLine(kind.name, kind) for kind in launches.kinds], _LAUNCH_COLUMNS)]


def queue_sentence(launches: Launches) -> Sentence:
    depths = [point.depth for point in launches.queue]
    peaks = [max(depths[start : start + 4]) for start in range(0, len(depths), 4)]
    chart = "".join("_▁▂▃▄▅▆▇█"[-(-8 * peak // max(launches.max_depth, 1))] for peak in peaks)
    return Sentence(f"Queue depth: mean {launches.mean_depth:,.1f}, most {launches.max_depth:,}. Over time: {chart}")
