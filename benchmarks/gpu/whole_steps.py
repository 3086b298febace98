"""`kernelmark run` on whole programs: what it explains, how true its times are, and what it costs them."""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import kernelmark as km
from benchmarks.gpu.common import target
from kernelmark.analyse.coverage import root_coverage


def own_clock(program, *arguments, prefix=()):
    command = [sys.executable, *prefix, "-m", f"benchmarks.gpu.programs.{program}", *arguments]
    child = subprocess.run(command, capture_output=True, text=True)
    if child.returncode or options.keep:
        print(child.stderr)
    child.check_returncode()
    return json.loads(child.stdout.splitlines()[-1])


def under_run(program, *arguments, flags=()):
    """What the program's own clock said, and our result."""
    path = Path(options.keep or scratch, f"{program}{''.join(arguments)}.json.gz")
    clock = own_clock(program, *arguments, prefix=["-m", "kernelmark", "run", "--force", "-o", path, *flags])
    return clock, km.load(path)


def whole_program(program):
    clock, result = under_run(program)
    steps, coverage = result.report().steps, root_coverage(result._labelled)
    share = coverage.below_ns / (coverage.below_ns + coverage.root_ns + coverage.unlabelled_ns)
    target(share >= 0.95, f"{program}: {share:.1%} of GPU time has a name below the root (at least 95%)")
    unexplained = sum(cause.wait_ns for cause in steps.causes if cause.kind in ("unknown", "missing"))
    share = 1 - unexplained / steps.idle_ns
    target(share >= 0.9, f"{program}: {share:.1%} of idle time has a cause (at least 90%)")
    ours = (steps.unwatched_ns or 0) / 1e6
    # The host's speed drifts between processes, so only the first of these two isolates the error of our timing.
    began = result._labelled.trace.header["baseTimeNanoseconds"] / 1e9
    before = [tick for tick in clock["times"] if tick < began]
    before = [tick for tick in before if tick > began - 0.4] if program == "server" else before[-10:]
    same = statistics.median(end - start for start, end in itertools.pairwise(before))
    true_step(program, ours, same * 1e3, "in the same process")
    true_step(program, ours, own_clock(program)["step_seconds"] * 1e3, "alone")
    if program == "eager_resnet":
        theirs = own_clock(program, "--torch-profiler")["step_seconds"] * 1e3
        watched = steps.median_ns / 1e6
        target(
            watched < theirs, f"{program}: a watched step of {watched:.2f} ms, and {theirs:.2f} under torch.profiler"
        )


def true_step(program, ours, own, where):
    target(abs(ours / own - 1) <= 0.03, f"{program}: a true step of {ours:.2f} ms, and {own:.2f} {where} (within 3%)")


def waits(program):
    planted, result = under_run(program, flags=["--steps", "50"])
    steps, base_ns = result._labelled.steps, result._labelled.trace.header["baseTimeNanoseconds"]
    since, until = int(steps.start[steps.whole][0]), int(steps.end[steps.whole][-1])
    for name, times in planted.items():
        own = statistics.mean(ns for start_ns, ns in times if since <= start_ns - base_ns < until) / 1e6
        found = sum(cause.wait_ns for cause in result.report().steps.causes if cause.name == name) / 1e6
        target(abs(found / own - 1) <= 0.1, f"{name}: {found:.2f} ms of {own:.2f} (within 10%)")


def pauses(_):
    clock = under_run("server", "--signal", flags=["--signal", "USR1"])[0]
    first, *later = (seconds * 1e3 for seconds in clock["longest_seconds"])
    usual = clock["step_seconds"] * 1e3
    text = f"the longest step during a window: {max(later):.1f} ms, usually {usual:.1f} (a pause under 20 ms)"
    target(max(later) - usual < 20, f"{text}; {first:.0f} ms during the first")


PARTS = dict.fromkeys(("gpt", "hf_generate", "eager_resnet", "server"), whole_program) | {
    "waits": waits,
    "pauses": pauses,
}
parser = argparse.ArgumentParser("python -m benchmarks.gpu.whole_steps", description=__doc__)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
parser.add_argument("--keep", metavar="FOLDER", help="keep the traces there, and print the reports")
options = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    for part in options.parts:
        PARTS[part](part)
