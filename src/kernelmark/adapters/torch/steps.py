"""Notices the calls that a program's main loop repeats, and times its steps with no profiler."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator
from types import MethodType
from typing import Any

import torch

from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.patches import Patches, SharedPatches
from kernelmark.adapters.torch import private
from kernelmark.adapters.torch.capture import LabelHooks
from kernelmark.cuda import driver, timers

_MODULE_CALLER = private.Api("torch", "nn.Module._wrapped_call_impl", "module calls do not mark steps")
_BACKWARD_PASS = private.Api("torch", "_C._current_graph_task_id", None)
_COMPILER_COUNTERS = "torch._dynamo.utils"
_COMPILER_WRAPPERS = ("compile_wrapper", "_fn")


def gpu_in_use() -> bool:
    return bool(torch.cuda.is_initialized())


def runs_on_gpu(module: Any, inputs: tuple[Any, ...]) -> bool:
    """A dataset's transforms are modules too, and run once for each sample."""
    values = itertools.chain(inputs, itertools.islice(module.parameters(), 1))
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)


def compilations() -> int:
    counters = getattr(sys.modules.get(_COMPILER_COUNTERS), "counters", {})
    return int(counters.get("frames", {}).get("total", 0) + counters.get("stats", {}).get("unique_graphs", 0))


class OutermostCalls:
    """Reports each module call, compiled call and optimizer step that lies in no other and in no backward pass."""

    def __init__(self, labels: LabelHooks) -> None:
        self.saw_a_module = False
        self._report: Callable[[Hashable], None] | None = None
        self._inside = False
        self._backward_pass = _BACKWARD_PASS.get() or (lambda: -1)
        self._hooks = SharedPatches(self._install)
        self._until_outermost_returns: contextlib.ExitStack | None = None
        self._on_gpu: set[int] = set()
        # First, so that hooks which a report installs are hidden from this very call.
        labels.around_compiled_calls.insert(0, self._around_compiled_call)
        self._held = held = contextlib.ExitStack()
        held.callback(labels.around_compiled_calls.remove, self._around_compiled_call)
        hook_compiler = labels.compiled.patches.hold
        held.callback(when_imported(private.AROUND_COMPILED_CALL.module, lambda: held.callback(hook_compiler())))

    def close(self) -> None:
        self._held.close()

    @property
    def in_a_call(self) -> bool:
        return self._inside or self._backward_pass() != -1

    def listen(self, report: Callable[[Hashable], None]) -> contextlib.ExitStack:
        """Until the result is closed, `report` gets what tells each call from the others of its step."""
        held, self._report = contextlib.ExitStack(), report
        held.callback(setattr, self, "_report", None)
        held.callback(self._on_gpu.clear)
        held.callback(self._hooks.hold())
        return held

    def _tell(self, call: Hashable) -> None:
        if self._report is not None and self._backward_pass() == -1:
            self._report(call)

    def _install(self, patches: Patches) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        patches.callback(register_optimizer_step_post_hook(self._after_optimizer).remove)
        if (caller := _MODULE_CALLER.get()) is None:
            return

        # `Module.__call__` reads this attribute, and runs it in place of the module unless it is None. Forward hooks
        # would not do: they turn off the fast paths of some modules. Nor would a wrapper, which torch.compile can bind.
        def override(_: object, module: Any, owner: object = None) -> Callable[..., object] | None:
            if self._inside or module is None or sys._getframe(1).f_code is not caller.__code__:
                return None
            return MethodType(self._call_outermost, module)

        torch.nn.Module._compiled_call_impl = type("Override", (), {"__get__": override})()
        patches.callback(setattr, torch.nn.Module, "_compiled_call_impl", None)

    def _call_outermost(self, module: Any, /, *args: Any, **kwargs: Any) -> object:
        if (call := id(module)) in self._on_gpu or runs_on_gpu(module, (*args, *kwargs.values())):
            self.saw_a_module = True
            self._on_gpu.add(call)
            self._tell(call)
        self._inside = True
        try:
            return module._call_impl(*args, **kwargs)
        finally:
            self._leave()

    def _leave(self) -> None:
        self._inside = False
        pause, self._until_outermost_returns = self._until_outermost_returns, None
        if pause is not None:
            pause.close()

    def _after_optimizer(self, optimizer: object, *arguments: object) -> None:
        if not self._inside and gpu_in_use():
            self._tell(id(optimizer))

    @contextlib.contextmanager
    def _around_compiled_call(self) -> Iterator[None]:
        outermost = not self._inside
        if outermost and self._report is not None and gpu_in_use():
            self.saw_a_module = True
            self._tell(_caller_of_compiled_function())
        # Each change to the class slows the calls of all modules for a while, so the pause lasts as long as it can.
        if self._until_outermost_returns is None:
            self._until_outermost_returns = pause = contextlib.ExitStack()
            pause.enter_context(self._hooks.paused())
        self._inside = True
        try:
            # The outermost call may be another thread's, and return first.
            with self._hooks.paused():
                yield
        finally:
            if outermost:
                self._leave()


def _caller_of_compiled_function() -> Hashable:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_name not in _COMPILER_WRAPPERS:
        frame = frame.f_back
    caller = frame.f_back or frame
    return id(caller.f_code), caller.f_lasti


class StepTimer:
    """Times steps with CUDA events. The host's clock would not do, since the host may run far ahead of the GPU."""

    def __init__(self) -> None:
        self._events: list[Any] = []

    def note_boundary(self) -> None:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        self._events.append(event)

    def durations_ns(self) -> list[int]:
        """Of the steps that the GPU has finished. This never waits."""
        with timers.beside_captures(driver.load()):
            done = list(itertools.takewhile(lambda event: event.query(), self._events))
            pairs = [pair for pair in itertools.pairwise(done) if pair[0].device == pair[1].device]
            return [round(start.elapsed_time(end) * 1e6) for start, end in pairs]
