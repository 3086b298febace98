"""The tables of why the GPU was idle, and of how the host launched its work."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Sequence

from kernelmark.advise.finding import NOTABLE
from kernelmark.analyse.host import UNKNOWN
from kernelmark.analyse.idle import CauseTime, Idle, LaunchBound
from kernelmark.analyse.launches import Launches, LaunchKind
from kernelmark.model.units import percent, time
from kernelmark.render.blocks import Block, Grid, GridLine, Heading, Sentence
from kernelmark.render.columns import COUNT, ROUGH_SHARE, TIME, Column

_NOTABLE_LINE = 0.1
"""A source line with at least this share of the waiting keeps a row of its own."""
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


def cause_lines(causes: Sequence[CauseTime], top: int | None, least_ns: float = 0) -> list[GridLine[int]]:
    """Make a line for each of the `top` causes of waiting that take at least `least_ns`, and one for the rest.

    The lines add up to the causes, unless all are too small for a line. With `top`, the minor source lines of a
    function share one."""
    total_ns = sum(cause.wait_ns for cause in causes)
    times = _times_by_name(causes, _NOTABLE_LINE * total_ns if top else 0)
    lines = [GridLine(name, ns, 1) for name, ns in times.most_common(top) if ns >= least_ns]
    # A line "(1 more)" would take as much room as the cause that it hides.
    if len(times) == len(lines) + 1:
        return [GridLine(name, ns, 1) for name, ns in times.most_common()]
    if 0 < len(lines) < len(times):
        lines.append(GridLine(f"({len(times) - len(lines):,} more)", total_ns - sum(line.row for line in lines), 1))
    return lines


def _times_by_name(causes: Sequence[CauseTime], notable_ns: float) -> Counter[str]:
    """Sum the waits under the names that they are shown by. A function's lines below `notable_ns` share a name."""
    times, minor_lines = Counter[str](), defaultdict(list)
    for cause in causes:
        if cause.source and cause.kind != "stall" and cause.wait_ns < notable_ns:
            # A DataLoader's time is spread over the files of its data set, transforms and collation.
            file = "" if cause.kind == "data_loader" else f" of {os.path.basename(cause.source).partition(':')[0]}"
            minor_lines[cause.name, file].append(cause)
        else:
            times[cause.text] += cause.wait_ns
    for (function, file), group in minor_lines.items():
        name = f"{function} ({len(group):,} lines{file})" if len(group) > 1 else group[0].text
        times[name] += sum(cause.wait_ns for cause in group)
    return times


def lack_of_evidence(causes: Sequence[CauseTime], span_ns: int) -> list[Block]:
    """Say how to find out what the host was doing, if a notable share of the time has no known cause."""
    if sum(cause.wait_ns for cause in causes if cause.kind == UNKNOWN.kind) <= NOTABLE * span_ns:
        return []
    return [
        Sentence(
            "The trace does not show what that host code is. Under kernelmark run, a PyTorch program gets the function "
            "and line, and any other gets the NVTX ranges that you put around it."
        )
    ]


def idle_blocks(idle: Idle, gpus: int, top: int | None, least: float = 0) -> list[Block]:
    """Make the tables of idle time by cause, and of the regions that a graph would speed up.

    `least` is the share of the idle time below which a cause or a region gets no line."""
    host = [cause for cause in idle.causes if cause.by_host]
    lines = [
        *(GridLine(cause.text, cause.wait_ns) for cause in idle.causes if not cause.by_host),
        GridLine("waiting for the host", idle.waiting_for_host_ns),
        *cause_lines(host, top, least * idle.idle_ns),
    ]
    columns: list[Column[int]] = [
        Column("time", int, TIME),
        Column("of idle", lambda ns: ns / idle.idle_ns, ROUGH_SHARE),
    ]
    whole = f"{time(idle.span_ns)} ({percent(idle.idle_ns, idle.span_ns)})"
    summed = f", summed over {gpus:,} GPUs" if gpus > 1 else ""
    heading = Heading(f"Idle: {time(idle.idle_ns)} of the trace's {whole}{summed}")
    blocks: list[Block] = [heading, Grid("cause", [line for line in lines if line.row], columns)]
    blocks += lack_of_evidence(idle.causes, idle.span_ns)
    if regions := [
        GridLine(region.label, region) for region in idle.launch_bound[:top] if region.wait_ns >= least * idle.idle_ns
    ]:
        blocks += [Heading("Launch-bound: would gain from a graph"), Grid("region", regions, _REGION_COLUMNS)]
    return blocks


def launch_blocks(launches: Launches) -> list[Block]:
    """Make the table of launch calls: how long each kind takes, and how long until its work starts."""
    return [Heading("Launches"), Grid("call", [GridLine(kind.name, kind) for kind in launches.kinds], _LAUNCH_COLUMNS)]


def queue_sentence(launches: Launches) -> Sentence:
    """Say how many launches were queued, with a sparkline over time. Each bar is the highest of four points."""
    depths = [point.depth for point in launches.queue]
    peaks = [max(depths[start : start + 4]) for start in range(0, len(depths), 4)]
    # The height is rounded up, so that only an empty queue is drawn as an underscore.
    chart = "".join("_▁▂▃▄▅▆▇█"[-(-8 * peak // max(launches.max_depth, 1))] for peak in peaks)
    return Sentence(f"Queue depth: mean {launches.mean_depth:,.1f}, most {launches.max_depth:,}. Over time: {chart}")
