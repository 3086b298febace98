"""Hooks on `torch.cuda.CUDAGraph`. Whoever captures or replays a graph, torch.compile included, passes through it."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from kernelmark.adapters.options import LabelOptions
from kernelmark.adapters.patches import Function, Patches, SharedPatches
from kernelmark.adapters.profilers import Profilers
from kernelmark.adapters.quick_replays import ReplayHook
from kernelmark.adapters.torch.capture import TorchCapture
from kernelmark.capture.registry import Captured
from kernelmark.capture.watcher import Captures, after_edits
from kernelmark.cuda import driver
from kernelmark.model.errors import warn_on_failure

if TYPE_CHECKING:
    from kernelmark.probes.graphs import ProbedGraph

CudaGraph = Any
key_of = hash
"""Tells live graphs apart. `id` would run every audit hook, such as filelock's, at each launch."""
_IS_PROFILING = "_is_profiler_enabled"


def wrap_capture_ends(patches: Patches, make_wrapper: Callable[[Function], Function]) -> None:
    """Wrap each method of `CUDAGraph` that ends a capture for the driver.

    Newer releases let a program end one in two halves (https://github.com/pytorch/pytorch/pull/187746)."""
    patches.wrap(torch.cuda.CUDAGraph, "capture_end", make_wrapper)
    if hasattr(torch.cuda.CUDAGraph, "capture_end_pre"):
        patches.wrap(torch.cuda.CUDAGraph, "capture_end_pre", make_wrapper)


