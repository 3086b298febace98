"""Notes the tensors that each op and each compiled kernel reads and writes during a capture (native/tensor_log.cpp)."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_char_p, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.patches import Function, Patches, SharedPatches
from kernelmark.adapters.torch import private
from kernelmark.adapters.torch.record_function import Callbacks
from kernelmark.checking.accesses import Allocation, Launch, Tensor
from kernelmark.cuda import driver as cuda
from kernelmark.cuda import native
from kernelmark.model.errors import KernelmarkError, warn_on_failure

_RUN_KERNEL = private.Api(
    "torch._inductor.runtime.triton_heuristics", "CachingAutotuner.run", "a NaN in compiled code is placed less exactly"
)
_WRITTEN, _READ_AND_WRITTEN = "out_ptr", "in_out_ptr"
"""How Inductor's names for a kernel's tensors begin."""

_Logged = tuple[int, int, tuple[int, ...], tuple[int, ...]]
"""A tensor's address, the number of its dtype, its shape and its strides."""


class Gpu(ctypes.Structure):
    """The dispatch keys of a plain tensor on the GPU, and the C functions that tell how far a capture has come."""

    _fields_ = ("dense_keys", c_uint64), ("current_stream", c_void_p), ("capture_info", c_void_p)


class _Op(msgspec.Struct, array_like=True, tag="op", gc=False):
    capture: int
    before: list[int]
    name: str
    overload: str
    inputs: list[list[_Logged]]
    after: list[int]
    outputs: list[list[_Logged]]


class _Allocation(msgspec.Struct, array_like=True, tag="allocation", gc=False):
    capture: int
    tips: list[int]
    address: int
    bytes: int


class _Kernel(NamedTuple):
    before: list[int]
    after: list[int]
    reads: list[Tensor]
    writes: list[Tensor]


Row = _Op | _Allocation | _Kernel
_decode_lines = msgspec.json.Decoder(_Op | _Allocation).decode_lines


def _torch_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_python.so"))


def gpu_of(callbacks: Callbacks) -> Gpu:
    functions = _torch_library().aoti_torch_get_current_cuda_stream, cuda.load().library.cuStreamGetCaptureInfo_v3
    return Gpu(callbacks.layout.dense_cuda, *(ctypes.cast(function, c_void_p) for function in functions))


