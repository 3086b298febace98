"""Labels for work outside graphs. This only writes to the journal; `assemble.eager_ranges` works out the rest."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Hashable

from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.options import LabelOptions
from kernelmark.adapters.patches import Function, Patches
from kernelmark.adapters.torch import private
from kernelmark.adapters.torch.capture import LabelHooks
from kernelmark.adapters.torch.modules import Namer
from kernelmark.adapters.torch.op_catalogue import OpCatalogue
from kernelmark.adapters.torch.record_function import Callbacks
from kernelmark.capture.mirror import PLACES_BACKWARD_WORK
from kernelmark.capture.stack import Frame
from kernelmark.model.errors import warn_on_failure
from kernelmark.record import notes
from kernelmark.record.op_calls import FunctionFrame

MOST_LOG_BYTES = 256 << 20
"""The limit on the log of ops, which holds some thousands of steps of a large model."""
_SECONDS_A_ROW = 5e-6
"""What an op or a change of scope costs a real step, whose other work has emptied the caches."""


class _ScopeNumbers(dict[Frame | None, int]):
    """Numbers the frames of the scope stack, and writes each to the journal when it is first seen.

    A range or a mark makes new frames at every step, for all the modules in it too. Equal ones share a number."""

    def __init__(self) -> None:
        super().__init__({None: -1})
        self._by_content: dict[Hashable, int] = {}
        # Reentrant, since a finalizer or a signal handler can open a scope at any point.
        self._lock = threading.RLock()

    def __missing__(self, frame: Frame) -> int:
        parent, handed_down = self[frame.parent], tuple(filter(frame.inherited.get, PLACES_BACKWARD_WORK))
        is_function = type(frame) is FunctionFrame
        # The frame is kept, so no other fields can come to have this id.
        content = parent, frame.names, id(frame.fields), frame.lane, is_function, handed_down
        with self._lock:
            if (number := self._by_content.get(content)) is None:
                notes.write_note(
                    notes.Scope(parent, frame.names, frame.fields, frame.lane, is_function, [*handed_down])
                )
                number = self._by_content[content] = len(self._by_content)
        return self.setdefault(frame, number)


class EagerLabels:
    """Logs the ops and scopes of all threads, from its creation until `stop`. A recording must be under way."""

    def __init__(self, hooks: LabelHooks, callbacks: Callbacks, catalogue: OpCatalogue, options: LabelOptions) -> None:
        self._hooks = hooks
        self._callbacks = callbacks
        self._options = options._replace(eager=True)
        self._catalogue = catalogue
        self._entries_written = self.distinct_ops = 0
        self._process = os.getpid()
        self._explaining = threading.Lock()
        self._scope_numbers = _ScopeNumbers()
        self._costly = contextlib.ExitStack()
        """The hooks on ops and modules, which `keep_only_ranges` takes off early."""
        notes.write_note(notes.EagerLabelling(options.modules, options.ops, options.backward))
        with contextlib.ExitStack() as held:
            self._hook(held)
            self._held = held.pop_all()

    def __enter__(self) -> EagerLabels:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _hook(self, held: contextlib.ExitStack) -> None:
        """Install all the hooks, in an order that lets `held` take them off safely."""
        hooks = self._hooks
        hooks.scopes.hand_down_outside_captures(options=self._options, namer=Namer({}, reuses_frames=True))
        held.callback(hooks.scopes.hand_down_outside_captures)
        held.push(self._costly)
        self._costly.callback(self._callbacks.installed.hold())
        log_scope = self._callbacks.start_log(MOST_LOG_BYTES, self._scope_numbers)
        held.callback(self._end_log)
        log_scope(hooks.scopes.stack.current())
        held.callback(hooks.scopes.stack.listen(log_scope))
        # First, so that the two hooks on `backward` come off in the reverse order, whenever captures hold the first.
        held.callback(hooks.autograd.entry_points.hold())
        private.RUN_BACKWARD.wrap(held.enter_context(Patches()), self._logging)
        held.enter_context(hooks.label_eager_collectives(self._options))
        # What hides the hooks from the compiler must come off after them.
        around_compiled, in_sight = held.enter_context(contextlib.ExitStack()), contextlib.ExitStack()
        held.enter_context(in_sight).push(self._costly)
        if self._options.modules:
            self._costly.callback(hooks.modules.hold())
            in_sight.callback(hooks.ranges.hold())

        def hide_from_compiler() -> None:
            if private.AROUND_COMPILED_CALL.get():
                around_compiled.callback(hooks.compiled.patches.hold())
                around_compiled.callback(hooks.compiled.error_patches.hold())
                hooks.compiled.pause_for_calls_under_way()
            else:
                in_sight.close()

        held.callback(when_imported(private.COMPILER, hide_from_compiler))

    def _logging(self, run: Function) -> Function:
        """Wrap the start of a backward pass, so that its time and the scope around it are logged."""

        def run_and_log(*args: object, **kwargs: object) -> object:
            start_ns, around = time.time_ns(), self._hooks.scopes.stack.current()
            try:
                return run(*args, **kwargs)
            finally:
                scope = self._scope_numbers[around]
                notes.write_note(notes.BackwardCall(start_ns, time.time_ns(), threading.get_ident(), scope))

        return private.untraced(run_and_log)

    @property
    def cost_seconds(self) -> float:
        """Roughly how much time labelling has taken from the program so far."""
        return self._callbacks.log_length() * _SECONDS_A_ROW

    def keep_only_ranges(self) -> None:
        """Stop seeing modules and ops, which cost the most. Ranges and marks are still logged."""
        self._costly.close()
        options = self._options._replace(modules=False, ops=False, backward=False)
        self._hooks.scopes.hand_down_outside_captures(options=options)

    def explain_new_ops(self) -> None:
        """Write what the newly logged ops refer to. Those that are still unexplained when a process dies get no label.

        The op callbacks cannot do this themselves: inside a compiled function, the compiler would trace it."""
        with self._explaining, warn_on_failure("Describing an op"):
            for offset, description in self._callbacks.new_descriptions():
                self.distinct_ops += 1
                if (flops := self._catalogue.learn(description)) is not None:
                    notes.write_note(notes.Flops(offset, flops))
            for entry in self._catalogue.entries[self._entries_written :]:
                notes.write_note(entry)
                self._entries_written += 1

    def _end_log(self) -> None:
        if full_since_ns := self._callbacks.stop_log():
            notes.write_note(notes.LabelsRanOut(full_since_ns))
        # In a child of fork, the thread that was explaining is gone and will never let go of the lock.
        if os.getpid() == self._process:
            self.explain_new_ops()

    def stop(self) -> None:
        self._held.close()
