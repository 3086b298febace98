"""All the hooks on PyTorch, and the state that they share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial

from kernelmark.adapters.options import LabelOptions
from kernelmark.adapters.patches import SharedPatches
from kernelmark.adapters.profilers import Profilers
from kernelmark.adapters.torch import inductor_codegen
from kernelmark.adapters.torch.capture import LabelHooks, TorchCapture
from kernelmark.adapters.torch.eager import EagerLabels
from kernelmark.adapters.torch.graphs import GraphHooks
from kernelmark.adapters.torch.profiler import ProfilerHooks
from kernelmark.capture.watcher import Captures


class TorchAdapter:
    """Creating one hooks nothing."""

    def __init__(self, captures: Captures, profilers: Profilers, enabled: Callable[[], LabelOptions | None]) -> None:
        """`enabled` gives the options for a capture that has none of its own, or None to leave it unwatched."""
        self._captures = captures
        self.labels = LabelHooks(captures)
        self.graphs = GraphHooks(captures, profilers, enabled, partial(TorchCapture, self.labels))
        self.profilers = ProfilerHooks()
        self._codegen = SharedPatches(inductor_codegen.install)

    def watch_all(self, options: LabelOptions) -> contextlib.ExitStack:
        """Until the result is closed. Not a generator, which would undo the hooks while the interpreter shuts down."""
        with contextlib.ExitStack() as held:
            held.callback(self.graphs.capture_hooks.hold())
            if options.modules or options.ops:
                held.callback(self._codegen.hold())
            return held.pop_all()

    def label_eager(self, options: LabelOptions) -> contextlib.AbstractContextManager[EagerLabels | None]:
        """On all threads, until the result is left. It gives None, after a warning, where ops cannot be seen."""
        callbacks = self.labels.ops.load()
        return contextlib.nullcontext() if callbacks is None else EagerLabels(self.labels, callbacks, options)

    def forget_labels(self) -> None:
        self.graphs.forget_labels()
        if not self._captures.watching:
            self.labels.forward_log.clear()
