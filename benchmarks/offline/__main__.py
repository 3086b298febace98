"""Times `kernelmark annotate` and `kernelmark report` beside their peers, and says which targets hold."""

import argparse
import compileall
import functools
import json
import os
import platform
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import kernelmark
from benchmarks.offline import graphs, nsight, peers, traces
from benchmarks.offline.measure import in_turns, measure

MB = 10**6
KERNELMARK = [sys.executable, "-m", "kernelmark"]
WITHOUT_WORKERS = [
    sys.executable,
    "-c",
    "import runpy; from kernelmark.formats import workers; workers.LARGE_BYTES *= 10**6; "
    "runpy.run_module('kernelmark', run_name='__main__')",
]
"""The command, with no file large enough for workers."""
COPY = [sys.executable, "-c", "import shutil, sys; shutil.copyfile(*sys.argv[1:])"]
ROUND_TRIP = [
    sys.executable,
    "-c",
    "import json, sys; json.dump(json.load(open(sys.argv[1])), open(sys.argv[2], 'w'))",
]
"""The least that a script does to label a trace with Python's own JSON library."""
HEAVY = ("torch", "cuda", "numpy", "rich")
VARIANTS = {"ids": (True, ""), "ids-gzip": (True, ".gz"), "no-ids": (False, ""), "no-ids-gzip": (False, ".gz")}
PARTS = "start_up", "tiny_trace", "round_trip", "pool", "large_traces", "nsight_exports", "similar_graphs", "scaling"
"""Each is a method of `Benchmark`."""


