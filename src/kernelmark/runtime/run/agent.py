"""Runs inside each process of the program. Until a GPU framework is imported it loads next to nothing."""

from __future__ import annotations

import atexit
import functools
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmark.adapters import host
from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.profilers import SeenLaunch
from kernelmark.model.errors import warn_on_failure
from kernelmark.runtime.run import output
from kernelmark.runtime.run.settings import Settings, from_environment
from kernelmark.runtime.session import session

if TYPE_CHECKING:
    from kernelmark.runtime.window import Window


class Agent:
    """Opens a window at the first replay, or at the first one after each signal."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._window: Window | None = None
        self._wanted = settings.signal is None
        self._replayed = False
        self._watching = False
        self._written: set[Path] = set()

    def watch_captures(self) -> None:
        if self._watching:
            return
        self._watching = True
        from kernelmark.runtime.capturing import enable

        enable(modules=self._settings.modules, ops=self._settings.ops)
        session.profilers.observers.append(self)

    def on_signal(self, *_: object) -> None:
        # A handler can interrupt anything, a capture too, so it only leaves a note.
        self._wanted = True

    def before_replay(self) -> None:
        if not self._replayed:
            self._replayed = True
            self._at_first_replay()
        if self._wanted and (self._window is None or self._window.closed):
            self._wanted = False
            with warn_on_failure("Profiling"):
                self._open_window()

    def after_replay(self, launch: SeenLaunch) -> None:
        """The window hears of this itself."""

    def _at_first_replay(self) -> None:
        # Registered now, so that it runs before the exit handlers of the frameworks. Forked workers run none of those.
        atexit.register(self._close_window)
        if (workers := sys.modules.get("multiprocessing.util")) is not None:
            workers.Finalize(None, self._close_window, exitpriority=100)
        if self._settings.signal:
            output.say(
                f"to profile {self._settings.replays:,} replays, run: kill -{self._settings.signal} {os.getpid()}. "
                "Graph launches stay slower afterwards, for the life of the process."
            )

    def _open_window(self) -> None:
        from kernelmark.runtime.window import Window, WindowPlan

        settings = self._settings
        plan = WindowPlan(settings.recorder, settings.skip, settings.replays, from_first_replay=True, keep_skipped=True)
        self._window = Window(
            session,
            plan,
            functools.partial(output.deliver, settings, host.distributed_info().get("rank"), self._written),
        )
        self._window.before_replay()

    def _close_window(self) -> None:
        if self._window is not None:
            self._window.close()

    def at_exit(self) -> None:
        settings = self._settings
        if os.getpid() != settings.root_process or self._window is not None or output.any_written(settings):
            return
        if self._replayed:
            output.say(f"nothing was profiled, since no replay followed a {settings.signal} signal.")
        else:
            output.say(
                "nothing was profiled, since no CUDA graph was replayed through PyTorch or CuPy. "
                "To profile eager code, wrap it in `with km.profile()`."
            )


def start() -> None:
    with warn_on_failure("Starting kernelmark"):
        settings = from_environment()
        agent = Agent(settings)
        atexit.register(agent.at_exit)
        if settings.signal:
            signal.signal(signal.Signals[f"SIG{settings.signal}"], agent.on_signal)
        for module in "torch", "cupy", "kernelmark.runtime.capturing":
            when_imported(module, agent.watch_captures)
