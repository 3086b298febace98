"""Hooks on `torch.cuda.CUDAGraph`. Whoever captures or replays a graph, torch.compile included, passes through it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from kernelmark.adapters.options import Options
from kernelmark.adapters.patches import Function, Patches, SharedPatches
from kernelmark.adapters.replays import replaying
from kernelmark.adapters.torch import inductor_codegen
from kernelmark.adapters.torch.capture import TorchCapture
from kernelmark.capture import launches, watcher
from kernelmark.capture.registry import Captured
from kernelmark.cuda import driver
from kernelmark.model.errors import warn_on_failure

CudaGraph = Any


class Request(NamedTuple):
    options: Options
    name: str | None = None


_everywhere: list[Request] = []
"""The last one applies to each capture that has no request of its own."""

_requested: ContextVar[Request | None] = ContextVar("kernelmark.request", default=None)
_capturing: weakref.WeakKeyDictionary[CudaGraph, TorchCapture] = weakref.WeakKeyDictionary()
_labelled: weakref.WeakKeyDictionary[CudaGraph, Captured] = weakref.WeakKeyDictionary()
_not_instantiated: set[int] = set()
"""The ids of kept graphs whose first replay will instantiate them."""


@contextlib.contextmanager
def capture(graph: CudaGraph, args: tuple[Any, ...], kwargs: dict[str, Any], request: Request) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        held.callback(capture_hooks.hold())
        held.callback(_requested.reset, _requested.set(request))
        with torch.cuda.graph(graph, *args, **kwargs):
            yield


def watch_all(options: Options) -> contextlib.ExitStack:
    """Until the result is closed. Not a generator, which would undo the hooks while the interpreter shuts down."""
    with contextlib.ExitStack() as held:
        held.callback(capture_hooks.hold())
        if options.modules or options.ops:
            held.callback(inductor_codegen.hooks.hold())
        _everywhere.append(request := Request(options))
        held.callback(_everywhere.remove, request)
        return held.pop_all()


def _beginning(begin: Function) -> Function:
    def capture_begin(graph: CudaGraph, *args: object, **kwargs: object) -> None:
        begin(graph, *args, **kwargs)
        if request := _requested.get() or (_everywhere[-1] if _everywhere else None):
            with warn_on_failure("Watching a capture"):
                _capturing[graph] = TorchCapture(request.options, request.name)
        if graph in _capturing:
            # The hook on the end must outlive `km.disable()`, and go even if the capture is never ended.
            _capturing[graph].on_close(capture_hooks.hold())
            _capturing[graph].on_close(weakref.finalize(graph, _capturing[graph].abandon).detach)

    return capture_begin


def _ending(end: Function) -> Function:
    def capture_end(graph: CudaGraph, *args: object, **kwargs: object) -> None:
        capture, draft = _capturing.pop(graph, None), None
        if capture is not None:
            with warn_on_failure("Labelling a capture"):
                draft = capture.finish()
        end(graph, *args, **kwargs)
        if capture is not None:
            _labelled.pop(graph, None)
        if draft is not None:
            with warn_on_failure("Labelling a capture"):
                weakref.finalize(graph, replay_hooks.hold()).atexit = False
                _adopt(graph, draft.register())

    return capture_end


def _handle_getter(graph: CudaGraph, captured: Captured, method: str) -> Callable[[], int | None]:
    reference = weakref.ref(graph)

    def handle() -> int | None:
        alive = reference()
        if alive is None or _labelled.get(alive) is not captured:
            return None
        try:
            return int(getattr(alive, method)())
        except (AttributeError, RuntimeError):
            return None

    return handle


def _adopt(graph: CudaGraph, captured: Captured) -> None:
    _labelled[graph] = captured
    captured.executable = _handle_getter(graph, captured, "raw_cuda_graph_exec")
    captured.kept_graph = _handle_getter(graph, captured, "raw_cuda_graph")
    if executable := captured.executable():
        captured.add_executable(driver.load().exec_id(executable))
    elif captured.kept_graph():
        _not_instantiated.add(id(graph))
        weakref.finalize(graph, _not_instantiated.discard, id(graph)).atexit = False


def _instantiated(graph: CudaGraph) -> None:
    _not_instantiated.discard(id(graph))
    if (captured := _labelled.get(graph)) is not None:
        with warn_on_failure("Labelling a graph that was instantiated again"):
            kept = captured.kept_graph and captured.kept_graph()
            _adopt(graph, watcher.after_edits(captured, kept) if kept else captured)


def _instantiating(instantiate: Function) -> Function:
    def instantiate_labelled(graph: CudaGraph, *args: object, **kwargs: object) -> None:
        instantiate(graph, *args, **kwargs)
        _instantiated(graph)

    return instantiate_labelled


def _replaying(replay: Function) -> Function:
    profiler, observers = torch.autograd.profiler, launches.observers

    def replay_labelled(graph: CudaGraph) -> object:
        if _not_instantiated and id(graph) in _not_instantiated:
            graph.instantiate()
        if not observers and not getattr(profiler, "_is_profiler_enabled", False):
            return replay(graph)
        with replaying(_labelled.get(graph)):
            return replay(graph)

    return replay_labelled


def _forgetting(method: Function) -> Function:
    """The object may go on to hold another graph, which nobody watches."""

    def forget_labels(graph: CudaGraph, *args: object, **kwargs: object) -> object:
        result = method(graph, *args, **kwargs)
        _labelled.pop(graph, None)
        _not_instantiated.discard(id(graph))
        return result

    return forget_labels


def _install_capture_hooks(patches: Patches) -> None:
    # Underneath, so that the two sets of hooks on `capture_begin` come off in the reverse order.
    patches.callback(replay_hooks.hold())
    patches.wrap(torch.cuda.CUDAGraph, "capture_begin", _beginning)
    patches.wrap(torch.cuda.CUDAGraph, "capture_end", _ending)


def _install_replay_hooks(patches: Patches) -> None:
    patches.wrap(torch.cuda.CUDAGraph, "replay", _replaying)
    patches.wrap(torch.cuda.CUDAGraph, "reset", _forgetting)
    patches.wrap(torch.cuda.CUDAGraph, "capture_begin", _forgetting)
    if hasattr(torch.cuda.CUDAGraph, "instantiate"):
        patches.wrap(torch.cuda.CUDAGraph, "instantiate", _instantiating)


capture_hooks = SharedPatches(_install_capture_hooks)
replay_hooks = SharedPatches(_install_replay_hooks)
"""Held for as long as a labelled graph lives, and by a profile."""
