"""Measures, from /proc, how long a DataLoader's workers need for the data of one step.

While the workers keep up, the step never waits for them, so no trace shows how near they are to their limit. Their
processor time does. It leaves out their waits for a disk or a network, so they need at least that long.
"""

from __future__ import annotations

import contextlib
import statistics
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from kernelmark.collect.processes import read_status
from kernelmark.model.run import LoaderWorkers

_WORKERS_NAME = b"pt_data_worker"
"""PyTorch gives each worker's process this name."""
_LEAST_STEPS, _LEAST_NS = 10, 250_000_000
"""Between two readings. The workers make their batches in turn, and /proc counts in hundredths of a second."""
_MOST_READINGS = 100


class WorkerClock:
    """Reads the processor time of one process's workers, every few steps."""

    def __init__(self, process: int, proc: Path = Path("/proc")) -> None:
        self._process, self._proc = process, proc
        self._steps = self._read_at_ns = 0
        self._used_ns: dict[int, int] = {}
        self._readings: deque[LoaderWorkers] = deque(maxlen=_MOST_READINGS)

    def poll(self, steps: int, now_ns: int) -> None:
        """Take a reading if one is due. `steps` counts the program's steps so far."""
        # The count starts again where another loop proves to be the step's.
        if 0 <= steps - self._steps < _LEAST_STEPS or now_ns - self._read_at_ns < _LEAST_NS:
            return
        before, self._used_ns = self._used_ns, dict(self._workers_below(self._process))
        grown = (used_ns - before.get(worker, used_ns) for worker, used_ns in self._used_ns.items())
        # Those of another DataLoader, such as the evaluation's, stand still meanwhile.
        if (busy_ns := [time_ns for time_ns in grown if time_ns > 0]) and steps > self._steps:
            self._readings.append(LoaderWorkers(len(busy_ns), round(statistics.fmean(busy_ns) / (steps - self._steps))))
        self._steps, self._read_at_ns = steps, now_ns

    @property
    def workers(self) -> LoaderWorkers | None:
        """The median reading, since an epoch's start or an evaluation spoils a few."""
        ordered = sorted(self._readings, key=lambda reading: reading.step_ns)
        return ordered[len(ordered) // 2] if ordered else None

    def _workers_below(self, parent: int, generations: int = 2) -> Iterator[tuple[int, int]]:
        """Yield each worker's id and processor time. Under the start method "forkserver" they are grandchildren."""
        children = b""
        # The parent may have just ended.
        with contextlib.suppress(OSError):
            children = (self._proc / f"{parent}/task/{parent}/children").read_bytes()
        for child in map(int, children.split()):
            # Of the main thread alone, which makes the batches.
            status = read_status(self._proc / f"{child}/task/{child}/stat")
            if status is not None and status.name == _WORKERS_NAME:
                yield child, status.processor_ns
            elif generations > 1:
                yield from self._workers_below(child, generations - 1)
