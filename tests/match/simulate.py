"""Made-up graphs and replays whose truth is known."""

from dataclasses import dataclass, replace

import numpy as np

from kernelmark.formats.kineto import op_kind
from kernelmark.model.kinds import CallKind, annotation_kind, call_kind
from kernelmark.model.labelled import Match
from kernelmark.model.labels import RECORDED_TYPES, Graph, Labels, Node, Scope
from kernelmark.model.trace import Calls, GpuEvents, RangeKind, Ranges, Signature, Trace, Track

HOST, BACKWARD_THREAD, STREAM = 0, 1, 2
REPLAY_NS = 10_000_000


@dataclass(frozen=True)
class Record:
    signature: Signature
    start: int
    graph: int = -1
    node: int = -1
    """The truth; -1 for a record that no node left."""
    timed: bool = True
    exec_id: int = -1
    node_id: int = -1


def kernel(name, grid=1):
    return Node("kernel", name, (grid, 1, 1), (32, 1, 1))


def signature_of(node):
    if node.type == "kernel":
        return Signature("kernel", node.name, node.grid, node.block)
    return Signature(node.type, node.type.title(), bytes=node.bytes)


def chain(nodes, name="g", **more):
    nodes = [kernel(node) if isinstance(node, str) else node for node in nodes]
    return Graph(name, nodes, [(index - 1, index) for index in range(1, len(nodes))], **more)


