"""Which labelled graph each launch belongs to. This is what tells graphs apart that look the same."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from kernelmark.capture.registry import Captured


class Launch(NamedTuple):
    """The times enclose the launch call, on the clock of `time.time_ns`."""

    start_ns: int
    end_ns: int
    captured: Captured | None


class Observer(Protocol):
    def before_replay(self) -> None: ...

    def after_replay(self, launch: Launch) -> None: ...


observers: list[Observer] = []

under_torch_profiler: deque[Launch] = deque(maxlen=1_000_000)
"""For a torch.profiler that records no CPU activity, and so none of the markers around replays."""
