"""The graphs that a monitor times: their second executables, when those are due, and their samples."""

from __future__ import annotations

import contextlib
import ctypes
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kernelmark.capture.registry import Captured
from kernelmark.cuda import driver as cuda
from kernelmark.cuda import timers
from kernelmark.cuda.timers import STAMP_BYTES, GraphCopy, TimerKernel
from kernelmark.model.arrays import Ints
from kernelmark.model.errors import KernelmarkError, warn_of_failure, warn_once
from kernelmark.model.labels import Labels
from kernelmark.monitoring import segments
from kernelmark.monitoring.segments import MOST_SEGMENTS, Plan

KEPT_SAMPLES = 500
"""Of each graph, the newest."""

_COST_SHARE = 0.001
"""Unless the user says how often, samples are spaced to cost this much of a graph's own time."""
_HOST_COST_NS, _TIMER_COST_NS = 50_000, 1_500
_LEAST_EVERY, _MOST_EVERY = 20, 400
_FIRST_SAMPLE = 3
_KEPT_DESTROYED = 256
_CALIBRATIONS = 15
_BATCH = 16
"""Samples are worked out this many at a time, since with cold caches each call of numpy costs microseconds."""
_SLOTS = MOST_SEGMENTS + 2
_BLOCKS_PER_ALLOCATION = 256


class Samples(NamedTuple):
    """What is known of one graph at one moment. Times are nanoseconds, with a column for each segment."""

    graph: TimedGraph
    plan: Plan
    launches: int
    count: int  # type: ignore[assignment]
    totals: Ints
    newest: Ints


