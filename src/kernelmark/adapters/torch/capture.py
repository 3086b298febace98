"""One watched capture in PyTorch, with the hooks that exist only while it lasts."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import lru_cache, partial

import torch

from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.options import LabelOptions
from kernelmark.adapters.patches import Function, Patches, SharedPatches
from kernelmark.adapters.torch import backward as torch_backward
from kernelmark.adapters.torch import collectives as torch_collectives
from kernelmark.adapters.torch import compiled as torch_compiled
from kernelmark.adapters.torch import modules as torch_modules
from kernelmark.adapters.torch import ops as torch_ops
from kernelmark.adapters.torch import private
from kernelmark.adapters.torch import ranges as torch_ranges
from kernelmark.adapters.torch.forward_log import ForwardLog
from kernelmark.adapters.torch.scopes import Scopes
from kernelmark.capture.registry import Draft
from kernelmark.capture.stack import Frame, ScopeStack
from kernelmark.capture.watcher import Captures, Watcher
from kernelmark.model.errors import warn_on_failure


def _announcing(stack: ScopeStack, change_streams: Function) -> Function:
    """Wrap a change of the current stream, so that it makes a boundary in the captures."""

    def change_and_announce(*args: object, **kwargs: object) -> object:
        result = change_streams(*args, **kwargs)
        stack.announce()
        return result

    return private.untraced(change_and_announce)


def _forking(captures: Captures, wait: Function) -> Function:
    """Wrap one stream's wait for another, so that the captures expect branches from then on."""

    def wait_and_count(*args: object, **kwargs: object) -> object:
        # Before the wait too: afterwards the stream's tips include nodes of the other stream.
        captures.expect_branches()
        captures.stack.announce()
        result = wait(*args, **kwargs)
        captures.stack.announce()
        return result

    return private.untraced(wait_and_count)


@lru_cache(maxsize=8)
def _stream_hook(make: Function, owner: object, original: Function, _is_compiler_loaded: bool) -> Function:
    """Keep a hook for the next capture, since hiding it from the compiler takes longer than putting it on."""
    hook: Function = make(owner, original)
    return hook


def _install_stream_hooks(captures: Captures, patches: Patches) -> None:
    is_loaded = torch_compiled.compiler_is_loaded()
    private.SET_STREAM.wrap(patches, lambda change: _stream_hook(_announcing, captures.stack, change, is_loaded))
    patches.wrap(torch.cuda.Event, "wait", lambda wait: _stream_hook(_forking, captures, wait, is_loaded))


