"""Follows one process of the run: reads its journals as they grow, and hands on each window that is complete."""

from __future__ import annotations

import contextlib
import math
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from kernelmark.capture.registry import Registry
from kernelmark.collect.batches import BatchLog
from kernelmark.collect.checking.run import CheckedRun
from kernelmark.collect.cutting import Cut, WindowRecord
from kernelmark.collect.loader_workers import WorkerClock
from kernelmark.collect.memory import raise_to_peak_of_run, tell_of_failed_allocation
from kernelmark.collect.monitored import MonitoredProcess
from kernelmark.collect.output import Outputs, telling_of_failure
from kernelmark.collect.recorded import Recorded
from kernelmark.collect.results import Profile, Results
from kernelmark.collect.run_clock import RunClock
from kernelmark.collect.run_summary import WindowFacts
from kernelmark.model.errors import log_debug, say, write_to_stderr
from kernelmark.model.kinds import CallKind
from kernelmark.model.run import Run
from kernelmark.model.text import counted
from kernelmark.model.trace import Trace
from kernelmark.record import journal_folders, messages
from kernelmark.record.logs import StreamReader, read_log
from kernelmark.record.samples import samples_in
from kernelmark.record.settings import Settings
from kernelmark.render.run import run_text

_OF_THE_MONITOR = (
    messages.GraphTimed,
    messages.CallsTimed,
    messages.GraphSampled,
    messages.GraphDestroyed,
    messages.MonitorFailed,
)

_LASTING_SHARE_OF_A_LAUNCH = 0.5
"""Once CUPTI has been used, each kernel takes longer to launch for good. We measured 10% of the launch call on one
host, and 30 to 47% on another."""


