"""Gives each node the op that launched it, with shapes and the source line."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from kernelmark.adapters.patches import Function
from kernelmark.adapters.torch import private
from kernelmark.adapters.torch.forward_log import ForwardLog
from kernelmark.adapters.torch.op_costs import OpCosts
from kernelmark.capture.stack import Frame, ScopeStack
from kernelmark.capture.values import plain_text
from kernelmark.model import fields
from kernelmark.model.errors import warn_of_failure

_MODE_SENSITIVE_NODES = re.compile(
    r"(Atan2|BinaryCrossEntropy\w*|Clamp|CtcLoss|Cum(max|min|prod)|Gather|Index(Select)?|Kthvalue|Linalg(?!VectorNorm)\w+"
    r"|Masked(Fill|Select)|Max|Median|Min|Mode|Nanmedian|Ormqr|Prod|Sort|Take|Topk|Trace)Backward\d"
)
"""Under any dispatch mode these backward formulas launch other kernels, such as a copy for an in-place scatter.

They run without ours, and their op is the autograd node's name."""

is_mode_sensitive = functools.cache(_MODE_SENSITIVE_NODES.fullmatch)

_PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_costs: dict[int, OpCosts] = {}
"""By the op's id, since an op hashes in Python. Each entry keeps its op alive."""
_LIBRARY_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, str(Path(__file__).parents[2]) + os.sep)


@functools.cache
def _is_users(file: str) -> bool:
    return not file.startswith(_LIBRARY_FOLDERS) and not file.endswith("contextlib.py")


def _source_line() -> str | None:
    frame: FrameType | None = sys._getframe(1).f_back
    while frame is not None and not _is_users(frame.f_code.co_filename):
        if frame.f_code.co_name == "run_hooked":
            # Above the backward pass there is only the line that started it.
            return None
        frame = frame.f_back
    return None if frame is None else plain_text(f"{frame.f_code.co_filename}:{frame.f_lineno}")


def _dispatch(
    stack: ScopeStack,
    forward_log: ForwardLog,
    mode: object,
    op: Any,
    types: tuple[type, ...],
    args: Any = (),
    kwargs: Any = None,
) -> object:
    if not _PLAIN_TENSORS.issuperset(types):
        # Let a subclass such as DTensor turn the call into ops on plain tensors, which come back here.
        return NotImplemented
    kwargs = kwargs or {}
    costs = _costs.get(id(op)) or _costs.setdefault(id(op), OpCosts(op))
    if not costs.launches or (parent := stack.current()) is None:
        return op(*args, **kwargs)
    frame = Frame(parent)
    stack.enter(frame, frame)
    try:
        result = op(*args, **kwargs)
    finally:
        stack.leave(frame)
    try:
        frame.fields = costs.fields(args, kwargs, result)
        if source := _source_line() or parent.inherited.get("source"):
            frame.fields[fields.SOURCE] = source
            forward_log.note_source(source)
    except Exception as error:
        warn_of_failure("Describing an op", error)
    return result


class OpLabels:
    """Our dispatch mode, on this thread's stack of modes."""

    def __init__(self, stack: ScopeStack, forward_log: ForwardLog) -> None:
        self._dispatch = functools.partial(_dispatch, stack, forward_log)

    @functools.cached_property
    def _mode(self) -> tuple[object, Function, Function, Function] | None:
        """The mode, and how to push, pop and see the top. None if this PyTorch lacks what it takes."""
        found = [api.get() for api in (private.DISPATCH_MODE, private.PUSH_MODE, private.POP_MODE, private.TOP_MODE)]
        private.FLOP_FORMULAS.get()
        if not all(found):
            return None
        kind = type("OpLabels", (found[0],), {"supports_higher_order_operators": True})
        dispatch = self._dispatch
        # Set afterwards, or PyTorch wraps it in a guard that imports the compiler in the middle of the capture.
        kind.__torch_dispatch__ = lambda *args, **kwargs: dispatch(*args, **kwargs)  # type: ignore[attr-defined]
        return kind(), found[1], found[2], found[3]

    def start(self) -> None:
        """For this thread, and for the backward passes that it starts."""
        if self._mode:
            ours, push, _, _ = self._mode
            push(ours)

    def stop(self) -> bool:
        """Returns whether op labels were on."""
        if self._mode is None:
            return False
        ours, push, pop, innermost = self._mode
        above = []
        while (top := innermost()) is not None and top is not ours:
            above.append(pop())
        if top is not None:
            pop()
        for other in reversed(above):
            push(other)
        return top is not None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_on = self.stop()
        try:
            yield
        finally:
            if was_on:
                self.start()
