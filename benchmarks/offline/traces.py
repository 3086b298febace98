"""A large trace in the profiler's own layout, made from two real recordings.

Each step replays a Llama's graph and a ResNet's training graph, with their recorded kernels and times, and runs some
eager work with its ops, shapes, launch calls and flow arrows.
"""

import gzip
import json
import pickle
import random
from pathlib import Path
from typing import NamedTuple

RECORDINGS = Path(__file__).parents[2] / "tests" / "data" / "recordings"
GRAPHS = ("llama_infer", "resnet18_train")
LABELLED_PERCENT = 97
"""Of graph time. The rest is the loss and the optimizer, which were captured outside any scope."""
EAGER_LAUNCHES = 80
"""Per step, beside the graphs' 777 events."""
EAGER_OPS = (
    ("aten::linear", "aten::addmm"),
    ("aten::to", "aten::copy_"),
    ("aten::softmax", "aten::_softmax"),
    ("aten::zeros_like", "aten::fill_"),
)
FIRST_NS = 7_320_508_626_000_000
LAUNCH_NS = 12_000
PID = 691
GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")

SLICE = (
    '  {\n    "ph": "X", "cat": "%s", "name": %s, "pid": %d, "tid": %d,\n'
    '    "ts": %s, "dur": %s,\n    "args": {\n      %s\n    }\n  },\n'
)
ARROW = '  {\n    "ph": "%s", "id": %d, "pid": %d, "tid": %d, "ts": %s,\n    "cat": "ac2g", "name": "ac2g"%s\n  },\n'


class Recorded(NamedTuple):
    category: str
    name: str
    stream: int
    start: int
    duration: int
    args: str
    node: int


class Written(NamedTuple):
    gpu_events: int
    events: int


def _load(name, kind):
    with gzip.open(RECORDINGS / f"{name}.{kind}.json.gz") as file:
        return json.load(file)


def _last_replay(name):
    events = [event for event in _load(name, "trace")["traceEvents"] if event.get("cat") in GPU_CATEGORIES]
    truth = _load(name, "truth")["events"]
    last = events[-1]["args"]["correlation"]
    replay = [pair for pair in zip(events, truth, strict=True) if pair[0]["args"]["correlation"] == last]
    begin = min(event["ts"] for event, _ in replay)
    return [
        Recorded(
            event["cat"],
            json.dumps(event["name"]),
            event["tid"],
            round((event["ts"] - begin) * 1000),
            round(event["dur"] * 1000),
            json.dumps({key: value for key, value in event["args"].items() if key != "correlation"})[1:-1],
            known["node"],
        )
        for event, known in replay
    ]


def _exec_id(graph):
    return 2 + 3 * graph


def write_labels(label_file, annotations):
    """Both graphs' labels, as a label file and as PyTorch's pickle."""
    scopes, graphs, mapping = [], [], {}
    for index, name in enumerate(GRAPHS):
        document, base = _load(name, "labels"), len(scopes)
        (graph,) = document["graphs"]
        for item, key in [(s, "parent") for s in document["scopes"]] + [(node, "scope") for node in graph["nodes"]]:
            item[key] = None if item[key] is None else item[key] + base
        scopes += document["scopes"]
        graphs.append({**graph, "name": name, "exec_ids": [_exec_id(index)]})
        for known in _load(name, "truth")["events"]:
            fields = graph["nodes"][known["node"]].get("fields", {})
            if known["label"]:
                mapping[_exec_id(index) << 32 | known["node"]] = [{"name": known["label"], **fields}]
    label_file.write_text(json.dumps({"kernelmark": 1, "scopes": scopes, "graphs": graphs}))
    annotations.write_bytes(pickle.dumps(mapping))


def _us(ns):
    return f"{ns // 1000}.{ns % 1000:03d}"


