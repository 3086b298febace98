"""The collector's main loop: it follows the journals of a run until the last of its processes has ended.

It loads nothing heavy until a process has used the GPU.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmark.collect.output import Outputs
from kernelmark.collect.processes import is_running, members_of_run, shares_our_stderr
from kernelmark.collect.unseen import UnseenProcesses
from kernelmark.model.errors import say
from kernelmark.model.text import counted
from kernelmark.record import journal_folders
from kernelmark.record.journal_folders import POLL_SECONDS
from kernelmark.record.settings import Settings

if TYPE_CHECKING:
    from kernelmark.collect.checking.run import CheckedRun
    from kernelmark.collect.followed import FollowedProcess

_STRAGGLER_SECONDS = 1.5
"""Workers often end just after their parent. One that lives longer than this was put in the background."""
_BACKGROUND_POLL_SECONDS = 0.5


class _Collector:
    def __init__(self, folder: Path, settings: Settings, program: int, obstacle: str | None) -> None:
        self.folder, self.settings = folder, settings
        self.outputs = Outputs(settings, program)
        self.followed: dict[int, FollowedProcess] = {}
        self.has_explained = self.has_seen_the_gpu = False
        self._checks: CheckedRun | None = None
        self._unseen: UnseenProcesses | None = None
        if settings.check:
            self._unseen = UnseenProcesses.under_check(folder)
        elif obstacle is not None:
            self._unseen = UnseenProcesses.without_injection(folder, obstacle)

    def poll(self) -> None:
        of_jobs = journal_folders.job_journals(self.folder)
        journals = of_jobs + journal_folders.injected_journals(self.folder)
        for process in set(map(journal_folders.process_of, journals)) - self.followed.keys():
            self._follow(process)
        begun = set()
        for journal in of_jobs:
            if (process := journal_folders.process_of(journal)) in begun:
                # The process has called `exec`, which ended the program of its earlier journal.
                self.has_explained |= self.followed.pop(process).finish(journal_folders.exec_time_ns(journal))
                self._follow(process)
            begun.add(process)
        for process, followed in list(self.followed.items()):
            if is_running(process):
                followed.poll()
            else:
                self.has_explained |= self.followed.pop(process).finish()
        if self._checks is not None:
            self._checks.poll()
        if self._unseen is not None:
            self._unseen.poll()

    def _follow(self, process: int) -> None:
        from kernelmark.collect.followed import FollowedProcess

        self.followed[process] = FollowedProcess(process, self.folder, self.settings, self.outputs, self._checked_run())
        self.has_seen_the_gpu = True

    def _checked_run(self) -> CheckedRun | None:
        if self._checks is None and self.settings.check:
            from kernelmark.collect.checking.run import CheckedRun

            self._checks = CheckedRun(self.folder, self.settings, self.outputs)
        return self._checks

    def survivors(self) -> list[int]:
        return sorted({*self.followed, *members_of_run(self.folder)})


def collect(
    folder: Path,
    settings: Settings,
    program: int,
    obstacle: str | None,
    exit_code: Callable[[], int],
    release_command: Callable[[], None],
) -> None:
    """Follow a run to its end. `release_command` lets the command return while processes go on in the background.

    `exit_code` waits for the program's, which is negative for a signal."""
    collector = _Collector(folder, settings, program, obstacle)
    while is_running(program):
        collector.poll()
        time.sleep(POLL_SECONDS)
    collector.poll()
    deadline = time.monotonic() + _STRAGGLER_SECONDS
    while (survivors := collector.survivors()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        collector.poll()
    if survivors:
        _follow_background(collector, survivors, release_command)
    collector.poll()
    if not collector.outputs.has_written and not collector.has_explained:
        say(_why_nothing(collector, obstacle, exit_code()))


def _follow_background(collector: _Collector, survivors: list[int], release_command: Callable[[], None]) -> None:
    if collector.followed or not collector.outputs.has_written:
        say(
            f"the program has left {counted(len(survivors), 'process', 'processes')} in the background. "
            f"Any profile will be written beside {collector.settings.output}."
        )
    release_command()
    while survivors:
        # Whoever reads the job's output through a pipe must not wait for us longer than for the job.
        if not any(map(shares_our_stderr, survivors)):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            break
        survivors = _poll_for_a_while(collector)
    while survivors:
        survivors = _poll_for_a_while(collector)


def _poll_for_a_while(collector: _Collector) -> list[int]:
    deadline = time.monotonic() + _BACKGROUND_POLL_SECONDS
    while time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        collector.poll()
    return collector.survivors()


def _why_nothing(collector: _Collector, obstacle: str | None, exit_code: int) -> str:
    """Say only what is known, since a process may have used the GPU where we could not see it."""
    settings, folder = collector.settings, collector.folder
    has_torch = journal_folders.has_imported(folder, "torch")
    done = "checked" if settings.check else "profiled" if settings.profiles else "monitored"
    if not (folder / journal_folders.NO_FAILURE).exists():
        return f"nothing was {done}, and a part of kernelmark failed. See the warning above."
    if settings.profiles and not collector.has_seen_the_gpu and not has_torch:
        ending = f"{_failure(exit_code)}. " if exit_code else ""
        return f"nothing was profiled. {ending}{obstacle or 'No process of the program was seen to use a GPU.'}"
    lack, fix = _what_was_lacking(settings, has_seen_the_gpu=collector.has_seen_the_gpu, has_torch=has_torch)
    if exit_code:
        # It may have failed before it came to its work, and then no flag of ours would help.
        return f"nothing was {done}. {_failure(exit_code)}, and until then {lack}."
    return f"nothing was {done}, since {lack}. {fix}".rstrip()


def _failure(exit_code: int) -> str:
    """Say how a program ended that did not end well."""
    if exit_code < 0:
        return f"The program was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"The program ended with exit status {exit_code}"


def _what_was_lacking(settings: Settings, *, has_seen_the_gpu: bool, has_torch: bool) -> tuple[str, str]:
    """Return what a run with no result did not do, and a sentence on the flag that would help, if one would."""
    if not settings.profiles:
        return "no PyTorch that has kernelmark installed captured a CUDA graph", ""
    if not has_seen_the_gpu:
        return "PyTorch was not seen to use a GPU", ""
    if settings.signal:
        return f"no step followed a {settings.signal} signal", ""
    if settings.replays is not None:
        return "no CUDA graph was replayed", "Leave out --replays to record steps."
    if has_torch and settings.skip != 0:
        return (
            "no module, optimizer, compiled function or CUDA graph was called in a loop",
            "Pass --skip 0 to record from the start.",
        )
    return "no kernel or copy was recorded", ""
