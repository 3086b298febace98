"""Writes and prints what one process has recorded."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kernelmark.api.result import Result
from kernelmark.collect.output import Outputs, is_stream
from kernelmark.collect.step_clock import LoopKey
from kernelmark.formats.suffixes import how_to_open
from kernelmark.model.errors import KernelmarkError, say, write_to_stderr
from kernelmark.model.labelled import Labelled
from kernelmark.model.launches import launch_calls
from kernelmark.model.run import Run
from kernelmark.model.text import counted
from kernelmark.record.settings import Settings
from kernelmark.render.run import run_text
from kernelmark.steps.finding import with_steps

_WAIT_FOR_THE_END_SECONDS = 10.0
"""A program that ends this soon after its window gets one report, of its whole run. A longer one gets the report now,
and where its time went at the end."""


@dataclass
class Profile:
    """A labelled window."""

    labelled: Labelled
    is_full: bool
    run: Callable[[], Run | None] | None = None
    """Gives the run as far as it has come. None for a process that cannot tell its steps."""
    loop: LoopKey | None = None
    """The program's loop that made the steps, if the window has a whole one."""


class Results:
    def __init__(self, process: int, settings: Settings, outputs: Outputs) -> None:
        self.rank: int | None = None
        self.profile: Profile | None = None
        self._process, self._settings, self._outputs = process, settings, outputs
        self._path: Path | None = None
        self._print_at: float | None = None
        self._has_printed = False

    def add(self, profile: Profile, *, is_warm_up: bool = False, holds_earlier_steps: bool = False) -> None:
        """Take a window. A warm-up waits for the end, and any other replaces an earlier one, unless only that was full.

        holds_earlier_steps: the earlier window's steps were only a part of this one's, so it gives way even if full."""
        if self._settings.step is not None:
            profile.labelled = _with_chosen_steps(profile.labelled, self._settings.step)
        if self._settings.signal:
            self.print_if_due()
            self._path = None
        elif self.profile is not None and self.profile.is_full and not (profile.is_full or holds_earlier_steps):
            return
        self.profile, self._has_printed = profile, False
        is_final = self._settings.signal or profile.run is None
        self._print_at = None if is_warm_up else time.monotonic() + (0 if is_final else _WAIT_FOR_THE_END_SECONDS)

    def save(self) -> None:
        """Write a new window at once, since whatever ends the job may end the collector too."""
        if (
            self._print_at is not None
            and self._print_at > time.monotonic()
            and not is_stream(Path(self._settings.output))
        ):
            self._write(self._result())

    def print_if_due(self) -> None:
        if self._print_at is not None and time.monotonic() >= self._print_at:
            self._deliver()

    def finish(self) -> None:
        """The process has ended, so the file can hold its whole run."""
        if self.profile is None:
            return
        if not self._has_printed:
            self._deliver()
        elif self.profile.run is not None and not self._settings.signal and (run := self.profile.run()) is not None:
            if not self.rank:
                write_to_stderr(run_text(run))
            if self._path is not None and not is_stream(self._path):
                self._write(self._result())
                say(f"added the whole run to {self._path}.")

    def _result(self) -> Result:
        assert self.profile is not None
        labelled, run = self.profile.labelled, self.profile.run
        return Result(labelled if run is None else replace(labelled, trace=replace(labelled.trace, run=run())))

    def _write(self, result: Result) -> Path:
        if self._path is None:
            self._path = self._outputs.write_new(self.rank, self._process, result)
        else:
            self._outputs.write_again(self._path, result)
        return self._path

    def _deliver(self) -> None:
        assert self.profile is not None
        self._print_at, self._has_printed = None, True
        result, labelled = self._result(), self.profile.labelled
        try:
            report = result.report(self._settings.by)
            if not self.rank:
                write_to_stderr(str(report))
        finally:
            path = self._write(result)
        for warning in report.warnings:
            say(f"warning: {warning}")
        replays, steps = len(labelled.replays), int(labelled.steps.whole.sum())
        held = counted(replays, "replay") if replays else counted(steps, "step")
        events = counted(len(labelled.trace.gpu), "GPU event")
        say(f"wrote {path} ({held}, {events}). {how_to_open(path)}")
        self._outputs.tell_of_trace(path)


def _with_chosen_steps(labelled: Labelled, where: str) -> Labelled:
    """By now it is too late to refuse a `--step` that names nothing."""
    try:
        return with_steps(labelled, launch_calls(labelled.trace), where)
    except KernelmarkError as error:
        return replace(labelled, warnings=[*labelled.warnings, f"{error} So the steps are the usual ones."])