class Benchmark:
    def __init__(self, folder, options):
        self.folder, self.options = folder, options
        self.labels, self.annotations = folder / "labels.json", folder / "annotations.pkl"
        self.verdicts = []
        traces.write_labels(self.labels, self.annotations)

    def run(self):
        print(f"Python {platform.python_version()}, {len(os.sched_getaffinity(0))} cores, {platform.machine()}")
        # As pip does on installing. An editable install may never have been compiled.
        compileall.compile_dir(Path(kernelmark.__file__).parent, quiet=1)
        for part in self.options.parts:
            began = time.perf_counter()
            getattr(self, part)()
            print(f"\nThe part {part} took {time.perf_counter() - began:.0f} s.", flush=True)

    @functools.cached_property
    def peers(self):
        """The commands of the joiner and of HTA, which are installed when a part first needs them."""
        return None if self.options.no_peers else (peers.joiner(), peers.hta())

    def conclude(self):
        print("\nTargets")
        for held, text in self.verdicts:
            print(f"  {'met   ' if held else 'MISSED'}  {text}")

    def make(self, variant, megabytes):
        ids, suffix = VARIANTS[variant]
        path = self.folder / "trace.json"
        written = traces.write_trace(path, megabytes * MB, ids=ids)
        sizes = f"{path.stat().st_size / MB:,.0f} MB"
        if suffix:
            path = _gzipped(path)
            sizes += f" ({path.stat().st_size / MB:,.0f} MB gzipped)"
        print(f"\n{variant}: {sizes}, {written.events:,} events, {written.gpu_events:,} on the GPU")
        print(f"  {'':<34}{'seconds':>9}{'CPU s':>9}{'peak MB':>9}")
        return path, written

    def time(self, title, command, output=None, status=0):
        cost = measure(command, self.options.repeat, output, status)
        show(title, cost)
        return cost

    def annotate(self, path):
        out = path.with_name("out." + path.name)
        command = [*KERNELMARK, "annotate", path, "-a", self.labels, "-o", out]
        annotate = self.time("kernelmark annotate", command, out)
        share = re.search(r"([\d.]+)% of graph time labelled", annotate.output)
        if not share or float(share[1]) < traces.LABELLED_PERCENT:
            raise SystemExit(f"annotate left graph time unlabelled:\n{annotate.output}")
        return annotate

    def ours(self, path):
        return self.annotate(path), self.time("kernelmark report", [*KERNELMARK, "report", path, "-a", self.labels])

    def copy(self, path):
        out = path.with_name("out." + path.name)
        return self.time("copying the file", [*COPY, path, out], out)

    def large_traces(self):
        for variant in self.options.variants:
            path, _ = self.make(variant, self.options.size)
            self.compare(variant, path)
            if variant == self.options.variants[0]:
                self.analyses(path)
            path.unlink()

    def compare(self, variant, path):
        out, copy = path.with_name("out." + path.name), self.copy(path)
        annotate, report = self.ours(path)
        ratio = annotate.seconds / copy.seconds
        if path.suffix == ".json":
            self.judge(ratio <= 4, f"{variant}: annotate takes {ratio:.1f} times as long as the copy (at most 4)")
        native = path.with_name("out.pftrace")
        command = [*KERNELMARK, "annotate", path, "-a", self.labels, "-o", native]
        ratio = self.time("kernelmark annotate to .pftrace", command, native).seconds / annotate.seconds
        self.judge(ratio <= 2, f"{variant}: .pftrace takes {ratio:.1f} times as long as JSON (at most 2)")
        self.judge(
            annotate.peak_bytes < 300 * MB, f"{variant}: annotate in {annotate.peak_bytes / MB:.0f} MB (under 300)"
        )
        if self.peers:
            joiner, hta = self.peers
            joined = self.time("PyTorch 2.14's joiner", [*joiner, path, "-a", self.annotations, "-o", out], out)
            analysed = self.time("Holistic Trace Analysis 0.5", [*hta, path])
            ratio = joined.seconds / annotate.seconds
            self.judge(ratio >= 8, f"{variant}: annotate {ratio:.1f} times as fast as the joiner (at least 8)")
            ratio = analysed.seconds / report.seconds
            self.judge(ratio >= 15, f"{variant}: report {ratio:.1f} times as fast as HTA (at least 15)")

    def analyses(self, path):
        cost = measure([sys.executable, "-m", "benchmarks.offline.stages", path, self.labels], self.options.repeat)
        seconds = json.loads(cost.output.splitlines()[-1])
        print("  in one process: " + ", ".join(f"{stage} {value:.2f} s" for stage, value in seconds.items()))
        share = seconds["analyses"] / seconds["read"]
        self.judge(share <= 0.5, f"all the analyses add {share:.0%} to the time of reading (at most 50%)")

    def scaling(self):
        events, costs = [], []
        for megabytes in self.options.size, self.options.size * self.options.scale:
            path, written = self.make(self.options.variants[0], megabytes)
            events.append(written)
            costs.append(self.ours(path))
            path.unlink()
        small, large = events
        growth = large.events / small.events
        for name, before, after in zip(("annotate", "report"), *costs, strict=True):
            slower = after.seconds / before.seconds
            text = f"{name}: {growth:.1f} times the events take {slower:.1f} times as long (linear, within a tenth)"
            self.judge(slower <= 1.1 * growth, text)
            each = (after.peak_bytes - before.peak_bytes) / (large.gpu_events - small.gpu_events)
            self.judge(each <= 100, f"{name}: {each:.0f} bytes per further GPU event (at most 100)")

    def pool(self):
        """Time the commands with and without workers. `report` uses the processes, and `annotate` the threads too."""
        path, _ = self.make("ids", self.options.round_trip)
        out = path.with_name("out." + path.name)
        for command, more, output in ("report", [], None), ("annotate", ["-o", out], out):
            words = [command, path, "-a", self.labels, *more]
            shared, alone = in_turns([[*KERNELMARK, *words], [*WITHOUT_WORKERS, *words]], self.options.repeat, output)
            show(f"kernelmark {command}", shared)
            show("the same without workers", alone)
            saved = 1 - shared.seconds / alone.seconds
            self.judge(saved >= 0.1, f"the pool saves {saved:.0%} of {command}'s time (it pays from 10%)")
        path.unlink()

    def round_trip(self):
        for variant in "ids", "no-ids":
            path, _ = self.make(variant, self.options.round_trip)
            out = path.with_name("out." + path.name)
            ours = self.annotate(path)
            ratio = self.time("json.load and json.dump", [*ROUND_TRIP, path, out], out).seconds / ours.seconds
            self.judge(ratio >= 6, f"{variant}: annotate {ratio:.1f} times as fast as json.load and dump (at least 6)")
            path.unlink()

    def similar_graphs(self):
        trace, labels = self.folder / "graphs.json", self.folder / "graphs.labels.json"
        command = [*KERNELMARK, "report", trace, "-a", labels]
        for case, title in graphs.CASES.items():
            print(f"\n{title}")
            costs = []
            for count in self.options.graphs, 10 * self.options.graphs:
                graphs.write_graphs(case, count, trace, labels)
                costs.append(self.time(f"report on {count:,} graphs", command, status=2 if case == "stale" else 0))
            few, many = costs
            slower, larger = many.cpu_seconds / few.cpu_seconds, many.peak_bytes / max(few.peak_bytes, 1)
            text = f"{title}: 10 times as many take {slower:.1f} times the time, {larger:.1f} the memory (at most 10)"
            self.judge(max(slower, larger) <= 10, text)
        costs = []
        for count in self.options.graphs, 10 * self.options.graphs:
            graphs.write_graphs("alike", count, trace, labels)
            command = [*KERNELMARK, "diff", trace, trace, "-a", labels, "--fail-above", "5"]
            costs.append(self.time(f"diff of {count:,} graphs", command).cpu_seconds)
        slower = costs[1] / costs[0]
        self.judge(slower <= 10, f"diff: 10 times as many graphs take {slower:.1f} times the time (at most 10)")

    def nsight_exports(self):
        path, nsys = self.folder / "report.sqlite", None if self.options.no_peers else nsight.nsys()
        for case in nsight.CASES:
            events = nsight.write_export(path, case, self.options.nsight)
            print(f"\nAn Nsight Systems export of {case}: {path.stat().st_size / MB:,.0f} MB, {events:,} GPU events")
            ours = self.time("kernelmark report", [*KERNELMARK, "report", path])
            if f"{events:,} GPU events" not in ours.output or "attention" not in ours.output:
                raise SystemExit(f"report missed events or ranges:\n{ours.output}")
            self.judge(ours.peak_bytes < 500 * MB, f"{case}: report in {ours.peak_bytes / MB:.0f} MB (under 500)")
            if nsys:
                theirs = self.time("nsys stats -r nvtx_kern_sum", [nsys, "stats", "-r", "nvtx_kern_sum", path])
                ratio = theirs.seconds / ours.seconds
                self.judge(ratio >= 10, f"{case}: report {ratio:.1f} times as fast as nsys stats (at least 10)")

    def start_up(self):
        print("\nStart-up")
        self.time("python -c pass", [sys.executable, "-c", "pass"])
        probe = f"import sys, kernelmark; print(*(name for name in {HEAVY} if name in sys.modules))"
        loaded = self.time("import kernelmark", [sys.executable, "-c", probe]).output.split()
        self.judge(not loaded, f"import kernelmark loads {', '.join(loaded) or 'none of ' + ', '.join(HEAVY)}")
        seconds = self.time("kernelmark --help", [*KERNELMARK, "--help"]).seconds
        self.judge(seconds < 0.25, f"--help answers in {seconds:.2f} s (under 0.25)")

    def tiny_trace(self):
        trace, labels = (traces.RECORDINGS / f"batch_sizes.{kind}.json.gz" for kind in ("trace", "labels"))
        print(f"\nA tiny trace: {trace.stat().st_size / 1000:.0f} kB gzipped")
        seconds = self.time("kernelmark report", [*KERNELMARK, "report", trace, "-a", labels]).seconds
        self.judge(seconds <= 0.35, f"report on a tiny trace takes {seconds:.2f} s (at most 0.35)")
        if self.peers:
            self.time("Holistic Trace Analysis 0.5", [*self.peers[1], trace])

    def judge(self, held, text):
        self.verdicts.append((held, text))


