"""Follows the batches of an inference server, and drives its windows by them.

Every batch is timed, from the server's start: that costs a few readings of the clock, one CUDA event and one message.
So a signal finds thousands of true steps waiting, and its window can open at once.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager

from kernelmark.adapters.server import Lengths
from kernelmark.model.run import StepState
from kernelmark.model.server import HISTORY_NS, Engine, Launch, Load, Phase
from kernelmark.record import messages
from kernelmark.record.native_calls import call
from kernelmark.record.settings import Settings
from kernelmark.record.window import Length, Plan, Window
from kernelmark.runtime.run.gpu_lag import GpuLag
from kernelmark.runtime.run.job_journal import JobJournal
from kernelmark.runtime.run.windows import Windows
from kernelmark.runtime.session import Session

WARM_UP_BATCHES = 20
"""The first batches compile the kernels that the engine's own warm-up left out."""
LEAST_TIMING = Length(20, 1.2, patience=2.0, most_steps=500)
"""A window waits until so much was timed in the history before it. A server's rare long steps need many others."""
WINDOW_SECONDS = 1.0
"""Without flags. It holds a few of the steps with prefill, which come once in many."""


class BatchFollowing:
    """The `BatchListener` of `kernelmark run`."""

    def __init__(
        self,
        session: Session,
        settings: Settings,
        journal: JobJournal,
        windows: Windows,
        lock: AbstractContextManager[object],
        on_failure: Callable[[Exception], None],
    ) -> None:
        """`lock` is held by whoever touches the windows."""
        self._session, self._settings, self._journal = session, settings, journal
        self._windows, self._lock, self._on_failure = windows, lock, on_failure
        self._lag = GpuLag(lambda at_ns, lag_ns: journal.write(messages.Lag(at_ns, lag_ns)))
        self._batch: messages.BatchEnded | None = None
        """The one under way."""
        self._thread = self._batches = self._signals_seen = 0
        self._phase: Phase | None = None
        self._timed: deque[tuple[int, int]] = deque(maxlen=int(LEAST_TIMING.most_steps))
        """The starts and the ends of the newest batches that have their true time."""
        self._wants_window = not settings.signal
        self._has_failed = False

    def start(self, engine: Engine, between_phases: Phase) -> None:
        """Take the windows over from whatever followed the server's start-up."""
        self._windows.make_way()
        self._windows.window = None
        call("km_sample_job")(0)
        self._journal.write(messages.ServerReady(engine, between_phases))

    def enter(self, phase: Phase | None) -> Phase | None:
        """This runs a dozen times in each step, so keep it short."""
        if (batch := self._batch) is None or threading.get_ident() != self._thread:
            return None
        outer, self._phase = self._phase, phase
        batch.phases.append((phase, time.time_ns() - batch.start_ns))
        return outer

    def launch(self, describe: Callable[[], tuple[Launch, int]]) -> None:
        # A draft model is launched later, as a part of sampling.
        if self._batch is not None and self._phase is Phase.PREPARING_INPUTS:
            try:
                self._batch.launch, self._batch.padded_tokens = describe()
            except Exception as error:
                self._fail(error)
            self.enter(Phase.LAUNCHING)

    def begin_batch(self, describe: Callable[[], Load | None], lengths: Lengths) -> None:
        if self._has_failed:
            return
        now_ns = time.time_ns()
        with self._lock:
            try:
                self._begin(now_ns, describe(), lengths)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._has_failed, self._batch = True, None
        self._on_failure(error)

    def _begin(self, now_ns: int, load: Load | None, lengths: Lengths) -> None:
        windows, ended, self._batch = self._windows, self._batch, None
        if ended is None and load is None:
            return
        was_watched = ended is not None and ended.state == "watched"
        if was_watched:
            self._lag.read()
        else:
            self._stamp(now_ns)
        if ended is not None:
            self._end(ended, now_ns)
        if windows.recording is not None:
            windows.on_call()
        if load is None:
            return
        if self._open_window_if_due(now_ns) or was_watched:
            # What opens or closes a window is in no step.
            now_ns = time.time_ns()
        state = self._state()
        if was_watched and state != "watched":
            self._stamp(now_ns)
        self._thread, self._phase = threading.get_ident(), Phase.PREPARING_INPUTS
        self._batch = messages.BatchEnded(now_ns, 0, state, load, "eager", load.tokens, [(self._phase, 0)], [])
        if state == "watched":
            self._batch.lengths = lengths()

    def _stamp(self, now_ns: int) -> None:
        if (stream := self._windows.adapter.current_stream()) is not None:
            self._lag.stamp(now_ns, stream)

    def _state(self) -> StepState:
        adapter, session = self._windows.adapter, self._session
        if self._windows.recording is not None or session.recording is not None or adapter.is_profiling():
            return "watched"
        if self._batches < WARM_UP_BATCHES:
            return "warm_up"
        return "slowed" if session.has_recorded or adapter.has_profiled else "unwatched"

    def _end(self, batch: messages.BatchEnded, now_ns: int) -> None:
        batch.end_ns = now_ns
        self._journal.write(batch)
        self._batches += 1
        if batch.state in ("unwatched", "slowed"):
            self._timed.append((batch.start_ns, now_ns))
        if self._windows.is_open:
            self._windows.after_step(batch.start_ns, now_ns, now_ns, is_late=False)

    def _open_window_if_due(self, now_ns: int) -> bool:
        windows = self._windows
        if (signals := self._journal.signals[0]) != self._signals_seen:
            self._signals_seen = signals
            # A signal that comes during a window is ignored.
            self._wants_window |= not (windows.is_pending or windows.is_open)
        if self._wants_window and (self._settings.skip is not None or self._has_timed_enough(now_ns)):
            self._wants_window, windows.window = False, Window(self._plan())
        if not windows.is_pending or windows.is_open:
            return False
        windows.before_step(now_ns)
        return windows.is_open

    def _has_timed_enough(self, now_ns: int) -> bool:
        timed = self._timed
        while timed and timed[0][0] < now_ns - HISTORY_NS:
            timed.popleft()
        # A server with few requests is seldom busy for long, so the time between its batches counts too.
        return bool(timed) and LEAST_TIMING.is_reached(len(timed), (timed[-1][1] - timed[0][0]) / 1e9)

    def _plan(self) -> Plan:
        settings = self._settings
        seconds = WINDOW_SECONDS if settings.steps is None and settings.seconds is None else settings.seconds
        spare = 0 if settings.skip == 0 else 1 + settings.counters
        # A server's phases say more than stack samples, and it takes its memory at the start. Both would slow it.
        return Plan(
            skip=settings.skip,
            count=settings.steps,
            seconds=seconds,
            spare=spare,
            samples_stacks=False,
            records_memory=False,
        )
