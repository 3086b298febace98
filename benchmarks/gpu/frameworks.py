"""The true step under `kernelmark run`, against each program's own clock, on other people's frameworks.

Each program runs alone and under kernelmark with default flags, one straight after the other, since the host's speed
drifts. A program imports a module `clock` from its folder, as those in programs/frameworks do.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import kernelmark as km
from benchmarks.gpu.common import python_files, target

OWN_PROGRAMS = Path(__file__).with_name("programs") / "frameworks"
WARM_UP_STEPS = {"whisper": 48}
"""Where a program's author counts more than its first two steps as warm-up. Here that is the whole first request."""
RECOMPILATION = 50
"""A step of this many times the median has compiled, which is a part of the run and no cost of each step."""
CLOCKS = "clocks.json"
"""By program, each pair's recording, and the steps and the hash of the result that each of its two runs printed."""


class Process:
    def __init__(self, program, folder, output):
        """With an `output`, it runs under kernelmark."""
        self.output, self.steps, self.hash = output, [], None
        with socket.create_server(("127.0.0.1", 0)) as free:
            as_one_rank = {"WORLD_SIZE": "1", "RANK": "0", "MASTER_ADDR": "127.0.0.1"}
            as_one_rank["MASTER_PORT"] = str(free.getsockname()[1])
        is_distributed = "init_process_group" in program.read_text()
        ours = ["-m", "kernelmark", "run", "--force", "-o", output] if output else []
        self.log = Path(f"{output}.txt" if output else tempfile.mktemp(dir=folder))
        with self.log.open("w") as log:
            self._child = subprocess.Popen(
                [sys.executable, *ours, Path(__file__).with_name("turns.py").resolve(), program],
                cwd=tempfile.mkdtemp(dir=folder),
                env=os.environ | (as_one_rank if is_distributed else {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def _line_after(self, word):
        return next((line.partition(word)[2] for line in self._child.stdout if word in line), None)

    def wait_until_ready(self):
        self._line_after("READY")

    def take_turn(self):
        if self._child.poll() is None:
            print(file=self._child.stdin, flush=True)
            self.hash = json.loads(self._line_after("RESULT ") or "{}").get("hash")
            self.steps = json.loads(self._line_after("STEPS ") or "[]")

    def release(self):
        self._child.stdin.close()

    def finish(self):
        self._child.stdout.read()
        self._child.wait()
        if self.output and not self.output.exists():
            self.output = self.output.with_name(self.output.name.replace(".json", ".rank0.json"))


def steady_mean(name, steps):
    warm = steps[WARM_UP_STEPS.get(name, 2) :]
    return statistics.fmean(step for step in warm if step < RECOMPILATION * statistics.median(warm))


def own_unwatched_mean(run, steps):
    """Average the steps that kernelmark calls unwatched, by the program's clock. Both lists end with the last step."""
    states = [stretch.state for stretch in run.stretches for _ in range(stretch.count)]
    own = [step for step, state in zip(steps[::-1], states[::-1], strict=False) if state == "unwatched"] or steps
    return statistics.fmean(step for step in own if step < RECOMPILATION * statistics.median(own))


def reported_step_ns(result):
    """The true step, which has kernelmark's hooks taken out. Where the window cannot explain it, the step as timed."""
    steps = result.report().to_dict()["steps"]
    return steps["mean_ns"] if steps and steps["true_time"] else result._labelled.trace.run.mean_step_ns


def compare_bits(pairs):
    alone, watched = ({pair[side]["hash"] for pair in pairs} for side in ("alone", "watched"))
    return "its bits vary alone too" if len(alone) > 1 else "the same bits" if alone == watched else "other bits"


def compare(folder, name, pairs):
    results = [km.load(folder / pair["file"]) for pair in pairs]
    runs = [result._labelled.trace.run for result in results]
    if not all(run and run.mean_step_ns for run in runs):
        return target(False, f"{name} has no true step")
    timed = statistics.fmean(run.mean_step_ns for run in runs) / 1e6
    ours = statistics.fmean(map(reported_step_ns, results)) / 1e6
    each_alone = [steady_mean(name, pair["alone"]["steps"]) for pair in pairs]
    alone = statistics.fmean(each_alone)
    same = statistics.fmean(map(own_unwatched_mean, runs, (pair["watched"]["steps"] for pair in pairs)))
    times = f"{ours:.2f} ms; alone {alone:.2f} ({ours / alone - 1:+.1%}); as timed {timed:.2f}, by its clock {same:.2f}"
    spread = f"{len(pairs)} pairs, alone {min(each_alone):.2f} to {max(each_alone):.2f}"
    counts = f"{runs[0].steps} steps at {Path(runs[0].source).name}, {len(pairs[0]['alone']['steps'])} by its clock"
    return target(abs(ours / alone - 1) <= 0.05, f"{name}: {times}; {spread}; {counts}; {compare_bits(pairs)}")


def record(files, pairs_each, kept, scratch):
    """Run further pairs of each program, and add them to those that the folder `kept` holds."""
    clocks = json.loads((kept / CLOCKS).read_text()) if (kept / CLOCKS).exists() else {}
    pairs, order = [], []
    for more in range(pairs_each):
        for file in files:
            number = len(clocks.get(file.stem, ())) + more
            pair = [Process(file.resolve(), scratch, out) for out in (None, kept / f"{file.stem}.{number}.json.gz")]
            pairs.append((file.stem, *pair))
            # Every second pair goes the other way round, so that a steady drift cancels.
            order += pair[:: (-1) ** number]
    for stage in Process.wait_until_ready, Process.take_turn, Process.release, Process.finish:
        for process in order:
            stage(process)
    for name, alone, watched in pairs:
        if alone.steps and watched.steps and watched.output.exists():
            sides = {"alone": alone, "watched": watched}
            own_clocks = {side: {"steps": process.steps, "hash": process.hash} for side, process in sides.items()}
            clocks.setdefault(name, []).append({"file": watched.output.name, **own_clocks})
        else:
            target(False, f"{name} gave no result:\n{(watched if alone.steps else alone).log.read_text()[-1500:]}")
    (kept / CLOCKS).write_text(json.dumps(clocks))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.frameworks", description=__doc__)
    parser.add_argument("--programs", type=Path, nargs="+", default=[OWN_PROGRAMS], help="programs, or their folders")
    parser.add_argument("--pairs", type=int, default=2, help="runs of each program, each way")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="add the traces, reports and clocks to those there")
    parser.add_argument("--only", choices=["record", "judge"], help="with --keep; judging needs no GPU")
    options = parser.parse_args()
    if options.only and not options.keep:
        parser.error("--only needs the folder of the recordings. Add --keep FOLDER.")
    files = python_files(options.programs)
    with tempfile.TemporaryDirectory() as scratch:
        kept = (options.keep or Path(scratch)).resolve()
        kept.mkdir(parents=True, exist_ok=True)
        if options.only != "judge":
            record([file for file in files if file.stem != "clock"], options.pairs, kept, scratch)
        if options.only != "record":
            for name, pairs in json.loads((kept / CLOCKS).read_text()).items():
                compare(kept, name, pairs)


if __name__ == "__main__":
    main()