class TensorLog:
    """Logs the tensors of each capture between `begin` and `end`. There is one for the process, which all threads
    share."""

    def __init__(self, callbacks: Callbacks) -> None:
        self._library = native.load()
        layout = type(callbacks.layout).from_buffer_copy(callbacks.layout)
        # Such a tensor has no memory, and asking for its address is an error.
        layout.wrappers |= private.KEY_SET.get()(private.PARSE_KEY.get()("ZeroTensor")).raw_repr()
        bind = ctypes.PYFUNCTYPE(c_char_p, c_void_p, c_void_p, c_void_p)(("km_tensor_log_bind", self._library))
        if missing := bind(_torch_library()._handle, ctypes.byref(layout), ctypes.byref(gpu_of(callbacks))):
            raise KernelmarkError(f"PyTorch does not export {missing.decode()}.")
        self._take = ctypes.PYFUNCTYPE(c_char_p)(("km_tensor_log_take", self._library))
        self._dtype = functools.cache(lambda number: _described(callbacks.dtype(number)))
        # The layers of a model use the same blocks over and over.
        self._tensor = functools.lru_cache(1 << 12)(self._as_tensor)
        self._hooks, self._lock = SharedPatches(self._install), threading.RLock()
        self._open: dict[int, list[Row]] = {}
        """By the driver's id of each capture."""
        self._release: Callable[[], None]

    def begin(self, capture: int) -> None:
        with self._lock:
            if not self._open:
                self._release = self._hooks.hold()
            self._open[capture] = []

    def end(self, capture: int) -> list[Row]:
        """Stop logging a capture, and return its rows."""
        with self._lock:
            for row in _decode_lines(self._take()):
                self._open.get(row.capture, []).append(row)
            rows = self._open.pop(capture)
            if not self._open:
                self._release()
            return rows

    def _install(self, patches: Patches) -> None:
        ctypes.PYFUNCTYPE(None)(("km_tensor_log_open", self._library))()
        patches.callback(ctypes.PYFUNCTYPE(None)(("km_tensor_log_close", self._library)))
        patches.callback(when_imported(_RUN_KERNEL.module, lambda: _RUN_KERNEL.wrap(patches, self._noting)))

    def _noting(self, run: Function) -> Function:
        """Wrap the launch of Inductor's Triton kernels, which goes past the dispatcher, so that it adds a row too."""

        def run_and_note(kernel: Any, /, *args: object, **kwargs: Any) -> object:
            capture = None
            with warn_on_failure("Following a compiled kernel's tensors"):
                streams, stream = cuda.StreamReader(cuda.load()), kwargs.get("stream") or 0
                if capture := streams.capture_of(stream):
                    before = streams.tips(stream, capture[0]) or []
            result = run(kernel, *args, **kwargs)
            with warn_on_failure("Following a compiled kernel's tensors"):
                if capture and (used := _tensors_of_kernel(kernel, args)):
                    self._open.get(capture[0], []).append(
                        _Kernel(before, streams.tips(stream, capture[0]) or [], *used)
                    )
            return result

        return run_and_note

    def read(self, rows: Iterable[Row], handles: Sequence[int]) -> tuple[list[Launch], list[Allocation]]:
        """Put a capture's rows in the terms of its graph. `handles` are those of its nodes, by position."""
        position = {handle: at for at, handle in enumerate(handles)}

        def positions(tips: list[int]) -> tuple[int, ...]:
            return tuple(position[tip] for tip in tips if tip in position)

        launches, allocations = [], []
        for row in rows:
            if isinstance(row, _Allocation):
                allocations.append(Allocation(max(positions(row.tips), default=-1), row.address, row.bytes))
                continue
            reads, writes = self._tensors_of_op(row) if isinstance(row, _Op) else (row.reads, row.writes)
            lists_all = not isinstance(row, _Op) or row.name.startswith("aten::")
            launches.append(
                Launch(max(positions(row.before), default=-1), positions(row.after), reads, writes, lists_all)
            )
        return launches, allocations

    def _as_tensor(self, logged: _Logged) -> Tensor:
        address, dtype, shape, strides = logged
        return Tensor.of(address, *self._dtype(dtype), shape, strides)

    def _tensors_of_op(self, op: _Op) -> tuple[list[Tensor], list[Tensor]]:
        """Return the tensors that an op reads, and those that it writes. `zeros_like` and its kin read only a shape."""
        changed, only_written = _written_arguments(op.name, op.overload)
        reads = [tensor for at, given in enumerate(op.inputs) if at not in only_written for tensor in given]
        if op.name.startswith("aten::") and op.name.endswith("_like"):
            reads = []
        writes = [tensor for given in op.outputs for tensor in given]
        writes += [tensor for at, given in enumerate(op.inputs) if at in changed for tensor in given]
        return list(map(self._tensor, reads)), list(map(self._tensor, writes))


@functools.cache
def _written_arguments(name: str, overload: str) -> tuple[set[int], set[int]]:
    """Return the places of the arguments that an op writes, and of those among them that it does not read."""
    try:
        arguments = torch._C._get_schema(name, overload).arguments
    except RuntimeError:
        return set(), set()
    changed = {
        at for at, argument in enumerate(arguments) if argument.alias_info is not None and argument.alias_info.is_write
    }
    fills_self = name in ("aten::copy_", "aten::fill_", "aten::zero_")
    return changed, {at for at in changed if fills_self or arguments[at].is_out}


def _described(dtype: Any) -> tuple[str, int]:
    return str(dtype).removeprefix("torch."), dtype.itemsize


def _tensors_of_kernel(kernel: Any, args: Sequence[object]) -> tuple[list[Tensor], list[Tensor]] | None:
    """Return what a kernel reads and writes. None for one of the program's own, whose names tell nothing."""
    # Constants are in the signature, and not always among the arguments. In Inductor's kernels they come last.
    given = zip(map(str, kernel.triton_meta["signature"]), args, strict=False)
    with torch._C.DisableTorchFunction():
        tensors = {
            name: Tensor.of(tensor.data_ptr(), *_described(tensor.dtype), tuple(tensor.shape), tensor.stride())
            for name, tensor in given
            if isinstance(tensor, torch.Tensor)
        }
    if not (writes := [tensor for name, tensor in tensors.items() if name.startswith((_WRITTEN, _READ_AND_WRITTEN))]):
        return None
    if "user_autotune" in str(getattr(kernel, "heuristic_type", "")).lower():
        return None
    changed = getattr(kernel, "mutated_arg_names", ())
    reads = [tensor for name, tensor in tensors.items() if not name.startswith(_WRITTEN) or name in changed]
    # The largest is what the kernel is for. The others are such as a norm's mean.
    return reads, sorted(writes, key=lambda tensor: tensor.address - tensor.end)
