"""Signal handlers that any thread can switch on and off. Python lets only the main thread do that."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

_SIGACTION_BYTES = 256
"""More than `struct sigaction` takes on any Linux."""


class Disposition:
    """What the process does on a signal, as it was when this was created."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._handler = signal.getsignal(number)
        self._action = ctypes.create_string_buffer(_SIGACTION_BYTES)
        self._sigaction = ctypes.CDLL(None).sigaction
        self._sigaction(number, None, self._action)

    def restore(self) -> None:
        self._sigaction(self._number, self._action, None)

    @property
    def is_python_handler(self) -> bool:
        """False once the program has set a handler of its own."""
        return signal.getsignal(self._number) == self._handler


class TerminationGuard:
    """While it is armed, SIGTERM runs `save` and then does what it would have done.

    It is armed for no longer than need be: a Python handler cannot end a process that hangs in a collective."""

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._previous: Callable[[int, FrameType | None], object] | None = None
        self._ours: Disposition | None = None
        self._theirs: Disposition | None = None

    def install(self) -> None:
        """Does nothing off the main thread. It leaves the guard disarmed."""
        previous = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread() or previous in (
            self._handle,
            signal.SIG_IGN,
            None,
        ):
            return
        # A handler that the program set after ours may call ours in turn.
        if self._ours is None or previous is signal.SIG_DFL or self._previous is None:
            self._previous, self._theirs = previous if callable(previous) else None, Disposition(signal.SIGTERM)
            signal.signal(signal.SIGTERM, self._handle)
            self._ours = Disposition(signal.SIGTERM)
            self.disarm()

    def arm(self) -> None:
        self.install()
        if self._ours is not None and self._ours.is_python_handler:
            self._ours.restore()

    def disarm(self) -> None:
        if self._ours is not None and self._theirs is not None and self._ours.is_python_handler:
            self._theirs.restore()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._save()
        previous, self._previous = self._previous, lambda *_: None
        try:
            if previous is not None:
                previous(number, frame)
            elif signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)
        finally:
            self._previous = previous
