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
from kernelmark.adapters.torch import forward_log, private
from kernelmark.adapters.torch.op_costs import OpCosts
from kernelmark.capture import stack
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


def _dispatch(mode: object, op: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None) -> object:
    if not _PLAIN_TENSORS.issuperset(types):
        # Let a subclass such as DTensor turn the call into ops on plain tensors, which come back here.
        return NotImplemented
    kwargs = kwargs or {}
    costs = _costs.get(id(op)) or _costs.setdefault(id(op), OpCosts(op))
    if not costs.launches or (parent := stack.current()) is None:
        return op(*args, **kwargs)
    frame = stack.Frame(parent)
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


class _Mode:
    """Our dispatch mode, and this thread's stack of modes."""

    def __init__(self, base: type, push: Function, pop: Function, top: Function) -> None:
        kind = type("OpLabels", (base,), {"supports_higher_order_operators": True})
        # Set afterwards, or PyTorch wraps it in a guard that imports the compiler in the middle of the capture.
        kind.__torch_dispatch__ = _dispatch  # type: ignore[attr-defined]
        self.ours, self.push, self.pop, self.top = kind(), push, pop, top


@functools.cache
def _mode() -> _Mode | None:
    """None if this PyTorch lacks what it takes."""
    found = [api.get() for api in (private.DISPATCH_MODE, private.PUSH_MODE, private.POP_MODE, private.TOP_MODE)]
    private.FLOP_FORMULAS.get()
    return _Mode(*found) if all(found) else None


def start() -> None:
    """For this thread, and for the backward passes that it starts."""
    if mode := _mode():
        mode.push(mode.ours)


def stop() -> bool:
    """Returns whether op labels were on."""
    if (mode := _mode()) is None:
        return False
    above = []
    while (top := mode.top()) is not None and top is not mode.ours:
        above.append(mode.pop())
    if top is not None:
        mode.pop()
    for other in reversed(above):
        mode.push(other)
    return top is not None


@contextlib.contextmanager
def paused() -> Iterator[None]:
    was_on = stop()
    try:
        yield
    finally:
        if was_on:
            start()
