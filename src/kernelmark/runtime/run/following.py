"""Follows the steps of a process that has begun to use the GPU, and drives its windows by them.

Python code that runs between two launches finds the processor's caches cold, and takes about ten times as long as in a
tight loop. So a call is only noted as it happens, and the notes are worked through in batches. A batch ends early only
where a window may have to open or close.

Where it can, a graph's launch is noted only afterwards, while the GPU is at work and the host would wait anyway.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Hashable

from kernelmark.adapters.activities import ACTIVITIES
from kernelmark.adapters.adapter import Adapter
from kernelmark.capture.registry import Captured
from kernelmark.model.run import SAMPLE_PERIOD_NS, StepState
from kernelmark.record import interpreter, messages
from kernelmark.record.native_calls import call
from kernelmark.record.settings import Settings
from kernelmark.runtime.loops.sites import Site, Sites
from kernelmark.runtime.loops.tracker import Call, Called, LoopTracker, Step
from kernelmark.runtime.loops.tree import Loop, choose_step
from kernelmark.runtime.run.gpu_lag import GpuLag
from kernelmark.runtime.run.job_journal import JobJournal
from kernelmark.runtime.run.windows import Windows
from kernelmark.runtime.session import Session

_LATER_SAMPLE_PERIOD_NS = 4_000_000
_FIRST_MINUTES_NS = 120_000_000_000
"""A short run has few steps to average over, so its stacks are sampled more often."""
_LONGEST_BATCH_NS = 20_000_000
_CHOOSE_EVERY_NS = 100_000_000
"""How often the choice of the step's loop is looked at again. At every step, it would lengthen those that are timed."""
_MOST_MOVES = 10_000

_Move = tuple[Site | None, Hashable, Site, Hashable]
"""The site and the part of one call, and of the call after it."""


