"""Counts the calls of a model that no graph holds whole, such as a server's long prefills, and times some of them."""

from __future__ import annotations

import threading
from collections.abc import Callable

from kernelmark.capture.watcher import Captures
from kernelmark.monitoring.timed import Sampler, TimedGraphs
from kernelmark.probes.graphs import ProbedGraphs
from kernelmark.probes.kinds import CapturedGraph
from kernelmark.record import messages


class TimedCalls:
    """Hears of each start and return of one model's `forward`.

    A call that launches graphs is a piecewise pass, and one that launches none runs outside graphs. The two are counted
    apart. A call that captures, or that raises an error, is not counted.
    """

    def __init__(
        self,
        owner: TimedGraphs,
        probed: ProbedGraphs,
        graph: CapturedGraph,
        model: str,
        captures: Captures,
        is_paused: Callable[[], bool],
    ) -> None:
        """`graph` is any graph of the model. `is_paused` says whether a profiler or a capture would see timers."""
        self._owner, self._probed, self._captures, self._is_paused = owner, probed, captures, is_paused
        self._sampler = Sampler(owner, graph, 1)
        self._counters = [owner.channel.new_counter() for _ in range(2)]
        """For the calls without graphs, and with them."""
        for has_graphs, (index, _) in enumerate(self._counters):
            owner.channel.write(messages.CallsTimed(index, model, bool(has_graphs)))
        self._until_sample = self._sampler.spacing.distance()
        self._open: dict[int, tuple[int, int]] = {}
        """By thread, the numbers of launches and of captures at the start of its call."""
        self._timed_thread: int | None = None

    def on_start(self) -> None:
        """Note that a call begins, and time it if a sample is due."""
        probed, thread = self._probed, threading.get_ident()
        if self._timed_thread == thread:
            self._drop_sample()
        if self._captures.watching:
            self._open.pop(thread, None)
            return
        self._open[thread] = probed.launches[0], probed.captures
        self._until_sample -= 1
        if self._until_sample <= 0 and not self._owner.has_failed:
            with probed.guarding(self._owner):
                if not self._is_paused() and self._sampler.begin():
                    self._timed_thread = thread
                    self._sampler.stamp_start()
                self._until_sample = self._sampler.spacing.distance()

    def on_return(self) -> None:
        """Count the call that ends, and finish its sample if it has one."""
        probed, thread = self._probed, threading.get_ident()
        launches, captures = self._open.pop(thread, (0, None))
        if captures != probed.captures:
            if self._timed_thread == thread:
                self._drop_sample()
            return
        index, count = self._counters[probed.launches[0] != launches]
        count[0] += 1
        if self._timed_thread == thread:
            self._timed_thread, self._sampler.counter = None, index
            with probed.guarding(self._owner):
                if self._is_paused():
                    self._drop_sample()
                else:
                    self._sampler.stamp_end()

    def _drop_sample(self) -> None:
        """Give up the sample that is under way.

        Its first stamp may still arrive, but the next sample's comes later on the same stream."""
        self._timed_thread, self._sampler.stamps.is_under_way = None, False
