"""Compiled code as it runs: keeps our hooks out of the compiler's sight, and takes its provenance instead.

All of this runs inside the program's compiled calls, so every entry point turns a failure of ours into a warning.
"""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from kernelmark.adapters import frames
from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.options import options_of
from kernelmark.adapters.patches import Function, Patches, SharedPatches
from kernelmark.adapters.torch import inductor_codegen, private
from kernelmark.adapters.torch.backward import BackwardHooks
from kernelmark.adapters.torch.compiled_modules import Chain, ModuleFrames, Relocation, parse_chain
from kernelmark.adapters.torch.compiled_sizes import size_fields
from kernelmark.adapters.torch.scopes import Scopes
from kernelmark.adapters.torch.weight_owners import Owner, owners_of
from kernelmark.capture.stack import Frame, ScopeStack, common_frame
from kernelmark.model import fields
from kernelmark.model.errors import warn_of_failure, warn_on_failure, warn_once
from kernelmark.model.labels import Fields

_WRAPPERS = "compile_wrapper", "_fn"
"""The name of the function that `torch.compile` returns, from PyTorch 2.8 and before it."""
_SET_ON_THE_WAY_IN = "prior_skip_guard_eval_unsafe"
"""A variable of that function. It exists once the function has called our hook for the first time."""

_LABELLING = "Labelling compiled code"
_HIDING = "Hiding kernelmark's hooks from the compiler"


def is_compile_wrapper(code: CodeType) -> bool:
    """Whether this is the code of a function that `torch.compile` returned."""
    # On PyTorch 2.7, `torch.compiler.disable` returns a function of the same name, which makes the same calls.
    return code.co_name in _WRAPPERS and code not in _code_of_disabled_wrappers()


@functools.cache
def _code_of_disabled_wrappers() -> tuple[CodeType, ...]:
    make_wrapper = private.MAKE_DISABLED_WRAPPER.get()
    constants = () if make_wrapper is None else make_wrapper.__code__.co_consts
    return tuple(constant for constant in constants if isinstance(constant, CodeType))


class _Call:
    """One run of a generated function. The lines that `inductor_codegen` wrote into it call these methods."""

    def __init__(self, stack: ScopeStack, parent: Frame, region_of: _Call | None, number: int) -> None:
        """`region_of` is the call that this one is a nested region of. `number` grows with each call."""
        self.number = number
        self._stack = stack
        self._options = options_of(parent)
        self._chain: Chain = ()
        self._relocate: Callable[[Chain], Chain] = tuple
        self._call_site = None if region_of is None else region_of._chain
        if region_of is not None:
            self.modules: ModuleFrames = region_of.modules
        elif self._options.modules and "backward_of" not in parent.inherited:
            base = parent.inherited["namer"].enter_running(parent)
            self.modules = _shared_frames(base) if self._options.eager else ModuleFrames(base)
        else:
            self.modules = ModuleFrames(parent)

    def serve(self, users: str, inputs: list[Any]) -> None:
        """Find out from the inputs of code that several modules share which of them it runs for now."""
        self._relocate = _relocation(users, owners_of(self.modules.running, inputs), self._call_site)

    def kernel(self, described: str, varying_sizes: Callable[[], tuple[int, ...]] = tuple) -> None:
        """Open the scope of the kernel that comes next, in place of the last one's."""
        frame = Frame(self.modules.base)
        try:
            frame = self._frame(_parse(described), _op_fields(described, varying_sizes) if self._options.ops else {})
        except Exception as error:
            warn_of_failure(_LABELLING, error)
        try:
            self._stack.replace(self, frame.hand_down(compiled_call=self))
        except Exception as error:
            warn_of_failure(_LABELLING, error)

    def end(self) -> None:
        """Close the scope of the last kernel."""
        try:
            self._stack.leave(self)
        except Exception as error:
            warn_of_failure(_LABELLING, error)

    def _frame(self, kernel: _Kernel, op_fields: Fields) -> Frame:
        """Make a kernel's frame, under the module that holds all its main ops. `op_fields` may be added to."""
        if not self._options.modules:
            return Frame(self.modules.base, (), op_fields)
        chains = [self._relocate(chain) for chain in kernel.main]
        self._chain = chains[0] if len(chains) == 1 else ()
        main = [self.modules.frame_of(chain) for chain in chains]
        others = [self.modules.frame_of(self._relocate(chain)) for chain in kernel.others]
        if len(main + others) > 1 and len(owners := sorted(set(map(_module_name, main + others)) - {""})) > 1:
            op_fields[fields.OWNERS] = owners
        parent = common_frame(main) or self.modules.frame_of(self._call_site or ())
        # Work outside all submodules, such as a loss, is named by its function.
        names = (kernel.function,) if kernel.function and parent is self.modules.base else ()
        return Frame(parent, names, op_fields)


