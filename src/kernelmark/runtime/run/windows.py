"""Starts and stops the recordings of one process, as the window's state machine says.

Most runs have one window. Another replaces it when the first turns out not to show the program's step: because graphs
began, another loop took over, or the steps were still warming up. With `--signal`, each signal opens one.
"""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from kernelmark.adapters.adapter import Adapter, EagerLabelling
from kernelmark.cuda import driver
from kernelmark.model.errors import KernelmarkError, log_debug, warn_on_failure
from kernelmark.model.run import file_and_line
from kernelmark.record import journal_folders, messages
from kernelmark.record.detaching import detach_cupti
from kernelmark.record.recorder import MOST_EVENTS
from kernelmark.record.settings import Settings
from kernelmark.record.window import DEFAULT_COUNT, RECORDED_WARM_UP_REPLAYS, Phase, Plan, Window, plan_for
from kernelmark.runtime import recordings
from kernelmark.runtime.job_memory import JobMemory
from kernelmark.runtime.recordings import CuptiRecording, InjectedRecording, Recording, TorchRecording
from kernelmark.runtime.run.job_journal import JobJournal
from kernelmark.runtime.session import Session

_GRAPHS_OF_A_SERVER = 5
_MOST_REPEATS = 2
_LONGEST_REPEATED_STEP_SECONDS = 10.0
"""A loop with longer steps, as over epochs, is not worth minutes of slowed running that nobody has asked for."""
_TOLERATED_LABEL_COST = 0.02
"""If labelling eager work takes a larger share of the recorded steps, as many again are recorded without it."""
_STEPS_WITH_COUNTERS = 8
"""In steps of the true length. A watched step may take twice as long, and the first is dropped."""
_PATIENCE_FOR_COUNTERS_SECONDS = 30.0


