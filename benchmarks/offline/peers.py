"""Installing the peers under .peers/, which git ignores. None of their code is part of this project."""

import subprocess
import sys

from benchmarks.torch_wheel import PEERS, torch_file

JOINER = "torch/cuda/_annotate_cuda_graph_trace.py"
HTA = "HolisticTraceAnalysis==0.5.0"
HTA_SCRIPT = """
import sys
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir="").get_gpu_kernel_breakdown(visualize=False)[1])
"""


def joiner():
    """The command of PyTorch's joiner. It is one file that imports no torch, so it is spared that start-up time."""
    return [sys.executable, torch_file(JOINER)]


def hta():
    """The command that loads a trace in Holistic Trace Analysis and prints its kernel breakdown."""
    home = PEERS / "hta"
    python, done = home / "bin" / "python", home / ".installed"
    if not done.exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        _pip(python, "install", HTA)
        done.touch()
    return [python, "-c", HTA_SCRIPT]


def _pip(python, *args):
    print(f"pip {args[0]} {args[-1]} ...", file=sys.stderr)
    subprocess.run([python, "-m", "pip", "--quiet", "--disable-pip-version-check", *args], check=True)
