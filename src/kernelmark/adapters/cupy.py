"""Hooks on CuPy: its streams' captures, its graphs' launches and its first allocation."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from kernelmark.adapters import host, loop_jumps, streams
from kernelmark.adapters.adapter import Adapter, CallListener, Hooks
from kernelmark.adapters.options import LabelOptions
from kernelmark.adapters.patches import Function, Patches, SharedPatches
from kernelmark.adapters.profilers import Profilers
from kernelmark.capture.watcher import Captures
from kernelmark.cuda import driver
from kernelmark.model.errors import warn_on_failure


class _LabelledGraph:
    """Stands in for `cupy.cuda.Graph`, a C type whose `launch` cannot be hooked."""

    def __init__(self, graph: Any, watch: streams.Watch, profilers: Profilers) -> None:
        self._profilers = profilers
        self._graph = graph
        self._watch = watch

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Claim the real graph's class, so that the program's `isinstance` checks still pass."""
        return type(self._graph)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._graph, name)

    def launch(self, stream: object = None) -> object:
        if not self._profilers.observers and not host.torch_is_profiling():
            return self._graph.launch(stream)
        with self._watch.replaying():
            return self._graph.launch(stream)


class CupyAdapter(Adapter):
    """Labels the graphs that CuPy's streams capture, and follows the program's loops by their jumps."""

    framework = "cupy"
    has_no_steps_to_report = not loop_jumps.CAN_REPORT_JUMPS

    def __init__(self, captures: Captures, profilers: Profilers) -> None:
        self._captures = captures
        self._profilers = profilers
        self._watches: dict[int, tuple[streams.Watch, Callable[[], None]]] = {}
        """By stream, its capture and what releases the hooks, which must outlive `km.disable()` to see the end."""
        self.hooks = SharedPatches(self._install)

    def watch_captures(self, options: LabelOptions) -> Hooks:
        patches = Patches()
        patches.callback(self.hooks.hold())
        return patches

    def report_calls(self, listener: CallListener, on_first_use: Callable[[], None]) -> Hooks:
        """Report the turns of the program's loops, and the first use of the GPU.

        To see that first use, this stands in for CuPy's allocator until the first allocation."""
        patches = loop_jumps.report_jumps(listener, on_first_use)
        cuda = sys.modules["cupy"].cuda
        allocate = cuda.get_allocator()

        def restore_allocator() -> None:
            if cuda.get_allocator() is allocate_first:
                cuda.set_allocator(allocate)

        def allocate_first(size: int) -> object:
            restore_allocator()
            memory = allocate(size)
            on_first_use()
            return memory

        cuda.set_allocator(allocate_first)
        patches.callback(restore_allocator)
        return patches

    def _beginning(self, begin: Function) -> Function:
        """Wrap `Stream.begin_capture`, so that it starts to watch the capture."""

        def begin_capture(stream: Any, *args: object, **kwargs: object) -> None:
            begin(stream, *args, **kwargs)
            watch = streams.Watch(self._captures, self._profilers, stream, None)
            self._watches[stream.ptr] = watch, self.hooks.hold()
            streams.begin(watch)

        return begin_capture

    def _ending(self, end: Function) -> Function:
        """Wrap `Stream.end_capture`, so that it reads the graph's nodes first and returns a graph with labels."""

        def end_capture(stream: Any) -> object:
            if stream.ptr not in self._watches:
                return end(stream)
            watch, release = self._watches.pop(stream.ptr)
            release()
            draft = streams.finish(watch)
            graph = end(stream)
            if captured := streams.register(watch, draft):
                with warn_on_failure("Labelling a capture"):
                    captured.add_executable(driver.load().exec_id(graph.graphExec))
            return _LabelledGraph(graph, watch, self._profilers)

        return end_capture

    def _install(self, patches: Patches) -> None:
        cuda = sys.modules["cupy"].cuda
        for stream_class in cuda.Stream, cuda.ExternalStream:
            patches.wrap(stream_class, "begin_capture", self._beginning)
            patches.wrap(stream_class, "end_capture", self._ending)
