"""Compiled code during a capture: keeps our hooks out of the compiler's sight, and takes its provenance instead."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType

from kernelmark.adapters.options import options_of
from kernelmark.adapters.patches import Function, Patches, SharedPatches
from kernelmark.adapters.torch import modules as torch_modules
from kernelmark.adapters.torch import private
from kernelmark.adapters.torch.backward import BackwardHooks
from kernelmark.adapters.torch.forward_log import ForwardLog
from kernelmark.adapters.torch.inductor_codegen import ModuleChain
from kernelmark.adapters.torch.modules import Namer, Place, place_of
from kernelmark.adapters.torch.scopes import Scopes
from kernelmark.capture.stack import Frame, ScopeStack, common_frame
from kernelmark.model import fields
from kernelmark.model.errors import warn_on_failure, warn_once
from kernelmark.model.labels import Fields

_WRAPPERS = "compile_wrapper", "_fn"
_SET_ON_THE_WAY_IN = "prior_skip_guard_eval_unsafe"


class _Call:
    """One run of a generated function. The lines that `inductor_codegen` wrote into it call these methods."""

    def __init__(self, stack: ScopeStack, forward_log: ForwardLog, parent: Frame, makes_node: bool) -> None:
        self._stack = stack
        self._options = options_of(parent)
        self._namer: Namer = parent.inherited["namer"]
        in_backward = "backward_of" in parent.inherited
        self._base = self._namer.enter_running(parent) if self._options.modules and not in_backward else parent
        self._frames: dict[tuple[tuple[str, str], ...], Frame] = {(): self._base}
        if makes_node:
            forward_log.claim_newest(self._base)

    def kernel(self, provenance: str) -> None:
        frame = Frame(self._base)
        with warn_on_failure("Labelling a compiled kernel"):
            chains, ops = json.loads(provenance)
            owners = [self._frame_of(tuple(map(tuple, chain))) for chain in chains if self._options.modules]
            frame = Frame(common_frame(owners) or self._base, (), self._fields(owners, ops))
        self._stack.replace(self, frame)

    def end(self) -> None:
        self._stack.leave(self)

    def _fields(self, owners: list[Frame], ops: list[str]) -> Fields:
        found: Fields = {}
        names = sorted({_module_name(owner) for owner in owners} - {""})
        if len(names) > 1:
            found[fields.OWNERS] = names
        if ops and self._options.ops:
            short = ", ".join(dict.fromkeys(fields.op_name(op).removeprefix("aten.") for op in ops))
            found[fields.OP] = ops[0] if len(ops) == 1 else f"fused({short})"
        return found

    def _frame_of(self, chain: tuple[tuple[str, str], ...]) -> Frame:
        if chain not in self._frames:
            self._frames[chain] = self._step(self._frame_of(chain[:-1]), list(chain))
        return self._frames[chain]

    def _step(self, parent: Frame, chain: ModuleChain) -> Frame:
        (variable, path), class_name = _parse(chain[-1][0]), chain[-1][1]
        outer = place_of(parent)
        if class_name == "OptimizedModule":
            return parent
        # The nearest module around this one whose own expression starts this one's.
        for depth in range(len(chain) - 1, 0, -1):
            holder_variable, holder_path = _parse(chain[depth - 1][0])
            holder = place_of(self._frame_of(tuple(chain[:depth])))
            if outer and holder and holder_variable == variable and path[: len(holder_path)] == holder_path:
                return self._member(parent, outer, holder, path[len(holder_path) :], class_name)
        running = place_of(self._base)
        if outer and running and not path and class_name == running.class_name and len(chain) == 1:
            return parent
        if (
            outer
            and running
            and path
            and variable == "self"
            and type(running.find(".".join(path))).__name__ == class_name
        ):
            return self._member(parent, outer, running, path, class_name)
        title = ".".join([variable] * (variable != "self") + list(path)) if path else class_name
        return torch_modules.root_frame(parent, title, Place("", class_name))

    @staticmethod
    def _member(parent: Frame, outer: Place, holder: Place, path: tuple[str, ...], class_name: str) -> Frame:
        if not path:
            return parent
        dotted = ".".join(filter(None, (holder.dotted, *path)))
        return torch_modules.member_frame(parent, outer, Place(dotted, class_name, holder.root))


def _module_name(frame: Frame) -> str:
    return next((str(f.fields[fields.MODULE]) for f in reversed(frame.lineage()) if fields.MODULE in f.fields), "")


@functools.cache
def _parse(expression: str) -> tuple[str, tuple[str, ...]]:
    """`L['self'].layers[0].mlp` gives ("self", ("layers", "0", "mlp"))."""
    words = re.findall(r"[^\s.,()\[\]'\"]+", expression)
    start = next((at + 1 for at, word in enumerate(words) if word in ("L", "G")), 0)
    variable, *path = words[start:] or [expression]
    # An expression such as `list(dict.keys(...))[2]` hides the name, and keeps its odd words as a best effort.
    return variable, tuple(word for word in path if word not in ("_modules", "_orig_mod"))


class CompiledHooks:
    def __init__(
        self,
        scopes: Scopes,
        autograd: BackwardHooks,
        paused_hooks: Iterable[Callable[[], contextlib.AbstractContextManager[None]]],
    ) -> None:
        self._stack = scopes.stack
        self._autograd = autograd
        self._paused_hooks = paused_hooks
        self._open_calls: dict[FrameType, tuple[contextlib.ExitStack, int]] = {}
        self._calls_with_provenance = 0
        self.patches = SharedPatches(self._install)

    def pause_for_calls_under_way(self) -> None:
        """A profile can begin inside a compiled call, at a replay, and go on after it."""
        for innermost in sys._current_frames().values():
            for frame, _ in traceback.walk_stack(innermost):
                is_wrapper = frame.f_code.co_name in _WRAPPERS and frame not in self._open_calls
                if is_wrapper and _SET_ON_THE_WAY_IN in frame.f_locals:
                    self._pause(frame)

    def _pause(self, wrapper: FrameType) -> None:
        pauses = contextlib.ExitStack()
        for pause in self._paused_hooks:
            pauses.enter_context(pause())
        self._open_calls[wrapper] = pauses, self._calls_with_provenance

    def _begin_call(self, makes_node: bool) -> _Call | None:
        if (parent := self._autograd.current()) is not None and (options_of(parent).modules or options_of(parent).ops):
            self._calls_with_provenance += 1
            with warn_on_failure("Labelling a compiled function"):
                return _Call(self._stack, self._autograd.forward_log, parent, makes_node)
        return None

    def _pausing(self, set_flag: Function) -> Function:
        """The compiler's wrapper calls this function on its way in and on its way out, both times with tracing off."""

        def set_flag_and_pause(value: object) -> object:
            wrapper = sys._getframe(1)
            if wrapper in self._open_calls:
                pauses, calls_before = self._open_calls.pop(wrapper)
                pauses.close()
                options = options_of(self._stack.current())
                if calls_before == self._calls_with_provenance and options.modules and not options.eager:
                    _warn_without_provenance()
            elif wrapper.f_code.co_name in _WRAPPERS:
                self._pause(wrapper)
            return set_flag(value)

        return set_flag_and_pause

    def _install(self, patches: Patches) -> None:
        # Generated code looks this name up at each call, and does nothing while it is absent.
        globals()["begin_call"] = self._begin_call
        patches.callback(globals().pop, "begin_call")

        @patches.callback
        def end_pauses() -> None:
            while self._open_calls:
                self._open_calls.popitem()[1][0].close()

        private.AROUND_COMPILED_CALL.wrap(patches, self._pausing)


def _warn_without_provenance() -> None:
    warn_once(
        "a compiled function in this capture carries no provenance, so its kernels get only the scope around it. "
        "Use the Inductor backend, and call km.enable(modules=True) before the function's first call."
    )


def compiler_is_loaded() -> bool:
    return private.AROUND_COMPILED_CALL.module in sys.modules