class TimedGraph:
    """At most one sample is under way, and it is read from host memory once its last stamp is there."""

    def __init__(self, owner: TimedGraphs, captured: Captured, labels: Labels, kernel: TimerKernel) -> None:
        self.captured, self.labels = captured, labels
        self.launches, self.due = 0, _FIRST_SAMPLE
        self.name: str | None = None
        self.executable: int | None = None
        """The one with timers. Without it, the graph is timed whole, by timers before and after its launch."""
        self.why_whole: str | None = None
        self._owner, self._kernel = owner, kernel
        self._lock = threading.Lock()
        self._block = owner.take_block()
        self._under_way = False
        self._every = owner.every or _LEAST_EVERY
        self._use(segments.whole(labels, captured.graph))

    def _use(self, plan: Plan) -> None:
        self.plan = plan
        width = len(plan.segments)
        self._stamps = self._block[: width + 2].view(np.uint8).data.cast("q")
        self._unread: list[bytes] = []
        self._count, self._totals = 0, np.zeros(width, np.int64)
        self._newest = np.zeros((KEPT_SAMPLES, width), np.int64)
        self._timer_ns: deque[int] = deque(maxlen=_CALIBRATIONS)

    def add_timers(self, copy: GraphCopy, edges: list[tuple[int, int]], like: int) -> None:
        plan = segments.plan(self.labels, self.captured.graph, len(copy.nodes), edges)
        if not plan.cuts:
            raise KernelmarkError("it has no kernel, copy or memset")
        self.executable = self._kernel.instantiate(copy, plan.cuts, self._block.ctypes.data, like)
        self._use(plan)

    def time_whole(self, why: str) -> None:
        if self.why_whole is None:
            warn_once(f"the monitor times {self.captured.graph.name} whole, because {why}.", key=why)
            with self._lock:
                self.why_whole = why
                if self.executable is not None:
                    self._release()
                    self._block = self._owner.take_block()
                    self._use(segments.whole(self.labels, self.captured.graph))

    def begin_sample(self) -> bool:
        """Whether this launch is to be timed. If so, `end_sample` must follow it. This never waits."""
        if not self._lock.acquire(blocking=False):
            return False
        begun = False
        try:
            if self._collect() and timers.current_context(self._kernel.driver) == self._kernel.context:
                self._stamps[-1] = 0
                self._under_way = begun = True
        finally:
            if not begun:
                self._lock.release()
        return begun

    def stamp_before(self, stream: int) -> None:
        self._kernel.launch(stream, self._block.ctypes.data)

    def stamp_after(self, stream: int) -> None:
        for slot in 1, 2:
            self._kernel.launch(stream, self._block.ctypes.data + STAMP_BYTES * slot)

    def end_sample(self) -> None:
        self._lock.release()

    def set_due(self) -> None:
        """Set the next launch to time. The distance varies, or a program with a period would always show one phase."""
        self.due = self.launches + self._every + self._owner.jitter(-(self._every // 2), self._every // 2)

    def _collect(self) -> bool:
        """False while a sample is under way."""
        if self._under_way:
            stamps = self._stamps
            if not stamps[-1]:
                return False
            self._under_way = False
            self._unread.append(stamps.tobytes())
            if self._owner.every is None:
                cost = _HOST_COST_NS + _TIMER_COST_NS * len(stamps)
                wanted = cost / (_COST_SHARE * max(stamps[-1] - stamps[0], 1))
                self._every = int(min(max(wanted, _LEAST_EVERY), _MOST_EVERY))
            if len(self._unread) >= _BATCH:
                self._read()
        return True

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        if unread:
            times = np.diff(np.frombuffer(b"".join(unread), np.int64).reshape(len(unread), -1))
            # The last two timers have nothing between them, which shows what a timer adds.
            self._timer_ns.extend(times[:, -1].tolist())
            times = np.maximum(times[:, :-1] - sorted(self._timer_ns)[len(self._timer_ns) // 2], 0)
            self._newest[np.arange(self._count, self._count + len(times)) % KEPT_SAMPLES] = times
            self._totals += times.sum(axis=0)
            self._count += len(times)

    def samples(self) -> Samples:
        with self._lock:
            self._collect()
            self._read()
            oldest_first = np.arange(max(self._count - KEPT_SAMPLES, 0), self._count) % KEPT_SAMPLES
            return Samples(self, self.plan, self.launches, self._count, self._totals.copy(), self._newest[oldest_first])

    def close(self) -> None:
        """The executable must go with the program's own: NCCL waits for every graph that holds a communicator."""
        # A garbage collection can get here on a thread that holds the lock.
        locked = self._lock.acquire(blocking=False)
        try:
            if locked:
                self._collect()
            self._release()
        finally:
            if locked:
                self._lock.release()

    def _release(self) -> None:
        executable, self.executable = self.executable, None
        if executable is not None:
            self._kernel.driver.library.cuGraphExecDestroy(ctypes.c_void_p(executable))
        self._owner.give_block(
            self._block, self._block[: len(self._stamps)][-1:] if self._under_way else self._block[:0]
        )
        self._under_way = False


class TimedGraphs:
    def __init__(self, every: int | None, labels: Callable[[], Labels]) -> None:
        self.every = every
        self.jitter = random.Random(0).randint
        """The program's own random numbers must stay as they are."""
        self.live: dict[int, TimedGraph] = {}
        """By the key that the framework's adapter gives each."""
        self.failure: str | None = None
        """As text, since a traceback would keep the program's graph alive."""
        self._labels = labels
        self._destroyed: deque[TimedGraph] = deque(maxlen=_KEPT_DESTROYED)
        self._kernels: dict[int, TimerKernel] = {}
        self._free: deque[tuple[Ints, Ints]] = deque()
        """Blocks of slots, each with the stamps that the GPU may still have to write in it."""

    def add(
        self, key: int, captured: Captured, copy: GraphCopy | None, like: int | None, why_whole: str | None
    ) -> TimedGraph:
        driver = cuda.load()
        with timers.beside_captures(driver):
            if (context := timers.current_context(driver)) not in self._kernels:
                self._kernels[context] = TimerKernel(driver)
            graph = TimedGraph(self, captured, self._labels(), self._kernels[context])
            if why_whole is None and copy is not None and like is not None:
                position = {handle: at for at, handle in enumerate(copy.nodes)}
                edges = [
                    (position[a], position[b]) for a, b in zip(*driver.edges(copy.handle, copy.nodes), strict=True)
                ]
                try:
                    graph.add_timers(copy, edges, like)
                except KernelmarkError as error:
                    why_whole = f"it could not be given timers ({error})"
            if graph.executable is None:
                graph.time_whole(why_whole or "the driver cannot copy a graph that has memory or conditional nodes")
        self.live[key] = graph
        return graph

    def remove(self, key: int) -> None:
        if (graph := self.live.pop(key, None)) is not None:
            graph.close()
            if graph.launches:
                self._destroyed.append(graph)

    def close(self) -> None:
        closing = list(self.live.values())
        self.live.clear()
        for graph in closing:
            graph.close()
        self._destroyed = deque([*self._destroyed, *closing])

    def all(self) -> list[TimedGraph]:
        return [*self._destroyed.copy(), *self.live.copy().values()]

    @contextlib.contextmanager
    def off_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.switch_off(error)

    def switch_off(self, error: Exception) -> None:
        self.failure = f"{type(error).__name__}: {error}"
        warn_of_failure("Monitoring", error)
        self.close()

    def take_block(self) -> Ints:
        for _ in range(len(self._free)):
            block, awaited = self._free.popleft()
            if awaited.all():
                return block
            self._free.append((block, awaited))
        size = _SLOTS * _BLOCKS_PER_ALLOCATION
        memory = (ctypes.c_int64 * size).from_address(timers.host_memory(cuda.load(), STAMP_BYTES * size))
        self._free.extend((block, block[:0]) for block in np.ctypeslib.as_array(memory).reshape(-1, _SLOTS))
        return self._free.pop()[0]

    def give_block(self, block: Ints, awaited: Ints) -> None:
        self._free.append((block, awaited))
