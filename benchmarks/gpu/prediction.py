"""Checks the critical path's estimate: halve the longer of two branches, and see the other one take over."""

import torch

import kernelmark as km
from benchmarks.gpu.common import target

CYCLES = 100_000


def profiled(long_cycles):
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with km.graph(graph):
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with km.mark("long"):
            for _ in range(4):
                torch.cuda._sleep(long_cycles)
        with km.mark("short"), torch.cuda.stream(side):
            for _ in range(3):
                torch.cuda._sleep(CYCLES)
        main.wait_stream(side)
        with km.mark("tail"):
            torch.cuda._sleep(CYCLES)
    with km.profile(skip=200) as profile:
        for _ in range(250):
            graph.replay()
            torch.cuda.synchronize()
    return profile


torch.cuda._sleep(1)
before, after = profiled(CYCLES), profiled(CYCLES // 2)
was, now = (profile.report().tables[0].elapsed.median_ns / 1e3 for profile in (before, after))
predicted = before.predict_replay_ns("long", 2) / 1e3
target(
    abs(predicted - now) < 0.05 * now,
    f"from {was:.1f} µs, predicted {predicted:.1f} and measured {now:.1f} (within 5%)",
)
