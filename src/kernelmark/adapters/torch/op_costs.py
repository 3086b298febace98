"""The shapes, FLOPs and bytes of one op call, where they follow from its arguments."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable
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
    r"|sum|mean|amax|amin|linear|matmul|conv[123]d|scaled_dot_product_attention"
)
_ONLY_WRITES_SELF = frozenset({"copy_", "fill_", "zero_"})


class OpCosts:
    """What is the same for every call of one op."""

    def __init__(self, op: Any) -> None:
        self.op, self.name = op, str(op)
        packet = getattr(op, "overloadpacket", None)
        short_name = getattr(packet, "__name__", "")
        self.launches = not getattr(op, "is_view", False) and not self.name.startswith(("profiler.", "aten.empty"))
        self._formula = _OWN_FORMULAS.get(self.name) or (private.FLOP_FORMULAS.get() or {}).get(packet)
        self._skipped_inputs = int(short_name in _ONLY_WRITES_SELF)
        pointwise = torch.Tag.pointwise in getattr(op, "tags", ())
        self._has_bytes = bool(
            self._formula or pointwise or self._skipped_inputs or _READS_EVERYTHING.fullmatch(short_name)
        )

    def fields(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Fields:
        inputs = _tensors((*args, *kwargs.values()) if kwargs else args)
        described: Fields = {fields.OP: self.name}
        shapes, dtypes = [], []
        for tensor in inputs[:_MOST_SHAPES]:
            if tensor.is_nested or tensor.layout is not torch.strided:
                return described
            shapes.append([*tensor.shape])
            dtypes.append(_dtype_name(tensor.dtype))
        described[fields.SHAPES], described[fields.DTYPES] = shapes, dtypes
        if self._has_bytes:
            read = _tensors(args) if "out" in kwargs else inputs[self._skipped_inputs :]
            written = [result] if type(result) is torch.Tensor else _tensors((result,))
            described[fields.MOVED_BYTES] = sum(map(_stored_bytes, read + written))
        if self._formula is not None:
            try:
                described[fields.FLOPS] = int(self._formula(*args, **kwargs, out_val=result))
            except (AssertionError, TypeError, ValueError):
                # PyTorch's formulas refuse the argument forms that they do not cover.
                return described
        return described


def _tensors(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if (kind := type(value)) is list or kind is tuple:
            found += _tensors(value)
        elif issubclass(kind, torch.Tensor):
            found.append(value)
    return found


@functools.cache
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _stored_bytes(tensor: Any) -> int:
    if tensor.is_contiguous() or 0 not in (strides := tensor.stride()):
        return int(tensor.nbytes)
    return int(tensor.element_size() * math.prod(n for n, step in zip(tensor.shape, strides, strict=True) if step))


def _product_flops(left: Any, *_: object, out_val: Any, **__: object) -> int:
    return int(2 * out_val.numel() * left.shape[-1])


def _convolution_flops(_: object, weight: Any, *__: object, out_val: Any, **___: object) -> int:
    return int(2 * out_val.numel() * math.prod(weight.shape[1:]))


def _attention_flops(query: Any, key: Any, *_: object, out_val: Any, **__: object) -> int:
    return int(2 * key.shape[-2] * (query.numel() + out_val.numel()))


_OWN_FORMULAS: dict[str, Any] = {
    **{f"aten.{name}.default": _product_flops for name in ("linear", "matmul", "mm", "bmm")},
    "aten.addmm.default": lambda bias, *args, **kwargs: _product_flops(*args, **kwargs),
    "aten.scaled_dot_product_attention.default": _attention_flops,
    **{f"aten.conv{rank}d.default": _convolution_flops for rank in (1, 2, 3)},
}
"""PyTorch's formulas are slow for the commonest ops, and lack those that reach us whole in inference mode."""
