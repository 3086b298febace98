"""The share of forward and backward graph time to which `kernelmark run` gives a module, in unedited programs."""

import gzip
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu.common import EXAMPLES, target

RUNS = [(name, *flag) for flag in ((), ("--compile",)) for name in ("llama-decode", "llama-train", "resnet-train")]


def graph_events(arguments):
    with tempfile.TemporaryDirectory() as folder:
        timeline = Path(folder, "run.json.gz")
        command = [sys.executable, "-m", "kernelmark", "run", "-o", timeline, EXAMPLES / "unedited.py", *arguments]
        child = subprocess.run(command, capture_output=True, text=True)
        if child.returncode or not timeline.exists():
            sys.exit(child.stderr[-3000:])
        events = json.loads(gzip.decompress(timeline.read_bytes()))["traceEvents"]
    on_gpu = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    return [e for e in on_gpu if e["args"].get("graph id") and not e["args"].get("label", "").startswith("Optimizer")]


# Side by side, since nearly all of their time goes to importing and compiling.
with ThreadPoolExecutor(len(RUNS)) as pool:
    for arguments, events in zip(RUNS, pool.map(graph_events, RUNS), strict=True):
        total, least = sum(event["dur"] for event in events), 90 if "--compile" in arguments else 95
        named = [event for event in events if "module" in event["args"]]
        share = 100 * sum(event["dur"] for event in named) / total
        inner = 100 * sum(event["dur"] for event in named if "/" in event["args"]["label"]) / total
        target(share >= least, f"{' '.join(arguments)}: {share:.1f}% (at least {least}); {inner:.1f}% below the root")
