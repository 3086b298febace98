"""Records who holds PyTorch's GPU memory: in a window, in a capture, and when an allocation fails.

It never resets the peak statistics, which are the program's.
"""

from __future__ import annotations

import contextlib
import functools
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.patches import Function, Patches
from kernelmark.adapters.torch import allocator, cuda, private, saved_tensors
from kernelmark.adapters.torch.graphs import GraphHooks, wrap_capture_ends
from kernelmark.adapters.torch.owners import OwnerFinder, owners_among
from kernelmark.capture.stack import Frame, ScopeStack
from kernelmark.model import fields
from kernelmark.model.allocations import (
    OUT_OF_MEMORY,
    CaptureRecord,
    Device,
    MemoryRecord,
    Pool,
    Reading,
    ScopeChange,
)
from kernelmark.model.errors import warn_on_failure

_OBSERVE_FAILURES = private.Api("torch", "_C._cuda_attach_out_of_memory_observer", None)
_SECONDS_FOR_CAPTURES, _SHARE_OF_CAPTURES = 0.1, 0.02
"""Reading a capture's memory takes a millisecond or more, and a server captures thousands of graphs. So it may take
this long, and then this share of the time that the captures take."""


class TorchMemory:
    """The `MemorySource` of PyTorch."""

    def __init__(self, graphs: GraphHooks, stack: ScopeStack) -> None:
        self._graphs, self._stack = graphs, stack
        self._finder = OwnerFinder()

    @property
    def is_available(self) -> bool:
        return allocator.keeps_history()

    def when_in_use(self, action: Callable[[], None]) -> None:
        """Run `action` now, or else when the program first uses the GPU."""
        if self.is_available:
            action()
        elif cuda.is_available():
            cuda.on_first_use(action)

    def record(self) -> _Recording | None:
        follower = allocator.history.follow()
        return None if follower is None else _Recording(self, follower)

    def peaks(self) -> list[int]:
        return [device["allocated_bytes"]["all"]["peak"] for device in allocator.statistics()]

    def allocations(self) -> int:
        return allocator.allocations_so_far()

    def is_out_of_memory(self, error: BaseException | None) -> bool:
        causes: list[BaseException] = []
        while error is not None and not any(error is cause for cause in causes):
            causes.append(error)
            error = error.__cause__ or error.__context__
        return any(isinstance(cause, torch.cuda.OutOfMemoryError) for cause in causes)

    def read_after_failure(self, device: int, failed_bytes: int) -> MemoryRecord:
        reading, owners = allocator.history.state(), self._finder.models_and_optimizers()
        record = self.describe(reading, {device: 0}, owners)
        with torch._C.DisableTorchFunction():
            modules = [owner for owner in owners if isinstance(owner, torch.nn.Module)]
            record.owners.activations = saved_tensors.activations(modules)
        record.failed_bytes = failed_bytes
        return record

    def describe(self, reading: Reading, peaks: dict[int, int], owners: list[Any] | None = None) -> MemoryRecord:
        """Add the tensors' owners, the graphs and the devices that `peaks` names."""
        with torch._C.DisableTorchFunction():
            addresses = owners_among(self._finder.models_and_optimizers() if owners is None else owners)
        graphs = [
            (pool, captured.graph.marker or "", captured.graph.name)
            for graph, captured in self._graphs.labelled()
            if (pool := _pool_of(graph))
        ]
        devices = [_device(number, peak) for number, peak in peaks.items()]
        return MemoryRecord(time.time_ns(), reading, addresses, devices, graphs)

    def watch(
        self, on_capture: Callable[[str, CaptureRecord], None], on_failure: Callable[[int, int], None]
    ) -> contextlib.ExitStack:
        patches = Patches()
        self._finder.look_before_freezes(patches)
        _CaptureWatch(self._graphs, self._stack, on_capture).install(patches)
        _observe_failures(on_failure, patches)
        return patches


def _pool_of(graph: Any) -> Pool | None:
    try:
        first, second = graph.pool()
    except RuntimeError:
        return None
    return first, second


def _device(number: int, peak_bytes: int) -> Device:
    """Read a device's capacity and free memory. Ask only about one that is in use, since this makes a context on it."""
    free_bytes = capacity_bytes = torch.cuda.get_device_properties(number).total_memory
    # After a fault on the GPU, the driver refuses these.
    with contextlib.suppress(RuntimeError):
        free_bytes = torch.cuda.mem_get_info(number)[0]
        capacity_bytes = int(capacity_bytes * torch.cuda.get_per_process_memory_fraction(number))
    return Device(number, capacity_bytes, free_bytes, peak_bytes)


