"""Runs inside each process of the program. Until a GPU framework is imported it loads next to nothing."""

from __future__ import annotations

import _thread
import atexit
import os
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmark.adapters import host
from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.patches import Function, Patches
from kernelmark.model.errors import warn_on_failure
from kernelmark.runtime.run import injection, output
from kernelmark.runtime.run.exit_handler import ExitHandler
from kernelmark.runtime.run.settings import DEFAULT_COUNT, WARM_UP_REPLAYS, Settings, from_environment
from kernelmark.runtime.run.signals import Disposition, TerminationGuard
from kernelmark.runtime.session import session

if TYPE_CHECKING:
    from kernelmark.adapters.torch.steps import OutermostCalls
    from kernelmark.capture.registry import Captured
    from kernelmark.model.labelled import Labelled
    from kernelmark.runtime.window import Window

_SAVE_SECONDS = 20.0
"""How long SIGTERM waits for the file. Schedulers commonly follow it with SIGKILL after 30."""


class Agent:
    """Opens one window, or one after each signal, and writes what they record."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.RLock()
        self._window: Window | None = None
        self._calls: OutermostCalls | None = None
        self._watching = False
        self._replayed = False
        self._signalled = False
        self._used_gpu = False
        self._rank: int | None = None
        self._written: list[Path] = []
        self._replaces_last = False
        self._discarding = False
        self._termination = TerminationGuard(self._save_before_dying)
        self._close_at_exit = ExitHandler(self._close_window)

    def start(self) -> None:
        settings = self._settings
        atexit.register(self._explain_at_exit)
        os.register_at_fork(after_in_child=self._after_fork)
        if settings.signal:
            self._listen_for(signal.Signals[f"SIG{settings.signal}"])
        elif settings.seconds:
            self._termination.install()
        injection.exempt_this_process(settings)
        when_imported("torch", self._hook_torch)
        for module in "cupy", "kernelmark.runtime.capturing":
            when_imported(module, self._watch_captures)

    def _watch_captures(self) -> None:
        if self._watching:
            return
        self._watching = True
        from kernelmark.runtime.capturing import enable

        enable(modules=self._settings.modules, ops=self._settings.ops)
        session.profilers.observers.append(self)
        session.before_profile = self._make_room

    def _hook_torch(self) -> None:
        from kernelmark.adapters.torch import cuda
        from kernelmark.adapters.torch.steps import OutermostCalls

        self._watch_captures()
        session.torch.profilers.hooks.hold()
        self._calls = OutermostCalls(session.torch.labels)
        if self._settings.replays is None and not self._settings.signal and self._window is None:
            self._open_step_window()
        cuda.on_first_use(self._on_first_use_of_gpu)

    def _on_first_use_of_gpu(self) -> None:
        from kernelmark.runtime.run.step_window import StepWindow

        self._note_use_of_gpu()
        if self._settings.skip == 0 and isinstance(self._window, StepWindow):
            self._window.start_now()

    def _note_use_of_gpu(self) -> None:
        if self._used_gpu:
            return
        self._used_gpu = True
        self._prepare_for_exit()
        if self._settings.signal:
            output.say(
                f"to profile, run: kill -{self._settings.signal} {os.getpid()}. "
                "Launches stay slower afterwards, for the life of the process."
            )

    def _listen_for(self, number: int) -> None:
        signal.signal(number, self._on_signal)
        ours = Disposition(number)

        def listening_again(initialise: Function) -> Function:
            def initialise_and_listen(*args: object, **kwargs: object) -> None:
                initialise(*args, **kwargs)
                if ours.is_python_handler:
                    ours.restore()

            return initialise_and_listen

        # The LLVM inside Triton takes over SIGUSR1 when it first compiles a kernel.
        def hook_triton() -> None:
            Patches().wrap(sys.modules["triton.compiler.compiler"].CompiledKernel, "__init__", listening_again)

        when_imported("triton.compiler.compiler", hook_triton)

    def _on_signal(self, *_: object) -> None:
        # A handler can interrupt anything, a capture too, so the next replay opens the window, or else a new thread.
        self._signalled = True
        self._termination.install()
        if self._calls is not None and self._settings.replays is None:
            _thread.start_new_thread(self._answer_signal, ())

    def _answer_signal(self) -> None:
        with self._lock, warn_on_failure("Profiling"):
            if self._window is not None and self._window.closed:
                self._window.wait()
            signalled, self._signalled = self._signalled, False
            if signalled and (self._window is None or self._window.closed):
                self._open_window()

    def before_replay(self, captured: Captured | None) -> None:
        if self._replayed and not self._signalled:
            return
        if not self._replayed:
            self._replayed = True
            self._note_use_of_gpu()
            if not self._settings.signal:
                with self._lock, warn_on_failure("Profiling"):
                    self._at_first_replay()
        if self._signalled and (self._calls is None or self._settings.replays is not None):
            self._answer_signal()

    def after_replay(self) -> None:
        """The window hears of this itself."""

    def _at_first_replay(self) -> None:
        """The steps so far were the eager warm-up of a program with graphs, so any recording of them is replaced."""
        window = self._window
        if window is not None:
            if not window.closed and not window.is_recording and not self._counts_replays():
                return
            self._discarding = not window.closed
            window.close()
            self._discarding, self._replaces_last = False, bool(self._written)
        self._open_window()

    def _counts_replays(self) -> bool:
        settings = self._settings
        if settings.steps is not None or settings.seconds is not None:
            return False
        if settings.replays is not None or self._calls is None:
            return True
        # A loop of bare replays is often over within the steps that would be timed.
        return self._replayed and (settings.skip is not None or not (settings.signal or self._calls.saw_a_module))

    def _open_window(self) -> None:
        if not self._counts_replays():
            self._open_step_window()
            return
        from kernelmark.record.counters import SHORTEST_SECONDS
        from kernelmark.runtime.window import CountedWindow, WindowPlan

        settings = self._settings
        skip = settings.skip if settings.skip is not None else 0 if settings.signal else WARM_UP_REPLAYS
        count = settings.replays or DEFAULT_COUNT
        seconds = SHORTEST_SECONDS if settings.counters else 0
        plan = WindowPlan(settings.recorder, skip, count, from_first_replay=True, keep_skipped=True, counters=seconds)
        self._window = CountedWindow(session, plan, self)
        self._prepare_for_exit()

    def _open_step_window(self) -> None:
        from kernelmark.runtime.run.step_window import StepWindow

        self._window = StepWindow(session, self._settings, self._calls, self)

    def _prepare_for_exit(self) -> None:
        self._rank = host.distributed_info().get("rank")
        self._close_at_exit.register()

    def on_start(self) -> None:
        self._prepare_for_exit()
        self._termination.arm()

    def on_result(self, labelled: Labelled) -> None:
        if not self._discarding:
            replaced, self._replaces_last = self._written.pop() if self._replaces_last else None, False
            path = replaced or output.path_for(self._settings, self._rank, self._written, os.getpid())
            self._written.append(path)
            output.deliver(self._settings, self._rank, path, labelled)

    def on_end(self) -> None:
        self._termination.disarm()

    def _make_room(self) -> None:
        """The program's own `km.profile()` comes first."""
        if self._window is not None and session.recording is not None:
            self._window.close()

    def _save_before_dying(self) -> None:
        if self._window is not None:
            self._window.close_in_background()
            self._window.wait(_SAVE_SECONDS)

    def _after_fork(self) -> None:
        """A child may use the GPU only if its parent has not, and then it needs a window of its own."""
        self._termination.disarm()
        self._lock = threading.RLock()
        if self._window is not None and not self._used_gpu:
            self._window.adopt_in_child()

    def _close_window(self) -> None:
        if self._window is not None:
            self._window.close()

    def _explain_at_exit(self) -> None:
        settings, window = self._settings, self._window
        self._close_at_exit()
        if window is not None and window.why_nothing:
            output.say(window.why_nothing)
        elif os.getpid() != settings.root_process or session.has_recorded or injection.has_reported(settings):
            return
        elif settings.signal:
            output.say(f"nothing was profiled, since no step followed a {settings.signal} signal.")
        elif settings.replays is not None:
            output.say("nothing was profiled, since no CUDA graph was replayed. Leave out --replays to record steps.")
        else:
            output.say(
                "nothing was profiled, since no module, optimizer, compiled function or CUDA graph ran on a GPU. "
                "For other PyTorch code, pass --skip 0 to record from the start."
            )


def start() -> None:
    with warn_on_failure("Starting kernelmark"):
        settings = from_environment()
        if settings.monitor is None or settings.signal:
            Agent(settings).start()
        if (address := settings.monitor) is not None:
            when_imported("torch", lambda: _start_monitor(settings, *address))
            atexit.register(_explain_idle_monitor, settings)


def _explain_idle_monitor(settings: Settings) -> None:
    if os.getpid() == settings.root_process and not output.any_written(settings):
        output.say("nothing was monitored, since PyTorch captured no CUDA graph.")


def _start_monitor(settings: Settings, address: str, port: int) -> None:
    with warn_on_failure("Starting the monitor"):
        from kernelmark.runtime.run.monitored import JobMonitor

        JobMonitor(settings, address, port)
