"""The monitor as a kind of probe: each graph's timers, and when they are due. Their samples go to a channel."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Protocol

from kernelmark.model.errors import warn_once
from kernelmark.monitoring import segments
from kernelmark.monitoring.stamps import Blocks, Spacing, Stamps
from kernelmark.probes.kernels import Probe
from kernelmark.probes.kinds import CapturedGraph, GraphProbes, ProbeKind
from kernelmark.probes.timers import TIMER
from kernelmark.record import messages

_FIRST_SAMPLE = 3
"""The number of the first launch that is timed. The ones before it are slower than the rest."""


class Channel(Protocol):
    """Where the samples go: the journal under `kernelmark run`, or else a store in this process."""

    def write(self, message: messages.Message) -> None: ...

    def new_counter(self) -> tuple[int, memoryview]:
        """Make a counter of launches, and return its index and the memory that holds it."""


class Sampler:
    """Takes one sample at a time of a graph's launches or a model's calls, and sends each once it is complete."""

    def __init__(self, owner: TimedGraphs, graph: CapturedGraph, segment_count: int) -> None:
        self.stamps, self.spacing = Stamps(owner.blocks, segment_count), Spacing(owner.every)
        self.counter = -1
        """The index of the counter to which the sample belongs."""
        self._owner, self._kernels, self._current_stream = owner, graph.kernels, graph.current_stream
        self._lock = threading.Lock()
        # Loading may wait for the GPU, which no launch must do.
        graph.kernels.function(TIMER)

    def begin(self) -> bool:
        """Begin a sample, unless the last one is still under way. This never waits."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if not self._collect():
                return False
            self.stamps.begin()
        finally:
            self._lock.release()
        self._owner.note_sample(self)
        return True

    def stamp_start(self) -> None:
        """Launch a timer. With `stamp_end`, this times all that is launched in between as one segment."""
        self._kernels.launch(TIMER, self._current_stream(), self.stamps.addresses[:1])

    def stamp_end(self) -> None:
        """Launch the timer that ends the segment, and the one that shows a timer's own time."""
        for address in self.stamps.addresses[1:]:
            self._kernels.launch(TIMER, self._current_stream(), (address,))

    def collect(self) -> bool:
        """Send the last sample if it is complete. Return False while it is not, or another thread is at it."""
        # A garbage collection can also get here on a thread that holds the lock.
        if not self._lock.acquire(blocking=False):
            return False
        try:
            return self._collect()
        finally:
            self._lock.release()

    def _collect(self) -> bool:
        if (stamps := self.stamps.take()) is not None:
            self._owner.channel.write(messages.GraphSampled(self.counter, stamps.tobytes()))
            self.spacing.adapt_to(stamps)
        return not self.stamps.is_under_way


class TimedGraph(GraphProbes):
    """The timers of one graph."""

    is_sampled = True

    def __init__(self, owner: TimedGraphs, graph: CapturedGraph) -> None:
        self._owner, self._captured = owner, graph.captured
        self._whole = self._plan = segments.whole(graph.labels, graph.captured.graph)
        if graph.why_not is None:
            self._plan = segments.plan(graph.labels, graph.captured.graph, len(graph.nodes), graph.edges)
        self._why_whole: str | None = None
        """Why the graph is timed whole, by timers before and after its launch."""
        self._sampler = Sampler(owner, graph, len(self._plan.segments))
        self._sampler.counter, self.counter = owner.channel.new_counter()
        self.due = _FIRST_SAMPLE
        places = zip([*self._plan.cuts, *self._plan.cuts[-1:]], self._sampler.stamps.addresses, strict=False)
        self.probes = [Probe(TIMER, place, (address,)) for place, address in places]

    def start(self, why_not: str | None) -> None:
        if why_not is None and self.probes:
            self._announce()
        else:
            self.lose(why_not or "it has no kernel, copy or memset")

    def lose(self, why: str) -> None:
        warn_once(f"the monitor times {self._captured.graph.name} whole, because {why}.", key=why)
        self._sampler.stamps.release()
        self._why_whole, self._plan, self._sampler.stamps = why, self._whole, Stamps(self._owner.blocks, 1)
        self._announce()

    def _announce(self) -> None:
        """Say how the graph is timed from now on."""
        parts = [(segment.path, segment.backward) for segment in self._plan.segments]
        timed = messages.GraphTimed(self._sampler.counter, self._captured.number, parts, self._why_whole)
        self._owner.channel.write(timed)

    def before_launch(self, number: int, is_paused: bool) -> bool:
        is_sample = not is_paused and self._sampler.begin()
        self.due = number + self._sampler.spacing.distance()
        if is_sample and self._why_whole is not None:
            self._sampler.stamp_start()
        return is_sample

    def after_launch(self) -> None:
        if self._why_whole is not None:
            self._sampler.stamp_end()

    def close(self) -> None:
        self._sampler.collect()
        self._sampler.stamps.release()
        self._owner.channel.write(messages.GraphDestroyed(self._sampler.counter))


class TimedGraphs(ProbeKind):
    """The kind of probe that times graphs. It samples one launch in `every`, or with None as often as is cheap."""

    activity = "Monitoring"

    def __init__(self, every: int | None, channel: Channel, on_capture: Callable[[CapturedGraph], None]) -> None:
        self.channel, self.every, self.blocks = channel, every, Blocks()
        self.has_failed = False
        self._on_capture = on_capture
        self._sampled: set[Sampler] = set()
        """Those whose last sample has not been sent."""

    def attach(self, graph: CapturedGraph) -> TimedGraph:
        self._on_capture(graph)
        return TimedGraph(self, graph)

    def on_failure(self, error: Exception) -> None:
        self.has_failed = True
        self.channel.write(messages.MonitorFailed(f"{type(error).__name__}: {error}"))

    def note_sample(self, begun: Sampler) -> None:
        """Note that a sample has begun, and send the complete ones of other graphs.

        Those graphs may not be launched again for a long time."""
        self._sampled.discard(begun)
        self.collect()
        self._sampled.add(begun)

    def collect(self) -> None:
        """Send every sample that is complete."""
        self._sampled.difference_update([sampler for sampler in list(self._sampled) if sampler.collect()])
