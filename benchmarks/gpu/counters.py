"""Checks the sampled counters against known sizes and against Nsight Compute, and what they cost."""

import csv
import runpy
import shutil
import subprocess
import sys
import time

import numpy as np
import torch

import kernelmark as km
from benchmarks.gpu.common import EXAMPLES, target
from kernelmark.analyse.counters import measured

MIB = 1 << 20
METRICS = {
    "dram__bytes_read.sum": "dram_read_bytes",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor_active_ns",
}
NCU = ["--profile-from-start", "off", "--cache-control", "none", "--clock-control", "none", "--print-units", "base"]


def replayed(graph, replays=20, **options):
    with km.profile(**options) as profile:
        for _ in range(replays):
            graph.replay()
        torch.cuda.synchronize()
    return profile


def known_sizes():
    """Each scope reads memory of its own, and all together are many times the L2 cache."""
    sizes = 16, 32, 64, 128, 256
    work = {f"sum of {size} MiB": (size, torch.ones(size * MIB // 4, device="cuda").sum) for size in sizes}
    work |= {f"{size} MiB negated": (size, torch.ones(size * MIB // 4, device="cuda").neg) for size in sizes}
    matrix, vector = torch.ones(4096, 8192, device="cuda"), torch.ones(8192, device="cuda")
    work["matrix times vector"] = 128, lambda: matrix @ vector
    for _, run in work.values():
        run()
    with km.graph(graph := torch.cuda.CUDAGraph()):
        for name, (_, run) in work.items():
            with km.mark(name):
                run()
    replayed(graph)
    plain, profile, plain_again = (replayed(graph, counters=counters) for counters in (False, True, False))
    first, sampled, last = (each.report().tables[0].elapsed.median_ns for each in (plain, profile, plain_again))
    labelled = profile._labelled
    read, table = measured(labelled).dram_read_bytes, labelled.attribution.table
    errors = []
    for name, (size, _) in work.items():
        own = np.array([label.text == name for label in table])[labelled.attribution.label]
        microseconds, found = labelled.trace.gpu.duration[own].sum() / 20e3, read[own].sum() / 20 / MIB
        print(f"  {name:<22}{microseconds:>7.1f} µs{found:>8.1f} MiB{found / size - 1:>+8.1%}")
        errors += [abs(found / size - 1)] if microseconds >= 20 else []
    target(max(errors) < 0.05, f"DRAM reads of scopes of 20 µs or more are within {max(errors):.1%} (5%)")
    slower = 2 * sampled / (first + last) - 1
    target(slower < 0.01, f"replays take {slower:+.2%} beside a plain profile (under 1%)")


def llama_step():
    _, step = runpy.run_path(str(EXAMPLES / "unedited.py"))["llama_train"]()
    for _ in range(2):
        step()
    torch.cuda.synchronize()
    return step


def under_ncu():
    step = llama_step()
    print("ready", flush=True)
    input()
    start = time.perf_counter()
    with torch.cuda.profiler.profile():
        step()
        torch.cuda.synchronize()
    print(f"seconds,{time.perf_counter() - start}")


def start_ncu():
    """It builds its model, and then waits for a line."""
    if not (ncu := shutil.which("ncu")):
        return None
    command = [ncu, *NCU, "--csv", "--metrics", ",".join(METRICS), sys.executable, "-m", __spec__.name, "under-ncu"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def beside_ncu(theirs):
    """The ten longest kinds of kernel in one eager step. Both times leave out the program's start."""
    step = llama_step()
    for line in theirs.stdout:
        if line == "ready\n":
            break
    lines = list(csv.reader(theirs.communicate("\n")[0].splitlines()))
    if theirs.returncode:
        raise SystemExit(f"ncu failed: {lines[-5:]}")
    theirs_seconds = next(float(line[1]) for line in lines if line[:1] == ["seconds"])
    read, tensor = (np.array([float(x[-1].replace(",", "")) for x in lines if name in x]) for name in METRICS)
    print(f"  ncu took {theirs_seconds:.1f} s for {len(read)} kernels", flush=True)

    start = time.perf_counter()
    with km.profile(counters=0.15) as profile:
        step()
        torch.cuda.synchronize()
    str(profile.report())
    seconds = time.perf_counter() - start
    trace, found = profile._labelled.trace, measured(profile._labelled)
    kernels = [at for at in np.argsort(trace.gpu.start) if trace.signatures[trace.gpu.signature[at]].type == "kernel"]
    if len(kernels) != len(read):
        raise SystemExit(f"ncu saw {len(read)} kernels, and kernelmark {len(kernels)}")
    kind, duration = trace.gpu.signature[kernels], trace.gpu.duration[kernels]
    print(f"  {'kernel':<42}{'µs':>7}{'MiB read':>10}{'ncu':>8}{'tensor %':>10}{'ncu':>6}")
    for signature in np.argsort(-np.bincount(kind, duration) / np.maximum(np.bincount(kind), 1))[:10]:
        own = kind == signature
        ours, active = (getattr(found, name)[kernels][own].mean() for name in METRICS.values())
        print(
            f"  {trace.signatures[signature].name[:40]:<42}{duration[own].mean() / 1e3:>7.1f}{ours / MIB:>10.1f}"
            f"{read[own].mean() / MIB:>8.1f}{100 * active / duration[own].mean():>10.0f}{tensor[own].mean():>6.0f}"
        )
    text = f"{len(kernels)} kernels take {seconds:.1f} s, and {theirs_seconds:.1f} s in ncu (20 times sooner)"
    target(theirs_seconds >= 20 * seconds, text)


if __name__ == "__main__":
    if sys.argv[1:] == ["under-ncu"]:
        under_ncu()
    else:
        known_sizes()
        if (peer := start_ncu()) is None:
            print("  ncu is not on the PATH")
        else:
            beside_ncu(peer)
