"""`monitor`: time the scopes of every graph for as long as a job runs, without a profiler."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from kernelmark.adapters import host as framework
from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.options import LabelOptions
from kernelmark.adapters.patches import Patches
from kernelmark.analyse.analysis import Analysis
from kernelmark.api.result import Result
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labelled import Labelled
from kernelmark.model.text import counted
from kernelmark.monitoring import metrics
from kernelmark.monitoring.metrics import LAST_PORT, LOOPBACK
from kernelmark.monitoring.result import as_labelled, name_new_graphs
from kernelmark.monitoring.timed import Samples, TimedGraphs
from kernelmark.runtime.session import Enabled, session


class Monitor(Result):
    """Times the graphs that are captured inside its `with` block. It is a `Result` at any time, and a collector."""

    def __init__(self, every: int | None, port: int | None, host: str, fold: bool) -> None:
        self.port = port
        """Where the metrics are served, once they are."""
        self._host, self._fold = host, fold
        self._graphs = TimedGraphs(every, lambda: session.captures.registry.snapshot()[0])
        self._held = contextlib.ExitStack()
        self._used = self._is_on = False
        self._naming = threading.Lock()

    def __enter__(self) -> Monitor:
        with session.lock, contextlib.ExitStack() as held:
            if self._used:
                raise KernelmarkError("This monitor has been used already. Call km.monitor() again for a new one.")
            if session.is_monitored:
                raise KernelmarkError("A monitor is running already. Use that one, or leave its block first.")
            if self.port is not None:
                self._serve(self.port and self.port + local_rank())
                held.push(self._held)
            if session.options() is None:
                held.enter_context(Enabled(session, LabelOptions(modules=True, ops=True)))
            held.callback(self._graphs.close)
            patches = held.enter_context(Patches())
            held.callback(when_imported("torch", lambda: self._hook_torch(patches)))
            self._used = self._is_on = session.is_monitored = True
            self._held = held.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with session.lock:
            if self._is_on:
                self._is_on = session.is_monitored = False
                self._held.close()

    def _hook_torch(self, patches: Patches) -> None:
        from kernelmark.adapters.torch.timed import TimingHooks

        TimingHooks(session.torch.graphs, self._graphs, _is_watched, self._on_capture).install(patches)

    def _on_capture(self) -> None:
        """Called once a graph has its timers."""

    def _serve(self, port: int) -> None:
        client = metrics.client()
        if port > LAST_PORT:
            raise KernelmarkError(f"This rank would serve metrics on port {port}. Choose a lower port.")
        server = metrics.MetricsServer(self._host, port, lambda: client.generate_latest(self))
        server.start()
        self._held.callback(server.stop)
        self.port = server.server_address[1]

    def collect(self) -> Iterator[Any]:
        """The metrics, for prometheus-client: `REGISTRY.register(monitor)` adds them to the program's own."""
        return metrics.families(self._samples(), is_on=self._is_on and not self._graphs.failure, folded=self._fold)

    def _samples(self) -> list[Samples]:
        graphs = self._graphs.all()
        with self._naming:
            name_new_graphs(graphs)
        return [graph.samples() for graph in graphs]

    @property
    def _labelled(self) -> Labelled:
        sampled, warnings = self._samples(), []
        for why in dict.fromkeys(each.graph.why_whole for each in sampled if each.count and each.graph.why_whole):
            count = sum(each.graph.why_whole == why for each in sampled if each.count)
            warnings.append(f"Timed whole, with the launch's latency: {counted(count, 'graph')}, because {why}.")
        if self._graphs.failure:
            warnings.append(f"The monitor switched itself off: {self._graphs.failure}")
        if not any(each.count for each in sampled):
            warnings.append(
                "No launch has been timed yet. Capture PyTorch's graphs inside the monitor, and replay them."
            )
        return as_labelled(sampled, warnings)

    @property
    def _analysis(self) -> Analysis:
        return Analysis(self._labelled)


def _is_watched() -> bool:
    """A profile or a capture would take the timers for the program's own kernels."""
    return session.recording is not None or bool(session.captures.watching) or framework.torch_is_profiling()


def local_rank() -> int:
    rank = os.environ.get("LOCAL_RANK", "")
    return int(rank) if rank.isdecimal() else 0


def monitor(*, every: int | None = None, port: int | None = None, host: str = LOOPBACK, fold: bool = False) -> Monitor:
    """Time the scopes of every graph that is captured and replayed inside a `with` block, with no profiler.

    every: time about one launch in this many. By default, as many as cost 0.1% of each graph's time.
    port: serve Prometheus metrics on this port plus `LOCAL_RANK`. 0 takes any free one, which `.port` then gives.
    host: the address to listen on.
    fold: in the metrics, sum `layers.0`, `layers.1`, ... as `layers.*`.
    """
    if every is not None and (type(every) is not int or every < 1):
        raise KernelmarkError(f"every is {every!r}. Use a whole number from 1 up.")
    if port is not None and (type(port) is not int or not 0 <= port <= LAST_PORT):
        raise KernelmarkError(f"port is {port!r}. Use a whole number from 0 to {LAST_PORT}.")
    return Monitor(every, port, host, fold)
