"""How much longer a capture takes with automatic labels."""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kernelmark as km
from benchmarks.gpu.common import fastest, seconds, target
from examples.unedited import WORKLOADS, warm_up


class DoesNothing(TorchDispatchMode):
    """The least that seeing each op from Python costs."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls):
        return False


@contextlib.contextmanager
def under_an_empty_mode(graph, stream):
    with torch.cuda.graph(graph, stream=stream), DoesNothing():
        yield


CONTEXTS = {
    "empty mode": under_an_empty_mode,
    "plain": torch.cuda.graph,
    "modules": functools.partial(km.graph, modules=True),
    "ops": functools.partial(km.graph, modules=True, ops=True),
}


def capture_seconds(context, step, stream):
    """The whole `with` statement, which ends by instantiating the graph."""
    graph = torch.cuda.CUDAGraph()

    def capture():
        with context(graph, stream=stream):
            step()

    # Or the capture would start by freeing the last graph's memory.
    torch.cuda.empty_cache()
    return seconds(capture)


for name, build in WORKLOADS.items():
    _, step = build()
    stream = warm_up(step)
    trials = {kind: functools.partial(capture_seconds, context, step, stream) for kind, context in CONTEXTS.items()}
    best = fastest(trials, 8)
    print(f"{name}: {best['plain'] * 1e3:.1f} ms without labels, {best['empty mode'] * 1e3:.1f} under an empty mode")
    for kind, limit in ("modules", 1.3), ("ops", 2.5):
        ratio = best[kind] / best["plain"]
        target(ratio <= limit, f"with {kind}: {best[kind] * 1e3:.1f} ms, {ratio:.2f} times (at most {limit})")