class FollowedProcess:
    """A failure in one part warns, and leaves the others to go on."""

    def __init__(
        self, process: int, journals: Path, settings: Settings, outputs: Outputs, checks: CheckedRun | None = None
    ) -> None:
        self._checks, self._checked = checks, checks.follow(process) if checks else None
        self._process, self._journals, self._settings, self._outputs = process, journals, settings, outputs
        self._folder = next(iter(journal_folders.job_journals(journals, process)), journals / f"{process}.job")
        self._messages, self._samples = StreamReader(self._folder / "messages"), StreamReader(self._folder / "samples")
        self._title = settings.program_name + ("" if process == outputs.program else f" (process {process})")
        self._registry = Registry()
        self._results = Results(process, settings, outputs)
        self._clock: RunClock | None = None
        self._worker_clock = WorkerClock(process)
        self._batches: BatchLog | None = None
        self._monitor: MonitoredProcess | None = None
        self._recordings: dict[Path, Recorded] = {}
        self._newest: Recorded | None = None
        """The window that the process's messages are about."""
        self._local_rank: int | None = None
        self._were_calls_traced = self._has_failed = False
        self._alive_ns = time.time_ns()
        self._ended_ns: int | None = None

    def poll(self) -> None:
        self._alive_ns = time.time_ns()
        self._read_journal()
        for recorded in list(self._recordings.values()):
            if not recorded.is_labelled and recorded.is_complete():
                self._label(recorded)
            elif not recorded.is_labelled and recorded.has_no_steps and not self._tells_its_steps(recorded):
                recorded.stop_if_it_holds_the_window()
            if recorded.is_labelled and recorded.is_closed and recorded.registry is not None:
                self._recordings.pop(recorded.folder).free_room()
        with self._guarded("Writing the profile"):
            self._results.print_if_due()

    def finish(self, replaced_ns: int | None = None) -> bool:
        """Write the results of a process that has ended. Return whether it has said why there are none.

        replaced_ns: when it started another program with `exec`, if that is how this one ended."""
        self._alive_ns = replaced_ns or self._alive_ns
        self._read_journal(has_ended=True)
        for recorded in self._recordings.values():
            if not recorded.is_labelled:
                self._label(recorded)
        with self._guarded("Writing the profile"):
            if self._results.profile is not None:
                raise_to_peak_of_run(self._results.profile.labelled.trace.memory, self._folder)
            self._results.finish()
        if self._checks is not None and self._checked is not None:
            self._checks.end(self._checked)
        if self._monitor is not None:
            with self._guarded("Saving the monitor's samples"):
                save = self._checked.save_with if self._checked else None
                self._monitor.finish(self._outputs, self._results.rank, self._process, save)
        if self._checked is not None:
            with self._guarded("Saving the checks"):
                self._checked.finish()
        has_explained = self._results.profile is None and self._tell_of_steps_without_a_window()
        has_explained |= tell_of_failed_allocation(self._folder, self._process, self._results.rank)
        for folder in self._folder, *journal_folders.injected_journals(self._journals, self._process):
            shutil.rmtree(folder, ignore_errors=True)
        return has_explained or self._has_failed

    @contextlib.contextmanager
    def _guarded(self, doing: str) -> Iterator[None]:
        had_failed, self._has_failed = self._has_failed, True
        with telling_of_failure(doing):
            yield
            self._has_failed = had_failed

    def _tells_its_steps(self, recorded: Recorded) -> bool:
        """A Python program that is recorded by injection may open its window itself, from its loops."""
        return recorded.window is None and self._clock is not None and self._clock.chosen is not None

    def _read_journal(self, *, has_ended: bool = False) -> None:
        for folder in journal_folders.injected_journals(self._journals, self._process):
            if folder not in self._recordings:
                self._recordings[folder] = Recorded(folder, self._title, self._settings, None)
        with self._guarded("Reading the journal"):
            new_messages = messages.messages_in(self._messages.read())
            if self._monitor is not None:
                self._monitor.read_counters()
            for message in new_messages:
                self._take(message)
                if self._checked is not None:
                    self._checked.take(message)
            if (clock := self._clock) is not None:
                new_samples = list(samples_in(self._samples.read()))
                clock.host.places += read_log(self._folder / "places", len(clock.host.places))
                clock.host.add_samples(new_samples)
                clock.advance(is_final=has_ended)
                self._worker_clock.poll(clock.step_count, self._alive_ns)
                if has_ended:
                    # The collector may have been busy as the process ended, and its last samples then know better.
                    self._ended_ns = max([self._alive_ns, *(sample.time_ns for sample in new_samples)])

    def _take(self, message: messages.Message) -> None:
        """Pass one of the job's messages on to whatever it concerns."""
        if isinstance(message, messages.Process):
            self._clock = self._clock or RunClock(message.started_ns)
            self._results.rank, self._local_rank = message.rank, message.local_rank
        elif isinstance(message, messages.GraphCaptured):
            self._registry.adopt(message.number, message.graph, message.new_scopes)
        elif isinstance(message, messages.LabelsCleared):
            # A window that is waiting to be labelled keeps the old ones.
            self._registry = Registry()
        elif isinstance(message, _OF_THE_MONITOR):
            self._take_for_monitor(message)
        elif isinstance(message, messages.WindowOpened):
            self._on_window_opened(message)
        elif isinstance(message, messages.Listening) and self._clock is not None:
            self._clock = self._clock.restarted(message.at_ns)
        elif isinstance(message, messages.ServerReady):
            self._batches = BatchLog(message)
        elif isinstance(message, messages.BatchEnded | messages.Lag) and self._batches is not None:
            self._batches.take(message)
        elif isinstance(message, messages.CallsTraced):
            self._were_calls_traced = True
        elif isinstance(message, messages.CountersWanted | messages.LabelsEnded | messages.WindowClosed):
            self._take_for_window(message)
        elif self._clock is not None:
            self._clock.take(message)
            if isinstance(message, messages.StepChosen):
                self._take_for_window(message)

    def _take_for_window(self, message: messages.Message) -> None:
        """Take a message that concerns the newest window."""
        if (newest := self._newest) is None:
            return
        if isinstance(message, messages.CountersWanted):
            newest.start_counters(message.seconds, message.devices)
            (self._folder / journal_folders.COUNTERS_STARTED).touch()
        elif (window := newest.window) is None:
            return
        elif isinstance(message, messages.LabelsEnded):
            window.labels_ended_ns = message.at_ns
        elif isinstance(message, messages.WindowClosed):
            window.closed = message
        elif isinstance(message, messages.StepChosen) and window.closed is None:
            window.loop = message.loop, message.trains

    def _take_for_monitor(self, message: messages.Message) -> None:
        if self._monitor is None:
            self._monitor = MonitoredProcess(self._folder, self._registry, self._settings)
            self._monitor.read_counters()
            with telling_of_failure("Serving metrics"):
                self._monitor.serve(self._local_rank, is_the_program=self._process == self._outputs.program)
        self._monitor.store.registry = self._registry
        self._monitor.store.take(message)

    def _on_window_opened(self, opened: messages.WindowOpened) -> None:
        if opened.folder is None:
            self._newest = next((each for each in self._recordings.values() if each.registry is None), None)
        else:
            folder = self._folder / opened.folder
            self._newest = self._recordings[folder] = Recorded(folder, self._title, self._settings, self._registry)
        if self._newest is not None and self._clock is not None:
            self._newest.window = WindowRecord(opened, self._clock, loop=self._clock.chosen, batches=self._batches)

    def _label(self, recorded: Recorded) -> None:
        started = time.monotonic()
        with self._guarded("Profiling"):
            if (labelled := recorded.label()) is not None:
                cut, is_full = labelled
                if recorded.window is None and self._results.rank is None:
                    self._results.rank = cut.labelled.trace.facts.rank
                is_warm_up = recorded.window is not None and recorded.window.opened.warm_up_replays > 0
                profile = Profile(cut.labelled, is_full, self._run_of(recorded, cut), cut.loop)
                self._results.add(profile, is_warm_up=is_warm_up, holds_earlier_steps=self._holds_earlier_steps(cut))
                if self._ended_ns is None and not is_warm_up:
                    self._results.save()
                    self._results.print_if_due()
        if recorded.registry is None:
            recorded.free_room()
        log_debug(f"A window of process {self._process} took {time.monotonic() - started:.2f} s to label and write.")

    def _holds_earlier_steps(self, cut: Cut) -> bool:
        """Whether a window's loop lies around that of the window before it, as PPO's iteration does its rollout."""
        earlier = self._results.profile
        if self._clock is None or earlier is None or earlier.loop is None or cut.loop is None:
            return False
        return self._clock.lies_inside(earlier.loop, cut.loop)

    def _run_of(self, recorded: Recorded, cut: Cut) -> Callable[[], Run | None] | None:
        window, trace = recorded.window, cut.labelled.trace
        if window is None or recorded.has_no_steps or window.batches is not None:
            return None
        clock = window.clock
        per_step_ns = _lasting_cost_ns(trace) / max(len(cut.labelled.steps), 1)
        if self._settings.signal:
            clock.advance(is_final=True)

        def run() -> Run | None:
            facts = WindowFacts(window.opened.at_ns, cut.kinds, math.inf if self._were_calls_traced else per_step_ns)
            whole = clock.run(window.loop, facts, None if self._settings.signal else self._ended_ns)
            if whole is not None and window.loop == clock.chosen:
                whole.loader_workers = self._worker_clock.workers
            return whole

        return run

    def _tell_of_steps_without_a_window(self) -> bool:
        """A program that ended before its window still gets the time of its steps."""
        settings, clock = self._settings, self._clock
        if self._batches is not None:
            if not self._results.rank:
                say(self._batches.why_no_window(self._process, settings.signal))
            return True
        if clock is None or settings.signal or settings.replays is not None or settings.skip == 0:
            return False
        with self._guarded("Timing the steps"):
            if (run := clock.run(clock.chosen, None, self._ended_ns)) is not None and not self._results.rank:
                write_to_stderr(run_text(run))
                why = "before they were warm and timed" if self._newest is None else "and its window had no GPU work"
                say(
                    f"process {self._process} ended after {counted(run.steps, 'step')}, {why}, so no kernel was "
                    "recorded. Run more steps, or pass --skip 0 to record from the start."
                )
            return run is not None
        return False


def _lasting_cost_ns(trace: Trace) -> float:
    """Bound how much longer the calls of a window take after a profiler than before one."""
    calls = trace.calls
    # A graph's launch is slower afterwards, but not as slow as under the profiler.
    of_graphs_ns = calls.duration[calls.kind == CallKind.GRAPH_LAUNCH].sum()
    # The median, since a launch that finds the queue full waits for the GPU.
    of_kernels = calls.duration[calls.kind == CallKind.KERNEL_LAUNCH]
    usual_ns = np.median(of_kernels) if len(of_kernels) else 0
    return float(of_graphs_ns + _LASTING_SHARE_OF_A_LAUNCH * usual_ns * len(of_kernels))
