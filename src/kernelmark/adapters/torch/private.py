"""Looks up private PyTorch APIs by name. Where one is missing, we label less and warn.

This lists those that labelling shares. A module that alone needs one declares its own `Api`, so search for that name to
find them all. Private attributes of PyTorch's objects, and the layouts that `record_function` and `probed` check, are
read where they are used. `host` reaches the profiler and the current stream without importing torch.

A release before `OLDEST_RELEASE` may have an API under the same name with another meaning, so there we use none that
makes automatic labels.
"""

from __future__ import annotations

import functools
import importlib
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernelmark.adapters.patches import Function, Patches, hidden_from_warnings
from kernelmark.model.errors import warn_once

OLDEST_RELEASE = 2, 7
"""The first whose RecordFunction gives an op's overload. The Makefile and docs/troubleshooting.md name it too."""

_RELEASE = re.compile(r"(\d+)\.(\d+)")

COMPILER = "torch._dynamo"
"""Wait for this package, not for a module in it. While such a module is imported, the package is only half made."""

BACKWARD = "backward kernels do not get their forward scope"
COLLECTIVES = "collectives get no fields"
COMPILED = "compiled kernels get no module"
REWRITTEN = "kernels that the compiler rewrites may get no module"
OPS = "graphed kernels get no op, and eager ones no automatic labels"


def is_before(release: tuple[int, int]) -> bool:
    """Whether this PyTorch is older than `release`. A build whose version is no number counts as new."""
    numbers = _RELEASE.match(torch.__version__)
    return numbers is not None and (int(numbers[1]), int(numbers[2])) < release


def check_release() -> bool:
    """Whether kernelmark supports this release of PyTorch. If it does not, this warns once."""
    if not is_before(OLDEST_RELEASE):
        return True
    oldest = ".".join(map(str, OLDEST_RELEASE))
    warn_once(
        f"PyTorch {torch.__version__} is too old for automatic labels, so kernels get only the program's own marks. "
        f"Use PyTorch {oldest} or later."
    )
    return False


class Api(NamedTuple):
    """A private function or value, which may be missing from the PyTorch that is installed."""

    module: str
    attribute: str
    without_it: str | None
    """What the user loses. None where there is a slower way to the same result."""
    needed_by_marks: bool = False
    """The program's own marks would be wrong without it, so it is used on releases before the oldest too."""

    def _locate(self) -> tuple[object, str] | None:
        if self.without_it and not self.needed_by_marks and not check_release():
            return None
        *path, name = self.attribute.split(".")
        try:
            owner = functools.reduce(
                getattr, path, sys.modules.get(self.module) or importlib.import_module(self.module)
            )
            getattr(owner, name)
        except (ImportError, AttributeError):
            if self.without_it:
                warn_once(f"PyTorch {torch.__version__} has no {self.module}.{self.attribute}, so {self.without_it}.")
            return None
        return owner, name

    def get(self) -> Any:
        """Return it, or None if it is missing."""
        location = self._locate()
        return location and getattr(*location)

    def wrap(self, patches: Patches, make_wrapper: Callable[[Any], Function]) -> bool:
        """Replace it with a wrapper until `patches` is closed, and return whether it was there."""
        location = self._locate()
        if location:
            patches.wrap(*location, make_wrapper)
        return bool(location)


RAW_STREAM = Api("torch", "_C._cuda_getCurrentRawStream", None)
SET_STREAM = Api("torch", "_C._cuda_setStream", "nodes on side streams may lack their stream", needed_by_marks=True)
PREPARE_PROFILER = Api("torch.autograd.profiler", "profile._prepare_trace", None)

MODULE_CALL = Api("torch", "nn.Module._call_impl", "kernels get no module")
NVTX_PUSH = Api("torch", "cuda.nvtx._nvtx.rangePushA", None)
NVTX_POP = Api("torch", "cuda.nvtx._nvtx.rangePop", None)

