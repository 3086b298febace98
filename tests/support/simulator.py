"""A simulated host and GPU that run a loop, first with no profiler and then under one.

The unwatched steps are the oracle: their wall time, and the line that the host was on whenever the GPU had no work.
The trace gets only what `kernelmark run` would see: the watched steps, and stack samples of both.
"""

import bisect
import random
from collections import Counter, defaultdict
from dataclasses import dataclass

from kernelmark.api.result import Result
from kernelmark.model.kinds import RangeKind
from kernelmark.model.run import HostTime, Loop, Run, RunPart, Stretch, TrueSteps
from tests.support.made import Made

US, MS = 1000, 1_000_000
LOOP = "/src/train.py:1"
LATENCY, SPACING, WAKE_UP, CALL = 4 * US, US, 5 * US, 4 * US
SAMPLED_SHARE_OF_HOOKS = 2 / 3


@dataclass
class Action:
    """One line of the loop's body. It runs in the steps whose number leaves `phase` when divided by `every`."""

    line: int
    every: int = 1
    phase: int = 0

    @property
    def source(self):
        return f"/src/train.py:{self.line}"


@dataclass
class Launch(Action):
    """Eager kernels, launched from `lines` source lines in turn."""

    kernels: int = 100
    host_ns: int = 20 * US
    gpu_ns: int = 10 * US
    lines: int = 1


@dataclass
class Replay(Action):
    """A graph. A profiler slows its launch far more than a kernel's."""

    gpu_ns: int = 5 * MS
    graph: str = "g"


@dataclass
class Wait(Action):
    ns: int = MS
    in_data_loader: bool = False


@dataclass
class Sync(Action):
    pass


@dataclass
class Hook(Action):
    """kernelmark takes note of a call that the line makes."""

    ns: int = 100 * US


@dataclass
class Request(Action):
    """A server waits for its next request. One comes every `period_ns`."""

    period_ns: int = 3 * MS


