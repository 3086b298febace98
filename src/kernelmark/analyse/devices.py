"""The GPUs of a trace. Two processes that use one GPU count as two, since each has records of its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kernelmark.analyse.columns import compact, extent, narrow
from kernelmark.model.facts import DeviceFacts
from kernelmark.model.trace import Bools, Ints, Trace


@dataclass
class Device:
    """One GPU's totals."""

    device: int | None
    """Its number within its process."""
    name: str | None
    process: int
    """Numbers the processes of the trace from 0."""
    events: int
    sum_ns: int
    busy_ns: int
    span_ns: int
    """From the first event of its process to the last, on any GPU: one that waits for another is idle meanwhile."""


def device_column(trace: Trace) -> tuple[list[tuple[int, int | str]], Ints]:
    """List the process and the number of each GPU, in order. Also give each GPU event its position among them."""
    ids = [(track.process, track.pid if track.device is None else track.device) for track in trace.tracks]
    used = {ids[track] for track in compact(trace.gpu.track, len(ids))[0].tolist()}
    gpus = sorted(used, key=lambda gpu: (gpu[0], str(gpu[1]).zfill(9)))
    position = {gpu: at for at, gpu in enumerate(gpus)}
    return gpus, narrow(np.array([position.get(gpu, -1) for gpu in ids], np.int32)).take(trace.gpu.track)


def device_events(trace: Trace) -> Iterator[Bools]:
    """Yield, for each of `devices`, which events are its own and have a time."""
    gpus, column = device_column(trace)
    for position in range(len(gpus)):
        yield (column == position) & trace.gpu.timed


def devices(trace: Trace) -> list[Device]:
    """Sum up each GPU that has events."""
    gpu, (gpus, column) = trace.gpu, device_column(trace)
    described = trace.facts.devices
    rows = []
    windows: dict[int, tuple[int, int]] = {}
    for position, (process, number) in enumerate(gpus):
        own = slice(None) if len(gpus) == 1 else column == position
        duration = gpu.duration[own]
        busy, begin, end = extent(gpu.start[own], duration)
        if (duration >= 0).any():
            first, last = windows.get(process, (begin, end))
            windows[process] = min(first, begin), max(last, end)
        summed = int(duration.sum(where=duration >= 0, dtype=np.int64))
        device = number if isinstance(number, int) else None
        name = None if device is None else described.get(device, DeviceFacts()).name
        rows.append(Device(device, name, process, len(duration), summed, busy, 0))
    for row in rows:
        first, last = windows.get(row.process, (0, 0))
        row.span_ns = last - first
    return rows


def device_titles(gpus: list[Device]) -> list[str]:
    """Give each GPU a distinct title, such as "GPU 0" or "GPU 0 of process 1"."""
    titles = [f"GPU {at if gpu.device is None else gpu.device}" for at, gpu in enumerate(gpus)]
    if len(set(titles)) == len(titles):
        return titles
    return [f"{title} of process {gpu.process}" for title, gpu in zip(titles, gpus, strict=True)]
