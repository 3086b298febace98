"""Timing, and saying whether a target holds."""

import gzip
import re
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def fastest(trials, repeat):
    """Each trial returns its own time. They take turns, so that a drift in speed favours none."""
    best = dict.fromkeys(trials, float("inf"))
    for _ in range(repeat):
        for name, trial in trials.items():
            best[name] = min(best[name], trial())
    return best


def target(held, text):
    print(f"  {'met   ' if held else 'MISSED'}  {text}", flush=True)


def python_files(paths):
    """List some files, with the Python files of each folder among them in its place."""
    return [file for path in paths for file in (sorted(path.glob("*.py")) if path.is_dir() else [path])]


def shorten_paths(recording):
    """Cut this machine's folders from the source paths in a `.json.gz`, so that it can be kept as test data."""
    text = re.sub(rb"/[\w./-]*/(?:site-packages/|(?=benchmarks/))", b"", gzip.decompress(recording.read_bytes()))
    recording.write_bytes(gzip.compress(text, mtime=0))
