"""A monitor's samples as Prometheus metrics, and a server for nothing else."""

from __future__ import annotations

import socket
import socketserver
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any

from kernelmark.analyse.tree import Path, fold
from kernelmark.model.errors import KernelmarkError
from kernelmark.monitoring.timed import Samples

LOOPBACK = "127.0.0.1"
LAST_PORT = 65535
MOST_GRAPHS, MOST_SCOPES = 500, 2000
"""That have series. A graph has three, and a scope two."""


def client() -> Any:
    try:
        import prometheus_client.core
    except ImportError:
        raise KernelmarkError("Metrics need prometheus-client. Run: pip install 'kernelmark[metrics]'") from None
    return prometheus_client


def families(sampled: list[Samples], *, is_on: bool, folded: bool) -> Iterator[Any]:
    core = client().core
    launches = core.CounterMetricFamily("kernelmark_graph_launches", "Launches, timed or not.", labels=["graph"])
    graphs = core.SummaryMetricFamily("kernelmark_graph_seconds", "GPU time of timed launches.", labels=["graph"])
    scopes = core.SummaryMetricFamily(
        "kernelmark_scope_seconds", "GPU time of a scope and all in it, in timed launches.", labels=["graph", "scope"]
    )
    launched = [each for each in sampled if each.launches and each.graph.name]
    rows = []
    for number, each in enumerate(launched):
        if number < MOST_GRAPHS:
            launches.add_metric([each.graph.name], each.launches)
            graphs.add_metric([each.graph.name], each.count, int(each.totals.sum()) / 1e9)
            rows += [(path, each, time) for path, time in _scope_totals(each, folded).items()]
    # Outer scopes come first, so that every graph keeps its layers.
    rows.sort(key=lambda row: len(row[0]))
    for path, each, time in rows[:MOST_SCOPES]:
        scopes.add_metric([each.graph.name, "/".join(path)], each.count, time / 1e9)
    omitted = max(len(launched) - MOST_GRAPHS, 0) + max(len(rows) - MOST_SCOPES, 0)
    yield from (launches, graphs, scopes)
    yield core.GaugeMetricFamily("kernelmark_omitted_scopes", "Graphs and scopes past the limit on series.", omitted)
    yield core.GaugeMetricFamily("kernelmark_monitor_enabled", "0 once the monitor has stopped or failed.", int(is_on))


def _scope_totals(samples: Samples, folded: bool) -> Counter[Path]:
    paths = [segment.path for segment in samples.plan.segments]
    totals: Counter[Path] = Counter()
    for path, time in zip(fold(paths)[0] if folded else paths, samples.totals.tolist(), strict=True):
        for depth in range(1, len(path) + 1):
            totals[path[:depth]] += time
    return totals


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 10

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            self.send_error(404, "Only /metrics is served")
            return
        body = self.server.render()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """stderr is the program's."""


class MetricsServer(socketserver.ThreadingTCPServer):
    """prometheus-client's own server answers every path, and adds the process's other metrics."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int, render: Callable[[], bytes]) -> None:
        self.render = render
        self._thread = threading.Thread(target=self.serve_forever, name="kernelmark metrics", daemon=True)
        try:
            self.address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
            super().__init__((host, port), _Handler)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise KernelmarkError(
                f"Metrics cannot be served on {host}:{port}: {cause}. Choose another port or host."
            ) from error

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        # A forked child has no thread to wait for.
        if self._thread.is_alive():
            self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """A scraper that hangs up is none of the program's business."""
