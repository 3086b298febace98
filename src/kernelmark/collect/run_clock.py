"""The program's own clock: the steps of all its loops, in true time, from the messages of one process.

The host may run far ahead of the GPU. So a step's true start and end are the host's, plus the *lag* by which the GPU
was then behind.
"""

from __future__ import annotations

import bisect
import copy
import os
import time
from collections import defaultdict, deque
from collections.abc import Iterator

from msgspec.structs import replace

from kernelmark.collect.compiler_log import CompilerLog
from kernelmark.collect.host_timeline import HostTimeline
from kernelmark.collect.run_summary import WindowFacts, summarise
from kernelmark.collect.step_clock import InnerTurns, LoopKey, StepClock, Tally
from kernelmark.model.run import InnerLoop, Run
from kernelmark.record import messages

_SAMPLE_DELAY_NS = 20_000_000
"""A step is timed only once its stack samples are in the journal."""
_LONGEST_LAG_NS = 60_000_000_000
"""A step waits this long for the GPU to reach its end. After that it is timed without."""
_MOST_LAGS, _MOST_WATCHED_STEPS = 200_000, 200_000
"""These bound the collector's memory in a long run."""
_MOST_INNER_LOOPS, _LEAST_SHARE_OF_INNER_LOOP = 5, 0.01
"""The most loops inside a step that are listed, and the least share of the step that one must take."""
_TURNS_OF_ACCUMULATION = 1.5
"""The steps are said to have micro-batches if the mean number of turns in one rounds to two or more."""


