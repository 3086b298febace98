"""Gives backward work the scopes of its forward work, in captures and in recordings of eager code alike."""

from __future__ import annotations

from kernelmark.capture.stack import Frame, mover
from kernelmark.model import fields

PLACES_BACKWARD_WORK = ("backward_of", "forward_only")
"""The inherited values that say where a frame's backward work goes."""

_PHASE = {fields.PHASE: fields.BACKWARD}
_FROM_BACKWARD_CALL = ("options", "namer")


class Mirror:
    """Gives one backward pass a copy of each forward frame, with the backward phase added.

    They are copies so that a timeline shows a span for the backward work, apart from that of the forward work."""

    def __init__(self, around: Frame, thread: int) -> None:
        """`around` is the frame of the `backward()` call. Its fields and lane hold where forward says nothing."""
        self._around = around
        lineage = around.lineage()
        merged = {key: value for frame in lineage for key, value in frame.fields.items()}
        for key in fields.MODULE, fields.CLASS, fields.OWNERS:
            merged.pop(key, None)
        lane = next((frame.lane for frame in reversed(lineage) if frame.lane is not None), None)
        self._root = Frame(None, (), merged | _PHASE, lane)
        self._unscoped = Frame(around, (), _PHASE).hand_down(backward_of=(None, around))
        self._root.thread = self._unscoped.thread = thread
        self._move = mover(self._root)
        self._handed = {key: around.inherited.get(key) for key in _FROM_BACKWARD_CALL}
        self._twins: dict[Frame | None, Frame] = {None: self._unscoped}
        self._shared: dict[Frame | None, Frame] = {}

    def of(self, forward: Frame | None) -> Frame:
        """Return the frame for the backward work of `forward`. It is the same object each time."""
        return self._twins.get(forward) or self._twins.setdefault(forward, self._twin(forward))

    def _twin(self, forward: Frame | None) -> Frame:
        """Copy a forward frame into this pass. One that says nothing gives the scope around the `backward()` call."""
        described = forward
        while described is not None and not described.names and not described.fields:
            described = described.parent
        if forward is None or described is None or forward.inherited.get("forward_only"):
            return self._unscoped
        return (self._move(forward) or self._root).hand_down(**self._handed, backward_of=(forward, self._around))

    def shared(self, forward: Frame | None) -> Frame:
        """Return the frame for work that belongs to no one forward op: adding up gradients, and the hooks on
        tensors."""
        if forward not in self._shared:
            self._shared[forward] = Frame(self.of(forward)).hand_down(backward_of=(None, self._around))
        return self._shared[forward]


class NoMirror(Mirror):
    """Stands in for `Mirror` under `backward=False`, and puts all backward work in the scope around the call."""

    def of(self, forward: Frame | None) -> Frame:
        return Frame(self._around)
