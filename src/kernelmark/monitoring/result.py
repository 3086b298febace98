"""A monitor's samples as a labelled trace, in which each segment is one event. Reports, files and `diff` take that."""

from __future__ import annotations

from collections import Counter

import numpy as np

from kernelmark.match.join import label_trace
from kernelmark.model import fields, units
from kernelmark.model.arrays import filled
from kernelmark.model.facts import SAMPLED_LAUNCHES
from kernelmark.model.labelled import Labelled
from kernelmark.model.labels import Graph, Labels, Node, Scope
from kernelmark.model.text import counted
from kernelmark.model.trace import GpuEvents, Signature, Trace, Track
from kernelmark.monitoring.store import CallSamples, Samples, SampleStore

_SEGMENT = "timed segment"


def labelled_samples(store: SampleStore) -> Labelled:
    """Make a trace of the newest samples, with warnings of what was not timed."""
    sampled, warnings = store.samples(), []
    for why, count in Counter(graph.why_whole for graph in sampled if graph.count and graph.why_whole).items():
        warnings.append(f"Timed whole, with the launch's latency: {counted(count, 'graph')}, because {why}.")
    warnings += [_outside_graphs(calls) for calls in store.call_samples() if calls.calls]
    if store.failure:
        warnings.append(f"The monitor switched itself off: {store.failure}")
    if not any(graph.count for graph in sampled):
        warnings.append("No launch has been timed yet. Capture PyTorch's graphs inside the monitor, and replay them.")
    return _as_labelled(sampled, warnings)


def _outside_graphs(calls: CallSamples) -> str:
    """Word the warning about a model's calls that the tables leave out."""
    what = "in pieces, with other work between the graphs" if calls.has_graphs else "outside graphs"
    took = ""
    if calls.count:
        took = f" The mean of {counted(calls.count, 'timed call')} is {units.time(calls.total / calls.count)}."
    return f"The tables hold only graphs. {calls.model} ran {counted(calls.calls, 'time')} {what}.{took}"


def _as_labelled(sampled: list[Samples], warnings: list[str]) -> Labelled:
    """Make a trace in which each sample is a replay. They are laid end to end, graph by graph."""
    launches = sum(samples.launches for samples in sampled)
    sampled = [samples for samples in sampled if samples.count]
    labels = Labels(source="the monitor")
    labels.graphs = [_graph(samples, number, labels) for number, samples in enumerate(sampled, 1)]
    widths = np.array([samples.newest.shape[1] for samples in sampled], np.int64)
    graph = np.repeat(np.arange(len(sampled)), [len(samples.newest) for samples in sampled])
    replay = np.repeat(np.arange(len(graph)), widths[graph])
    duration = np.concatenate([np.empty(0, np.int64), *(samples.newest.ravel() for samples in sampled)])
    node = np.arange(len(replay)) - np.searchsorted(replay, replay)
    first, none = filled(len(replay), 0), filled(len(replay))
    gpu = GpuEvents(
        1 + np.cumsum(duration) - duration, duration, first, first, replay + 1, graph[replay] + 1, node, none
    )
    trace = Trace("the monitor", gpu, signatures=[Signature("kernel", _SEGMENT)], tracks=[Track(0, 7, 0, 7)])
    trace.header, trace.warnings = {SAMPLED_LAUNCHES: launches}, warnings
    return label_trace(trace, labels, dict(enumerate(graph.tolist(), 1)))


def _graph(samples: Samples, exec_id: int, labels: Labels) -> Graph:
    """Describe a graph as a chain with one node for each segment, and add its scopes to `labels`."""
    nodes, scopes = [], {}
    for path, backward in samples.segments:
        scope = None
        for depth, name in enumerate(path, 1):
            if path[:depth] not in scopes:
                scopes[path[:depth]] = len(labels.scopes)
                labels.scopes.append(Scope(name, scope))
            scope = scopes[path[:depth]]
        nodes.append(Node("kernel", _SEGMENT, scope=scope, fields={fields.PHASE: fields.BACKWARD} if backward else {}))
    return Graph(samples.name, nodes, [(at - 1, at) for at in range(1, len(nodes))], [exec_id])
