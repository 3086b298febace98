"""What keeps the host from launching: the program's own lines, a DataLoader, and garbage collection."""

from __future__ import annotations

import contextlib
import gc
import threading
import time
from collections.abc import Iterator

from kernelmark.adapters.imports import when_imported
from kernelmark.model.kinds import RangeKind
from kernelmark.model.labels import Fields
from kernelmark.model.trace import HostRange, HostThread
from kernelmark.runtime.sampler import StackSampler
from kernelmark.runtime.session import Session


class HostActivity:
    """Starts on creation."""

    def __init__(self, session: Session, most_ranges: int) -> None:
        self._most_ranges = most_ranges
        self._ranges: list[HostRange] = []
        self._collection_start_ns = time.time_ns()
        self._held = contextlib.ExitStack()
        self._held.callback(session.quick_thread_switches.hold())
        self._sampler = StackSampler()
        self._held.callback(self._sampler.stop)
        gc.callbacks.append(self._on_collection)
        self._held.callback(gc.callbacks.remove, self._on_collection)
        self._held.callback(when_imported("torch", self._hook_loader))

    def _hook_loader(self) -> None:
        from kernelmark.adapters.torch.loader import time_batches

        self._held.enter_context(time_batches(self._on_batch))

    def _on_batch(self, start_ns: int, end_ns: int) -> None:
        self.add(start_ns, end_ns, RangeKind.DATA_LOADER, "DataLoader", {})

    def _on_collection(self, phase: str, details: dict[str, int]) -> None:
        if phase == "start":
            self._collection_start_ns = time.time_ns()
        else:
            times = self._collection_start_ns, time.time_ns()
            self.add(*times, RangeKind.GC, "garbage collection", {"generation": details["generation"]})

    def add(self, start_ns: int, end_ns: int, kind: RangeKind, name: str, fields: Fields) -> None:
        """A range on the calling thread."""
        if len(self._ranges) < self._most_ranges:
            thread = HostThread(threading.get_ident(), threading.get_native_id())
            self._ranges.append(HostRange(start_ns, end_ns, thread, kind, name, fields))

    def stop(self) -> None:
        self._held.close()

    def ranges(self) -> Iterator[HostRange]:
        yield from self._ranges
        yield from self._sampler.ranges()
