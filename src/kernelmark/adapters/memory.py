"""What kernelmark asks of a framework's allocator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Protocol

from kernelmark.model.allocations import CaptureRecord, MemoryRecord


class MemoryRecording(Protocol):
    """A recording of the allocator's events that is under way."""

    def finish(self, error: BaseException | None = None) -> MemoryRecord:
        """Stop, and read what was recorded. `error` is what is ending the recording, if anything."""


class MemorySource(Protocol):
    """A framework's allocator, as far as reports of memory need it."""

    @property
    def is_available(self) -> bool:
        """Whether the framework uses a GPU by now, through an allocator that can be followed."""

    def record(self) -> MemoryRecording | None:
        """Begin to record every allocation, which slows eager code by a few percent."""

    def peaks(self) -> list[int]:
        """Return the framework's own figure for the most that was allocated on each device."""

    def allocations(self) -> int:
        """Count the allocations that have succeeded."""

    def is_out_of_memory(self, error: BaseException | None) -> bool:
        """Whether a failed allocation is the error, or among its causes."""

    def read_after_failure(self, device: int, failed_bytes: int) -> MemoryRecord:
        """Find out who holds a device's memory now, with no recording."""

    def watch(
        self, on_capture: Callable[[str, CaptureRecord], None], on_failure: Callable[[int, int], None]
    ) -> contextlib.ExitStack:
        """Report captures and failed allocations until the result is closed. This costs other code nothing.

        `on_capture` is given the graph's `Graph.marker`, and `on_failure` the device and the size."""