class LabelHooks:
    """The hooks that make scopes. Captures on several threads share them."""

    def __init__(self, captures: Captures) -> None:
        self.captures = captures
        stack = captures.stack
        self.scopes = scopes = Scopes(stack)
        self.forward_log = ForwardLog()
        self.ops = torch_ops.OpLabels(stack)
        self.autograd = torch_backward.BackwardHooks(scopes, self.forward_log, self.ops)
        self.backward = SharedPatches(self.autograd.install)
        self.streams = SharedPatches(partial(_install_stream_hooks, captures))
        self.collectives = SharedPatches(partial(torch_collectives.install, captures, scopes))
        self.modules = SharedPatches(partial(torch_modules.install, scopes))
        self.ranges = torch_ranges.RangeHooks(scopes)
        self.around_compiled_calls: list[Callable[[], contextlib.AbstractContextManager[None]]]
        self.around_compiled_calls = [self.modules.paused, self.ranges.paused, self.ops.paused]
        self.compiled = torch_compiled.CompiledHooks(scopes, self.autograd, self.around_compiled_calls)
        self.until_call_returns: Callable[[], contextlib.ExitStack | None] = lambda: None
        """Where the model's outermost calls are followed, gives a stack that closes when this thread's returns."""
        self._trees_in_call: dict[contextlib.ExitStack, torch_modules.Trees] = {}

    def label_thread(self, options: LabelOptions) -> contextlib.ExitStack:
        """Turn what this thread does into frames, until the result is closed."""
        stack = self.captures.stack
        if not private.check_release():
            options = options._replace(modules=False, ops=False, collectives=False, backward=False)
        automatic = options.modules or options.ops
        if automatic and torch_compiled.compiler_is_loaded() and not private.AROUND_COMPILED_CALL.get():
            options = options._replace(modules=False, ops=False)
        with contextlib.ExitStack() as held:
            self._hold(options, held)
            namer, owner = torch_modules.Namer(self._share_with_other_pieces(options)), object()
            held.callback(namer.forget)
            stack.enter(self._base_frame(options, namer), owner)
            held.callback(stack.leave, owner)
            if options.modules:
                held.callback(torch_ranges.close_leftovers, stack, owner)
            if options.ops:
                held.callback(self.ops.start())
            return held.pop_all()

    def _hold(self, options: LabelOptions, held: contextlib.ExitStack) -> None:
        """Hold the hooks that cost little outside captures, and that the compiler does not see."""
        if options.backward or options.ops:
            held.callback(self.backward.hold())
        if options.collectives and torch_collectives.in_use():
            with warn_on_failure("Labelling collectives"):
                held.callback(self.collectives.hold())
        if (options.modules or options.ops) and torch_compiled.compiler_is_loaded():
            held.callback(self.compiled.patches.hold())
            held.callback(self.compiled.error_patches.hold())
        if options.modules:
            held.callback(self.modules.hold())
            held.callback(self.ranges.hold())
        if options.ops and (callbacks := self.ops.load()):
            held.callback(callbacks.wrappers.hold())

    def _share_with_other_pieces(self, options: LabelOptions) -> torch_modules.Trees:
        """Inside a call of a model, keep the hooks and the models' trees until that call returns. Return the trees.

        A server captures a graph for each layer in one call, each in less time than it takes to set these up."""
        # The hooks hide from the compiler as they are put on, so it must not be imported while they stay.
        if not torch_compiled.compiler_is_loaded() or (call := self.until_call_returns()) is None:
            return {}
        if call not in self._trees_in_call:
            self._trees_in_call[call] = {}
            call.callback(self._trees_in_call.pop, call)
            self._hold(options, call)
        return self._trees_in_call[call]

    def label_eager_collectives(self, options: LabelOptions) -> contextlib.ExitStack:
        """Give the collectives of all threads their fields, until the result is closed."""

        def hide_from_compiler() -> None:
            # The hooks hide themselves as they are installed, if the compiler is loaded by then.
            with self.collectives.paused():
                pass

        held = contextlib.ExitStack()
        if options.collectives and torch_collectives.in_use():
            with warn_on_failure("Labelling collectives"):
                release = self.collectives.hold()
                # Otherwise they stay, and only pass each call on.
                if torch_collectives.can_be_removed_at_any_time():
                    held.callback(release)
                if not torch_compiled.compiler_is_loaded():
                    held.callback(when_imported(private.COMPILER, hide_from_compiler))
        return held

    def _base_frame(self, options: LabelOptions, namer: torch_modules.Namer) -> Frame:
        """Make a capture's outermost frame, inside the backward node or the modules that are running as it begins."""
        base = Frame(self.captures.stack.current()).hand_down(options=options, namer=namer)
        inner = self.autograd.under_running_node(base) if options.backward else base
        if options.modules and inner is base:
            inner = namer.enter_running(base)
        return inner


class TorchCapture:
    """Labels one capture. Create it just after the capture has begun, on the capturing thread."""

    def __init__(self, hooks: LabelHooks, options: LabelOptions, name: str | None) -> None:
        with contextlib.ExitStack() as held:
            current_stream = private.current_stream_getter()
            held.callback(hooks.streams.hold())
            held.enter_context(hooks.label_thread(options))
            self._watcher = Watcher(hooks.captures, current_stream(), name, current_stream, sees_forks=True)
            held.callback(self._watcher.abandon)
            self._held = held.pop_all()

    def on_close(self, callback: Callable[[], object]) -> None:
        self._held.callback(callback)

    def abandon(self) -> None:
        self._held.close()

    def finish(self) -> Draft | None:
        with self._held:
            return self._watcher.finish()
