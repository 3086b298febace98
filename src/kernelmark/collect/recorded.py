"""One recording of a process, from when the collector first sees it until it is labelled."""

from __future__ import annotations

import contextlib
import functools
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from kernelmark.assemble.joining import join, seen_launches
from kernelmark.assemble.windows import read_window
from kernelmark.capture.registry import Registry
from kernelmark.collect import hindsight
from kernelmark.collect.cutting import Cut, LabelTrace, WindowRecord, cut_to_steps
from kernelmark.collect.injected import read_injected
from kernelmark.collect.memory import memory_of_window
from kernelmark.collect.output import telling_of_failure
from kernelmark.formats.chrome.reader import read_trace
from kernelmark.model.labelled import Labelled
from kernelmark.model.text import counted
from kernelmark.model.trace import Trace
from kernelmark.record import journal_folders
from kernelmark.record.counters import SAMPLING, SHORTEST_SECONDS, CounterRecorder
from kernelmark.record.journal import Journal, gpu_record_count
from kernelmark.record.settings import Settings

_MOST_EVENTS_WITHOUT_STEPS = 3_000_000
_CHECK_SECONDS = 0.25
_SECONDS_TO_CLOSE = 0.5
"""A recording whose time is up waits this long for the process to say more. An idle server says nothing."""


class Recorded:
    def __init__(self, folder: Path, title: str, settings: Settings, registry: Registry | None) -> None:
        """`registry` has the labels of a Python window's graphs. It is None for a recording by injection."""
        self.folder, self.registry = folder, registry
        self.window: WindowRecord | None = None
        """None unless the process itself has chosen the window."""
        self.is_labelled = False
        self._title, self._settings = title, settings
        self._counters: CounterRecorder | None = None
        self._next_check = 0.0
        self._finished_at: float | None = None
        self._is_stopping = False

    @property
    def has_no_steps(self) -> bool:
        return self.window is None or self.window.opened.has_no_steps

    @property
    def _torch_trace(self) -> Path:
        return self.folder / journal_folders.TORCH_TRACE

    @property
    def is_closed(self) -> bool:
        """Whether the process has said that it will write no more."""
        return self.registry is None or (self.window is not None and self.window.closed is not None)

    def is_complete(self) -> bool:
        if not journal_folders.has_finished(self.folder):
            return self.registry is not None and self.is_closed and not (self.folder / "events").exists()
        self._finished_at = self._finished_at or time.monotonic()
        has_closed = self.window is None or self.window.closed is not None
        return has_closed or time.monotonic() > self._finished_at + _SECONDS_TO_CLOSE

    def start_counters(self, seconds: float, devices: Sequence[int] = ()) -> None:
        """The counters are the whole device's, so this process can sample them."""
        with telling_of_failure(SAMPLING):
            self._counters = self._counters or CounterRecorder(seconds, devices)
            self._counters.start()

    def stop_if_it_holds_the_window(self) -> None:
        """For a process that cannot tell its steps."""
        now = time.monotonic()
        if self._is_stopping or now < self._next_check:
            return
        if self._settings.counters and not self._next_check:
            # Setting up takes a second, in which a short program might end.
            with telling_of_failure(SAMPLING):
                self._counters = CounterRecorder(SHORTEST_SECONDS)
        # If reading fails now, it will again at the end, and be reported then.
        self._is_stopping = True
        with contextlib.suppress(Exception):
            self._is_stopping = self._has_enough()
        if self._is_stopping:
            if self._counters is not None:
                self.start_counters(SHORTEST_SECONDS)
                time.sleep(SHORTEST_SECONDS / 2)
            journal_folders.request_stop(self.folder)
        # A check reads all that there is so far, so checks get rarer as they get longer.
        self._next_check = time.monotonic() + max(_CHECK_SECONDS, time.monotonic() - now)

    def _has_enough(self) -> bool:
        count = gpu_record_count(self.folder)
        if not count or count > _MOST_EVENTS_WITHOUT_STEPS:
            return count > 0
        trace, label = self._read()
        return hindsight.choose_window(label(trace), label, self._settings) is not None

    def _read(self) -> tuple[Trace, LabelTrace]:
        if self.registry is None:
            return read_injected(self.folder)
        if self._torch_trace.exists():
            trace = read_trace(self._torch_trace)
            trace.name, trace.arrival_order = "torch.profiler's trace", True
            closed = self.window and self.window.closed
            launches = seen_launches(self.registry, closed.launches if closed else ())
        else:
            trace, launches = read_window(Journal.in_folder(self.folder), self.registry)
        return trace, functools.partial(join, self.registry, launches=launches, same_clock=trace.source is None)

    def label(self) -> tuple[Cut, bool] | None:
        """Return the labelled window and whether it is full, or None if it has no GPU work."""
        self.is_labelled = True
        try:
            if not gpu_record_count(self.folder) and not self._torch_trace.exists():
                return None
            trace, label = self._read()
            if not len(trace.gpu):
                return None
            trace.name = self._title
            if self.window is None or self.has_no_steps:
                cut, is_full = self._cut_in_hindsight(label(trace), label)
            else:
                cut, is_full = self._cut_as_told(trace, label, self.window)
            cut.labelled.trace.memory = memory_of_window(self.folder, trace, label, cut.labelled)
            if self._counters is not None:
                with telling_of_failure(SAMPLING):
                    cut.labelled.warnings += self._counters.add_to(cut.labelled.trace)
            return cut, is_full
        finally:
            if self._counters is not None:
                with telling_of_failure(SAMPLING):
                    self._counters.close()

    def _cut_as_told(self, trace: Trace, label: LabelTrace, window: WindowRecord) -> tuple[Cut, bool]:
        settings, opened = self._settings, window.opened
        is_full = window.closed.is_full if window.closed else window.labels_ended_ns is not None or not trace.partial
        cut = cut_to_steps(trace, label, window, None if opened.keeps_all else settings.steps)
        found = int(cut.labelled.steps.whole.sum())
        if opened.warm_up_replays:
            cut.labelled.warnings.append(
                f"The program ended during the {opened.warm_up_replays:,} warm-up replays, "
                "so these are its first replays."
            )
        elif settings.steps is not None and settings.seconds is None and found < settings.steps:
            cut.labelled.warnings.append(f"The recording has {counted(found, 'whole step')}, not {settings.steps:,}.")
        return cut, is_full

    def _cut_in_hindsight(self, labelled: Labelled, label: LabelTrace) -> tuple[Cut, bool]:
        settings = self._settings
        if cut_out := hindsight.choose_window(labelled, label, settings):
            # The counters were sampled during the last steps.
            last = labelled if self._counters is None else hindsight.last_steps(labelled, label, settings)
            return Cut(cut_out() if last is labelled else last), True
        short = hindsight.last_steps(labelled, label, settings)
        if gpu_record_count(self.folder) > _MOST_EVENTS_WITHOUT_STEPS:
            short.warnings.append(f"The recording stopped at its limit of {_MOST_EVENTS_WITHOUT_STEPS:,} GPU events.")
        elif any((settings.skip, settings.replays, settings.steps, settings.seconds)):
            short.warnings.append("The program ended before the window was full, so this may include its warm-up.")
        return Cut(short), False

    def free_room(self) -> None:
        """Delete the journal. The folder of an injected one stays, since its process asks whether it has one."""
        if self.registry is not None:
            # A timeline of torch.profiler's trace is written from that file, so it stays until the end.
            if not self._torch_trace.exists():
                shutil.rmtree(self.folder, ignore_errors=True)
            return
        for log in self.folder.iterdir():
            if log.name != "finished":
                log.unlink()
