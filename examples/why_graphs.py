"""Why graphs matter, and what watching costs: 20 short kernels for 1,000 steps, one by one and as a graph."""

import contextlib
import time

import torch

import kernelmark as km

KERNELS, STEPS = 20, 1000
x = torch.zeros(1024, device="cuda")


def one_by_one():
    for _ in range(KERNELS):
        x.add_(1)


def microseconds_per_step(step, watcher):
    with watcher():
        step()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / STEPS * 1e6


one_by_one()
graph = torch.cuda.CUDAGraph()
with km.graph(graph), km.mark("step"):
    one_by_one()

# In this order, because the first profiler leaves launches slower for the rest of the process.
watchers = {
    "unobserved": contextlib.nullcontext,
    "km.profile": km.profile,
    "torch.profiler": torch.profiler.profile,
    "afterwards": contextlib.nullcontext,
}
print(f"{'µs per step':<16}{'one by one':>12}{'as a graph':>12}")
for name, watcher in watchers.items():
    eager, graphed = (microseconds_per_step(step, watcher) for step in (one_by_one, graph.replay))
    print(f"{name:<16}{eager:>12.1f}{graphed:>12.1f}")
