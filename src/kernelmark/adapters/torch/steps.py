"""Reports the calls that a PyTorch program's steps repeat: outermost modules, compiled functions and optimizers."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from types import MethodType
from typing import Any

import torch

from kernelmark.adapters import frames
from kernelmark.adapters.adapter import CallListener
from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.patches import Function, Patches, SharedPatches, hidden_from_warnings
from kernelmark.adapters.torch import private
from kernelmark.adapters.torch.capture import LabelHooks
from kernelmark.model.errors import warn_of_failure

_MODULE_CALLER = private.Api("torch", "nn.Module._wrapped_call_impl", "module calls do not mark steps")
_BACKWARD_PASS = private.Api("torch", "_C._current_graph_task_id", None)
_HOOKS_ON_ALL_OPTIMIZERS = private.Api("torch.optim.optimizer", "_global_optimizer_post_hooks", None)
_COMPILER_COUNTERS = "torch._dynamo.utils"
_COMPILED_MODULE = "OptimizedModule"
_COMPILED_CALL = "a compiled function"


def gpu_in_use() -> bool:
    return bool(torch.cuda.is_initialized())


def runs_on_gpu(module: Any, inputs: tuple[Any, ...]) -> bool:
    """Whether one of a module's inputs, or its first parameter, is on a GPU.

    A dataset's transforms are modules too. They run on the CPU, once for each sample, and mark no steps."""
    # The program may have overridden `parameters`, and its tensor subclasses must not see us ask.
    members = torch.nn.Module.named_modules(module)
    weights = (weight for _, member in members for weight in member._parameters.values() if weight is not None)
    try:
        with torch._C.DisableTorchFunction():
            values = itertools.chain(inputs, itertools.islice(weights, 1))
            return any(issubclass(type(value), torch.Tensor) and value.is_cuda for value in values)
    except Exception as error:
        warn_of_failure("Finding out where a module runs", error)
        return False


def compilations() -> int:
    """Count the functions and graphs that torch.compile has compiled."""
    counters = getattr(sys.modules.get(_COMPILER_COUNTERS), "counters", None)
    if not counters:
        return 0
    return int(counters.get("frames", {}).get("total", 0) + counters.get("stats", {}).get("unique_graphs", 0))


def _is_in_optimizer_step() -> bool:
    """Whether this thread is in the wrapper that PyTorch puts around an optimizer's `step`, which runs its hooks."""
    callers = frames.outward(sys._getframe(1))
    return any(
        frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == _HOOKS_ON_ALL_OPTIMIZERS.module
        for frame in callers
    )


class _ThreadState(threading.local):
    is_inside = False
    """A module or a compiled function is running."""
    until_outermost_returns: contextlib.ExitStack | None = None
    hides_module_hook = False


