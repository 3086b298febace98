"""What labels add to a capture, beside PyTorch's `mark_kernels`, and that they add nothing to a replay."""

import contextlib
import functools
import statistics
import time

import torch

import kernelmark as km
from benchmarks.gpu import peer
from benchmarks.gpu.common import fastest, seconds, target
from kernelmark.cuda import driver

GROUP = 10
x = torch.zeros(256, device="cuda").add_(1)


def nested(mark, depth):
    if depth:
        with mark("scope"):
            nested(mark, depth - 1)
    else:
        for _ in range(GROUP):
            x.add_(1)


@contextlib.contextmanager
def peers_graph(graph):
    with torch.cuda.graph(graph), peer.annotating(graph):
        yield


def capture_seconds(context, mark, depth, groups):
    """From the first node to the end of the capture. The graph is kept, so it is not instantiated."""
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with context(graph):
        start = time.perf_counter()
        for _ in range(groups):
            nested(mark, depth)
    elapsed = time.perf_counter() - start
    km.clear_labels()
    if context is peers_graph:
        assert len(peer.load().get_kernel_annotations()) == groups * GROUP
        peer.load().clear_kernel_annotations()
    return elapsed


def trial(context, mark=None, depth=0, groups=500):
    return functools.partial(capture_seconds, context, mark, depth, groups)


def beside_the_peer():
    depths = 1, 4, 16
    trials = {"plain": trial(torch.cuda.graph), "watched": trial(km.graph)}
    best = fastest(trials | {depth: trial(km.graph, km.mark, depth) for depth in depths}, 30)
    theirs = {}
    if driver.load().has_ids:
        mark_kernels = functools.partial(peer.load().mark_kernels, backward=False)
        theirs = fastest({depth: trial(peers_graph, mark_kernels, depth) for depth in depths}, 2)
    print(f"500 groups of {GROUP} nodes take {best['plain'] * 1e3:.1f} ms to capture. Added ms:")
    for depth in depths:
        ours = best[depth] - best["plain"]
        added = f"{(theirs[depth] - best['plain']) * 1e3:7.1f}" if theirs else "needs driver 13.1"
        print(f"  nested {depth:2} deep: kernelmark {ours * 1e3:6.1f}, mark_kernels {added}")
    per_node = (best["watched"] - best["plain"]) / (500 * GROUP) * 1e6
    target(per_node <= 6, f"{per_node:.1f} µs a node to describe the graph (at most 6)")
    for depth in depths:
        per_scope = (best[depth] - best["watched"]) / (500 * depth) * 1e6
        target(per_scope <= 10, f"{per_scope:.1f} µs a scope, nested {depth} deep (at most 10)")


def growth():
    added = {}
    for groups in 500, 2500, 5000:
        best = fastest(
            {"plain": trial(torch.cuda.graph, groups=groups), "ours": trial(km.graph, km.mark, 1, groups)}, 4
        )
        added[groups] = (best["ours"] - best["plain"]) / (groups * GROUP) * 1e6
    print("µs added a node:", ", ".join(f"{cost:.1f} at {groups * GROUP:,}" for groups, cost in added.items()))
    ratio = added[5000] / added[500]
    target(ratio < 2, f"a node costs {ratio:.2f} times as much at 50,000 as at 5,000 (linear: under 2)")


def replay_microseconds(context, mark, depth):
    graph, launches, replays = torch.cuda.CUDAGraph(), [], []
    with context(graph):
        for _ in range(100):
            nested(mark, depth)
    for _ in range(300):
        launches.append(seconds(graph.replay))
        replays.append(launches[-1] + seconds(torch.cuda.synchronize))
    return statistics.median(launches) * 1e6, statistics.median(replays) * 1e6


def replays():
    plain, ours = replay_microseconds(torch.cuda.graph, None, 0), replay_microseconds(km.graph, km.mark, 1)
    print(f"1,000 nodes, launch: {plain[0]:.1f} µs unlabelled, {ours[0]:.1f} labelled")
    target(ours[1] < 1.01 * plain[1], f"replay: {plain[1]:,.0f} µs unlabelled, {ours[1]:,.0f} labelled (within 1%)")


def idle_mark():
    def marks():
        for _ in range(100_000):
            with km.mark("idle"):
                pass

    print(f"A mark outside any capture takes {seconds(marks) * 10:.1f} µs")


print(f"CUDA driver {driver.version_text(driver.load().version)}, PyTorch {torch.__version__}")
replays()
idle_mark()
beside_the_peer()
growth()
