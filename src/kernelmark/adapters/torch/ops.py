"""Gives each node the op that launched it, with shapes and the source line."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

from kernelmark.adapters.options import options_of
from kernelmark.adapters.torch import record_function
from kernelmark.adapters.torch.forward_log import RUNNING_OP
from kernelmark.adapters.torch.op_catalogue import OpCatalogue
from kernelmark.capture.stack import Frame, ScopeStack
from kernelmark.model import fields
from kernelmark.model.errors import warn_on_failure
from kernelmark.record.op_calls import OpCall


class OpLabels:
    """Opens a frame for each op, on the threads that listen."""

    def __init__(self, stack: ScopeStack) -> None:
        self._stack = stack
        self._lock = threading.Lock()
        self._is_loaded = False
        self.callbacks: record_function.Callbacks | None = None
        self.catalogue: OpCatalogue | None = None
        self._running = threading.local()
        self.describe = functools.lru_cache(maxsize=4096)(self._describe)

    def load(self) -> record_function.Callbacks | None:
        """Load the native callbacks at the first call. Return None where ops cannot be seen."""
        with self._lock:
            if not self._is_loaded:
                self.callbacks, self._is_loaded = record_function.load(self._on_op), True
                self.catalogue = OpCatalogue(self.callbacks) if self.callbacks else None
        return self.callbacks

    def start(self) -> Callable[[], None]:
        """Label this thread's ops, and return a function that stops that."""
        held = contextlib.ExitStack()
        if callbacks := self.load():
            held.callback(callbacks.installed.hold())
            held.callback(callbacks.listen, callbacks.listen(True))
        return held.close

    def listen(self, listening: bool) -> bool:
        """Turn the labels on or off for this thread, and return whether they were on."""
        return self.callbacks is not None and self.callbacks.listen(listening)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_listening = self.listen(False)
        try:
            yield
        finally:
            self.listen(was_listening)

    def _on_op(self, description: str, has_ended: bool) -> None:
        """Open an op's frame as it starts. As it ends, close that and add the fields that need its results."""
        if has_ended:
            self._stack.leave(RUNNING_OP)
            if (op_fields := vars(self._running).pop("fields", None)) is not None:
                op_fields |= self.describe(description).fields
        elif (parent := self._stack.current()) is not None and (options := options_of(parent)).ops:
            # Described now as well, since the op may end the capture.
            call = self.describe(description)
            op_fields = self._running.fields = dict(call.fields)
            if source := parent.inherited.get("source"):
                op_fields.setdefault(fields.SOURCE, source)
            self._stack.enter(Frame(call.scope_under(parent) if options.modules else parent, (), op_fields), RUNNING_OP)

    def _describe(self, description: str) -> OpCall:
        """Turn what the native callback wrote into a kernel's fields."""
        assert self.catalogue is not None
        with warn_on_failure("Describing an op"):
            flops = self.catalogue.learn(description)
            return self.catalogue.tables.describe(description, flops)
        return OpCall({})
