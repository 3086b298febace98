"""Gives each node the op that launched it, with shapes and the source line."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch

from kernelmark.adapters.options import options_of
from kernelmark.adapters.torch import record_function
from kernelmark.adapters.torch.forward_log import RUNNING_OP
from kernelmark.adapters.torch.op_costs import Operand, costs_of
from kernelmark.capture.stack import Frame, ScopeStack
from kernelmark.capture.values import plain_text
from kernelmark.model import fields
from kernelmark.model.errors import warn_on_failure
from kernelmark.model.kinds import SCOPE_KINDS, annotation_kind
from kernelmark.model.labels import Fields
from kernelmark.model.text import scope_name

_TORCH_FOLDER = os.path.dirname(torch.__file__)
_GENERATED_FILE = re.compile(r"<eval_with_key>.*|.*/c[a-z0-9]{51}\.py")


class FunctionFrame(Frame):
    __slots__ = ()


class OpCall(NamedTuple):
    fields: Fields
    function: str | None = None
    """The Python function that made the call."""

    def scope_under(self, parent: Frame | None) -> Frame | None:
        """Work that is in no module, range or mark is named after its function."""
        frame = parent
        while frame is not None and not _gives_a_name(frame):
            frame = frame.parent
        return FunctionFrame(parent, (self.function,)) if self.function and frame is None else parent


def _gives_a_name(frame: Frame) -> bool:
    if fields.CLASS in frame.fields or fields.PHASE in frame.fields:
        return True
    return any(annotation_kind(name) in SCOPE_KINDS for name in frame.names)


class OpLabels:
    """A frame for each op, on the threads that listen."""

    def __init__(self, stack: ScopeStack) -> None:
        self._stack = stack
        self._lock = threading.Lock()
        self._is_loaded = False
        self.callbacks: record_function.Callbacks | None = None
        self._running = threading.local()
        self.describe = functools.lru_cache(maxsize=4096)(self._describe)

    def load(self) -> record_function.Callbacks | None:
        with self._lock:
            if not self._is_loaded:
                self.callbacks, self._is_loaded = record_function.load(self._on_op), True
        return self.callbacks

    def start(self) -> Callable[[], None]:
        """For this thread. Returns what stops it."""
        held = contextlib.ExitStack()
        if callbacks := self.load():
            held.callback(callbacks.installed.hold())
            held.callback(callbacks.listen, callbacks.listen(True))
        return held.close

    def listen(self, listening: bool) -> bool:
        """For this thread. Returns whether it was listening."""
        return self.callbacks is not None and self.callbacks.listen(listening)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_listening = self.listen(False)
        try:
            yield
        finally:
            self.listen(was_listening)

    def _on_op(self, description: str, has_ended: bool) -> None:
        if has_ended:
            self._stack.leave(RUNNING_OP)
            if (found := vars(self._running).pop("fields", None)) is not None:
                found |= self.describe(description).fields
        elif (parent := self._stack.current()) is not None and (options := options_of(parent)).ops:
            # Described now as well, since the op may end the capture.
            call = self.describe(description)
            found = self._running.fields = dict(call.fields)
            if source := parent.inherited.get("source"):
                found.setdefault(fields.SOURCE, source)
            self._stack.enter(Frame(call.scope_under(parent) if options.modules else parent, (), found), RUNNING_OP)

    def _describe(self, description: str) -> OpCall:
        """From what the native callback wrote."""
        assert self.callbacks is not None
        with warn_on_failure("Describing an op"):
            parsed = json.loads(description, object_hook=self._operand)
            name, overload, arguments, (line, *frames), *results = parsed
            found = costs_of(name, overload).fields(arguments, results[0] if results else [])
            codes = [self.callbacks.codes[index] for index in frames]
            # Above the backward pass there is only the line that started it.
            in_backward = any(code.co_name == "_engine_run_backward" for code in codes)
            if not line or in_backward or _GENERATED_FILE.fullmatch(codes[-1].co_filename):
                return OpCall(found)
            found[fields.SOURCE] = plain_text(f"{codes[-1].co_filename}:{line}")
            return OpCall(found, _function_name(codes))
        return OpCall({})

    def _operand(self, tensor: dict[str, Any]) -> Operand:
        assert self.callbacks is not None
        if not tensor:
            return Operand()
        dtype = self.callbacks.dtype(tensor["dtype"])
        return Operand.of(tensor["shape"], tensor["strides"], dtype, on_cpu=tensor["cpu"])


def _function_name(codes: Sequence[CodeType]) -> str | None:
    """The public function of PyTorch that the user's code called, such as `clip_grad_norm_`, or else the user's own."""
    *library, users = codes
    for code in reversed(library):
        name, file = _qualified_name(code), code.co_filename
        is_public = not name.startswith("_") and f"{os.sep}_" not in file.removeprefix(_TORCH_FOLDER)
        if file.startswith(_TORCH_FOLDER) and name.isidentifier() and is_public:
            return name
    name = _qualified_name(users).rpartition("<locals>.")[2].removesuffix(".__call__")
    return None if "<" in name else scope_name(plain_text(name))


def _qualified_name(code: CodeType) -> str:
    """Python 3.10 has only the last part."""
    return str(getattr(code, "co_qualname", code.co_name))