class RunClock:
    """Takes one process's messages, and times the steps of each of its loops with a `StepClock`."""

    def __init__(self, origin_ns: int) -> None:
        self.host = HostTimeline()
        self.loops: list[messages.LoopFound] = []
        self.chosen: LoopKey | None = None
        self.watched_steps: deque[messages.Steps] = deque(maxlen=_MOST_WATCHED_STEPS)
        """Of any loop, by the host's clock. Windows are cut by these."""
        self._origin_ns, self._is_whole_run = origin_ns, True
        self._clocks: dict[LoopKey, StepClock] = {}
        self._turns_inside: dict[int, InnerTurns] = defaultdict(InnerTurns)
        """By loop, those since its last step. A step is reported after the turns inside it."""
        self._waiting: deque[messages.Steps] = deque()
        self._dropped: set[int] = set()
        self._lag_times: list[int] = []
        self._lags: list[int] = []
        self._evaluating: set[int] = set()
        self._compiler = CompilerLog()

    def take(self, message: messages.Message) -> None:
        """File one message from the job. Steps wait for `advance` to time them."""
        if isinstance(message, messages.Steps):
            self._waiting.append(message)
            if message.state == "watched":
                self.watched_steps.append(message)
        elif isinstance(message, messages.Lag):
            for column, value in (self._lag_times, message.at_ns), (self._lags, message.lag_ns):
                column.append(value)
                if len(column) > 2 * _MOST_LAGS:
                    del column[:-_MOST_LAGS]
        elif isinstance(message, messages.Compiled):
            self._compiler.add(message.said)
        elif isinstance(message, messages.LoopFound):
            self.loops.append(message)
        elif isinstance(message, messages.StepChosen):
            self.chosen = message.loop, message.trains
        elif isinstance(message, messages.LoopDropped):
            self._dropped.add(message.loop)
        elif isinstance(message, messages.Evaluation):
            self._evaluating.add(message.loop)
            self.host.add_evaluation(message.thread, message.start_ns, message.end_ns, self.loops[message.loop].source)

    def restarted(self, at_ns: int) -> RunClock:
        """Make a clock for the steps from a signal on. A server's load changes, so each signal's steps stand alone."""
        clock = copy.copy(self)
        clock._origin_ns, clock._is_whole_run, clock._clocks, clock._waiting = at_ns, False, {}, deque()
        clock._turns_inside = defaultdict(InnerTurns)
        return clock

    def advance(self, *, is_final: bool = False) -> None:
        """Time the steps that the GPU has finished. With `is_final`, no further message will say more of the others."""
        now_ns, waiting = time.time_ns(), self._waiting
        while waiting:
            steps = waiting[0]
            is_reached = not self._lag_times or steps.end_ns <= self._lag_times[-1]
            if not is_final and now_ns - steps.end_ns < (_SAMPLE_DELAY_NS if is_reached else _LONGEST_LAG_NS):
                return
            waiting.popleft()
            if not is_reached and steps.is_whole and (steps.loop, steps.trains) == self.chosen:
                steps = replace(steps, is_whole=False)
            if (key := (steps.loop, steps.trains)) not in self._clocks:
                self._clocks[key] = StepClock(self.host, self._origin_ns, has_warm_up=self._is_whole_run)
            inner = self._turns_inside.pop(steps.loop, InnerTurns())
            total_ns = self._clocks[key].add(steps, self._lag_at(steps.start_ns), self._lag_at(steps.end_ns), inner)
            for outer in self._loops_around(steps.loop) if steps.is_whole else ():
                self._turns_inside[outer].counts[key] += steps.count
                self._turns_inside[outer].totals_ns[key] += total_ns

    @property
    def step_count(self) -> int:
        """How many steps of the chosen loop have been timed."""
        clock = self._clocks.get(self.chosen) if self.chosen else None
        return clock.count if clock else 0

    def _lag_at(self, time_ns: int) -> int:
        """Return how far the GPU was behind the host at some moment, by linear interpolation between two measurements.

        After a signal, lags count from the first one that was measured since."""
        times, lags = self._lag_times, self._lags
        if not times:
            return 0
        zero = 0 if self._is_whole_run else lags[min(bisect.bisect_left(times, self._origin_ns), len(lags) - 1)]
        after = bisect.bisect_left(times, time_ns)
        if after == len(times) or not after or times[after - 1] < self._origin_ns:
            return lags[min(after, len(lags) - 1)] - zero
        share = (time_ns - times[after - 1]) / max(times[after] - times[after - 1], 1)
        return round(lags[after - 1] + share * (lags[after] - lags[after - 1])) - zero

    def run(self, key: LoopKey | None, window: WindowFacts | None, ended_ns: int | None) -> Run | None:
        """Summarise the run with one loop's steps. Without `ended_ns`, it reaches to the last step so far."""
        if key is None or (clock := self._clocks.get(key)) is None:
            return None
        if ended_ns is not None:
            clock = copy.copy(clock)
            clock.parts, clock.occurrences = clock.parts.copy(), clock.occurrences.copy()
            clock.add_gap("shutdown", max(ended_ns, clock.host_end_ns), 0)
        run, true = summarise(clock, self.host, window, has_ended=ended_ns is not None)
        run.source = self.loops[key[0]].source or None
        run.inner_loops = self._inner_loops(key[0], clock, true)
        if self.chosen is not None and self.lies_inside(key, self.chosen):
            outer = os.path.basename(self.loops[self.chosen[0]].source)
            run.notes.append(
                f"These steps proved to be only a part of the loop at {outer}, and no whole turn of that "
                f"was recorded. To record some, pass --step {outer}."
            )
        run.compiler_events = self._compiler.events(clock.warm_since_ns)
        return run

    def _inner_loops(self, number: int, clock: StepClock, true: Tally) -> list[InnerLoop]:
        """List the loops inside a loop. Their turns are timed in its true steps alone, so that they fit into one."""
        loops, turns = [], clock.turns / max(clock.whole_steps, 1)
        if turns >= _TURNS_OF_ACCUMULATION:
            loops.append(InnerLoop(self.loops[number].source, turns, round(true.mean_ns / turns), "micro_batches"))
        for (inner, trains), count in true.inner.counts.items():
            # A loop that trains made some turns before its first update, which say nothing.
            if inner in self._dropped or (not trains and (inner, True) in self._clocks):
                continue
            mean_ns = true.inner.totals_ns[inner, trains] // count
            # The turns in a step that is still under way belong to none of those that are counted.
            per_step = self._clocks[inner, trains].count_until(clock.host_end_ns) / clock.count
            if mean_ns and mean_ns * per_step >= _LEAST_SHARE_OF_INNER_LOOP * true.mean_ns:
                loop = InnerLoop(self.loops[inner].source, per_step, mean_ns)
                loop.role = "evaluation" if inner in self._evaluating else "updates" if trains else None
                loops.append(loop)
        return sorted(loops, key=lambda loop: -loop.turns_per_step * loop.mean_ns)[:_MOST_INNER_LOOPS]

    def lies_inside(self, inner: LoopKey, outer: LoopKey) -> bool:
        """Whether one loop lies in the body of another. The root, which stands for no loop, has no body."""
        return self.loops[outer[0]].parent is not None and outer[0] in self._loops_around(inner[0])

    def _loops_around(self, number: int) -> Iterator[int]:
        while (parent := self.loops[number].parent) is not None:
            yield parent
            number = parent
