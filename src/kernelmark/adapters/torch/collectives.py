"""Gives collectives the fields that torch.profiler gives eager ones, and captured ones a lane per process group.

Every form (blocking, asynchronous, functional, compiled, or issued from C++ by DDP) passes through the dispatcher's
`c10d` ops, so that is where we stand. Other ops are not touched.
"""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from kernelmark.adapters.options import options_of
from kernelmark.adapters.patches import Function, Patches
from kernelmark.adapters.torch import private
from kernelmark.adapters.torch.scopes import Scopes, is_in_capture
from kernelmark.capture.stack import Frame
from kernelmark.capture.watcher import Captures
from kernelmark.model.errors import warn_on_failure
from kernelmark.model.fields import COLLECTIVE, COLLECTIVE_FIELDS, PROCESS_GROUP_LANE
from kernelmark.model.labels import Fields

_KINETO_NAMES = {
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "allgather_": "all_gather",
    "_allgather_base_": "_allgather_base",
    "allgather_into_tensor_coalesced_": "allgather_into_tensor_coalesced",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "_reduce_scatter_base",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor_coalesced",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_allv",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "gather_": "gather",
    "scatter_": "scatter",
    "send": "send",
    "recv_": "recv",
}
_KINETO_DTYPES = {
    "float32": "Float",
    "float64": "Double",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "bool": "Bool",
    "uint8": "Byte",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}
_KEY = "BackendSelect"
"""Every op passes this dispatch key, in inference mode too, and `c10d` has nothing on it."""

_GET_KERNEL = getattr(torch.library, "get_kernel", None)
"""PyTorch has it from 2.9."""
_recent_kernels: deque[object] = deque(maxlen=16 * len(_KINETO_NAMES))
"""The dispatcher frees a kernel when it is removed, even if another thread has entered it and is waiting for the GIL.
These references keep the kernels of the last installations alive for that moment."""

_Coalescing = dict[str, list[Fields]]
"""By group name, the calls that wait to be launched as one kernel."""


def _flat(tensors: Any) -> list[Any]:
    """List the tensors in an argument, which may be a tensor or nested lists of them."""
    return [leaf for item in tensors for leaf in _flat(item)] if isinstance(tensors, list | tuple) else [tensors]


def _fields(name: str, group: Any, inputs: list[Any], outputs: list[Any], splits: tuple[Any, Any]) -> Fields:
    """Make the fields of one collective, under the names and in the spelling of torch.profiler."""
    dtype = str((inputs or outputs)[0].dtype).removeprefix("torch.")
    try:
        ranks = torch.distributed.get_process_group_ranks(group)
    except (KeyError, ValueError):
        ranks = []
    values = (
        name,
        _KINETO_DTYPES.get(dtype, dtype.capitalize()),
        sum(tensor.numel() for tensor in inputs),
        sum(tensor.numel() for tensor in outputs),
        group.size(),
        *(str(list(split)) for split in splits),
        group.group_name,
        group.group_desc,
        str(ranks),
    )
    return dict(zip(COLLECTIVE_FIELDS, values, strict=True))


def _describe(op_name: str, given: dict[str, Any]) -> Fields:
    """Make the fields of a call of a `c10d` op, from its arguments by name."""
    inputs, outputs = (
        _flat(next((value for key, value in given.items() if key.startswith((side, "tensors"))), []))
        for side in ("input", "output")
    )
    splits = given.get("input_split_sizes", []), given.get("output_split_sizes", [])
    if op_name == "alltoall_":
        splits = [tensor.numel() for tensor in inputs], [tensor.numel() for tensor in outputs]
    group = torch.distributed.ProcessGroup.unbox(given["process_group"])
    return _fields(_KINETO_NAMES[op_name], group, inputs, outputs, splits)


def _lane(parent: Frame, described: Fields) -> str | None:
    """Return the lane of a collective's process group, or None if the program has chosen one."""
    chosen = next((frame for frame in reversed(parent.lineage()) if frame.names or frame.lane is not None), None)
    if chosen is not None and chosen.lane is not None:
        return None
    name, description = described["Process Group Name"], described["Process Group Description"]
    return f"{PROCESS_GROUP_LANE}{name}" + ("" if description in ("", "undefined") else f" ({description})")