class Following:
    """Its owner holds a lock, and catches its failures. Launchers and data workers never get this far."""

    def __init__(self, session: Session, settings: Settings, journal: JobJournal, adapter: Adapter) -> None:
        self._session, self._settings, self._journal = session, settings, journal
        self._captures = session.captures
        self.windows = Windows(session, settings, journal, adapter, self._before_recording)
        self._sites = Sites(journal.loop_found, reads_stacks_natively=interpreter.prepare_stack_reading(ACTIVITIES))
        self._tracker = LoopTracker(self)
        self._lag = GpuLag(lambda at_ns, lag_ns: journal.write(messages.Lag(at_ns, lag_ns)))
        self._chosen: tuple[Loop, bool] | None = None
        self._batch: list[tuple[Call, _Move | None]] = []
        self._last_site: Site | None = None
        self._last_part: Hashable = None
        self._ends_a_step: dict[_Move | None, bool] = {}
        """Whether a move has ever ended a step of the chosen loop. One that is missing may."""
        self._ended: list[Step] = []
        """The steps that one call has ended, of any loop."""
        self._progress = 0, 0
        self._signals_seen = self._watched_ns = self._chosen_ns = self._batch_due_ns = 0
        self._sample_less_at_ns = time.time_ns() + _FIRST_MINUTES_NS
        self._has_told_of_profiler = self._has_news = False
        self.awaits_a_step = True
        """A window is waiting or recording, so it must hear of each step at once."""
        self.may_note_after_launch = False
        """Nothing has to be done before the next replay."""
        self.is_listening = not settings.signal
        call("km_sample_job")(SAMPLE_PERIOD_NS if self.is_listening else _LATER_SAMPLE_PERIOD_NS)
        if self.is_listening:
            self.windows.await_window()
            self.windows.on_first_use(time.time_ns())

    def hears_a_signal(self) -> bool:
        """While it waits for a signal, a process does no more than this at each call."""
        if self._journal.signals[0] == self._signals_seen:
            if self.windows.recording is not None:
                self.windows.on_call()
            return False
        now_ns = time.time_ns()
        self._tracker, self.is_listening, self.awaits_a_step = LoopTracker(self), True, True
        self._set_chosen(None)
        self._journal.write(messages.Listening(now_ns))
        self._sample_less_at_ns = now_ns + _FIRST_MINUTES_NS
        call("km_sample_job")(SAMPLE_PERIOD_NS)
        self.windows.await_window()
        return True

    def _stop_listening_after_window(self) -> None:
        self.awaits_a_step = self.windows.is_pending or self.windows.is_open
        if self._settings.signal and not self.awaits_a_step:
            self._signals_seen, self.is_listening = self._journal.signals[0], False
            self.may_note_after_launch = False
            self._batch.clear()
            self._lag.finish(time.time_ns())
            call("km_sample_job")(_LATER_SAMPLE_PERIOD_NS)

    def on_call(self, kind: Called, part: Hashable, variant: Hashable = None, launched_ns: int = 0) -> None:
        """Take note of a call. This is all that runs at most of them, so keep it short.

        `launched_ns` is when a launch began that has been made already."""
        now_ns, site = launched_ns or time.time_ns(), self._sites.here()
        move = self._last_site, self._last_part, site, part
        self._last_site, self._last_part = site, part
        self._batch.append(((kind, site, part, variant, now_ns, threading.get_ident()), move))
        may_end_a_step, is_late = self._ends_a_step.get(move, True), bool(launched_ns)
        is_a_boundary = kind is Called.UPDATE or (may_end_a_step and not self._trains)
        if is_a_boundary and self._lag.count_step(now_ns) and not is_late:
            self._stamp(now_ns)
        if now_ns > self._batch_due_ns or (may_end_a_step and self.awaits_a_step):
            self.catch_up(is_late=is_late)
        if self.windows.has_replayed:
            self._plan_next_replay()

    def on_jump(self) -> bool:
        """Take note of a loop's jump, and return whether that loop is still followed."""
        self.on_call(Called.JUMP, None)
        return self._last_site is None or self._last_site.loops[-1].is_followed

    def _plan_next_replay(self) -> None:
        needs_event = self._lag.wants_next_step and not self._trains
        self.may_note_after_launch = self.is_listening and not (needs_event or self.windows.must_precede_launch)

    @property
    def _trains(self) -> bool:
        return self._chosen is not None and self._chosen[1]

    def catch_up(self, *, is_late: bool = False) -> None:
        """Work through the calls that were noted. `is_late` means that the last has launched its work."""
        batch, self._batch = self._batch, []
        now_ns, windows = time.time_ns(), self.windows
        if windows.recording is not None or self._session.recording is not None or self._is_injected_and_recording:
            self._watched_ns = now_ns
            windows.on_call()
        for said in windows.adapter.take_compiler_events():
            self._journal.write(messages.Compiled(said))
        progress = self._captures.registry.total, windows.adapter.compilations()
        is_steady, self._progress = progress == self._progress, progress
        for number, (noted, move) in enumerate(batch, 1):
            is_last = number == len(batch)
            # Compiling takes longer than a batch may, so it came just before the last call.
            if is_last and not is_steady:
                windows.on_disturbance()
            self._tracker.on_call(noted, is_steady=is_steady or not is_last)
            has_ended_a_step = bool(self._ended) and self._after_steps(
                noted[1], now_ns, may_choose=is_last, is_late=is_late
            )
            if self._chosen is not None and (has_ended_a_step or move not in self._ends_a_step):
                self._ends_a_step[move] = has_ended_a_step
        if len(self._ends_a_step) > _MOST_MOVES:
            self._ends_a_step.clear()
        self._batch_due_ns = now_ns + _LONGEST_BATCH_NS
        self._stop_listening_after_window()

    @property
    def _is_injected_and_recording(self) -> bool:
        return self.windows.adapter.needs_injection and not call("km_wait_for_recording")(0)

    def before_replay(self, captured: Captured | None, part: Hashable, *, has_seen_a_model: bool) -> None:
        windows = self.windows
        if not windows.has_replayed:
            self.catch_up()
            self._forget_eager_steps()
            windows.on_first_replay(has_seen_a_model=has_seen_a_model)
            self.awaits_a_step = True
        self.note_replay(captured, part)
        if self.awaits_a_step:
            windows.before_replay(time.time_ns())

    def note_replay(self, captured: Captured | None, part: Hashable, launched_ns: int = 0) -> None:
        variant = "graph", captured and captured.work
        if not self.windows.adapter.is_inside_a_call:
            self.on_call(Called.MODEL, part, variant, launched_ns)
        elif self._last_site is not None:
            self._batch.append(
                ((Called.INNER, self._last_site, part, variant, time.time_ns(), threading.get_ident()), None)
            )

    def after_replay(self) -> None:
        was_open = self.windows.is_open
        if not was_open:
            # The sooner the lag is known to be steady, the fewer of the steps that are timed have an event.
            self._lag.read()
            self._plan_next_replay()
        self.windows.after_replay()
        if was_open and not self.windows.is_open:
            # Before the collector cuts the window.
            self.catch_up()
        self._stop_listening_after_window()

    def _forget_eager_steps(self) -> None:
        """A loop that warmed up a graph has had its time, and may have trained with calls that the graph now hides."""
        if self._chosen is not None:
            for loop in self._chosen[0].root.family():
                loop.own_ns = loop.turns_per_update = 0
        self._set_chosen(None)

    def on_step(self, step: Step, thread: int) -> None:
        self._journal.write_step(step, self._state_of(step), thread)
        self._ended.append(step)

    def on_evaluation(self, loop: Loop, start_ns: int, end_ns: int, thread: int) -> None:
        # What runs in most steps, as a teacher or a rollout does, is a part of the step.
        step = self._chosen and self._chosen[0]
        if step is None or loop not in step.family() or 2 * loop.visits <= step.steps:
            self._journal.write(messages.Evaluation(loop.number, start_ns, end_ns, thread))

    def _state_of(self, step: Step) -> StepState:
        adapter = self.windows.adapter
        has_profiled = adapter.has_profiled
        if has_profiled and not self._has_told_of_profiler:
            self._has_told_of_profiler = True
            self._journal.write(messages.CallsTraced())
        if self._watched_ns > step.start_ns or (has_profiled and adapter.is_profiling()):
            return "watched"
        return "slowed" if self._session.has_recorded or has_profiled or adapter.needs_injection else "unwatched"

    def _after_steps(self, site: Site, now_ns: int, *, may_choose: bool, is_late: bool) -> bool:
        """Pass on the steps that a call has ended. Return whether one was the chosen loop's."""
        ended, self._ended = self._ended, []
        # Before a window, the first steps of another loop must be looked at soon, or it may open on the wrong one.
        self._has_news |= self.windows.is_pending and any(map(self._is_news, ended))
        is_due = self._has_news or now_ns - self._chosen_ns > _CHOOSE_EVERY_NS
        if self._chosen is None or (may_choose and is_due):
            self._choose(site.loops[0], now_ns)
        for step in ended:
            if (step.loop, step.trains) == self._chosen:
                # A window that opened now might be spent on a part of the step.
                if self._settings.step or not step.loop.may_lie_in_a_time_step:
                    self.windows.after_step(step.start_ns, step.end_ns, now_ns, is_late=is_late)
                return True
        return False

    def _is_news(self, step: Step) -> bool:
        """Whether a step may change the choice: it is among another loop's first, or training has begun or ended."""
        if self._chosen is not None and step.loop is self._chosen[0]:
            return step.trains != self._chosen[1]
        # In array code, choosing also drops the inner loops that are too costly to follow.
        return step.loop.is_new or step.loop.only_jumps

    def _choose(self, root: Loop, now_ns: int) -> None:
        self._chosen_ns, self._has_news, loop = now_ns, False, choose_step(root, self._settings.step)
        if now_ns > self._sample_less_at_ns:
            call("km_sample_job")(_LATER_SAMPLE_PERIOD_NS)
        if (loop, loop.trains) != self._chosen:
            if self._chosen is not None:
                self.windows.on_other_step(loop.held_ns / max(loop.steps, 1) / 1e9)
            self._set_chosen((loop, loop.trains))
            self._journal.write(messages.StepChosen(loop.number, loop.trains))
        # The loop that `--step` names may have yet to show itself.
        if loop.is_time_step and not self._settings.step:
            for inner in loop.costly_inner_loops():
                inner.is_followed = False
                self._journal.write(messages.LoopDropped(inner.number))

    def _set_chosen(self, chosen: tuple[Loop, bool] | None) -> None:
        self._chosen = chosen
        self._ends_a_step.clear()
        self._lag.expect_change()

    def _before_recording(self) -> None:
        """End the steps so far with an event, since the GPU catches up while a profiler starts."""
        self._stamp(time.time_ns())
        self._lag.expect_change()

    def _stamp(self, now_ns: int) -> None:
        if (stream := self.windows.adapter.current_stream()) is not None:
            self._lag.stamp(now_ns, stream)

    def make_way(self) -> None:
        """End any recording, since a profiler of the program's own is about to start."""
        if self.is_listening:
            self.catch_up()
        self.windows.make_way()
        # So that the steps under that profiler are known for watched, however soon it ends.
        self._batch_due_ns = 0

    def finish(self) -> None:
        """Write what is still in memory, as the process is ending."""
        if self.is_listening:
            self.catch_up()
            self._tracker.finish(time.time_ns())
        self._journal.flush_steps()
        self.windows.make_way()
        self.windows.memory.finish()
        # After a fault on the GPU, the driver refuses this too.
        with contextlib.suppress(Exception):
            self._lag.finish(time.time_ns())