@functools.lru_cache(1)
def _shared_frames(base: Frame) -> ModuleFrames:
    """Return the same `ModuleFrames` for the same base, as the pieces of one model have outside captures."""
    return ModuleFrames(base)


@functools.lru_cache(1 << 12)
def _relocation(users: str, owners: tuple[Owner | None, ...], call_site: Chain | None) -> Callable[[Chain], Chain]:
    """Return a cached `Relocation`. A server runs each piece for the same layers again at every batch size."""
    return functools.cache(Relocation(list(map(parse_chain, json.loads(users))), owners, call_site))


class _Kernel(NamedTuple):
    """What `provenance.describe` wrote about one kernel."""

    main: list[Chain]
    others: list[Chain]
    function: str | None
    sizes: dict[str, Any]
    """As `SizeWriter` wrote them."""
    op_fields: Fields


@functools.lru_cache(1 << 14)
def _parse(described: str) -> _Kernel:
    known = json.loads(described)
    main, others = (list(map(parse_chain, known.pop(key, ()))) for key in ("main", "others"))
    return _Kernel(main, others, known.pop("function", None), known.pop("sizes", {}), known)


def _op_fields(described: str, varying_sizes: Callable[[], tuple[int, ...]]) -> Fields:
    """Return a kernel's op and source, with its shapes, FLOPs and bytes if its sizes are known by now."""
    try:
        varying = varying_sizes()
    except NameError:
        # The size depends on data that the code has yet to compute.
        return dict(_parse(described).op_fields)
    return dict(_sized_op_fields(described, varying))


@functools.lru_cache(1 << 14)
def _sized_op_fields(described: str, varying: tuple[int, ...]) -> Fields:
    kernel = _parse(described)
    return kernel.op_fields | (size_fields(kernel.sizes, varying) if kernel.sizes else {})


def _module_name(frame: Frame) -> str:
    """Return the name of the innermost module around a frame, or ""."""
    while fields.MODULE not in frame.fields and frame.parent is not None:
        frame = frame.parent
    return str(frame.fields.get(fields.MODULE, ""))