class Machine:
    """Runs some steps. With `made`, it records them there."""

    def __init__(self, body, numbers, rng, *, made=None, overhead=0.0, kernel_overhead=0.0, queue_depth=1024):
        self.rng, self.made, self.queue_depth = rng, made, queue_depth
        self.overhead, self.kernel_overhead = overhead, kernel_overhead
        self.now = self.gpu_free = 0
        self.kernel_ends, self.graphs, self.in_hooks = [], {}, Counter()
        self.visits, self.dry_spells, self.steps = [], [], []
        """When the host came to each line; when the GPU had no work; each step's start, end and graphs."""
        for number in numbers:
            start, actions = self.now, [action for action in body if number % action.every == action.phase]
            for action in actions:
                self.visits.append((self.now, action.source, getattr(action, "in_data_loader", False)))
                getattr(self, f"_{type(action).__name__.lower()}")(action)
            self.steps.append(
                (start, self.now, tuple(action.graph for action in actions if isinstance(action, Replay)))
            )
        self.dry_spells.append((self.gpu_free, self.now))
        self.visit_times = [time for time, *_ in self.visits]

    def _jittered(self, ns, spread=0.1):
        return round(ns * self.rng.uniform(1 - spread, 1 + spread))

    def _enqueue(self, call_ns, gpu_ns):
        called = self.now
        room = self.kernel_ends[-self.queue_depth] if len(self.kernel_ends) >= self.queue_depth else 0
        self.now = max(self.now, room) + call_ns
        self.dry_spells.append((self.gpu_free, self.now))
        start = max(self.gpu_free + SPACING, self.now + LATENCY)
        self.gpu_free = start + self._jittered(gpu_ns * (1 + self.kernel_overhead), 0.01)
        self.kernel_ends.append(self.gpu_free)
        return (called, self.now - called), (start, self.gpu_free - start)

    def _launch(self, action):
        for kernel in range(action.kernels):
            if action.lines > 1:
                self.visits.append((self.now, f"/src/model.py:{100 * action.line + kernel % action.lines}", False))
            self.now += self._jittered(action.host_ns * (1 + self.overhead) - CALL)
            call, times = self._enqueue(CALL, action.gpu_ns)
            if self.made:
                self.made.eager(f"net/part{action.line}", *times, call=call)

    def _replay(self, action):
        call, times = self._enqueue(self._jittered(10 * US + self.overhead * MS), action.gpu_ns)
        if self.made:
            if action.graph not in self.graphs:
                self.graphs[action.graph] = self.made.graph(action.graph, [f"net/{action.graph}"])
            self.made.replay(self.graphs[action.graph], [times], call=call)

    def _wait(self, action):
        length = self._jittered(action.ns, 0.02)
        if self.made and action.in_data_loader:
            self.made.range("DataLoader", self.now, length, RangeKind.DATA_LOADER)
        self.now += length

    def _hook(self, action):
        self.now += action.ns
        self.in_hooks[action.source] += round(SAMPLED_SHARE_OF_HOOKS * action.ns)

    def _request(self, action):
        self.now += -self.now % action.period_ns

    def _sync(self, action):
        called, self.now = self.now, max(self.now, self.gpu_free) + WAKE_UP
        if self.made:
            self.made.call("cudaStreamSynchronize", called, self.now - called)

    def sampled_ranges(self):
        """Read the line every 0.5 ms and a bit, and put each change midway between two readings."""
        ranges, before, now = [], 0, self.rng.randrange(500 * US)
        while now < self.now:
            line = self.visits[bisect.bisect_right(self.visit_times, now) - 1][1:]
            if not ranges or ranges[-1][1] != line:
                ranges.append(((before + now) // 2 if ranges else 0, line))
            before, now = now, now + self.rng.randrange(530 * US, 590 * US)
        ends = [start for start, _ in ranges[1:]] + [self.now]
        return [(start, end, line) for (start, line), end in zip(ranges, ends, strict=True) if start < end]

    def idle_by_source(self):
        """The mean time a step for which the GPU had no work while the host was on each line."""
        idle, ends = Counter(), [*self.visit_times[1:], self.now]
        for begin, end in self.dry_spells:
            visit = bisect.bisect_right(self.visit_times, begin) - 1
            while begin < end:
                idle[self.visits[visit][1]] += (min(end, ends[visit]) - begin) / len(self.steps)
                begin, visit = min(end, ends[visit]), visit + 1
        return idle


@dataclass
class Simulation:
    result: Result
    mean_step_ns: float
    idle_by_source: Counter


def simulate(body, *, seed=0, unwatched=range(200), watched=range(20), queue_depth=1024, **profiler):
    """`unwatched` and `watched` are the numbers of the steps. `profiler` has `overhead` and `kernel_overhead`."""
    rng, made = random.Random(seed), Made()
    truth = Machine(body, unwatched, rng, queue_depth=queue_depth)
    window = Machine(body, watched, rng, made=made, queue_depth=queue_depth, **profiler)
    for start, end, (source, _) in window.sampled_ranges():
        made.range("main", start, end - start, RangeKind.PYTHON, fields={"source": source})
    made.loops.append(Loop(LOOP, [start for start, *_ in window.steps], [end for _, end, _ in window.steps]))
    labelled = made.labelled()

    kinds = defaultdict(set)
    for (*_, graphs), kind in zip(window.steps, labelled.steps.kind, strict=True):
        kinds[graphs].add(labelled.steps.kind_names[kind])
    labelled.trace.run = _run(truth, window, kinds)
    return Simulation(Result(labelled), truth.now / len(truth.steps), truth.idle_by_source())


def _run(truth, window, kinds):
    lengths, host = defaultdict(list), defaultdict(Counter)
    for start, end, graphs in truth.steps:
        lengths[graphs].append(end - start)
    step_ends = [end for _, end, _ in truth.steps]
    for start, end, line in truth.sampled_ranges():
        step = bisect.bisect_right(step_ends, start)
        while start < end:
            host[truth.steps[step][2]][line] += min(end, step_ends[step]) - start
            start, step = min(end, step_ends[step]), step + 1
    true_steps = [
        TrueSteps(
            sorted(kinds[graphs]),
            len(own),
            sum(own) // len(own),
            host=[
                HostTime("main", source, ns // len(own), loads, truth.in_hooks[source] // len(truth.steps))
                for (source, loads), ns in host[graphs].most_common()
            ],
        )
        for graphs, own in lengths.items()
    ]
    stretches = [Stretch(start, 1, end - start, end - start, "unwatched") for start, end, _ in truth.steps]
    stretches += [Stretch(truth.now + start, 1, end - start, end - start, "watched") for start, end, _ in window.steps]
    mean_ns, steps = truth.now // len(truth.steps), len(stretches)
    usual_ns = min(steps * mean_ns, truth.now + window.now)
    parts = [RunPart("steps", usual_ns), RunPart("profiling", truth.now + window.now - usual_ns)]
    return Run(truth.now + window.now, steps, parts, LOOP, mean_ns, true_steps, stretches=stretches)
