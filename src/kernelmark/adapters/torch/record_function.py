"""The native callbacks that see PyTorch's ops (native/torch_ops.cpp), and the check that they read this PyTorch right.

A dispatch mode would be simpler, but it sends ops down other paths, which launch other kernels. A ctypes callback would
swallow a KeyboardInterrupt, and is too slow for eager code.
"""

from __future__ import annotations

import ctypes
import json
import struct
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_uint64, c_void_p, py_object
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from kernelmark.adapters.patches import Patches, SharedPatches
from kernelmark.adapters.torch import custom_ops, private, triton_kernels
from kernelmark.cuda import native
from kernelmark.model.errors import KernelmarkError, warn_once
from kernelmark.record import interpreter

OpListener = Callable[[str, bool], None]
"""Takes a call's description, and whether the call has ended."""

_ALWAYS = (1 << 64) - 1
_WRAPPER_KEYS = ("Python", "Functionalize", "FuncTorchBatched", "FuncTorchGradWrapper", "Batched")
_SNAPSHOT = struct.Struct("200x q 8x q 56x q q 8x q")
"""In a RecordFunction: the sequence number, the count of inputs, both ends of the outputs, and the forward thread."""
_REQUESTS = struct.Struct("88x q B ? ?")
"""Before those: the thread, the kind of call, and whether the callbacks need the inputs and the outputs."""
_TAGS = (1, 5, 10, 14), (1, 5, 9, 13)
"""Of a tensor, an integer, a boolean and a list, with and without the tag that unsigned integers were given."""


class _Layout(ctypes.Structure):
    """Where the native callbacks find things in PyTorch's C++ objects: offsets in bytes, tags of values, and dispatch
    keys."""

    _fields_ = (
        *((name, c_int64) for name in ("sequence_number", "inputs", "outputs", "forward_thread")),
        *((name, c_int64) for name in ("needs_outputs", "list_items", "tensor_keys")),
        *((name, c_int64) for name in ("tensor_tag", "integer_tag", "boolean_tag", "list_tag")),
        *((name, c_uint64) for name in ("dense_cpu", "dense_cuda", "wrappers")),
    )


def _function(library: ctypes.CDLL, name: str, returns: Any, *takes: Any) -> Any:
    """Bind a native function so that its calls keep the GIL."""
    return ctypes.PYFUNCTYPE(returns, *takes)((name, library))


class Callbacks:
    """The native callbacks, of which the process has one set. Ops are seen only while `installed` is held."""

    def __init__(self, listener: OpListener) -> None:
        """Create it on a new thread, where the trial ops meet none of the program's modes and profilers."""
        self._library = library = native.load()
        interpreter.can_read_stacks()
        torch_library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_python.so"))
        bind = _function(library, "km_ops_bind", c_char_p, c_void_p, c_void_p)
        if missing := bind(torch_library._handle, ctypes.pythonapi._handle):
            raise KernelmarkError(f"It does not export {missing.decode()}.")
        self._dtype = _function(torch_library, "_ZN5torch11getTHPDtypeEN3c1010ScalarTypeE", c_void_p, c_int)
        self._thread = _function(torch_library, "_ZN2at14RecordFunction15currentThreadIdEv", c_uint64)
        self.listen = _function(library, "km_ops_listen", c_bool, c_bool)
        """Turns the listener on or off for the calling thread, and returns whether it was on."""
        self._start_call = _function(library, "km_ops_start_call", None, py_object, *[c_char_p] * 4)
        self._end_call = _function(library, "km_ops_end_call", None, py_object, c_char_p, c_char_p)
        self._take_descriptions = _function(library, "km_ops_take_descriptions", c_char_p)
        self._add_callbacks = _function(library, "km_ops_add_callbacks", None)
        self._remove_callbacks = _function(library, "km_ops_remove_callbacks", None)
        self.installed = SharedPatches(self._install)
        self.wrappers = SharedPatches(self._wrap_calls)
        """The part of `installed` that reports the calls which have no RecordFunction."""
        self.codes: list[CodeType] = []
        """What a description's source indexes."""
        self._check_record_function()
        self._skip_composite_ops()
        self._configure(next(filter(self._reads_calls_right, _layouts()), None), listener)

    def dtype(self, number: int) -> Any:
        return ctypes.cast(self._dtype(number), py_object).value

    def start_log(self, most_bytes: int, scope_numbers: dict[Any, int]) -> Callable[[Any], None]:
        """Log all threads' ops into the open recording's journal. Return the function that logs a change of scope."""
        start = _function(self._library, "km_ops_start_log", py_object, c_int64, py_object)
        log_scope: Callable[[Any], None] = start(most_bytes, scope_numbers)
        return log_scope

    def log_length(self) -> int:
        return int(_function(self._library, "km_ops_log_length", c_int64)())

    def new_descriptions(self) -> Iterator[tuple[int, str]]:
        """Take the descriptions that were logged since the last call, each with its offset in the journal."""
        for line in self._take_descriptions().decode().splitlines():
            offset, _, description = line.partition(" ")
            yield int(offset), description

    def stop_log(self) -> int:
        """Return the time at which the log ran out of room, or 0."""
        return int(_function(self._library, "km_ops_stop_log", c_int64)())

    def _install(self, patches: Patches) -> None:
        self._add_callbacks()
        patches.callback(self._remove_callbacks)
        patches.callback(self.wrappers.hold())

    def _wrap_calls(self, patches: Patches) -> None:
        custom_ops.install(self._start_call, self._end_call, patches)
        triton_kernels.install(self._start_call, self._end_call, patches)

    def _configure(self, layout: _Layout | None, listener: OpListener) -> None:
        if layout is None:
            raise KernelmarkError("It stores an op's arguments in a way that kernelmark does not know.")
        self.codes.clear()
        self.layout = layout
        configure = _function(self._library, "km_ops_configure", None, POINTER(_Layout), py_object, py_object)
        configure(layout, listener, self.codes)

    def _check_record_function(self) -> None:
        """Raise unless a RecordFunction is laid out as we expect. This only copies bytes, and follows no pointer."""
        take = _function(self._library, "km_ops_snapshot", c_void_p, py_object, c_int)

        def snapshot(run: Callable[[], object], *, of_node: bool) -> bytes:
            return ctypes.string_at(take(run, of_node), _SNAPSHOT.size)

        values = _trial_tensor(2, 3)
        of_op = snapshot(lambda: values.max(1), of_node=False)
        _, inputs, first_output, end_of_outputs, _ = _SNAPSHOT.unpack(of_op)
        node = values.clone().requires_grad_().sin().sin().grad_fn
        number, *_, thread = _SNAPSHOT.unpack(snapshot(lambda: node(values), of_node=True))
        expected = 3, 2 * 16, private.sequence_number_of(node), self._thread(), (self._thread(), 0, True, True)
        if (inputs, end_of_outputs - first_output, number, thread, _REQUESTS.unpack_from(of_op)) != expected:
            raise KernelmarkError("Its RecordFunction has a layout that kernelmark does not know.")

    def _reads_calls_right(self, layout: _Layout) -> bool:
        """Run a trial op, and return whether the callbacks describe it rightly with this layout."""
        seen: list[str] = []
        self._configure(layout, lambda description, _: seen.append(description))
        values, release = _trial_tensor(2, 3), self.installed.hold()
        self.listen(True)
        try:
            values.sum((1,), keepdim=True)
        finally:
            self.listen(False)
            release()
        name, _, (tensor, *others), _, outputs = json.loads(seen[-1])
        read = name, tensor["shape"], tensor["strides"], others, outputs[0]["shape"]
        return read == ("aten::sum", [2, 3], [3, 1], [[1], True, None], [2, 1]) and (
            self.dtype(tensor["dtype"]) is values.dtype
        )

    def _skip_composite_ops(self) -> None:
        skip = _function(self._library, "km_ops_skip", None, c_char_p, c_char_p, c_uint64)
        for op, under_keys in _skipped_ops():
            name, _, overload = op.partition(".")
            skip(name.encode(), overload.encode(), under_keys)


