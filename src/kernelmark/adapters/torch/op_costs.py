"""The shapes, FLOPs and bytes of one op call, where they follow from its arguments."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from kernelmark.adapters.torch import private
from kernelmark.model import fields
from kernelmark.model.labels import Fields

_MOST_SHAPES = 8
"""A fused optimizer step takes thousands of tensors."""

# Ops that touch each element of each tensor once. A gather or an embedding does not, and gets no bytes.
_READS_EVERYTHING = re.compile(
    r"(native_|cudnn_|_fused_)?(batch|layer|group|rms)_norm.*|_(log_)?softmax.*|cat|clone|_to_copy|copy_"
    r"|sum|mean|amax|amin"
)
_ONLY_WRITES_SELF = frozenset({"copy_", "fill_", "zero_"})
_PYTHON_NUMBERS = frozenset({torch.bool, torch.int64, torch.float64, torch.complex128})


class Operand(tuple[int, ...]):
    """What is known of a tensor. Being its shape, it can stand in for it in PyTorch's FLOP formulas."""

    dtype: Any = None
    """None for a tensor with no plain sizes, such as a sparse or nested one."""
    stored_bytes = 0
    is_number = False
    """The 2 of `x * 2` reaches the op as a tensor on the CPU."""

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], dtype: Any, *, on_cpu: bool) -> Operand:
        operand = cls(shape)
        operand.dtype = dtype
        stored = (size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True))
        operand.stored_bytes = dtype.itemsize * math.prod(stored)
        operand.is_number = on_cpu and not shape and dtype in _PYTHON_NUMBERS
        return operand

    @property
    def shape(self) -> Operand:
        return self


class OpCosts:
    """What is the same for every call of one op."""

    def __init__(self, qualified_name: str, overload: str) -> None:
        namespace, _, short_name = qualified_name.partition("::")
        self.name = f"{namespace}.{short_name}.{overload or 'default'}"
        packet = getattr(getattr(torch.ops, namespace), short_name, None)
        op = getattr(packet, overload or "default", None)
        parameters = [] if op is None else private.schema_of(op).arguments
        self._positional = sum(not parameter.kwarg_only for parameter in parameters)
        self._read = [not parameter.is_out for parameter in parameters]
        self._formula = (private.FLOP_FORMULAS.get() or {}).get(packet)
        self._skipped_inputs = int(short_name in _ONLY_WRITES_SELF)
        pointwise = torch.Tag.pointwise in getattr(op, "tags", ())
        self._has_bytes = bool(
            self._formula or pointwise or self._skipped_inputs or _READS_EVERYTHING.fullmatch(short_name)
        )

    def fields(self, arguments: list[Any], results: list[Any]) -> Fields:
        """`results` is empty while the op runs, and if it has failed."""
        inputs, outputs = _operands(arguments), _operands(results)
        described: Fields = {fields.OP: self.name}
        if any(operand.dtype is None for operand in inputs + outputs):
            return described
        shown = ([operand for operand in inputs if not operand.is_number] or inputs)[:_MOST_SHAPES]
        described[fields.SHAPES] = [list(operand) for operand in shown]
        described[fields.DTYPES] = [_dtype_name(operand.dtype) for operand in shown]
        if self._has_bytes and outputs:
            read = _operands(value for value, is_read in zip(arguments, self._read, strict=False) if is_read)
            moved = read[self._skipped_inputs :] + outputs
            described[fields.MOVED_BYTES] = sum(operand.stored_bytes for operand in moved if not operand.is_number)
        if self._formula is not None and outputs:
            result = results[0] if len(results) == 1 else results
            try:
                described[fields.FLOPS] = int(self._formula(*arguments[: self._positional], out_val=result))
            except (AssertionError, AttributeError, TypeError, ValueError):
                # PyTorch's formulas refuse the argument forms that they do not cover, and some need a tensor's values.
                return described
        return described


costs_of = functools.cache(OpCosts)


def _operands(values: Iterable[Any]) -> list[Operand]:
    found = []
    for value in values:
        if type(value) is list:
            found += _operands(value)
        elif type(value) is Operand:
            found.append(value)
    return found


@functools.cache
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
