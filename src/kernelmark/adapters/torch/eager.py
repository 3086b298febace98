"""Labels for work outside graphs. While a profile records, this only logs; `eager_ranges` works out the rest."""

from __future__ import annotations

import contextlib
import threading
import time

import numpy as np

from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.options import LabelOptions
from kernelmark.adapters.patches import Function, Patches
from kernelmark.adapters.torch import eager_ranges, private
from kernelmark.adapters.torch.capture import LabelHooks
from kernelmark.adapters.torch.eager_ranges import BackwardCall
from kernelmark.adapters.torch.modules import Namer
from kernelmark.adapters.torch.record_function import Callbacks
from kernelmark.capture.stack import Frame
from kernelmark.model.trace import HostRange, Trace

MOST_LOG_BYTES = 256 << 20
"""Some thousands of steps of a large model."""
_SECONDS_A_ROW = 5e-6
"""What an op or a change of scope costs a real step, whose other work has emptied the caches."""


class EagerLabels:
    """Starts on creation, for all threads."""

    def __init__(self, hooks: LabelHooks, callbacks: Callbacks, options: LabelOptions) -> None:
        self._hooks = hooks
        self._callbacks = callbacks
        self._options = options._replace(eager=True)
        self._frames: list[Frame | None] = []
        self._backward_calls: list[BackwardCall] = []
        self._end_ns = 0
        self._costly = contextlib.ExitStack()
        with contextlib.ExitStack() as held:
            self._hook(held)
            self._held = held.pop_all()

    def __enter__(self) -> EagerLabels:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _hook(self, held: contextlib.ExitStack) -> None:
        hooks = self._hooks
        hooks.scopes.hand_down_outside_captures(options=self._options, namer=Namer(reuses_frames=True))
        held.callback(hooks.scopes.hand_down_outside_captures)
        held.push(self._costly)
        self._costly.callback(self._callbacks.installed.hold())
        log_scope = self._callbacks.start_log(MOST_LOG_BYTES, self._frames)
        held.callback(self._take_log)
        log_scope(hooks.scopes.stack.current())
        held.callback(hooks.scopes.stack.listen(log_scope))
        private.RUN_BACKWARD.wrap(held.enter_context(Patches()), self._logging)
        held.callback(hooks.autograd.checkpoints.hold())
        # What hides the hooks from the compiler must come off after them.
        around_compiled, in_sight = held.enter_context(contextlib.ExitStack()), contextlib.ExitStack()
        held.enter_context(in_sight).push(self._costly)
        if self._options.modules:
            self._costly.callback(hooks.modules.hold())
            in_sight.callback(hooks.ranges.hold())

        def hide_from_compiler() -> None:
            if private.AROUND_COMPILED_CALL.get():
                around_compiled.callback(hooks.compiled.patches.hold())
                hooks.compiled.pause_for_calls_under_way()
            else:
                in_sight.close()

        held.callback(when_imported(private.AROUND_COMPILED_CALL.module, hide_from_compiler))

    def _logging(self, run: Function) -> Function:
        def run_and_log(*args: object, **kwargs: object) -> object:
            start_ns, around = time.time_ns(), self._hooks.scopes.stack.current()
            try:
                return run(*args, **kwargs)
            finally:
                self._backward_calls.append(BackwardCall(start_ns, time.time_ns(), threading.get_ident(), around))

        return private.untraced(run_and_log)

    @property
    def cost_seconds(self) -> float:
        """Roughly how much time labelling has taken from the program so far."""
        return self._callbacks.log_length() * _SECONDS_A_ROW

    def keep_only_ranges(self) -> None:
        """From now on, modules and ops go unseen."""
        self._costly.close()
        options = self._options._replace(modules=False, ops=False, backward=False)
        self._hooks.scopes.hand_down_outside_captures(options=options)

    def _take_log(self) -> None:
        self._log = self._callbacks.stop_log()

    def stop(self) -> None:
        self._end_ns = self._end_ns or time.time_ns()
        self._held.close()

    @property
    def warnings(self) -> list[str]:
        too_long = "The profile is too long for automatic labels, so its later eager kernels have none. Record less."
        return [too_long] if self._log.full_since_ns else []

    def ranges(self, trace: Trace) -> list[HostRange]:
        """After `stop`, on any thread. Modules and ops get a range only where they hold one of the trace's calls."""
        middles = trace.calls.start.astype(np.int64) + trace.calls.duration // 2
        call_times_ns = np.sort(middles) + trace.header["baseTimeNanoseconds"]
        logs = eager_ranges.Logs(self._log, self._frames, self._backward_calls, self._log.full_since_ns or self._end_ns)
        return eager_ranges.ranges(logs, self._options, self._hooks.ops.describe, call_times_ns)
