"""Small traces in the profiler's own layout, and the totals that the samples' `expected.json` files hold."""

import json

import numpy as np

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
