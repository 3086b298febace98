"""A program's own clock, which knows nothing of kernelmark. With CPU=1 the programs run briefly with no GPU."""

import hashlib
import itertools
import json
import os
import time

import torch

DEVICE = "cpu" if os.environ.get("CPU") else "cuda"
STEPS = 4 if DEVICE == "cpu" else 100

_marks = []


def gate():
    """Say that the set-up is over. The benchmark has the program wait here for its turn on the GPU."""
    _marks.clear()


def tick():
    """Say that a step is over."""
    if DEVICE == "cpu":
        _marks.append(time.perf_counter())
    else:
        _marks.append(torch.cuda.Event(enable_timing=True))
        _marks[-1].record()


def done(result):
    """Print a hash of the program's result, and each step's milliseconds."""
    if DEVICE == "cuda":
        _marks[-1].synchronize()
    digest = hashlib.sha1(result.detach().cpu().numpy().tobytes()).hexdigest()[:10]
    pairs = itertools.pairwise(_marks)
    lengths = [1e3 * (end - start) if DEVICE == "cpu" else start.elapsed_time(end) for start, end in pairs]
    print("RESULT", json.dumps({"hash": digest}))
    print("STEPS", json.dumps(lengths), flush=True)