def labels_for(*graphs):
    """Node n of graph g gets the path `model/g/part{n // 3}/n`."""
    scopes = [Scope("model", None)]
    for graph in graphs:
        scopes.append(Scope(graph.name, 0))
        top = len(scopes) - 1
        for position, node in enumerate(graph.nodes):
            if position % 3 == 0:
                scopes.append(Scope(f"part{position // 3}", top, {"part": position // 3}))
                part = len(scopes) - 1
            scopes.append(Scope(str(position), part, {"odd": position % 2}))
            node.scope = len(scopes) - 1
    return Labels(scopes, list(graphs), "labels.json")


def path_of(labels, graph, position):
    return tuple(labels.scopes[index].name for index in labels.chain(labels.graphs[graph].nodes[position].scope))


def random_graph(rng, size, names, streams=3, name="g", silent=0.1, copies=0.1):
    """As a capture makes it: each node follows the last one on its stream, and sometimes waits for another stream."""
    nodes, edges, tails = [], [], [None] * streams
    for position in range(size):
        draw = rng.random()
        if draw < silent and position:
            nodes.append(Node(rng.choice(["host", "empty", "event_record"])))
        elif draw > 1 - copies:
            nodes.append(Node("memset", bytes=rng.choice([4, 8])))
        else:
            nodes.append(kernel(f"k{rng.randrange(names)}"))
        stream = rng.randrange(streams)
        waits = {tails[stream], rng.choice(tails) if rng.random() < 0.4 else None}
        edges += [(parent, position) for parent in sorted(waits - {None})]
        tails[stream] = position
    return Graph(name, nodes, edges)


def play(graph, index=0, rng=None, *, tick=1, exec_id=-1):
    """One replay's records in node order. With `rng` the gaps are random. `tick` rounds times, making ties."""
    start = [0] * len(graph.nodes)
    parents = [[] for _ in graph.nodes]
    for parent, child in graph.edges:
        parents[child].append(parent)
    for position in range(len(start)):
        gap = rng.randrange(300, 4000) if rng else 2000 + position
        start[position] = max((start[parent] for parent in parents[position]), default=0) + gap
    return [
        Record(signature_of(node), start[at] // tick * tick, index, at, True, exec_id, at if exec_id > 0 else -1)
        for at, node in enumerate(graph.nodes)
        if node.type in RECORDED_TYPES
    ]


def by_time(records):
    return sorted(records, key=lambda record: record.start)


def stray(record, start=None, **changes):
    """A record like the given one that no node left."""
    return replace(record, start=record.start + 1 if start is None else start, node=-1, node_id=-1, **changes)


def trace_of(replays, *, unlaunched=(), markers=None, **more):
    """Replay n has the correlation n + 1."""
    records = [(number, record) for number, replay in enumerate(replays) for record in replay]
    signatures = {signature: n for n, signature in enumerate(dict.fromkeys(r.signature for _, r in records))}
    rows = [
        (
            number * REPLAY_NS + r.start if r.timed else 0,
            500 if r.timed else -1,
            signatures[r.signature],
            STREAM + max(r.node, 0) % 2,
            number + 1,
            r.exec_id,
            r.node_id,
            -1,
        )
        for number, r in records
    ]
    calls = [
        (n * REPLAY_NS + 10, 10, 0, HOST, n + 1, -1, CallKind.GRAPH_LAUNCH)
        for n in range(len(replays))
        if n not in unlaunched
    ]
    names = ["cudaGraphLaunch", *dict.fromkeys((markers or {}).values())]
    ranges = [
        (n * REPLAY_NS, 100, names.index(name), HOST, RangeKind.REPLAY_MARKER, -1, -1)
        for n, name in (markers or {}).items()
    ]
    return Trace(
        "trace.json",
        columns(GpuEvents, rows),
        columns(Calls, calls),
        columns(Ranges, ranges),
        list(signatures),
        tracks(),
        names,
        **more,
    )


def tracks():
    return [Track(1, 1), Track(1, 2), Track(0, 7, 0, 7), Track(0, 8, 0, 8)]


def columns(kind, rows):
    """Read-only, as a reader's may be."""
    table = np.array(rows, np.int64)
    table.flags.writeable = False
    return kind(*table.T) if rows else kind()


def labels_of(labelled):
    return [labelled.attribution.table[index] if index >= 0 else None for index in labelled.attribution.label]


def texts(labelled):
    return [label.text if label else "" for label in labels_of(labelled)]


def matches(labelled):
    return [Match(value) for value in labelled.attribution.match]


def assert_never_wrong(labelled, replays):
    attribution = labelled.attribution
    records = [record for replay in replays for record in replay]
    for event, (record, label) in enumerate(zip(records, labels_of(labelled), strict=True)):
        assert attribution.node[event] in (-1, record.node), event
        assert attribution.graph[event] in (-1, record.graph), event
        if record.node < 0:
            assert label is None, event
        elif label is not None:
            assert label.path == path_of(attribution.labels, record.graph, record.node)[: len(label.path)], event
            assert label.fields.items() <= {"part": record.node // 3, "odd": record.node % 2}.items(), event


def assert_exact(labelled, replays):
    assert_never_wrong(labelled, replays)
    assert labelled.attribution.node.tolist() == [record.node for replay in replays for record in replay]


class Host:
    """Builds a trace's host side: `with host.op("aten::mm"): host.launch()`."""

    def __init__(self):
        self.now, self.thread = 0, HOST
        self.names, self.field_sets, self.signatures = [], [], [Signature("kernel", "k")]
        self.ranges, self.calls, self.gpu, self._open = [], [], [], []

    def _name(self, name):
        if name not in self.names:
            self.names.append(name)
        return self.names.index(name)

    def _fields(self, fields):
        self.field_sets += [fields] if fields else []
        return len(self.field_sets) - 1 if fields else -1

    def _later(self):
        self.now += 5000
        return self.now

    def op(self, name, sequence=-1, fields=None, kind=None):
        kind = op_kind(name) if kind is None else kind
        self._open.append((self._later(), self._name(name), self.thread, kind, sequence, self._fields(fields)))
        return self

    def mark(self, name, **fields):
        return self.op(name, fields=fields, kind=annotation_kind(name))

    def module(self, name):
        return self.op(name, kind=RangeKind.MODULE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        start, *rest = self._open.pop()
        self.ranges.append((start, self._later() - start, *rest))

    def call(self, name, names_kernel=None):
        self.signatures += [Signature("kernel", names_kernel)] if names_kernel else []
        signature = len(self.signatures) - 1 if names_kernel else -1
        self.calls.append(
            (self._later(), 2000, self._name(name), self.thread, len(self.calls) + 1, signature, call_kind(name))
        )

    def launch(self, name="cudaLaunchKernel", fields=None):
        self.call(name)
        self.gpu.append((self.now + 3000, 500, 0, STREAM, len(self.calls), -1, -1, self._fields(fields)))

    def trace(self):
        tables = self.signatures, tracks(), self.names, self.field_sets
        events = columns(GpuEvents, self.gpu), columns(Calls, self.calls), columns(Ranges, self.ranges)
        return Trace("host.json", *events, *tables)