class OutermostCalls(contextlib.ExitStack):
    """Reports each module call, compiled call and optimizer step that lies in no other and in no backward pass.

    The hooks are in place from creation until `close`."""

    def __init__(self, labels: LabelHooks, listener: CallListener) -> None:
        super().__init__()
        self._listener = listener
        self._thread = _ThreadState()
        self._backward_pass = _BACKWARD_PASS.get() or (lambda: -1)
        self._module_hook = SharedPatches(self._hook_modules)
        self._optimizer_hooks = SharedPatches(self._hook_optimizers)
        self._hooks_on_all_optimizers = _HOOKS_ON_ALL_OPTIMIZERS.get()
        self._on_gpu: set[int] = set()
        self._compiled_calls = self._compiled_calls_at_update = 0
        self._while_steps_are_compiled: contextlib.ExitStack | None = None
        self.callback(self._module_hook.hold())
        self.callback(self._optimizer_hooks.hold())
        # First, so that hooks which the listener installs are hidden from this very call.
        labels.around_compiled_calls.insert(0, self._around_compiled_call)
        self.callback(labels.around_compiled_calls.remove, self._around_compiled_call)
        self.callback(setattr, labels, "until_call_returns", labels.until_call_returns)
        labels.until_call_returns = self._until_call_returns
        self.callback(when_imported(private.COMPILER, lambda: self._hide_from_compiler(labels)))

    def _hide_from_compiler(self, labels: LabelHooks) -> None:
        if private.AROUND_COMPILED_CALL.get():
            self.callback(labels.compiled.patches.hold())
        else:
            # This PyTorch does not say when compiled code runs, so only graphs can mark steps.
            self.enter_context(self._module_hook.paused())
            self.enter_context(self._optimizer_hooks.paused())

    @property
    def is_inside_a_call(self) -> bool:
        return self._thread.is_inside or self._backward_pass() != -1

    def _hook_modules(self, patches: Patches) -> None:
        """Have the outermost module calls go through `_call_outermost`, and leave the calls inside them as they are."""
        if (caller := _MODULE_CALLER.get()) is None:
            return
        thread, callers_code = self._thread, caller.__code__

        # `Module.__call__` reads this attribute, and runs it in place of the module unless it is None. Forward hooks
        # would not do: they turn off the fast paths of some modules. Nor would a wrapper, which torch.compile can bind.
        def override(_: object, module: Any, owner: object = None) -> Callable[..., object] | None:
            if thread.is_inside or module is None or sys._getframe(1).f_code is not callers_code:
                return None
            # The compiled call inside this one is reported.
            return None if type(module).__name__ == _COMPILED_MODULE else MethodType(self._call_outermost, module)

        torch.nn.Module._compiled_call_impl = type("Override", (), {"__get__": override})()
        patches.callback(setattr, torch.nn.Module, "_compiled_call_impl", None)

    @hidden_from_warnings
    def _call_outermost(self, module: Any, /, *args: Any, **kwargs: Any) -> object:
        if (part := id(module)) in self._on_gpu or runs_on_gpu(module, (*args, *kwargs.values())):
            self._on_gpu.add(part)
            self._report_model_call(part, is_in_eval_mode=not module.training)
        try:
            self._thread.is_inside = True
            return module._call_impl(*args, **kwargs)
        finally:
            self._leave_outermost()

    def _leave_outermost(self) -> None:
        thread = self._thread
        thread.is_inside = False
        if (held := thread.until_outermost_returns) is not None:
            thread.until_outermost_returns, thread.hides_module_hook = None, False
            held.close()

    def _until_call_returns(self) -> contextlib.ExitStack | None:
        """Return a stack that closes when this thread's outermost call returns, or None if it is in no call."""
        thread = self._thread
        if thread.is_inside and thread.until_outermost_returns is None:
            thread.until_outermost_returns = contextlib.ExitStack()
        return thread.until_outermost_returns

    def _report_model_call(self, part: Hashable, *, is_in_eval_mode: bool) -> None:
        if self._backward_pass() == -1:
            self._listener.on_model_call(
                part, records_gradients=torch.is_grad_enabled(), is_in_eval_mode=is_in_eval_mode
            )

    def _hook_optimizers(self, patches: Patches) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        def reporting(update_scale: Function) -> Function:
            def update_and_report(scaler: object, *args: object, **kwargs: object) -> None:
                update_scale(scaler, *args, **kwargs)
                self._after_update(scaler)

            return update_and_report

        patches.callback(register_optimizer_step_post_hook(self._after_update).remove)
        # A scaler leaves the optimizer out when gradients overflow, and that is a step all the same.
        if (scaler_class := getattr(torch.amp, "GradScaler", None)) is not None:
            patches.wrap(scaler_class, "update", reporting)

    def _after_update(self, optimizer: object, *arguments: object) -> None:
        """Report an optimizer's step. If no compiled code ran since the last one, hook the modules again."""
        if self.is_inside_a_call or not gpu_in_use():
            return
        if self._compiled_calls == self._compiled_calls_at_update and self._while_steps_are_compiled is not None:
            self._while_steps_are_compiled.close()
            self._while_steps_are_compiled = None
        self._compiled_calls_at_update = self._compiled_calls
        self._listener.on_update(id(optimizer))

    @contextlib.contextmanager
    def _around_compiled_call(self) -> Iterator[None]:
        """Hide the hooks from the compiler.

        Each change to the class of modules empties the interpreter's caches for all of them, and Python 3.13 stops
        caching after a thousand changes (https://github.com/python/cpython/issues/156339). So that hook stays off for
        as long as it can."""
        thread = self._thread
        is_outermost = not thread.is_inside
        if is_outermost and gpu_in_use():
            self._compiled_calls += 1
            self._report_model_call(_COMPILED_CALL, is_in_eval_mode=False)
            # One call may be part of the set-up. Where more follow, they mark the steps.
            if self._compiled_calls > 1 and self._while_steps_are_compiled is None:
                self._while_steps_are_compiled = self._pause_module_hook()
        try:
            thread.is_inside = True
            if not thread.hides_module_hook and (held := self._until_call_returns()) is not None:
                held.enter_context(self._module_hook.paused())
                thread.hides_module_hook = True
            # The program's own hook on all optimizers may be the caller. PyTorch is then iterating over the dict that
            # holds ours too, and would raise if ours were taken out.
            is_iterating = len(self._hooks_on_all_optimizers or ()) > 1 and _is_in_optimizer_step()
            with contextlib.nullcontext() if is_iterating else self._optimizer_hooks.paused():
                yield
        finally:
            if is_outermost:
                self._leave_outermost()

    def _pause_module_hook(self) -> contextlib.ExitStack:
        pause = contextlib.ExitStack()
        pause.enter_context(self._module_hook.paused())
        return pause
