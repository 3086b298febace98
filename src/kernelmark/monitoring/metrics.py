"""A monitor's samples as Prometheus metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from kernelmark.analyse.tree import Path, fold
from kernelmark.model.errors import KernelmarkError
from kernelmark.monitoring.store import CallSamples, Samples, SampleStore

MOST_GRAPHS, MOST_SCOPES = 500, 2000
"""How many get series. A graph has three and a scope two, so a process gives Prometheus at most about 5,500."""


def client() -> Any:
    """Import prometheus-client, or raise an error that says how to install it."""
    try:
        import prometheus_client.core
    except ImportError:
        raise KernelmarkError("Metrics need prometheus-client. Run: pip install 'kernelmark[metrics]'") from None
    return prometheus_client


def families(store: SampleStore, *, is_on: bool, folded: bool) -> Iterator[Any]:
    """Yield the metric families for one scrape. `folded` joins numbered scopes, as in `layers.*`."""
    core = client().core
    yield from _of_graphs(core, store.samples(), folded)
    yield from _of_calls(core, store.call_samples())
    yield core.GaugeMetricFamily("kernelmark_monitor_enabled", "0 once the monitor has stopped or failed.", int(is_on))


def _of_graphs(core: Any, sampled: list[Samples], folded: bool) -> Iterator[Any]:
    """Yield the metrics of the graphs and scopes that have taken the most time. A scope never beats the one around
    it."""
    launches = core.CounterMetricFamily("kernelmark_graph_launches", "Launches, timed or not.", labels=["graph"])
    graphs = core.SummaryMetricFamily("kernelmark_graph_seconds", "GPU time of timed launches.", labels=["graph"])
    scopes = core.SummaryMetricFamily(
        "kernelmark_scope_seconds", "GPU time of a scope and all in it, in timed launches.", labels=["graph", "scope"]
    )
    launched = [graph for graph in sampled if graph.launches and graph.state != "replaced"]
    launched.sort(key=lambda graph: (-_weight(graph, int(graph.totals.sum())), -graph.launches))
    rows = []
    for graph in launched[:MOST_GRAPHS]:
        launches.add_metric([graph.name], graph.launches)
        graphs.add_metric([graph.name], graph.count, int(graph.totals.sum()) / 1e9)
        rows += [(graph, path, time) for path, time in _scope_totals(graph, folded).items()]
    rows.sort(key=lambda row: (-_weight(row[0], row[2]), len(row[1])))
    for graph, path, time in rows[:MOST_SCOPES]:
        scopes.add_metric([graph.name, "/".join(path)], graph.count, time / 1e9)
    omitted = max(len(launched) - MOST_GRAPHS, 0) + max(len(rows) - MOST_SCOPES, 0)
    yield from (launches, graphs, scopes)
    yield core.GaugeMetricFamily("kernelmark_omitted_scopes", "Graphs and scopes past the limit on series.", omitted)


def _weight(graph: Samples, timed_ns: int) -> float:
    """Scale a time from the graph's timed launches up to all of them. A graph that is gone takes no more time."""
    return timed_ns * graph.launches / max(graph.count, 1) if graph.state == "alive" else 0


def _of_calls(core: Any, sampled: list[CallSamples]) -> Iterator[Any]:
    labels = ["model", "graphs"]
    calls = core.CounterMetricFamily("kernelmark_model_calls", "Calls of a model that no graph holds.", labels=labels)
    seconds = core.SummaryMetricFamily("kernelmark_model_seconds", "Time on the stream of timed calls.", labels=labels)
    for model in sampled:
        values = [model.model, "pieces" if model.has_graphs else "none"]
        calls.add_metric(values, model.calls)
        seconds.add_metric(values, model.count, model.total / 1e9)
    yield from (calls, seconds)


def _scope_totals(samples: Samples, folded: bool) -> Counter[Path]:
    """Add up the segments' times for each scope, with all that lies inside it."""
    paths = [path for path, _ in samples.segments]
    totals: Counter[Path] = Counter()
    for path, time in zip(fold(paths)[0] if folded else paths, samples.totals.tolist(), strict=True):
        for depth in range(1, len(path) + 1):
            totals[path[:depth]] += time
    return totals
