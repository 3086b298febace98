"""Labelled traces made by hand, with no file behind them."""

import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import msgspec
import numpy as np

from kernelmark.formats.chrome.reread import source_events
from kernelmark.model.labelled import Attribution, Label, Labelled, Match, Replays
from kernelmark.model.labels import Labels
from kernelmark.model.trace import Calls, GpuEvents, Signature, Trace, Track

HOST = Track(4242, 4242)


@dataclass
class Kernel:
    start: int
    duration: int
    label: Label | str | None = None
    replay: int = 0
    """-1 for eager work."""
    stream: int = 7
    device: int = 0
    node: int = -1
    name: str = "kernel"


def labelled_from(kernels, graph=None, *, origin_ns=10**9, header=None):
    """Each replay and each eager kernel has a launch, just before it starts."""
    tracks = [HOST, *dict.fromkeys(Track(k.device, k.stream, k.device, k.stream) for k in kernels)]
    names = list(dict.fromkeys(k.name for k in kernels))
    count = max((k.replay for k in kernels), default=-1) + 1
    correlations = [k.replay + 1 if k.replay >= 0 else count + 1 + index for index, k in enumerate(kernels)]
    launches = {}
    for correlation, kernel in sorted(zip(correlations, kernels, strict=True), key=lambda pair: pair[0]):
        launches[correlation] = min(launches.get(correlation, kernel.start), kernel.start)
    table = [Label(tuple(k.label.split("/"))) if isinstance(k.label, str) else k.label for k in kernels]

    def column(values):
        return np.array(list(values), np.int64)

    def each(value):
        return column(map(value, kernels))

    gpu = GpuEvents(
        start=each(lambda k: k.start),
        duration=each(lambda k: k.duration),
        signature=each(lambda k: names.index(k.name)),
        track=each(lambda k: tracks.index(Track(k.device, k.stream, k.device, k.stream))),
        correlation=column(correlations),
        graph_id=each(lambda k: -1),
        node_id=each(lambda k: -1),
        fields=each(lambda k: -1),
    )
    zeros = np.zeros(len(launches), np.int64)
    calls = Calls(column(launches.values()) - 2, zeros + 1, zeros, zeros, column(launches), zeros - 1, zeros)
    signatures = [Signature("kernel", name, (4, 1, 1), (128, 1, 1)) for name in names]
    trace = Trace("made", gpu, calls, signatures=signatures, tracks=tracks, names=["launch"], origin_ns=origin_ns)
    trace.header = header or {}
    attribution = Attribution(
        Labels(graphs=[graph] if graph else []),
        [label or Label(()) for label in table],
        label=column(-1 if label is None else index for index, label in enumerate(table)),
        graph=each(lambda k: 0 if k.node >= 0 else -1),
        node=each(lambda k: k.node),
        match=each(lambda k: Match.NONE if k.label is None else Match.NODE_ID),
    )
    rows = np.arange(count)
    replays = Replays(rows + 1, rows, rows * 0 - (graph is None), rows * 0, rows >= 0, ["step"])
    return Labelled(trace, attribution, each(lambda k: k.replay), replays)


def iter_events(trace):
    """All that a writer is given of a file: the other events, and then the GPU's. Args are JSON."""
    source = source_events(trace, lambda done, total: None)
    for event in itertools.chain.from_iterable(source):
        yield SimpleNamespace(**msgspec.structs.asdict(event), gpu=-1)
    gpu, given = trace.gpu, source.gpu_args
    for index in range(len(gpu)):
        home = trace.tracks[gpu.track[index]]
        ids = {name: int(column[index]) for name, column in given.ids.items() if column[index] >= 0}
        yield SimpleNamespace(
            ph="X",
            name=trace.signatures[gpu.signature[index]].name,
            pid=home.pid,
            tid=home.tid,
            start=int(gpu.start[index]),
            duration=int(gpu.duration[index]),
            args=msgspec.json.encode(given.decode(given.template[index], home) | ids),
            id=None,
            gpu=index,
        )
