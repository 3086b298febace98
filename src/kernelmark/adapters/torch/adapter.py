"""All the hooks on PyTorch, and the state that they share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial

from kernelmark.adapters.adapter import Adapter, CallListener, Hooks
from kernelmark.adapters.options import LabelOptions
from kernelmark.adapters.patches import Patches, SharedPatches
from kernelmark.adapters.profilers import Profilers
from kernelmark.adapters.torch import cuda, inductor_codegen, loader, private, steps, vllm_compiler
from kernelmark.adapters.torch.capture import LabelHooks, TorchCapture
from kernelmark.adapters.torch.compiler_events import CompilerEvents
from kernelmark.adapters.torch.eager import EagerLabels
from kernelmark.adapters.torch.graphs import GraphHooks
from kernelmark.adapters.torch.memory import TorchMemory
from kernelmark.adapters.torch.profiler import ProfilerHooks
from kernelmark.capture.watcher import Captures
from kernelmark.model.compiling import CompilerSaid
from kernelmark.model.facts import PYTORCH


class TorchAdapter(Adapter):
    """The `Adapter` for PyTorch."""

    framework = PYTORCH

    def __init__(self, captures: Captures, profilers: Profilers, enabled: Callable[[], LabelOptions | None]) -> None:
        """`enabled` gives the options for a capture that has none of its own, or None to leave it unwatched."""
        self._captures = captures
        self.labels = LabelHooks(captures)
        self.graphs = GraphHooks(captures, profilers, enabled, partial(TorchCapture, self.labels))
        self.memory: TorchMemory = TorchMemory(self.graphs, captures.stack)
        self.profilers = ProfilerHooks()
        self._codegen = SharedPatches(_hook_compilers)
        self._compiler_events = CompilerEvents()
        self._calls: steps.OutermostCalls | None = None

    def watch_captures(self, options: LabelOptions) -> Hooks:
        # Not a generator, which would undo the hooks while the interpreter shuts down.
        with contextlib.ExitStack() as held:
            held.callback(self.graphs.capture_hooks.hold())
            if options.modules or options.ops:
                held.callback(self._codegen.hold())
            return held.pop_all()

    def watch_replays(self) -> Hooks:
        held = contextlib.ExitStack()
        held.callback(self.graphs.replay_hooks.hold())
        return held

    def label_eager(self, options: LabelOptions) -> EagerLabels | None:
        """Start to label the work outside graphs. This gives None, after a warning, where ops cannot be seen."""
        callbacks, catalogue = self.labels.ops.load(), self.labels.ops.catalogue
        return (
            None if callbacks is None or catalogue is None else EagerLabels(self.labels, callbacks, catalogue, options)
        )

    def time_batches(self, note: Callable[[int, int], None]) -> Hooks:
        return loader.time_batches(note)

    def report_calls(self, listener: CallListener, on_first_use: Callable[[], None]) -> Hooks:
        # Not at first use, which may come while the compiler is tracing.
        self._calls = steps.OutermostCalls(self.labels, listener)
        self._calls.callback(self.profilers.hooks.hold())
        self._calls.enter_context(self._compiler_events.listen())
        cuda.on_first_use(on_first_use)
        return self._calls

    @property
    def is_inside_a_call(self) -> bool:
        return self._calls is not None and self._calls.is_inside_a_call

    def compilations(self) -> int:
        return steps.compilations()

    def take_compiler_events(self) -> list[CompilerSaid]:
        return self._compiler_events.take()

    def current_stream(self) -> int:
        return private.current_stream_getter()()

    def is_profiling(self) -> bool:
        return self.profilers.holds_cupti()

    @property
    def has_profiled(self) -> bool:
        return self.profilers.has_run

    def forget_labels(self) -> None:
        self.graphs.forget_labels()
        if not self._captures.watching:
            self.labels.forward_log.clear()


def _hook_compilers(patches: Patches) -> None:
    inductor_codegen.install(patches)
    vllm_compiler.install(patches)
