"""Reports the turns of a program's own loops, for frameworks such as CuPy whose calls are C code and cannot be hooked.

It takes `sys.monitoring`, which came with Python 3.12. That reports each jump in the bytecode, until it is told to
leave one out for good. So only the backward jumps of slow loops in the user's code go on costing anything.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from kernelmark.adapters.adapter import CallListener
from kernelmark.adapters.function_calls import claim_tool_id
from kernelmark.adapters.patches import Patches
from kernelmark.cuda import driver
from kernelmark.model.errors import warn_of_failure
from kernelmark.model.user_code import is_installed, is_library_code, is_user_code

_monitoring: Any = getattr(sys, "monitoring", None)
CAN_REPORT_JUMPS = _monitoring is not None

_QUICK_TURN_NS, _QUICK_TURNS = 20_000, 100
"""A loop whose turns are this quick, so many times in a row, would be slowed too much. It launches next to nothing."""
_ASK_DRIVER_EVERY_NS = 1_000_000
"""Until the program uses the GPU, its loops make us ask the driver about that at most this often."""


CountLaunches = Callable[[], int | None]
"""Gives a number that grows with each launch, or None while launches cannot be seen."""


def _is_the_programs_loop(code: CodeType) -> bool:
    """Whether a loop in this code may be one of the program's own.

    An installed package's loop is not if it only serves an import or a library, as the parsers of a compiler do."""
    if not is_user_code(code.co_filename):
        return False
    frame: FrameType | None = sys._getframe(1) if is_installed(code.co_filename) else None
    while frame is not None:
        if is_library_code(frame.f_code.co_filename) or frame.f_code.co_filename.startswith("<frozen importlib"):
            return False
        frame = frame.f_back
    return True


class _JumpReporter:
    """Receives the jumps from `sys.monitoring`, and tells the listener of those that end a turn of a loop."""

    def __init__(self, listener: CallListener, on_first_use: Callable[[], None], count_launches: CountLaunches) -> None:
        self._listener, self._count_launches = listener, count_launches
        self._launches: dict[tuple[int, int], int | None] = {}
        """For each jump of the program's, the count of launches when it was last taken."""
        self._on_first_use: Callable[[], None] | None = on_first_use
        self._last_jump_ns = self._asked_driver_ns = 0
        self._last_target = -1
        self._quick_turns = 0

    def on_jump(self, code: CodeType, offset: int, target: int) -> object:
        """Handle one jump. Returning `DISABLE` makes Python stop reporting the jump at this offset."""
        jump = id(code), offset
        if target > offset or not (jump in self._launches or _is_the_programs_loop(code)):
            return _monitoring.DISABLE
        now_ns = time.perf_counter_ns()
        is_quick = target == self._last_target and now_ns - self._last_jump_ns < _QUICK_TURN_NS
        self._quick_turns = self._quick_turns + 1 if is_quick else 0
        try:
            is_in_use = self._on_first_use is None or self._has_begun_to_use_gpu(now_ns)
            launches = self._count_launches() if is_in_use else None
            # A turn that launched nothing is no step.
            has_launched = is_in_use and (launches is None or launches != self._launches.get(jump))
            if has_launched and not self._listener.on_loop_jump():
                return _monitoring.DISABLE
            self._launches[jump] = launches
        except Exception as error:
            warn_of_failure("Following the program's loops", error)
            return _monitoring.DISABLE
        self._last_jump_ns, self._last_target = time.perf_counter_ns(), target
        return _monitoring.DISABLE if self._quick_turns >= _QUICK_TURNS else None

    def _has_begun_to_use_gpu(self, now_ns: int) -> bool:
        """Ask the driver whether the GPU is in use, unless it was just asked. If so, call `on_first_use`."""
        if now_ns - self._asked_driver_ns < _ASK_DRIVER_EVERY_NS:
            return False
        self._asked_driver_ns = now_ns
        if not driver.is_in_use():
            return False
        first_use, self._on_first_use = self._on_first_use, None
        if first_use is not None:
            first_use()
        return True


def report_jumps(
    listener: CallListener, on_first_use: Callable[[], None], count_launches: CountLaunches = lambda: None
) -> Patches:
    """Tell `listener` of each turn of a loop, once the process has a context on a GPU, until the result is closed."""
    patches = Patches()
    if (tool := claim_tool_id(patches)) is not None:
        reporter = _JumpReporter(listener, on_first_use, count_launches)
        _monitoring.register_callback(tool, _monitoring.events.JUMP, reporter.on_jump)
        _monitoring.set_events(tool, _monitoring.events.JUMP)
        patches.callback(_monitoring.set_events, tool, 0)
    return patches
