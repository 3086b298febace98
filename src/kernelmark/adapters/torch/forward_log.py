"""Which frame made each autograd node. Nodes are numbered in order of creation, per thread."""

from __future__ import annotations

import functools
import threading
from bisect import bisect_right
from collections.abc import Callable

from kernelmark.adapters.patches import Patches, SharedPatches
from kernelmark.adapters.torch import private
from kernelmark.capture import stack
from kernelmark.capture.stack import Frame

Forward = tuple[Frame | None, str | None]
"""A frame and a source line."""

UNKNOWN: Forward = None, None


class _Log:
    def __init__(self) -> None:
        self.numbers = [-1]
        """From each of these sequence numbers on, nodes were made under the frame at the same index."""
        self.frames: list[Frame | None] = [None]
        self.claims: dict[int, Frame] = {}
        self.sources: dict[int, str] = {}
        self.number_at_last_op = -1
        self.next_number: Callable[[], int] = private.SEQUENCE_NUMBER.get() or int

    def find(self, number: int) -> Frame | None:
        if number in self.claims:
            return self.claims[number]
        # The last entry is open-ended: its thread may have made any number of nodes since, or none.
        at = bisect_right(self.numbers, number)
        frame = self.frames[at - 1] if at < len(self.numbers) else None
        # Work outside a watched capture has no later boundary, so its frame would seem to last into the next capture.
        return frame if frame is not None and "options" in frame.inherited else None


_logs: list[_Log] = []


class _ThreadState(threading.local):
    @functools.cached_property
    def log(self) -> _Log:
        _logs.append(log := _Log())
        return log


_thread = _ThreadState()


def note(frame: Frame | None) -> None:
    log = _thread.log
    if (number := log.next_number()) == log.numbers[-1]:
        log.frames[-1] = frame
    else:
        log.numbers.append(number)
        log.frames.append(frame)


def note_source(source: str) -> None:
    """For the node that autograd has just made for the op now running, if it made one."""
    log = _thread.log
    number = log.next_number()
    if number != log.number_at_last_op:
        log.number_at_last_op = number
        log.sources[number - 1] = source


def claim_newest(frame: Frame) -> None:
    """For a compiled function's node, which exists before we learn which modules are around it."""
    _thread.log.claims[_thread.log.next_number() - 1] = frame


def find(node: object) -> Forward:
    """A node does not say which thread made it: take this one's answer, else that of the only other that has one."""
    number = private.sequence_number_of(node)
    log = _thread.log
    if (frame := log.find(number)) is None:
        others = [(other, found) for other in _logs if (found := other.find(number)) is not None]
        if len(others) != 1 or number < log.next_number():
            return UNKNOWN
        log, frame = others[0]
    return frame, log.sources.get(number)


def _install(patches: Patches) -> None:
    patches.callback(stack.listen(note))


hooks = SharedPatches(_install)