class _Recording:
    """The `MemoryRecording` of PyTorch."""

    def __init__(self, source: TorchMemory, follower: allocator.Follower) -> None:
        self._source, self._follower = source, follower
        self._peaks_before = source.peaks()

    def finish(self, error: BaseException | None = None) -> MemoryRecord:
        with contextlib.closing(self._follower):
            reading = self._follower.read()
        failures = [event for event in reading.events if event.action == OUT_OF_MEMORY]
        failure = failures[-1] if failures and self._source.is_out_of_memory(error) else None
        in_use = {failure.device} if failure else {segment.device for segment in reading.segments}
        # A peak that has not risen is from some earlier time.
        peaks = enumerate(zip(self._peaks_before, self._source.peaks(), strict=True))
        risen = {device: now if now > before else 0 for device, (before, now) in peaks if device in in_use}
        record = self._source.describe(reading, risen)
        record.failed_bytes = failure.size if failure else None
        return record


class _Capture:
    """Follows the allocator and the scopes during one capture."""

    def __init__(self, follower: allocator.Follower, stack: ScopeStack) -> None:
        self.follower = follower
        self.frames = frames = [(time.time_ns(), stack.current())]
        now = time.time_ns
        self._stop_listening = stack.listen(lambda frame: frames.append((now(), frame)))

    def close(self) -> None:
        self._stop_listening()
        self.follower.close()

    def scopes(self) -> list[ScopeChange]:
        """List the changes of scope. Call this after the capture, when a backward pass's frames are in their final
        places."""

        @functools.cache
        def place(frame: Frame | None) -> tuple[tuple[str, ...], bool]:
            if frame is None:
                return (), False
            path, is_backward = place(frame.parent)
            return path + frame.names, is_backward or fields.PHASE in frame.fields

        changes = []
        for time_ns, frame in self.frames:
            path, is_backward = place(frame)
            known = {} if frame is None else frame.fields
            phase = is_backward if is_backward or fields.OP in known else None
            source = known.get(fields.SOURCE)
            changes.append(ScopeChange(time_ns, path, phase, source if isinstance(source, str) else None))
        return changes


class _OpenCapture(NamedTuple):
    started: float
    capture: _Capture | None
    """None for one that is not recorded."""
    close: Callable[[], object]


class _CaptureWatch:
    """Records the allocations of each capture, for as long as that takes little time.

    A replay allocates nothing, so only its capture shows how much of the pool a graph uses, and for what."""

    def __init__(self, graphs: GraphHooks, stack: ScopeStack, note: Callable[[str, CaptureRecord], None]) -> None:
        self._graphs, self._stack, self._note = graphs, stack, note
        self._open: weakref.WeakKeyDictionary[Any, _OpenCapture] = weakref.WeakKeyDictionary()
        self._seconds_left = _SECONDS_FOR_CAPTURES

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._beginning)
        wrap_capture_ends(patches, self._ending)

    def _beginning(self, begin: Function) -> Function:
        def capture_begin(graph: Any, *args: object, **kwargs: object) -> None:
            begin(graph, *args, **kwargs)
            with warn_on_failure("Recording a graph's memory"):
                started, follower = time.monotonic(), allocator.history.follow() if self._seconds_left > 0 else None
                capture = None if follower is None else _Capture(follower, self._stack)
                # The capture may never be ended.
                close = weakref.finalize(graph, capture.close) if capture else lambda: None
                self._open[graph] = _OpenCapture(started, capture, close)
                self._seconds_left -= time.monotonic() - started if capture else 0

        return capture_begin

    def _ending(self, end: Function) -> Function:
        def capture_end(graph: Any, *args: object, **kwargs: object) -> None:
            started, capture, close = self._open.pop(graph, None) or (time.monotonic(), None, lambda: None)
            try:
                end(graph, *args, **kwargs)
                ended = time.monotonic()
                self._seconds_left += _SHARE_OF_CAPTURES * (ended - started)
                if capture is not None:
                    with warn_on_failure("Recording a graph's memory"):
                        self._read(graph, capture)
                    self._seconds_left -= time.monotonic() - ended
            finally:
                close()

        return capture_end

    def _read(self, graph: Any, capture: _Capture) -> None:
        captured, pool = self._graphs.labels_of(graph), _pool_of(graph)
        if captured is not None and captured.graph.marker and pool is not None:
            self._note(captured.graph.marker, CaptureRecord(capture.follower.read(pool), capture.scopes()))


def _observe_failures(on_failure: Callable[[int, int], None], patches: Patches) -> None:
    """Call `on_failure` just before PyTorch raises that it is out of memory. The program's own observers still run."""
    if (attach := _OBSERVE_FAILURES.get()) is None:
        return

    def observe(device: int, failed_bytes: int, *totals: int) -> None:
        # An error from here would take the place of the program's.
        with warn_on_failure("Finding out who holds the memory"):
            on_failure(device, failed_bytes)

    # An observer can be neither removed nor replaced, but what its class does when it is called can.
    observer_class = type("Observer", (), {})

    def call_instead(function: Function) -> None:
        setattr(observer_class, "__call__", staticmethod(function))  # noqa: B010

    call_instead(observe)
    patches.callback(call_instead, lambda *arguments: None)
    patches.callback(when_imported(private.COMPILER, lambda: call_instead(private.untraced(observe))))
    attach(observer_class())
