"""What the checks for NaNs and for freed memory need to know from PyTorch."""

from __future__ import annotations

import contextlib
import threading
import weakref
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.patches import Function, Patches
from kernelmark.adapters.torch import allocator, private
from kernelmark.adapters.torch.allocator_events import AllocatorEvents
from kernelmark.adapters.torch.graphs import CudaGraph, wrap_capture_ends
from kernelmark.adapters.torch.ops import OpLabels
from kernelmark.adapters.torch.tensor_log import Row, TensorLog
from kernelmark.checking.accesses import Accesses
from kernelmark.cuda import arguments
from kernelmark.cuda import driver as cuda
from kernelmark.model.errors import warn_on_failure, warn_once
from kernelmark.probes.kinds import CapturedGraph

_DOING = "Following a capture's tensors"
_RECORD_COMPILED = private.Api("torch._inductor.cudagraph_trees", "CUDAGraphNode._record", None)


@dataclass
class _Capture:
    """What has been logged of one capture. `Accesses` explains the first three fields."""

    older_blocks: np.ndarray
    earlier_frees: int
    guarded_addresses: list[int]
    stop: weakref.finalize[..., CudaGraph]
    """Ends its part of the log and returns the rows. It also runs if the program drops the graph unfinished."""
    rows: list[Row] = field(default_factory=list)

    def end(self) -> None:
        self.rows += self.stop() or ()


class _ThisThread(threading.local):
    capture: _Capture | None = None
    """The newest one."""
    accesses: Accesses | None = None
    compiled_inputs: tuple[int, ...] = ()


class TorchValues:
    """The `Framework` of `kernelmark.checking.accesses`. Make it as soon as torch is imported."""

    def __init__(self, ops: OpLabels) -> None:
        self._ops, self._events, self._thread = ops, AllocatorEvents(), _ThisThread()
        self.free_count, self.freed_since = self._events.free_count, self._events.freed_since
        self.scales_losses = False
        self._graph_pools: set[tuple[int, ...]] = set()
        self._pool_segments: list[range] = []

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._beginning)
        wrap_capture_ends(patches, self._ending)
        patches.wrap(torch.amp.GradScaler, "__init__", self._noting_scaler)
        patches.callback(when_imported(_RECORD_COMPILED.module, lambda: _RECORD_COMPILED.wrap(patches, self._guarding)))

    @cached_property
    def _log(self) -> TensorLog | None:
        """The log of tensors, which is made at the first capture. None, after a warning, where they cannot be
        followed."""
        if not _has_gpu():
            return None
        if not allocator.keeps_history() or not self._events.is_following:
            why = "the program does not use PyTorch's caching allocator, or that does not report its blocks"
        elif not cuda.load().has(arguments.LISTS_PARAMETERS):
            why = "a driver before 12.4 does not list a kernel's parameters"
        elif (callbacks := self._ops.load()) is None:
            why = "PyTorch's ops cannot be seen"
        else:
            return TensorLog(callbacks)
        warn_once(f"no graph is checked for NaNs or freed memory, because {why}.")
        return None

    def _beginning(self, begin: Function) -> Function:
        def capture_begin(graph: CudaGraph, *args: object, **kwargs: object) -> None:
            self._thread.capture = self._thread.accesses = None
            begin(graph, *args, **kwargs)
            with warn_on_failure(_DOING):
                self._begin(graph)

        return capture_begin

    def _begin(self, graph: CudaGraph) -> None:
        capture = cuda.StreamReader(cuda.load()).capture_of(private.current_stream_getter()())
        if capture is not None and (log := self._log) is not None:
            # In this order, no block can be freed unseen.
            earlier_frees, blocks = self.free_count[0], self._events.watch_live_blocks()
            self._pool_segments = []
            log.begin(capture[0])
            stop = weakref.finalize(graph, log.end, capture[0])
            stop.atexit = False
            self._thread.capture = _Capture(blocks, earlier_frees, list(self._thread.compiled_inputs), stop)

    def _ending(self, end: Function) -> Function:
        def capture_end(graph: CudaGraph, *args: object, **kwargs: object) -> None:
            if (capture := self._thread.capture) is not None:
                with warn_on_failure(_DOING):
                    capture.end()
            end(graph, *args, **kwargs)
            if capture is not None:
                # Between the two halves of an end, a graph may not tell its pool yet.
                with warn_on_failure(_DOING), contextlib.suppress(RuntimeError):
                    self._graph_pools.add(tuple(graph.pool()))

        return capture_end

    def accesses_of(self, graph: CapturedGraph) -> Accesses | None:
        thread = self._thread
        if (capture := thread.capture) is not None and not graph.nodes:
            name, why = graph.captured.graph.name, graph.why_not
            warn_once(f"--check looks for no NaNs or freed memory in {name}, because {why}.", key=f"no values: {why}")
        elif capture is not None and self._log is not None:
            launches, allocations = self._log.read(capture.rows, graph.captured.handles)
            older = capture.older_blocks, capture.earlier_frees, capture.guarded_addresses
            thread.capture, thread.accesses = None, Accesses(graph, launches, allocations, *older)
        return thread.accesses if thread.accesses and thread.accesses.graph is graph else None

    def _guarding(self, record: Function) -> Function:
        """Wrap a capture of `reduce-overhead`, to note the addresses of its inputs.

        It replays a graph only if its inputs are where they were, even if they are other tensors, so they may be
        freed."""

        def record_with_inputs(*args: Any, **kwargs: Any) -> object:
            with warn_on_failure(_DOING), torch._C.DisableTorchFunction():
                _node, _model, inputs, *_ = *args, *kwargs.values()
                self._thread.compiled_inputs = tuple(
                    value.data_ptr() for value in inputs if isinstance(value, torch.Tensor)
                )
            try:
                return record(*args, **kwargs)
            finally:
                self._thread.compiled_inputs = ()

        return record_with_inputs

    def _noting_scaler(self, initialise: Function) -> Function:
        def initialise_and_note(scaler: Any, *args: object, **kwargs: object) -> None:
            initialise(scaler, *args, **kwargs)
            self.scales_losses |= bool(getattr(scaler, "_enabled", True))

        return initialise_and_note

    def is_in_graph_pool(self, address: int) -> bool:
        """Whether an address lies in the private pool of some graph.

        `reduce-overhead` also allocates there outside captures. A snapshot is slow, so only a miss takes one."""
        if not any(address in segment for segment in self._pool_segments):
            self._pool_segments = [
                range(segment["address"], segment["address"] + segment["total_size"])
                for segment in torch.cuda.memory_snapshot()
                if tuple(segment["segment_pool_id"]) in self._graph_pools
            ]
        return any(address in segment for segment in self._pool_segments)


def _has_gpu() -> bool:
    return hasattr(torch._C, "_cuda_getDeviceCount") and bool(torch._C._cuda_getDeviceCount())
