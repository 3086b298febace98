"""The hooks on `torch.cuda.CUDAGraph` that give its graphs probes.

`replay()` sets up the random generators before it launches, and nothing else can do that. So a launch with probes is an
ordinary `replay()`, during which the graph object holds our executable in place of its own.
"""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch

from kernelmark.adapters.patches import Function, Patches, hidden_from_warnings
from kernelmark.adapters.quick_replays import quick_replays
from kernelmark.adapters.torch import private
from kernelmark.adapters.torch.graphs import CudaGraph, GraphHooks, key_of, wrap_capture_ends
from kernelmark.cuda import driver as cuda
from kernelmark.probes import copies
from kernelmark.probes.copies import GraphCopy
from kernelmark.probes.graphs import Launcher, ProbedGraph, ProbedGraphs

_LEADING_MEMBERS = 8
"""at::cuda::CUDAGraph begins with its graph and its executable, and is longer than this many pointers."""
_UPLOADERS = {("sglang", "_upload_cuda_graph")}
"""The packages and functions that take an executable only to upload it. The driver cannot say if one has changed."""
_launch = hidden_from_warnings(ProbedGraph.launch)


def executable_member(graph: CudaGraph, executable: int) -> Any:
    """Find the C++ object's own variable for its executable, or return None if that is not where it is expected."""
    if not isinstance(graph, getattr(torch._C, "_CUDAGraph", ())):
        return None
    # A pybind11 instance points to its C++ object just after Python's header.
    address = ctypes.c_void_p.from_address(id(graph) + object.__basicsize__).value
    members = [ctypes.c_uint64.from_address(address + 8 * at) for at in range(_LEADING_MEMBERS)] if address else []
    matches = [member for member in members if member.value == executable]
    return matches[0] if len(matches) == 1 else None


def _stream_getter() -> Callable[[], int]:
    """Return what gives the current stream of the device that is current now. `replay()` launches on that stream."""
    device, raw_stream = torch.cuda.current_device(), private.RAW_STREAM.get()
    return partial(raw_stream, device) if raw_stream else lambda: int(torch.cuda.current_stream(device).cuda_stream)


def _has_capture_end_hooks(graph: CudaGraph) -> bool:
    """Whether newer releases ran hooks on the graph after we copied it, and before they made its executable."""
    of_all_graphs = getattr(torch.cuda.graphs, "_global_capture_end_hooks", None)
    return bool(of_all_graphs or getattr(graph, "_capture_end_hooks", None))


def _only_uploads(caller: FrameType) -> bool:
    return (str(caller.f_globals.get("__name__")).partition(".")[0], caller.f_code.co_name) in _UPLOADERS


class ProbeHooks:
    """Copies each graph as its capture ends, and swaps the executable with probes in for the launches that are due."""

    def __init__(self, hooks: GraphHooks, graphs: ProbedGraphs, paused: Callable[[], bool]) -> None:
        """`paused` says whether something is running that must not see probes."""
        self._hooks, self._graphs, self._paused = hooks, graphs, paused
        self._active = True
        self._being_ended: set[int] = set()
        """The keys of the graphs that are inside a method that ends their capture."""

    def install(self, patches: Patches) -> None:
        # These go on top, so that a graph has its labels by the time it gets its probes.
        patches.callback(self._hooks.capture_hooks.hold())
        patches.callback(setattr, self, "_active", False)
        wrap_capture_ends(patches, self._ending)
        self._hooks.probed, self._hooks.replay_due = self._graphs.live, self._replay_due
        self._hooks.probed_launches = self._graphs.launches
        quick_replays.install(patches, torch.cuda.CUDAGraph, self._hooks.replay_hook())
        patches.wrap(torch.cuda.CUDAGraph, "reset", self._resetting)
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._beginning)
        if hasattr(torch.cuda.CUDAGraph, "raw_cuda_graph_exec"):
            patches.wrap(torch.cuda.CUDAGraph, "raw_cuda_graph_exec", self._exposing)

    def _ending(self, end: Function) -> Function:
        """Wrap a method that ends a capture. Where `capture_end` calls `capture_end_pre`, only the outer one counts.

        A program that calls the first half itself has the graph in hand afterwards, as one does that keeps it."""

        def capture_end(graph: CudaGraph, *args: object, **kwargs: object) -> None:
            if not self._active or not self._graphs.kinds or key_of(graph) in self._being_ended:
                end(graph, *args, **kwargs)
                return
            copy = None
            # PyTorch destroys the graph as soon as it has an executable.
            with self._graphs.guarding():
                if capture := cuda.StreamReader(cuda.load()).capture_of(private.current_stream_getter()()):
                    copy = copies.copy_graph(cuda.load(), capture[1])
            try:
                self._being_ended.add(key_of(graph))
                end(graph, *args, **kwargs)
                with self._graphs.guarding():
                    self._add(graph, copy)
            finally:
                self._being_ended.discard(key_of(graph))
                if copy is not None:
                    copy.destroy(cuda.load())

        return capture_end

    def _add(self, graph: CudaGraph, copy: GraphCopy | None) -> None:
        """Hand a graph that has labels to the kinds of probe, with the reason if it can have none."""
        if (captured := self._hooks.labels_of(graph)) is None or not self._graphs.kinds:
            return
        executable = captured.executable and captured.executable()
        member, why_not = executable_member(graph, executable) if executable else None, None
        if captured.kept_graph and captured.kept_graph():
            why_not = "the program keeps the graph and may edit it"
        elif _has_capture_end_hooks(graph):
            why_not = "a hook at the end of its capture may have edited it"
        elif member is None:
            why_not = "this release of PyTorch does not show its executable"
        weakref.finalize(graph, self._forget, key_of(graph), id(graph)).atexit = False
        self._graphs.add(key_of(graph), captured, copy, Launcher(_stream_getter(), member, why_not))
        if (probed := self._graphs.live.get(key_of(graph))) is not None:
            quick_replays.count(id(graph), probed.launches, probed.due)

    @hidden_from_warnings
    def _replay_due(self, replay: Function, probed: ProbedGraph, graph: CudaGraph) -> object:
        """Make one launch that some kind of probe has asked to hear of."""
        return _launch(probed, replay, graph, self._paused())

    def _forget(self, key: int, address: int) -> None:
        quick_replays.forget(address)
        self._graphs.remove(key)

    def _resetting(self, reset: Function) -> Function:
        def reset_without_probes(graph: CudaGraph, *args: object, **kwargs: object) -> object:
            self._forget(key_of(graph), id(graph))
            return reset(graph, *args, **kwargs)

        return reset_without_probes

    def _beginning(self, begin: Function) -> Function:
        def capture_begin(graph: CudaGraph, *args: object, **kwargs: object) -> None:
            self._forget(key_of(graph), id(graph))
            self._graphs.captures += 1
            begin(graph, *args, **kwargs)

        return capture_begin

    def _exposing(self, get_executable: Function) -> Function:
        """Wrap `raw_cuda_graph_exec`. A program that takes the executable may update it, and ours would then be
        stale."""

        def raw_cuda_graph_exec(graph: CudaGraph) -> object:
            if (probed := self._graphs.live.get(key_of(graph))) is not None and not _only_uploads(sys._getframe(1)):
                probed.lose_probes("the program took its executable and may change it")
            return get_executable(graph)

        return raw_cuda_graph_exec
