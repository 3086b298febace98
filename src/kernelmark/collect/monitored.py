"""`kernelmark run --monitor`, in the collector: serves one process's metrics, and saves its samples at the end."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable
from pathlib import Path

from kernelmark.api.result import Result
from kernelmark.capture.registry import Registry
from kernelmark.collect.output import Outputs
from kernelmark.model.errors import KernelmarkError, say, write_to_stderr
from kernelmark.model.labelled import Labelled
from kernelmark.monitoring import metrics
from kernelmark.monitoring.result import labelled_samples
from kernelmark.monitoring.server import LAST_PORT, MetricsServer
from kernelmark.monitoring.store import SampleStore
from kernelmark.record.logs import read_log
from kernelmark.record.settings import Settings

_PORTS_TRIED = 64
"""Workers that are not told their local rank, such as vLLM's, take the next free port."""


class MonitoredProcess:
    """It exists from the process's first capture on, so that a launcher such as torchrun holds no port."""

    def __init__(self, journal: Path, registry: Registry, settings: Settings) -> None:
        self._journal, self._settings = journal, settings
        self._launches: tuple[int, ...] = ()
        self.store = SampleStore(registry, self._launches_of)
        self._server: MetricsServer | None = None

    def read_counters(self) -> None:
        counters = read_log(self._journal / "counters")
        self._launches = struct.unpack(f"={len(counters) // 8}q", counters)

    def _launches_of(self, counter: int) -> int:
        return self._launches[counter] if counter < len(self._launches) else 0

    def collect(self) -> object:
        """The metrics, as prometheus-client asks a collector for them."""
        self.read_counters()
        return metrics.families(self.store, is_on=not self.store.failure, folded=self._settings.fold)

    def serve(self, local_rank: int | None, *, is_the_program: bool) -> None:
        assert self._settings.monitor is not None
        host, first = self._settings.monitor
        first = first and first + (local_rank or 0)
        if first > LAST_PORT:
            raise KernelmarkError(f"This rank would serve metrics on port {first}. Choose a lower port.")
        has_own_port = local_rank is not None or is_the_program or not first
        client = metrics.client()
        for port in range(first, first if has_own_port else min(first + _PORTS_TRIED, LAST_PORT)):
            with contextlib.suppress(KernelmarkError):
                self._server = MetricsServer(host, port, lambda: client.generate_latest(self))
                break
        self._server = self._server or MetricsServer(host, first, lambda: client.generate_latest(self))
        self._server.start()
        say(f"serving metrics on {host}, port {self._server.port}, at /metrics.")

    def finish(
        self, outputs: Outputs, rank: int | None, process: int, save: Callable[[Labelled], Path] | None = None
    ) -> None:
        """Write the samples, or hand them to `save` if they share their file with something else."""
        if self._server is not None:
            self._server.stop()
        self.read_counters()
        result = Result(samples := labelled_samples(self.store))
        path = save(samples) if save else outputs.write_new(rank, process, result)
        report = result.report(self._settings.by)
        if not rank:
            write_to_stderr(str(report))
        for warning in report.warnings:
            say(f"warning: {warning}")
        say(f"wrote the monitor's newest samples to {path}.")
        outputs.tell_of_trace(path)