KEY_SET = Api("torch", "_C.DispatchKeySet", OPS)
PARSE_KEY = Api("torch", "_C._dispatch_key_parse", OPS)
KEYS_OF_TENSOR = Api("torch", "_C._dispatch_keys", OPS)
OPS_WITH_KERNEL = Api("torch", "_C._dispatch_get_registrations_for_dispatch_key", OPS)
ALL_SCHEMAS = Api("torch", "_C._jit_get_all_schemas", OPS)
SET_PYOBJECT_DISPATCH = Api("torch._ops", "OpOverload._enable_pyobj_dispatch", None)
CUSTOM_OPS = Api("torch._library.custom_ops", "OPDEFS", "the kernels of custom ops may get no op")
FLOP_FORMULAS = Api("torch.utils.flop_counter", "flop_registry", "custom ops get no FLOPs")

SEQUENCE_NUMBER = Api("torch", "_C._autograd._get_sequence_nr", BACKWARD)
RUNNING_NODE = Api("torch", "_C._current_autograd_node", BACKWARD)
RUN_BACKWARD = Api("torch.autograd", "_engine_run_backward", BACKWARD)
CHECKPOINT = Api("torch.utils.checkpoint", "_CheckpointFrame.__init__", "recomputed kernels nest too deep")

KEYS_AFTER = Api("torch", "_C._dispatch_keyset_full_after", COLLECTIVES)
DISPATCH_KEYS = Api("torch", "_C.DispatchKey", COLLECTIVES)
DESTROY_LIBRARY = Api("torch", "library.Library._destroy", COLLECTIVES)
START_COALESCING = Api("torch.distributed", "ProcessGroup._start_coalescing", "coalesced collectives get no fields")
END_COALESCING = Api("torch.distributed", "ProcessGroup._end_coalescing", "coalesced collectives get no fields")

AROUND_COMPILED_CALL = Api(
    "torch._dynamo.eval_frame",
    "set_skip_guard_eval_unsafe",
    "module and op labels are off, lest they cause a recompile",
)
MAKE_DISABLED_WRAPPER = Api("torch._dynamo.eval_frame", "DisableContext.__call__", None)
SKIP_CODE = Api("torch._dynamo.eval_frame", "skip_code", None)
RUN_GENERATED_CODE = Api("torch._inductor.output_code", "CompiledFxGraph.__call__", None)
CODEGEN_GRAPH = Api("torch._inductor.scheduler", "Scheduler._codegen", COMPILED)
CODEGEN_NODE = Api("torch._inductor.scheduler", "Scheduler.enter_context", COMPILED)
CODEGEN_STATE = Api("torch._inductor.virtualized", "V", COMPILED)
CACHE_KEY = Api("torch._inductor.codecache", "FxGraphHashDetails.__init__", COMPILED)
APPLY_REPLACEMENT = Api("torch._inductor.pattern_matcher", "ReplacementPatternEntry.apply", REWRITTEN)
APPLY_GRAPH_PATTERN = Api("torch._inductor.pattern_matcher", "GraphPatternEntry.apply", REWRITTEN)

VLLM_BACKEND = "vllm.compilation.backends"


def current_stream_getter() -> Callable[[], int]:
    """Return a function that gives the current device's current stream.

    The public way takes about 6 µs, which is most of a scope's budget."""
    raw_stream = RAW_STREAM.get()
    if raw_stream is None:
        return lambda: int(torch.cuda.current_stream().cuda_stream)
    return functools.partial(raw_stream, -1)


def sequence_number_of(node: Any) -> int:
    return int(node._sequence_nr())


def schema_of(op: Any) -> Any:
    return op._schema


def address_of(tensor: Any) -> int:
    """Return the address of the tensor's C++ object, a `TensorImpl`."""
    return int(tensor._cdata)


def untraced(hook: Function) -> Function:
    """Keep the compiler out of a hook that compiled code calls between two of its graphs."""
    hook = hidden_from_warnings(hook)
    if not hasattr(sys.modules.get(COMPILER), "disable"):
        return hook
    # Hiding the wrapper too gives it a code object that the compiler has not met. Meeting one counts as a compilation.
    disabled: Function = torch.compiler.disable(hook)
    return skipped(disabled)


def skipped(hook: Function) -> Function:
    """Keep the compiler out of a hook's own code. This costs its calls nothing, and leaves what it calls as it was."""
    hook = hidden_from_warnings(hook)
    if skip_code := SKIP_CODE.get():
        skip_code(hook.__code__)
    return hook