class GraphHooks:
    """Labels each `CUDAGraph` as it is captured, and reports its replays to the profilers and the probes."""

    def __init__(
        self,
        captures: Captures,
        profilers: Profilers,
        enabled: Callable[[], LabelOptions | None],
        watch: Callable[[LabelOptions, str | None], TorchCapture],
    ) -> None:
        """`enabled` gives the options of `km.enable`, if it is in force, and `watch` starts to label one capture."""
        self._registry = captures.registry
        self._profilers = profilers
        self._enabled = enabled
        self._watch = watch
        self._requested: ContextVar[tuple[LabelOptions, str | None] | None] = ContextVar(
            "kernelmark.graph", default=None
        )
        self._capturing: weakref.WeakKeyDictionary[CudaGraph, TorchCapture] = weakref.WeakKeyDictionary()
        self._labelled: weakref.WeakKeyDictionary[CudaGraph, Captured] = weakref.WeakKeyDictionary()
        self._not_instantiated: set[int] = set()
        """The keys of kept graphs whose first replay will instantiate them."""
        self.probed: dict[int, ProbedGraph] = {}
        """By key, the graphs that have probes. A second hook on `replay` would double the cost of each launch."""
        self.probed_launches = memoryview(bytearray(8)).cast("q")
        """It holds the number of all their launches."""
        self._replays: tuple[Function, Function] | None = None
        self.replay_due: Function = lambda replay, probed, graph: replay(graph)
        self.capture_hooks = SharedPatches(self._install_capture_hooks)
        self.replay_hooks = SharedPatches(self._install_replay_hooks)
        """Held for as long as a labelled graph lives, and by a profile."""

    @contextlib.contextmanager
    def capture(
        self, graph: CudaGraph, args: tuple[Any, ...], kwargs: dict[str, Any], options: LabelOptions, name: str | None
    ) -> Iterator[None]:
        """Do what `torch.cuda.graph` does, and label that capture with these options and this name."""
        with contextlib.ExitStack() as held:
            held.callback(self.capture_hooks.hold())
            held.callback(self._requested.reset, self._requested.set((options, name)))
            with torch.cuda.graph(graph, *args, **kwargs):
                yield

    def labels_of(self, graph: CudaGraph) -> Captured | None:
        return self._labelled.get(graph)

    def labelled(self) -> list[tuple[CudaGraph, Captured]]:
        """List the graphs that are alive and have labels."""
        return list(self._labelled.items())

    def forget_labels(self) -> None:
        self._labelled.clear()

    def _beginning(self, begin: Function) -> Function:
        def capture_begin(graph: CudaGraph, *args: object, **kwargs: object) -> None:
            begin(graph, *args, **kwargs)
            options, name = self._requested.get() or (self._enabled(), None)
            if options is not None:
                with warn_on_failure("Watching a capture"):
                    self._capturing[graph] = self._watch(options, name)
            if graph in self._capturing:
                # The hook on the end must outlive `km.disable()`, and go even if the capture is never ended.
                self._capturing[graph].on_close(self.capture_hooks.hold())
                self._capturing[graph].on_close(weakref.finalize(graph, self._capturing[graph].abandon).detach)

        return capture_begin

    def _ending(self, end: Function) -> Function:
        def capture_end(graph: CudaGraph, *args: object, **kwargs: object) -> None:
            capture, draft = self._capturing.pop(graph, None), None
            if capture is not None:
                with warn_on_failure("Labelling a capture"):
                    draft = capture.finish()
            end(graph, *args, **kwargs)
            if capture is not None:
                self._labelled.pop(graph, None)
            if draft is not None:
                with warn_on_failure("Labelling a capture"):
                    weakref.finalize(graph, self.replay_hooks.hold()).atexit = False
                    self._adopt(graph, captured := self._registry.add(draft))
                    self._await_instantiation(graph, captured)

        return capture_end

    def _handle_getter(self, graph: CudaGraph, captured: Captured, method: str) -> Callable[[], int | None]:
        """Return a function that asks the graph for a handle, or gives None once it is gone or holds another
        capture."""
        reference = weakref.ref(graph)

        def handle() -> int | None:
            alive = reference()
            if alive is None or self._labelled.get(alive) is not captured:
                return None
            try:
                # Past the hook that notes when the program takes the handle.
                return int(inspect.unwrap(getattr(type(alive), method))(alive))
            except (AttributeError, RuntimeError):
                return None

        return handle

    def _adopt(self, graph: CudaGraph, captured: Captured) -> None:
        """Tie a graph object to its labels, and note the id of its executable if it has one."""
        self._labelled[graph] = captured
        captured.executable = self._handle_getter(graph, captured, "raw_cuda_graph_exec")
        captured.kept_graph = self._handle_getter(graph, captured, "raw_cuda_graph")
        if executable := captured.executable():
            captured.add_executable(driver.load().exec_id(executable))
            self._registry.announce_executable(captured)

    def _await_instantiation(self, graph: CudaGraph, captured: Captured) -> None:
        """Note a graph that was captured with `keep_graph=True`, and so has no executable yet.

        Call this only at the end of a capture. PyTorch 2.8 never shows an executable, so later on a graph that has one
        would look the same.
        """
        has_executable = captured.executable and captured.executable()
        if not has_executable and captured.kept_graph and captured.kept_graph():
            self._not_instantiated.add(key_of(graph))
            weakref.finalize(graph, self._not_instantiated.discard, key_of(graph)).atexit = False

    def _instantiated(self, graph: CudaGraph) -> None:
        """Bring a kept graph's labels up to date, since the program may have edited it before this instantiation."""
        self._not_instantiated.discard(key_of(graph))
        if (captured := self._labelled.get(graph)) is not None:
            with warn_on_failure("Labelling a graph that was instantiated again"):
                kept = captured.kept_graph and captured.kept_graph()
                self._adopt(graph, after_edits(self._registry, captured, kept) if kept else captured)

    def _instantiating(self, instantiate: Function) -> Function:
        def instantiate_labelled(graph: CudaGraph, *args: object, **kwargs: object) -> None:
            instantiate(graph, *args, **kwargs)
            self._instantiated(graph)

        return instantiate_labelled

    def _replaying(self, replay: Function) -> Function:
        """Wrap `replay`. This runs at every launch, so it does next to nothing while nobody listens."""
        profiler, observers = torch.autograd.profiler, self._profilers.observers

        def replay_labelled(graph: CudaGraph) -> object:
            if self._not_instantiated and key_of(graph) in self._not_instantiated:
                self._before_first_replay(graph)
            launch = replay
            if self.probed and (probed := self.probed.get(key_of(graph))) is not None:
                self.probed_launches[0] += 1
                launches = probed.launches[0] = probed.launches[0] + 1
                if launches >= probed.due[0]:
                    launch = partial(self.replay_due, replay, probed)
            if not observers and not getattr(profiler, _IS_PROFILING, False):
                return launch(graph)
            return self._profilers.replay(self._labelled.get(graph), launch, graph)

        return replay_labelled

    def replay_hook(self) -> ReplayHook:
        """Describe the hook on `replay`, which must be in place."""
        assert self._replays is not None
        flags, observers = vars(torch.autograd.profiler), self._profilers.observers
        return ReplayHook(*self._replays, observers, flags, _IS_PROFILING, self.probed_launches)

    def _before_first_replay(self, graph: CudaGraph) -> None:
        """Instantiate a kept graph now, which its first replay would otherwise do out of our sight."""
        captured = self._labelled.get(graph)
        if captured is None or (captured.executable and captured.executable()):
            self._instantiated(graph)
        else:
            graph.instantiate()

    def _forgetting(self, method: Function) -> Function:
        """Wrap a method that empties the graph object, so that its labels go too. It may go on to hold an unwatched
        graph."""

        def forget_labels(graph: CudaGraph, *args: object, **kwargs: object) -> object:
            result = method(graph, *args, **kwargs)
            if (unfinished := self._capturing.pop(graph, None)) is not None:
                unfinished.abandon()
            self._labelled.pop(graph, None)
            self._not_instantiated.discard(key_of(graph))
            return result

        return forget_labels

    def _install_capture_hooks(self, patches: Patches) -> None:
        # Underneath, so that the two sets of hooks on `capture_begin` come off in the reverse order.
        patches.callback(self.replay_hooks.hold())
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._beginning)
        wrap_capture_ends(patches, self._ending)

    def _install_replay_hooks(self, patches: Patches) -> None:
        plain = torch.cuda.CUDAGraph.replay
        patches.wrap(torch.cuda.CUDAGraph, "replay", self._replaying)
        self._replays = plain, torch.cuda.CUDAGraph.replay
        patches.wrap(torch.cuda.CUDAGraph, "reset", self._forgetting)
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._forgetting)
        if hasattr(torch.cuda.CUDAGraph, "instantiate"):
            patches.wrap(torch.cuda.CUDAGraph, "instantiate", self._instantiating)
