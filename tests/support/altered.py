"""The recordings with some replays left out or some kernels slowed, to stand for another run."""

import gzip
import json

from tests.support.environment import RECORDINGS

GPU_CATEGORIES = {"kernel", "gpu_memcpy", "gpu_memset"}
NAMES = sorted(path.name.partition(".")[0] for path in RECORDINGS.glob("*.trace.json.gz"))


def recorded(name, kind):
    return RECORDINGS / f"{name}.{kind}.json.gz"


def read(name, kind):
    return json.loads(gzip.decompress(recorded(name, kind).read_bytes()))


def with_truth(name):
    """The trace, and each of its GPU events beside its true label."""
    trace = read(name, "trace")
    events = [event for event in trace["traceEvents"] if event.get("cat") in GPU_CATEGORIES]
    return trace, [(e, truth["label"] or "") for e, truth in zip(events, read(name, "truth")["events"], strict=True)]


def altered(name, path, *, replays=slice(None), slow=None, factor=1.0, rank=None):
    """Write to `path` the chosen replays, with the kernels under the scope `slow` taking `factor` times as long."""
    trace, events = with_truth(name)
    launches = sorted({event["args"]["correlation"] for event, _ in events})
    dropped = set(launches) - set(launches[replays])
    for event, label in events:
        if slow is not None and f"{label}/".startswith(f"{slow}/"):
            event["dur"] = round(event["dur"] * factor, 3)
    trace["traceEvents"] = [e for e in trace["traceEvents"] if e.get("args", {}).get("correlation") not in dropped]
    if rank is not None:
        trace["distributedInfo"] = {"rank": rank}
    path.write_text(json.dumps(trace))
    return path
