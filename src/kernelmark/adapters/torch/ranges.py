"""Makes scopes of the `record_function` and NVTX ranges that a program already has, the optimizer's among them."""

from __future__ import annotations

import sys
from functools import partial

import torch

from kernelmark.adapters import host
from kernelmark.adapters.options import options_of
from kernelmark.adapters.patches import Function, Patches
from kernelmark.adapters.torch import private
from kernelmark.capture.stack import Frame, ScopeStack
from kernelmark.capture.values import plain_text
from kernelmark.model.text import scope_name

_PUSHED = object()
"""Owns every range that is pushed and popped, so that a pop closes the newest."""


def _open(stack: ScopeStack, name: object, owner: object) -> None:
    parent = stack.current()
    if options_of(parent).modules:
        text = name.decode(errors="replace") if isinstance(name, bytes) else name
        stack.enter(Frame(parent, (scope_name(plain_text(str(text))),) if text else ()), owner)


def _entering(stack: ScopeStack, enter: Function) -> Function:
    def enter_scope(self: object) -> object:
        if not hasattr(self, host.OWN_RANGE):
            _open(stack, getattr(self, "name", None) or getattr(self, "init_args", [None])[0], self)
        return enter(self)

    return enter_scope


def _exiting(stack: ScopeStack, exit_range: Function) -> Function:
    def exit_scope(self: object, *exception: object) -> object:
        stack.leave(self)
        return exit_range(self, *exception)

    return exit_scope


def _pushing(stack: ScopeStack, push: Function) -> Function:
    def push_scope(*args: object, **kwargs: object) -> object:
        _open(stack, args[0] if args else kwargs.get("message"), _PUSHED)
        return push(*args, **kwargs)

    return push_scope


def _popping(stack: ScopeStack, pop: Function) -> Function:
    def pop_scope(*args: object, **kwargs: object) -> object:
        stack.leave(_PUSHED)
        return pop(*args, **kwargs)

    return pop_scope


def install(stack: ScopeStack, patches: Patches) -> None:
    nvtx = sys.modules.get("nvtx")
    for context in filter(None, (torch.profiler.record_function, getattr(nvtx, "annotate", None))):
        patches.wrap(context, "__enter__", partial(_entering, stack))
        patches.wrap(context, "__exit__", partial(_exiting, stack))
    if private.NVTX_POP.wrap(patches, partial(_popping, stack)):
        private.NVTX_PUSH.wrap(patches, partial(_pushing, stack))
    if hasattr(nvtx, "push_range"):
        patches.wrap(nvtx, "push_range", partial(_pushing, stack))
        patches.wrap(nvtx, "pop_range", partial(_popping, stack))


def close_leftovers(stack: ScopeStack) -> None:
    """A range that is still open when the hooks go would never be closed, and would label the next capture."""
    frame = stack.current()
    while frame is not None:
        if frame.owner is _PUSHED or type(frame.owner).__name__ in ("record_function", "annotate"):
            stack.leave(frame.owner)
        frame = frame.previous