@contextlib.contextmanager
def _labelled(captures: Captures, scopes: Scopes, described: Fields | None) -> Iterator[None]:
    """Run a block in a frame with a collective's fields, if it has any."""
    stack = captures.stack
    parent = None if described is None else scopes.current()
    if described is None or parent is None:
        yield
        return
    lane = None
    if is_in_capture(parent):
        # The backend launches on a stream of its own.
        captures.expect_branches()
        lane = _lane(parent, described)
    frame = Frame(parent, (), described, lane)
    stack.enter(frame, frame)
    try:
        yield
    finally:
        stack.leave(frame)


def _kernel(captures: Captures, scopes: Scopes, coalescing: _Coalescing, op_name: str, later_keys: Any) -> Function:
    """Make the dispatcher's kernel for one op. It labels the call, and passes it on to `later_keys`."""
    op = getattr(torch.ops.c10d, op_name).default
    parameters = [argument.name for argument in private.schema_of(op).arguments]

    def run(keys: Any, *args: Any, **kwargs: Any) -> object:
        described = None
        if options_of(scopes.current()).collectives:
            with warn_on_failure("Describing a collective"):
                described = _describe(op_name, dict(zip(parameters, args, strict=False)) | kwargs)
                coalescing.get(described["Process Group Name"], []).append(described)
        with _labelled(captures, scopes, described):
            return op.redispatch(keys & later_keys, *args, **kwargs)

    return private.untraced(run)


def _starting(coalescing: _Coalescing, start: Function) -> Function:
    def start_coalescing(group: Any, *args: object, **kwargs: object) -> object:
        with warn_on_failure("Describing a collective"):
            coalescing[group.group_name] = []
        return start(group, *args, **kwargs)

    return private.untraced(start_coalescing)


def _ending(captures: Captures, scopes: Scopes, coalescing: _Coalescing, end: Function) -> Function:
    def end_coalescing(group: Any, *args: object, **kwargs: object) -> object:
        described = None
        with warn_on_failure("Describing a collective"):
            if calls := coalescing.pop(group.group_name, None):
                described = functools.reduce(_together, calls)
        with _labelled(captures, scopes, described):
            return end(group, *args, **kwargs)

    return private.untraced(end_coalescing)


def _together(one: Fields, other: Fields) -> Fields:
    """Merge the fields of two calls that are launched as one kernel. Element counts add up only within one dtype."""
    merged = {key: value for key, value in one.items() if other.get(key) == value and not key.endswith("nelems")}
    if "dtype" in merged:
        merged |= {key: one[key] + other[key] for key in ("In msg nelems", "Out msg nelems")}
    return {COLLECTIVE: "coalesced"} | merged


def install(captures: Captures, scopes: Scopes, patches: Patches) -> None:
    """Register our kernels for the `c10d` ops and hook coalescing, until `patches` is closed."""
    apis = private.KEYS_AFTER, private.DISPATCH_KEYS, private.DESTROY_LIBRARY
    found = [api.get() for api in apis]
    if not all(found):
        return
    keys_after, keys, destroy = found
    library = torch.library.Library("c10d", "IMPL")
    patches.callback(destroy, library)
    coalescing: _Coalescing = {}
    later_keys = keys_after(getattr(keys, _KEY))
    for op_name in _KINETO_NAMES:
        if hasattr(torch.ops.c10d, op_name):
            library.impl(op_name, _kernel(captures, scopes, coalescing, op_name, later_keys), _KEY, with_keyset=True)
            if _GET_KERNEL is not None:
                _recent_kernels.append(_GET_KERNEL(f"c10d::{op_name}", _KEY))
    private.START_COALESCING.wrap(patches, functools.partial(_starting, coalescing))
    private.END_COALESCING.wrap(patches, functools.partial(_ending, captures, scopes, coalescing))


def in_use() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def can_be_removed_at_any_time() -> bool:
    """Whether the hooks can come off while other threads issue collectives. See `_recent_kernels`."""
    return _GET_KERNEL is not None