def _trial_tensor(*shape: int) -> Any:
    return torch.ones(shape, dtype=torch.float64, device="cpu")


def _keys(name: str) -> int:
    return int(private.KEY_SET.get()(private.PARSE_KEY.get()(name)).raw_repr())


def _layouts() -> Iterator[_Layout]:
    """Yield the layouts to try. A RecordFunction's offsets are fixed, and a tensor's are found by searching a real
    one."""
    tensor = _trial_tensor(1)
    words = struct.unpack("24Q", ctypes.string_at(tensor._cdata, 24 * 8))
    # A list's items and a tensor's storage both come straight after the reference counts.
    list_items = 8 * words.index(tensor.untyped_storage()._cdata)
    tensor_keys = 8 * words.index(private.KEYS_OF_TENSOR.get()(tensor).raw_repr())
    wrappers = sum(map(_keys, _WRAPPER_KEYS))
    for tags in _TAGS:
        yield _Layout(200, 208, 280, 304, 98, list_items, tensor_keys, *tags, _keys("CPU"), _keys("CUDA"), wrappers)


def _skipped_ops() -> Iterator[tuple[str, int]]:
    """Yield the ops that launch nothing of their own, each with the dispatch keys under which that is so."""
    ops_with = private.OPS_WITH_KERNEL.get()
    for key in "AutocastCPU", "AutocastCUDA":
        keys = _keys(key)
        yield from ((op, keys) for op in ops_with(key))
    # An extension's op with one kernel for every key counts as composite too, yet it may launch.
    composite = set(ops_with("CompositeImplicitAutograd")).difference(ops_with("CPU"), ops_with("CUDA"))
    yield from ((op, _ALWAYS) for op in composite if op.startswith("aten::"))
    for schema in private.ALL_SCHEMAS.get()():
        if schema.name.startswith("aten::") and _only_makes_a_tensor(schema):
            yield f"{schema.name}.{schema.overload_name}", _ALWAYS


def _only_makes_a_tensor(schema: Any) -> bool:
    """Whether an op only allocates a tensor or makes a view."""
    if schema.name.startswith(("aten::empty", "aten::new_empty", "aten::_unsafe_view")):
        return True
    return not schema.is_mutable and any(result.alias_info is not None for result in schema.returns)


def _has_gil() -> bool:
    """Whether this Python has the GIL. A free-threaded one may have turned it on, and then it stays on."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def load(listener: OpListener) -> Callbacks | None:
    """Make the process's callbacks. Where ops cannot be seen, warn and return None."""
    if not _has_gil():
        # The callbacks of all threads share a table of code objects and a list of scopes, with no other lock.
        warn_once(f"this Python runs without the GIL, so {private.OPS}. Set PYTHON_GIL=1 to get them.")
        return None
    apis = private.KEY_SET, private.PARSE_KEY, private.KEYS_OF_TENSOR, private.OPS_WITH_KERNEL, private.ALL_SCHEMAS
    if not all(api.get() for api in apis):
        return None
    try:
        with ThreadPoolExecutor(1) as new_thread:
            return new_thread.submit(Callbacks, listener).result()
    except Exception as error:
        warn_once(f"the ops of PyTorch {torch.__version__} cannot be seen, so {private.OPS}. {error}")
        return None