class Windows:
    """Its owner holds a lock, and catches its failures."""

    def __init__(
        self,
        session: Session,
        settings: Settings,
        journal: JobJournal,
        adapter: Adapter,
        before_recording: Callable[[], None],
    ) -> None:
        self._before_recording = before_recording
        self._session, self._settings, self._journal = session, settings, journal
        self.adapter = adapter
        self.memory = JobMemory(journal.folder)
        self.memory.follow(adapter.memory)
        self.window: Window | None = None
        self.recording: Recording | None = None
        """Until it has finished, which is some time after it has stopped."""
        self.has_replayed = self._has_detached = False
        self._has_only_replays = self._is_repeat = self._is_warm_up = self._has_filled = self._wants_counters = False
        self._recordings = self._repeats = self._distinct_ops = 0
        self._step_seconds: deque[float] = deque(maxlen=DEFAULT_COUNT)
        """The newest steps that were not recorded."""
        self._step_before_recording = 0.0

    def await_window(self) -> None:
        """Begin to wait for the right moment to record."""
        self.window = Window(self._plan())

    def _plan(self) -> Plan:
        plan = plan_for(
            self._settings,
            has_graphs=self.has_replayed,
            has_only_replays=self._has_only_replays,
            is_server=self._session.captures.registry.count >= _GRAPHS_OF_A_SERVER,
            is_repeat=self._is_repeat,
        )
        if plan.spare and self.memory.follow(self.adapter.memory):
            # Memory is recorded in the first spare step, and reading it holds up the second.
            plan = replace(plan, spare=max(plan.spare, 2))
        is_too_late = self.adapter.needs_injection or (self.has_replayed and self._session.has_recorded)
        return replace(plan, times_steps=False) if is_too_late and plan.server_timing is None else plan

    @property
    def is_open(self) -> bool:
        return self.recording is not None and not self.recording.is_stopped

    @property
    def is_pending(self) -> bool:
        return self.window is not None and self.window.phase is not Phase.DONE

    @property
    def must_precede_launch(self) -> bool:
        """Whether a recording may have to start or stop just before the next launch."""
        window = self.window if self.is_pending else None
        return self.is_open or (window is not None and (window.plan.of_replays or window.may_start_at_next_unit))

    def on_first_use(self, now_ns: int) -> None:
        """A window that skips nothing, or that no step will ever open, begins here."""
        if self.window is None or self.window.plan.of_replays:
            return
        if self._settings.skip == 0 or self.adapter.has_no_steps_to_report:
            self.window.record_now(now_ns / 1e9)
            self._open(now_ns)

    def on_call(self) -> None:
        """Do what a recording has left for a moment at which the compiler is not tracing."""
        if isinstance(recording := self.recording, CuptiRecording) and recording.eager and not recording.is_stopped:
            recording.eager.explain_new_ops()
        if recording is not None and recording.has_finished:
            # Its time was up, or the collector stopped it.
            self.close(is_full=True)
            self._finish()
            if self._may_detach_after(recording) and detach_cupti():
                self._session.has_recorded, self._has_detached = False, True

    def _may_detach_after(self, recording: Recording) -> bool:
        """Whether nobody needs CUPTI any more, as far as we know. It is detached only once, since PyTorch reports a
        crash at the second return of CUPTI."""
        has_other_users = not isinstance(recording, CuptiRecording) or recording.slows_later_calls
        is_last = not (self.is_pending or self._settings.signal or self._has_detached)
        return is_last and not (has_other_users or self.adapter.has_profiled or self.has_replayed)

    def on_disturbance(self) -> None:
        """The program has compiled or captured something."""
        if self.window is not None and self.window.phase in (Phase.WARMING_UP, Phase.TIMING):
            self.window.plan = self._plan()
            self.window.disturb()

    def on_first_replay(self, *, has_seen_a_model: bool) -> None:
        """The steps so far may have been the eager warm-up of a program with graphs."""
        self.has_replayed, self._has_only_replays, self._is_repeat = True, not has_seen_a_model, False
        if self.window is not None and (self.is_pending or not self._settings.signal):
            self.close(is_full=False)
            self.await_window()

    def on_other_step(self, seconds: float) -> None:
        """Another loop has turned out to make the program's steps, and one of those took this long."""
        self._step_seconds.clear()
        window = self.window
        if window is None or window.plan.of_replays or self._settings.skip == 0:
            return
        if window.phase in (Phase.WARMING_UP, Phase.TIMING):
            window.disturb()
        elif self.is_open and self._settings.signal:
            return
        elif seconds <= _LONGEST_REPEATED_STEP_SECONDS or self._settings.step:
            self._repeat("another loop makes the steps")

    def _repeat(self, why: str) -> None:
        if self._repeats < _MOST_REPEATS and not (self._settings.signal or self.adapter.needs_injection):
            log_debug(f"The window is repeated, because {why}.")
            self.close(is_full=False)
            self._repeats, self._is_repeat = self._repeats + 1, True
            self.await_window()

    def after_step(self, start_ns: int, end_ns: int, now_ns: int, *, is_late: bool) -> None:
        """A step of the program has ended, and the next has begun. `is_late` means that it has launched work."""
        self.memory.after_step(start_ns, may_pause=self.window is not None and self.window.plan.spare > 0)
        if (window := self.window) is None or window.plan.of_replays:
            return
        if self.recording is None:
            self._step_seconds.append((end_ns - start_ns) / 1e9)
        if window.phase is Phase.DONE:
            self._repeat_if_steps_are_quicker()
        elif window.after_unit(now_ns / 1e9):
            self._on_full(window, now_ns)
        elif window.phase is Phase.RECORDING:
            self._start_counters_when_due(window)
            self._distinct_ops = self._count_distinct_ops()
        else:
            self._before_unit(window, now_ns, is_late=is_late)

    def before_step(self, now_ns: int) -> None:
        """A server's batch is about to begin. Unlike a loop's turn, it may come long after the end of the last one."""
        if (window := self.window) is not None:
            self._before_unit(window, now_ns)
            if window.phase is not Phase.RECORDING:
                window.after_unit(now_ns / 1e9)

    def before_replay(self, now_ns: int) -> None:
        if (window := self.window) is None or not window.plan.of_replays or window.phase is not Phase.WARMING_UP:
            return
        if not window.units_seen and window.plan.skip and not self._recordings and not self._is_taken:
            self._open(now_ns, warm_up_replays=window.plan.skip)
        self._before_unit(window, now_ns)

    def after_replay(self) -> None:
        if (window := self.window) is None or not window.plan.of_replays or not (self.is_pending or self.is_open):
            return
        window.after_unit(time.time())
        if window.phase is Phase.DONE:
            if self.recording is not None and self.recording.can_stop_here:
                self.close(is_full=True)
        elif self._is_warm_up and window.units_seen >= max(window.plan.count or 0, RECORDED_WARM_UP_REPLAYS):
            self.close(is_full=False)

    @property
    def _is_taken(self) -> bool:
        """Whether a profiler of the program's own is running."""
        return self._session.recording not in (None, self.recording) or self.adapter.is_profiling()

    def _before_unit(self, window: Window, now_ns: int, *, is_late: bool = False) -> None:
        if self._is_taken:
            window.disturb()
        elif window.before_unit(now_ns / 1e9, is_late=is_late):
            self._before_recording()
            self._open(now_ns)

    def _repeat_if_steps_are_quicker(self) -> None:
        if len(self._step_seconds) == self._step_seconds.maxlen:
            is_quicker = 2 * statistics.fmean(self._step_seconds) < self._step_before_recording
            self._step_seconds.clear()
            # The host may run ahead of graphs, so its clock says little of their steps.
            if is_quicker and self._settings.skip is None and not self.has_replayed:
                self._repeat("the steps were still warming up")

    def _open(self, now_ns: int, warm_up_replays: int = 0) -> None:
        assert self.window is not None
        self.make_way(keep_waiting=True)
        plan, settings = self.window.plan, self._settings
        self._recordings += 1
        folder = self._journal.folder / str(self._recordings)
        folder.mkdir()
        self._journal.flush_steps()
        self._journal.describe_process()
        if self.adapter.needs_injection:
            self.recording = InjectedRecording(self._session)
        else:
            recorder = "cupti" if warm_up_replays else settings.recorder
            try:
                self.recording = recordings.start(
                    self._session, recorder, self.make_way, folder, MOST_EVENTS, samples_stacks=plan.samples_stacks
                )
            except KernelmarkError:
                if warm_up_replays:
                    return
                raise
        if plan.records_memory:
            self.memory.start(folder)
        has_no_steps = self.adapter.has_no_steps_to_report and not self.has_replayed
        self._journal.write(
            messages.WindowOpened(
                None if self.adapter.needs_injection else folder.name,
                now_ns,
                keeps_all=plan.of_replays or plan.skip == 0,
                spare_steps=plan.spare,
                warm_up_replays=warm_up_replays,
                has_no_steps=has_no_steps,
            )
        )
        self._is_warm_up, self._has_filled = bool(warm_up_replays), False
        # The first steps are always slow, so only the later half says what the window will see.
        later_half = list(self._step_seconds)[len(self._step_seconds) // 2 :]
        self._step_before_recording = statistics.fmean(later_half or [0])
        self._step_seconds.clear()
        self._wants_counters = settings.counters and not warm_up_replays and not has_no_steps
        self._start_counters_when_due(self.window)
        if plan.seconds is not None and not has_no_steps and not isinstance(self.recording, TorchRecording):
            self.recording.recorder.stop(time.time_ns() + round(plan.seconds * 1e9))

    def _start_counters_when_due(self, window: Window) -> None:
        """The counters are the whole device's, so the collector samples them. The program waits until it does."""
        if not self._wants_counters or not window.has_one_spare_left:
            return
        self._wants_counters = False
        seconds = _STEPS_WITH_COUNTERS * self._step_before_recording
        self._journal.write(messages.CountersWanted(driver.load().devices_in_use(), seconds))
        answer = self._journal.folder / journal_folders.COUNTERS_STARTED
        deadline = time.monotonic() + _PATIENCE_FOR_COUNTERS_SECONDS
        while not answer.exists() and time.monotonic() < deadline:
            time.sleep(0.001)
        answer.unlink(missing_ok=True)

    def _count_distinct_ops(self) -> int:
        recording = self.recording
        return recording.eager.distinct_ops if isinstance(recording, CuptiRecording) and recording.eager else 0

    def _on_full(self, window: Window, now_ns: int) -> None:
        recording = self.recording
        eager = recording.eager if isinstance(recording, CuptiRecording) else None
        has_filled_before, self._has_filled = self._has_filled, True
        if eager and not has_filled_before and self._needs_steps_without_labels(window, eager, now_ns):
            eager.keep_only_ranges()
            self._journal.write(messages.LabelsEnded(now_ns))
            window.record_again(now_ns / 1e9)
        elif recording is None or recording.can_stop_here:
            self.close(is_full=True)
        else:
            window.record_again(now_ns / 1e9)

    def _needs_steps_without_labels(self, window: Window, eager: EagerLabelling, now_ns: int) -> bool:
        """Decide whether a full window goes on for as many steps again, without the cost of labelling eager work."""
        settings = self._settings
        if settings.seconds is not None or settings.counters or settings.skip == 0:
            return False
        # `--step` may name a module, whose calls only the steps with labels show.
        if settings.step is not None and file_and_line(settings.step) is None:
            return False
        # A slow program has few steps to spare.
        if window.units_recorded < (settings.steps or DEFAULT_COUNT):
            return False
        # Labels can be carried to later steps only where the shapes repeat.
        if eager.distinct_ops != self._distinct_ops:
            return False
        return eager.cost_seconds > _TOLERATED_LABEL_COST * window.seconds_recorded(now_ns / 1e9)

    def close(self, *, is_full: bool) -> None:
        """Stop the open recording, if there is one. This does not wait for the GPU."""
        recording = self.recording
        if recording is None or recording.is_stopped:
            return
        closed = messages.WindowClosed(time.time_ns(), is_full or self._has_filled)
        if self.window is not None and not self._is_warm_up:
            self.window.phase = Phase.DONE
        recording.stop()
        self.memory.stop()
        if isinstance(recording, TorchRecording):
            launches = self._session.profilers.launches_under_torch
            closed.launches = list(map(recordings.launch_note, launches))
            launches.clear()
            with warn_on_failure("Saving torch.profiler's trace"):
                path = self._journal.folder / str(self._recordings) / journal_folders.TORCH_TRACE
                recording.profiler.export_chrome_trace(str(path))
        if recording.slows_later_calls:
            self._journal.write(messages.CallsTraced())
        self._journal.flush_steps()
        self._journal.write(closed)

    def make_way(self, *, keep_waiting: bool = False) -> None:
        """End any recording, and wait until CUPTI is free. With `keep_waiting`, the window's own state stays."""
        window, phase = self.window, self.window.phase if self.window else None
        self.close(is_full=False)
        self._finish()
        if keep_waiting and window is not None and phase is not None:
            window.phase = phase

    def _finish(self) -> None:
        recording, self.recording, self._is_warm_up = self.recording, None, False
        if recording is not None:
            recording.finish()
            if isinstance(recording, CuptiRecording):
                recording.recorder.release()
