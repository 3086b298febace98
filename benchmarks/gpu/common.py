"""Timing, and saying whether a target holds."""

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