class _Steps:
    def __init__(self, ids):
        self.ids = ids
        self.replays = [_last_replay(name) for name in GRAPHS]
        self.eager = [event for event in self.replays[0] if event.category == "kernel"][:EAGER_LAUNCHES]
        self.random = random.Random(0)
        self.now = FIRST_NS
        self.correlation = self.external = self.gpu_events = 0

    def step(self, number):
        """The text of a step's ops, and of its calls and GPU events, which the profiler writes after all the ops."""
        self.ops, self.activities = [], []
        began = self.now
        for index, kernel in enumerate(self.eager):
            start, (outer, inner) = self.now, EAGER_OPS[index % len(EAGER_OPS)]
            self.op(outer, start, 11_000, index)
            self.op("aten::empty", start + 500, 1500, index)
            self.op(inner, start + 2500, 8000, index)
            self.launch("cudaLaunchKernel", start + 4000, 5000)
            self.gpu(kernel, start + 9000, graph=None)
            self.now += max(LAUNCH_NS, kernel.duration) + self.random.randrange(1000)
        for graph, replay in enumerate(self.replays):
            self.range("user_annotation", GRAPHS[graph], self.now, 40_000, "")
            self.launch("cudaGraphLaunch", self.now + 2000, 35_000)
            pace, start = 1 + self.random.random() / 50, self.now + 30_000
            for event in replay:
                self.gpu(event, start + int(event.start * pace), graph)
            self.now = start + int(max(event.start + event.duration for event in replay) * pace) + 5000
        self.range("user_annotation", f"ProfilerStep#{number}", began - 100, self.now - began, "")
        return "".join(self.ops), "".join(self.activities)

    def range(self, category, name, start, duration, args):
        self.external += 1
        args = f'"External id": {self.external},"Record function id": 0, {args}"Ev Idx": {self.external - 1}'
        self.ops.append(SLICE % (category, f'"{name}"', PID, PID, _us(start), _us(duration), args))

    def op(self, name, start, duration, index):
        width = 256 * (1 + index % 7)
        args = (
            f'"Sequence number": {self.external}, "Fwd thread id": 0, "Concrete Inputs": ["", "", "1"], '
            f'"Input type": ["float", "float", "Scalar"], "Input Strides": [[{width}, 1], [1, {width}], []], '
            f'"Input Dims": [[32, {width}], [{width}, 1024], []], '
        )
        self.range("cpu_op", name, start, duration - self.random.randrange(400), args)

    def launch(self, name, start, duration):
        self.correlation += 7
        args = f'"External id": {self.external}, "cbid": 211, "correlation": {self.correlation}'
        self.activities.append(SLICE % ("cuda_runtime", f'"{name}"', PID, PID, _us(start), _us(duration), args))
        self.activities.append(ARROW % ("s", self.correlation, PID, PID, _us(start), ""))

    def gpu(self, event, start, graph):
        self.gpu_events += 1
        args = f'"External id": {self.external}, "correlation": {self.correlation}, {event.args}'
        if self.ids:
            exec_id, node = (0, 0) if graph is None else (_exec_id(graph), event.node)
            args += f', "graph id": {exec_id}, "graph node id": {exec_id << 32 | node}'
        duration = _us(event.duration - self.random.randrange(64))
        self.activities.append(SLICE % (event.category, event.name, 0, event.stream, _us(start), duration, args))
        self.activities.append(ARROW % ("f", self.correlation, 0, event.stream, _us(start), ', "bp": "e"'))


def write_trace(path, size, *, ids):
    """Of about `size` bytes."""
    steps, later = _Steps(ids), path.with_suffix(".later")
    header = {key: value for key, value in _load(GRAPHS[0], "trace").items() if key != "traceEvents"}
    header["distributedInfo"] = {"backend": "nccl", "rank": 0, "world_size": 1}
    written = events = number = 0
    with open(path, "w") as file, open(later, "w+") as rest:
        file.write(json.dumps(header, indent=2)[:-2] + ',\n  "traceEvents": [\n')
        while written < size:
            ops, activities = steps.step(number := number + 1)
            written += file.write(ops) + rest.write(activities)
            events += len(steps.ops) + len(steps.activities)
        rest.seek(0)
        while block := rest.read(1 << 20):
            file.write(block)
        streams = sorted({event.stream for replay in steps.replays for event in replay})
        titles = [(PID, PID, f"thread {PID} (python)"), *((0, stream, f"stream {stream} ") for stream in streams)]
        metadata = [{"name": "thread_name", "ph": "M", "pid": p, "tid": t, "args": {"name": n}} for p, t, n in titles]
        file.write(",\n".join("  " + json.dumps(event) for event in metadata) + "\n  ]\n}\n")
    later.unlink()
    return Written(steps.gpu_events, events + len(metadata))
