"""Runs each GPU benchmark in a process of its own, since a profiler leaves its process slower."""

import argparse
import subprocess
import sys

from benchmarks.gpu.common import EXAMPLES

PARTS = {
    **{
        name: ["-m", f"benchmarks.gpu.{name}"]
        for name in (
            "capture",
            "recording",
            "automatic",
            "eager_labels",
            "coverage",
            "prediction",
            "injection",
            "advice",
            "whole_steps",
            "frameworks",
            "following",
            "costs",
            "slowdown",
            "gate",
            "vllm_server",
            "monitoring",
            "checking",
            "counters",
            "memory",
        )
    },
    "watching": [EXAMPLES / "why_graphs.py"],
}

parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
parts = parser.parse_args().parts
subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], check=True)
failed = []
for name in parts:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, *PARTS[name]]).returncode:
        failed.append(name)
sys.exit(f"These did not finish: {', '.join(failed)}" if failed else 0)