def show(title, cost):
    print(f"  {title:<34}{cost.seconds:>9.2f}{cost.cpu_seconds:>9.2f}{cost.peak_bytes / MB:>9.0f}", flush=True)


def _gzipped(path):
    from isal import igzip

    packed = path.with_name(path.name + ".gz")
    with open(path, "rb") as source, igzip.open(packed, "wb", compresslevel=2) as target:
        shutil.copyfileobj(source, target, 1 << 20)
    path.unlink()
    return packed


def main(args=None):
    parser = argparse.ArgumentParser("python -m benchmarks.offline", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--size", type=float, default=400, metavar="MB", help="of the large traces (default: 400)")
    parser.add_argument("--scale", type=int, default=10, help="for scaling, also run at this many times the size")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--round-trip", type=float, default=150, metavar="MB", help="the size for it and for pool")
    parser.add_argument("--graphs", type=int, default=300, help="match this many, and 10 times as many")
    parser.add_argument("--nsight", type=int, default=10**6, metavar="KERNELS", help="in an export")
    parser.add_argument("--repeat", type=int, default=5, help="take the median of this many runs of a short command")
    parser.add_argument("--no-peers", action="store_true", help="neither install nor run the peers")
    parser.add_argument("--folder", help="for scratch files, which take 2.5 times the largest size")
    options = parser.parse_args(args)
    with tempfile.TemporaryDirectory(prefix="kernelmark-benchmark-", dir=options.folder) as folder:
        benchmark = Benchmark(Path(folder), options)
        try:
            benchmark.run()
        finally:
            benchmark.conclude()


if __name__ == "__main__":
    main()