class CompiledHooks:
    """Receives the calls from generated code, and takes `paused_hooks` off while any compiled function runs."""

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
        self.error_patches = SharedPatches(self._install_for_errors)
        """Needed beside `patches` only while generated code opens scopes."""

    def pause_for_calls_under_way(self) -> None:
        """Pause our hooks for the compiled calls that are running already.

        A profile can begin inside a compiled call, at a replay, and go on after it."""
        with warn_on_failure(_HIDING):
            for wrapper in frames.running(_WRAPPERS):
                is_new = is_compile_wrapper(wrapper.f_code) and wrapper not in self._open_calls
                if is_new and _SET_ON_THE_WAY_IN in frames.locals_of(wrapper):
                    self._pause(wrapper)

    def _pause(self, wrapper: FrameType) -> None:
        """Take our hooks off until the compiled call that runs in the frame `wrapper` ends."""
        pauses = contextlib.ExitStack()
        for pause in self._paused_hooks:
            # One by one, because each hook that stays in the compiler's sight can cause a recompile.
            try:
                pauses.enter_context(pause())
            except Exception as error:
                warn_of_failure(_HIDING, error)
        self._open_calls[wrapper] = pauses, self._calls_with_provenance

    def _resume(self, wrapper: FrameType) -> None:
        """Put our hooks back as the compiled call in the frame `wrapper` ends, and close what it left open."""
        pauses, calls_before = self._open_calls.pop(wrapper)
        pauses.close()
        options = options_of(self._stack.current())
        self._end_calls_after(calls_before)
        if calls_before == self._calls_with_provenance and options.modules and not options.eager:
            _warn_without_provenance()

    def _end_calls_after(self, number: int) -> None:
        """Close the scopes of this thread's runs of generated code that began after the one with that number.

        Code that raises never reaches its `END` line, and its scope would label all later work."""
        frame = self._stack.current()
        while frame is not None and type(frame.owner) is _Call and frame.owner.number > number:
            frame.owner.end()
            frame = frame.previous

    def _ending_on_error(self, run: Function) -> Function:
        """Wrap the call of generated code. vLLM and others make it with no wrapper of `torch.compile` around it."""

        def run_and_end_on_error(*args: object, **kwargs: object) -> object:
            calls_before = self._calls_with_provenance
            try:
                return run(*args, **kwargs)
            except BaseException:
                self._end_calls_after(calls_before)
                raise

        return private.skipped(run_and_end_on_error)

    def _install_for_errors(self, patches: Patches) -> None:
        api = private.RUN_GENERATED_CODE
        patches.callback(when_imported(api.module, lambda: api.wrap(patches, self._ending_on_error)))

    def _begin_call(self, makes_node: bool, is_region: bool = False, *shared: Any) -> _Call | None:
        """Start a run of generated code, which calls this first. With None for an answer, it skips the rest of our
        lines."""
        self._calls_with_provenance += 1
        with warn_on_failure(_LABELLING):
            parent = self._autograd.current()
            if parent is not None and (options_of(parent).modules or options_of(parent).ops):
                region_of = parent.inherited.get("compiled_call") if is_region else None
                call = _Call(self._stack, parent, region_of, self._calls_with_provenance)
                if shared:
                    call.serve(*shared)
                if makes_node:
                    self._autograd.forward_log.claim_newest(call.modules.base)
                return call
        return None

    def _pausing(self, set_flag: Function) -> Function:
        """Wrap a function that the compiler's wrapper calls on its way in and on its way out, both times with tracing
        off."""

        def set_flag_and_pause(*args: object, **kwargs: object) -> object:
            try:
                wrapper = sys._getframe(1)
                if wrapper in self._open_calls:
                    self._resume(wrapper)
                elif is_compile_wrapper(wrapper.f_code):
                    self._pause(wrapper)
            except Exception as error:
                warn_of_failure(_HIDING, error)
            return set_flag(*args, **kwargs)

        return set_flag_and_pause

    def _install(self, patches: Patches) -> None:
        # Generated code looks this name up at each call, and does nothing while it is absent.
        globals()[inductor_codegen.ENTRY] = self._begin_call
        patches.callback(globals().pop, inductor_codegen.ENTRY)

        @patches.callback
        def end_pauses() -> None:
            while self._open_calls:
                with warn_on_failure(_HIDING):
                    self._open_calls.popitem()[1][0].close()

        private.AROUND_COMPILED_CALL.wrap(patches, self._pausing)


def _warn_without_provenance() -> None:
    # After a failure of ours, which has had its own warning, this advice would be wrong.
    if not inductor_codegen.failures:
        warn_once(
            "a compiled function in this capture carries no provenance, so its kernels get only the scope around it. "
            "Use the Inductor backend, and call km.enable(modules=True) before the function's first call."
        )


def compiler_is_loaded() -> bool:
    return private.AROUND_COMPILED_CALL.module in sys.modules
