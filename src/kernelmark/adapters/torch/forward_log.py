"""Which frame made each autograd node. Nodes are numbered in order of creation, per thread."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable

from kernelmark.adapters.torch import private
from kernelmark.capture.stack import Frame

Forward = tuple[Frame | None, str | None]
"""A frame and a source line."""

UNKNOWN: Forward = None, None


class _ThreadLog:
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


class ForwardLog:
    """It outlives a capture, because the backward pass may be captured in a later one."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._logs: list[_ThreadLog] = []
        self._thread = threading.local()

    def _own(self) -> _ThreadLog:
        log: _ThreadLog | None = getattr(self._thread, "log", None)
        if log is None:
            log = self._thread.log = _ThreadLog()
            self._logs.append(log)
        return log

    def note(self, frame: Frame | None) -> None:
        log = self._own()
        if (number := log.next_number()) == log.numbers[-1]:
            log.frames[-1] = frame
        else:
            log.numbers.append(number)
            log.frames.append(frame)

    def note_source(self, source: str) -> None:
        """For the node that autograd has just made for the op now running, if it made one."""
        log = self._own()
        number = log.next_number()
        if number != log.number_at_last_op:
            log.number_at_last_op = number
            log.sources[number - 1] = source

    def claim_newest(self, frame: Frame) -> None:
        """For a compiled function's node, which exists before we learn which modules are around it."""
        log = self._own()
        log.claims[log.next_number() - 1] = frame

    def find(self, node: object) -> Forward:
        """A node does not say which thread made it: take this one's answer, else that of the only other with one."""
        number = private.sequence_number_of(node)
        log = self._own()
        if (frame := log.find(number)) is None:
            others = [(other, found) for other in self._logs if (found := other.find(number)) is not None]
            if len(others) != 1 or number < log.next_number():
                return UNKNOWN
            log, frame = others[0]
        return frame, log.sources.get(number)
