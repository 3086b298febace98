"""One watched capture in PyTorch, with the hooks that exist only while it lasts."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch

from kernelmark.adapters.options import Options
from kernelmark.adapters.patches import Function, Patches, SharedPatches
from kernelmark.adapters.torch import backward as torch_backward
from kernelmark.adapters.torch import collectives as torch_collectives
from kernelmark.adapters.torch import compiled as torch_compiled
from kernelmark.adapters.torch import modules as torch_modules
from kernelmark.adapters.torch import ops as torch_ops
from kernelmark.adapters.torch import private
from kernelmark.adapters.torch import ranges as torch_ranges
from kernelmark.capture import stack, watcher
from kernelmark.capture.stack import Frame
from kernelmark.model.errors import warn_on_failure


def _announcing(change_streams: Function) -> Function:
    def change_and_announce(*args: object, **kwargs: object) -> object:
        result = change_streams(*args, **kwargs)
        stack.announce()
        return result

    return private.untraced(change_and_announce)


def _forking(wait: Function) -> Function:
    def wait_and_count(*args: object, **kwargs: object) -> object:
        # Before the wait too: afterwards the stream's tips include nodes of the other stream.
        watcher.expect_branches()
        stack.announce()
        result = wait(*args, **kwargs)
        stack.announce()
        return result

    return private.untraced(wait_and_count)


def _install_stream_hooks(patches: Patches) -> None:
    private.SET_STREAM.wrap(patches, _announcing)
    patches.wrap(torch.cuda.Event, "wait", _forking)


_stream_hooks = SharedPatches(_install_stream_hooks)


class TorchCapture:
    """Create it just after the capture has begun, on the capturing thread."""

    def __init__(self, options: Options, name: str | None) -> None:
        automatic = options.modules or options.ops
        if automatic and torch_compiled.compiler_is_loaded() and not private.AROUND_COMPILED_CALL.get():
            options, automatic = options._replace(modules=False, ops=False), False
        with contextlib.ExitStack() as held:
            current_stream = private.current_stream_getter()
            held.callback(_stream_hooks.hold())
            if options.backward or options.ops:
                held.callback(torch_backward.hooks.hold())
            if options.collectives and torch_collectives.in_use():
                with warn_on_failure("Labelling collectives"):
                    held.callback(torch_collectives.hooks.hold())
            if automatic and torch_compiled.compiler_is_loaded():
                held.callback(torch_compiled.hooks.hold())
            namer = torch_modules.Namer()
            held.callback(namer.forget)
            stack.enter(self._base_frame(options, namer), self)
            held.callback(stack.leave, self)
            if options.modules:
                held.callback(torch_ranges.close_leftovers)
                held.callback(torch_modules.hooks.hold())
                held.callback(torch_ranges.hooks.hold())
            if options.ops:
                torch_ops.start()
                held.callback(torch_ops.stop)
            self._watcher = watcher.Watcher(current_stream(), name, current_stream, sees_forks=True)
            held.callback(self._watcher.abandon)
            self._held = held.pop_all()

    @staticmethod
    def _base_frame(options: Options, namer: torch_modules.Namer) -> Frame:
        base = Frame(stack.current()).hand_down(options=options, namer=namer)
        inner = torch_backward.under_running_node(base) if options.backward else base
        if options.modules and inner is base:
            inner = namer.enter_running(base)
        return inner

    def on_close(self, callback: Callable[[], object]) -> None:
        self._held.callback(callback)

    def abandon(self) -> None:
        self._held.close()

    def finish(self) -> watcher.Draft | None:
        with self._held:
            return self._watcher.finish()
