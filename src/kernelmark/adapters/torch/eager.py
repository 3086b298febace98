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
from kernelmark.adapters.torch.eager_ranges import BackwardCall, ScopeLog
from kernelmark.adapters.torch.modules import Namer
from kernelmark.adapters.torch.record_function import EMPTY_LOG
from kernelmark.capture.stack import Frame
from kernelmark.model.trace import HostRange, HostThread, Trace

MOST_SCOPE_CHANGES = 2_000_000
"""Per thread. About 0.5 GB."""
MOST_OP_BYTES = 256 << 20


class EagerLabels:
    """Starts on creation, for all threads."""

    def __init__(self, hooks: LabelHooks, options: LabelOptions) -> None:
        self._hooks = hooks
        self._options = options._replace(eager=True)
        self._callbacks = hooks.ops.load()
        self._next_number = private.SEQUENCE_NUMBER.get() or int
        self._own = threading.local()
        self._scope_logs: list[ScopeLog] = []
        self._backward_calls: list[BackwardCall] = []
        self._op_log = EMPTY_LOG
        self._end_ns = 0
        self._is_full = False
        with contextlib.ExitStack() as held:
            self._hook(held)
            self._held = held.pop_all()

    def __enter__(self) -> EagerLabels:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _hook(self, held: contextlib.ExitStack) -> None:
        hooks = self._hooks
        hooks.scopes.hand_down_outside_captures(options=self._options, namer=Namer())
        held.callback(hooks.scopes.hand_down_outside_captures)
        self._note(hooks.scopes.stack.current())
        held.callback(hooks.scopes.stack.listen(self._note))
        if self._callbacks is not None:
            held.callback(self._callbacks.installed.hold())
            self._callbacks.start_log(MOST_OP_BYTES)
            held.callback(self._take_op_log)
        private.RUN_BACKWARD.wrap(held.enter_context(Patches()), self._logging)
        held.callback(hooks.autograd.checkpoints.hold())
        # These go last, so that the compiler never sees the hooks below.
        around_compiled, in_sight = held.enter_context(contextlib.ExitStack()), contextlib.ExitStack()
        held.enter_context(in_sight)
        if self._options.modules:
            in_sight.callback(hooks.modules.hold())
            in_sight.callback(hooks.ranges.hold())

        def hide_from_compiler() -> None:
            if private.AROUND_COMPILED_CALL.get():
                around_compiled.callback(hooks.compiled.patches.hold())
                hooks.compiled.pause_for_calls_under_way()
            else:
                in_sight.close()

        held.callback(when_imported(private.AROUND_COMPILED_CALL.module, hide_from_compiler))

    def _note(self, frame: Frame | None) -> None:
        try:
            changes = self._own.changes
        except AttributeError:
            thread = HostThread(threading.get_ident(), threading.get_native_id())
            log = ScopeLog(thread, self._callbacks.autograd_thread() if self._callbacks else None, [])
            self._scope_logs.append(log)
            changes = self._own.changes = log.changes
        if len(changes) < 3 * MOST_SCOPE_CHANGES:
            changes += time.time_ns(), self._next_number(), frame
        elif not self._is_full:
            self._is_full, self._end_ns = True, time.time_ns()

    def _logging(self, run: Function) -> Function:
        def run_and_log(*args: object, **kwargs: object) -> object:
            start_ns, around = time.time_ns(), self._hooks.scopes.stack.current()
            try:
                return run(*args, **kwargs)
            finally:
                self._backward_calls.append(BackwardCall(start_ns, time.time_ns(), threading.get_ident(), around))

        return private.untraced(run_and_log)

    def _take_op_log(self) -> None:
        assert self._callbacks is not None
        self._op_log = self._callbacks.stop_log()
        if self._op_log.dropped:
            self._is_full, self._end_ns = True, min(self._end_ns, int(self._op_log.rows["end_ns"].max()))

    def stop(self) -> None:
        self._end_ns = self._end_ns or time.time_ns()
        self._held.close()

    @property
    def warnings(self) -> list[str]:
        too_long = "The profile is too long for automatic labels, so its later eager kernels have none. Record less."
        return [too_long] if self._is_full else []

    def ranges(self, trace: Trace) -> list[HostRange]:
        """After `stop`, on any thread. Modules and ops get a range only where they hold one of the trace's calls."""
        middles = trace.calls.start.astype(np.int64) + trace.calls.duration // 2
        call_times_ns = np.sort(middles) + trace.header["baseTimeNanoseconds"]
        logs = eager_ranges.Logs(self._scope_logs, self._op_log, self._backward_calls, self._end_ns)
        return eager_ranges.ranges(logs, self._options, self._hooks.ops.describe, call_times_ns)
