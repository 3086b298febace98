"""Checks `diff --fail-above 5`: identical runs in separate processes pass, and a step that is 10% slower fails.

Each process profiles three programs as they are, and with each of two slowdowns. The processes start together and then
take turns on the GPU, so seven of them give 42 ordered pairs for the price of one start.
"""

import argparse
import itertools
import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path

import kernelmark as km
from benchmarks.gpu.common import seconds, target

LIMIT_PERCENT = 5
SLOWDOWN = 0.10
STEPS = 40
SLOWDOWNS = ("host", "gpu")


def layers(torch, width, count):
    blocks = [
        torch.nn.Sequential(torch.nn.LayerNorm(width), torch.nn.Linear(width, width), torch.nn.GELU())
        for _ in range(count)
    ]
    return torch.nn.Sequential(*blocks).cuda().bfloat16()


def captured(torch, work):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with km.graph(graph, modules=True):
        work()
    return graph


def training(torch):
    """A graph of large kernels, after a wait for data."""
    model, x = layers(torch, 2048, 6), torch.randn(4096, 2048, device="cuda").bfloat16()
    graph = captured(torch, lambda: model(x).square().mean().backward())
    return lambda number: (model, x, time.sleep(0.001), graph.replay())


def eager(torch):
    """Small kernels, for which the GPU waits all the time."""
    model, x = layers(torch, 256, 30).requires_grad_(False), torch.randn(8, 256, device="cuda").bfloat16()
    return lambda number: model(x)


def serving(torch):
    """One of two graphs at random, so that no two runs have the same mix."""
    model, x = layers(torch, 4096, 16).requires_grad_(False), torch.randn(1024, 4096, device="cuda").bfloat16()
    graphs = [captured(torch, lambda size=size: model(x[:size])) for size in (8, 1024)]
    return lambda number: (model, x, graphs[number].replay())


PROGRAMS = training, eager, serving


def spin(duration):
    end = time.perf_counter() + duration
    while time.perf_counter() < end:
        pass


def record(folder, run, ready, turn):
    import torch

    programs = {make.__name__: make(torch) for make in PROGRAMS}

    def step(work, number, host=0.0, gpu=0.0):
        spin(host)
        work(number)
        if gpu:
            torch.cuda._sleep(round(gpu * cycles_per_second))
        torch.cuda.synchronize()

    with km.profile():  # CUPTI takes a while to load.
        torch.cuda._sleep(1)
    ready.wait(timeout=120)
    with turn:
        torch.cuda.synchronize()
        cycles_per_second = 2e7 / seconds(lambda: (torch.cuda._sleep(20_000_000), torch.cuda.synchronize()))
        profiles = {}
        for name, work in programs.items():
            for number in (0, 1) * 10:
                step(work, number)
            times = [], []
            for slowdown in ("none", *SLOWDOWNS):
                extra = [{slowdown: SLOWDOWN * statistics.median(each)} if slowdown != "none" else {} for each in times]
                with km.profile() as profiles[name, slowdown]:
                    for number in random.choices((0, 1), k=STEPS):
                        with km.mark("step"):
                            took = seconds(lambda: step(work, number, **extra[number]))  # noqa: B023
                        if slowdown == "none":
                            times[number].append(took)
    ready.wait(timeout=120)
    for (name, slowdown), profile in profiles.items():
        profile.export(folder / f"{name}.{slowdown}.{run}.json.gz")


def judge(folder, runs):
    for name in (make.__name__ for make in PROGRAMS):
        results = {
            (slowdown, run): km.load(folder / f"{name}.{slowdown}.{run}.json.gz")
            for slowdown in ("none", *SLOWDOWNS)
            for run in range(runs)
        }
        pairs = list(itertools.permutations(range(runs), 2))
        for slowdown in ("none", *SLOWDOWNS):
            diffs = [km.diff(results["none", a], results[slowdown, b], fail_above=LIMIT_PERCENT) for a, b in pairs]
            failed = sum(bool(diff.regressions) for diff in diffs)
            what = "identical runs" if slowdown == "none" else f"steps {SLOWDOWN:.0%} longer on the {slowdown}"
            target(
                failed == (0 if slowdown == "none" else len(pairs)), f"{name}, {what}: {failed} of {len(pairs)} fail"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the traces")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    ready, turn = context.Barrier(options.runs), context.Lock()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        processes = [context.Process(target=record, args=(folder, run, ready, turn)) for run in range(options.runs)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        judge(folder, options.runs)


if __name__ == "__main__":
    main()
