"""The process that the user starts. It stands in for the program, and returns only once the results are written.

    kernelmark run ─┬─ the program
                    ├─ the collector, in a session of its own, so that it outlives whatever kills the program
                    └─ a witness, which tells signals for the whole process group from those for this process alone

A signal for this process is passed on to the program. One for the group, such as Ctrl-C, has reached the program
already, and must not come twice. When the program has ended, this process ends in the same way.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from kernelmark.collect import preparing
from kernelmark.collect.collector import collect
from kernelmark.collect.program import Program
from kernelmark.model.errors import KernelmarkError, log_failure, say
from kernelmark.record import journal_folders
from kernelmark.record.settings import OBSTACLE, Settings

_PR_SET_PDEATHSIG = 1
_WITNESS_SECONDS = 0.05
"""A scheduler may signal a job's processes one after another."""
_POLL_SECONDS = 0.02


def _passed_on_signals() -> set[signal.Signals]:
    """All that can be caught, but those that stop a job. Those come for the group, and must stop this process too."""
    return set(signal.valid_signals()) - {
        signal.SIGKILL,
        signal.SIGSTOP,
        signal.SIGTSTP,
        signal.SIGTTIN,
        signal.SIGTTOU,
    }


def run_and_exit(program: Program, arguments: list[str], settings: Settings) -> NoReturn:
    if sys.platform != "linux":
        raise KernelmarkError("kernelmark run needs Linux. Reading traces does not.")
    folder = preparing.make_journal_folder(settings)
    variables = preparing.variables_for(settings, folder)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _passed_on_signals())
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    command = os.getpid()
    set_process_option = ctypes.CDLL(None).prctl

    def become_program() -> None:
        # SIGKILL cannot be passed on, so the system does that.
        set_process_option(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != command:
            os._exit(1)
        if on_child is signal.SIG_IGN:
            signal.signal(signal.SIGCHLD, on_child)
        if settings.signal:
            # It must not kill the processes that have no window to open.
            signal.signal(signal.Signals[f"SIG{settings.signal}"], signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        job = subprocess.Popen(
            [*program.arguments, *arguments],
            executable=program.executable,
            env=os.environ | variables,
            close_fds=False,
            preexec_fn=become_program,
        )
    except OSError as error:
        preparing.remove_journal_folder(folder)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        raise KernelmarkError(f"{program.executable} could not be started: {error.strerror}.") from error
    _let_go_of_the_programs_files()
    results_written, exit_code_pipe = _start_collector(folder, settings, job.pid, variables.get(OBSTACLE))
    status = _wait_for_program(job.pid, settings, folder)
    with contextlib.suppress(BrokenPipeError):
        os.write(exit_code_pipe, str(os.waitstatus_to_exitcode(status)).encode())
    _wait_for_results(results_written)
    _exit_like(status)


def _let_go_of_the_programs_files() -> None:
    """Keep only stderr. Whoever waits for the program to close a pipe must not wait for us."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {2, nothing}:
        with contextlib.suppress(OSError):
            if os.get_inheritable(descriptor):
                os.dup2(nothing, descriptor)


def _fork(run: Callable[[], None]) -> None:
    """Run a function in a child process. It keeps the signals blocked, and so outlives one for the whole job."""
    if not os.fork():
        try:
            run()
        except BaseException as error:
            log_failure("A process of kernelmark")
            say(f"warning: collecting the results failed. {type(error).__name__}: {error}")
        finally:
            os._exit(0)


def _start_collector(folder: Path, settings: Settings, program: int, obstacle: str | None) -> tuple[int, int]:
    """Return a pipe that ends once the results are written, and one on which the collector awaits the exit code."""
    (results_written, while_writing), (hear_exit_code, tell_exit_code) = os.pipe(), os.pipe()

    def exit_code() -> int:
        # The pipe ends empty if the command was killed, and the system has then killed the program.
        return int(os.read(hear_exit_code, select.PIPE_BUF) or -signal.SIGKILL)

    def run() -> None:
        os.setsid()
        os.close(tell_exit_code)
        try:
            collect(folder, settings, program, obstacle, exit_code, release_command=lambda: os.close(while_writing))
        finally:
            preparing.remove_journal_folder(folder)

    _fork(run)
    os.close(while_writing)
    os.close(hear_exit_code)
    return results_written, tell_exit_code


def _start_witness() -> Callable[[int], bool]:
    """Return a function that says whether a signal was sent to more than this process."""
    (questions, ask), (answers, answer) = os.pipe(), os.pipe()

    def run() -> None:
        for descriptor in 2, ask, answers:
            os.close(descriptor)
        while number := os.read(questions, 1):
            os.write(answer, b"n" if signal.sigtimedwait(number, _WITNESS_SECONDS) is None else b"y")

    def was_witnessed(number: int) -> bool:
        try:
            os.write(ask, bytes([number]))
        except OSError:
            return False
        return os.read(answers, 1) == b"y"

    _fork(run)
    os.close(questions)
    os.close(answer)
    return was_witnessed


def _wait_for_program(program: int, settings: Settings, folder: Path) -> int:
    """Pass signals on until the program has ended. Return its wait status."""
    was_witnessed, signals = _start_witness(), _passed_on_signals()
    while True:
        # As the first process of a container, this one also inherits orphans.
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == program:
                return ended[1]
        received = signal.sigwaitinfo(signals)
        number, sender = received.si_signo, received.si_pid
        if number == signal.SIGCHLD or sender == os.getpid():
            continue
        if settings.signal and number == signal.Signals[f"SIG{settings.signal}"]:
            journal_folders.pass_signal_on(folder)
            continue
        is_for_the_group = was_witnessed(number)
        with contextlib.suppress(OSError):
            if sender == program:
                # The program means its parent, which without us is ours.
                if not is_for_the_group and os.getppid():
                    os.kill(os.getppid(), number)
            elif not is_for_the_group or os.getpgid(program) != os.getpgrp():
                os.kill(program, number)


def _wait_for_results(results_written: int) -> None:
    """A further Ctrl-C ends the wait. The collector still finishes its work."""
    while signal.sigtimedwait([signal.SIGINT], 0) is not None:
        pass
    while not select.select([results_written], [], [], _POLL_SECONDS)[0]:
        if signal.sigtimedwait([signal.SIGINT], 0) is not None:
            return


def _exit_like(status: int) -> NoReturn:
    if os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        # The program has left its own core file, which ours must not replace.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        os.kill(os.getpid(), number)
        # The first process of a container cannot be killed from inside it, so it says so as a shell does.
        os._exit(128 + number)
    os._exit(os.WEXITSTATUS(status))
