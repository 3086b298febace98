"""Sharing the GIL with the program, whose threads release it at each launch and need it back at once."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from kernelmark.adapters.patches import Patches

_SWITCH_SECONDS = 50e-6
"""How long a thread may keep the GIL from another that wants it. The default is 5 ms."""
_WORK_SECONDS, _LONGEST_REST_SECONDS = 0.001, 0.02


def shorten_switch_interval(patches: Patches) -> None:
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, _SWITCH_SECONDS))
    ours = sys.getswitchinterval()

    @patches.callback
    def restore() -> None:
        if sys.getswitchinterval() == ours:
            # The interpreter keeps whole microseconds, and rounds down.
            sys.setswitchinterval(before + 1e-7)


@contextlib.contextmanager
def resting(until: threading.Event) -> Iterator[None]:
    """Makes this thread sleep for half of the time, until somebody waits for it.

    Beside a thread that never rests, a step of a hundred launches waits a hundred times for the GIL."""
    woke = time.perf_counter()

    def on_call(*_: object) -> None:
        nonlocal woke
        if (worked := time.perf_counter() - woke) > _WORK_SECONDS:
            if until.wait(min(worked, _LONGEST_REST_SECONDS)):
                sys.setprofile(None)
            woke = time.perf_counter()

    sys.setprofile(on_call)
    try:
        yield
    finally:
        sys.setprofile(None)
