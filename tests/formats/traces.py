"""Small traces in the profiler's own layout, and the totals that the samples' `expected.json` files hold."""

import json
from decimal import Decimal

import numpy as np

from kernelmark.api.loading import load
from kernelmark.formats.stream import read_bytes
from kernelmark.formats.timelines import write_timeline
from kernelmark.timeline.options import TimelineOptions
from tests.support.environment import RECORDINGS

START = 7319374036000


def totals(trace):
    timed = trace.gpu.timed
    start = trace.gpu.start[timed].astype(np.int64)
    end = start + trace.gpu.duration[timed]
    busy = reach = 0
    for begin, finish in sorted(zip(start.tolist(), end.tolist(), strict=True)):
        busy += max(0, finish - max(begin, reach))
        reach = max(reach, finish)
    span = int(end.max() - start.min()) if len(start) else 0
    return {"events": len(trace.gpu), "sum_ns": int((end - start).sum()), "busy_ns": busy, "span_ns": span}


def event(name=b"k", at=0, args=b"", cat=b"kernel", dur=b"2.500", ts=None, tid=7):
    """`name` and `args` are pasted in unescaped, as the profiler does."""
    ts = ts or b"%d.001" % (START + 10 * at)
    return (
        b'  {\n    "ph": "X", "cat": "%s", "name": "%s", "pid": 0, "tid": %d,\n    "ts": %s, "dur": %s,\n'
        b'    "args": {\n      %s"device": 0, "stream": %d, "correlation": 5, "grid": [1, 2, 3], "block": [32, 1, 1]\n'
        b"    }\n  }" % (cat, name, tid, ts, dur, args, tid)
    )


def document(events, before=b"", after=b""):
    return b'{\n  "schemaVersion": 1,%s\n  "traceEvents": [\n%s\n  ]%s\n}\n' % (before, b",\n".join(events), after)


def complete(cat, name, ts, dur=1, pid=0, tid=7, **args):
    args = {key.replace("_", " "): value for key, value in args.items()}
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def saved(folder, content, name="trace.json", **header):
    if isinstance(content, list):
        content = json.dumps({**header, "traceEvents": content}).encode()
    path = folder / name
    path.write_bytes(content)
    return path


def kernel_names(trace):
    return [trace.signatures[index].name for index in trace.gpu.signature]


def strict(data):
    """Parse as the strictest reader would, with exact times."""

    def no_duplicates(pairs):
        assert len({key for key, _ in pairs}) == len(pairs), pairs
        return dict(pairs)

    def no_constants(word):
        raise AssertionError(word)

    return json.loads(data.decode(), object_pairs_hook=no_duplicates, parse_constant=no_constants, parse_float=Decimal)


def annotated(source, target, labels=None, **options):
    """Write `source` as a timeline, and parse that."""
    write_timeline(load(source, labels), target, TimelineOptions(**options))
    return strict(read_bytes(target))


def gpu_events(written):
    return [e for e in written["traceEvents"] if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]


def resaved(source, target, change=lambda document: document, **options):
    """As Python's json saves it again."""
    target.write_text(json.dumps(change(json.loads(read_bytes(source))), **options))
    return target


def by_time(document):
    return {**document, "traceEvents": sorted(document["traceEvents"], key=lambda e: e.get("ts", 0))}


def recording(name):
    return RECORDINGS / f"{name}.trace.json.gz", RECORDINGS / f"{name}.labels.json.gz"


def chain_labels(folder, names, name="labels.json", **scope):
    """One graph of `event`'s kernels, all in one scope."""
    nodes = [{"type": "kernel", "name": kernel, "scope": 0} for kernel in names]
    graph = {"name": "g", "nodes": nodes, "edges": [[n, n + 1] for n in range(len(nodes) - 1)]}
    content = {"kernelmark": 1, "scopes": [{"name": "top", "parent": None, **scope}], "graphs": [graph]}
    return saved(folder, json.dumps(content).encode(), name)


def launch():
    return event(b"cudaGraphLaunch", -1, cat=b"cuda_runtime", tid=40).replace(b'"pid": 0', b'"pid": 40')
