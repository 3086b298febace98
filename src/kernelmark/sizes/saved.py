"""Reads an op's call back from the fields that a trace gives it."""

from __future__ import annotations

import functools
import math
from itertools import zip_longest
from typing import Any

from kernelmark.model import fields, xla
from kernelmark.model.dtypes import ELEMENT_BYTES, dtype_name
from kernelmark.model.labels import Fields
from kernelmark.model.ops import OpKind, kind_of_op
from kernelmark.sizes.call import Call, Operand
from kernelmark.sizes.formulas import formula_of, work_of
from kernelmark.sizes.products import Product, product_of

_NO_TENSOR = "", "None", "Scalar", "ScalarList", "GenericList", "Int", "Bool", "Double", "String", "Device"
"""What torch.profiler gives as the type of an argument that is neither a tensor nor a list of them."""
_MOST_DIMENSIONS = 64
"""NumPy's limit. With `_LARGEST_SIZE`, it keeps a damaged trace from making numbers of any length."""
_LARGEST_SIZE = 2**48
_op_name = functools.lru_cache(4096)(fields.op_name)
"""Every rule asks for the name of every op, and a program has a few hundred names."""


def op_of(known: Fields) -> str:
    """Return the op's name without its overload, as in `aten.mm`."""
    return _op_name(str(known.get(fields.OP, "")))


def kind_in(known: Fields) -> OpKind:
    """Tell what kind of work an op does. XLA may name a fusion that holds a product after any other op in it."""
    kind = kind_of_op(op_of(known))
    return OpKind.PRODUCT if kind is not OpKind.CONVOLUTION and xla.stated_work(known, fields.FLOPS) else kind


def call_in(known: Fields) -> Call:
    """Rebuild the call. A tensor whose shape or dtype is not known becomes an `Operand` with no dtype."""
    shapes, dtypes, strides, values = (
        column if isinstance(column := known.get(name), list) else []
        for name in (fields.SHAPES, fields.DTYPES, fields.STRIDES, fields.ARGUMENTS)
    )
    columns = zip_longest(shapes, dtypes, strides, values) if dtypes else ()
    return Call(op_of(known), [_argument(*each) for each in columns], has_values=bool(values))


def _argument(shape: Any, spelled: Any, strides: Any, value: Any) -> Any:
    if spelled in _NO_TENSOR:
        return value
    dtype = dtype_name(spelled)
    if dtype is None or not _are_sizes(shape):
        return Operand()
    has_strides = _are_sizes(strides) and len(strides) == len(shape)
    return Operand.of(shape, strides if has_strides else None, dtype, ELEMENT_BYTES[dtype])


def _are_sizes(values: Any) -> bool:
    is_list = isinstance(values, list) and len(values) <= _MOST_DIMENSIONS
    return is_list and all(type(value) is int and 0 <= value < _LARGEST_SIZE for value in values)


def tensors_in(known: Fields) -> list[Operand]:
    """List the op's inputs that are tensors of a known shape and dtype."""
    if fields.DTYPES not in known:
        return []
    return [operand for operand in call_in(known).tensors if operand.dtype]


def product_in(known: Fields) -> Product | None:
    """Describe the op if it is a plain matrix product."""
    if fields.DTYPES not in known:
        return None
    call, flops = call_in(known), xla.stated_work(known, fields.FLOPS)
    if not flops or kind_in(known) is not OpKind.PRODUCT:
        return product_of(call)
    # XLA may sum over any axes of its operands. Their sizes and the FLOPs leave one choice for the inner dimension.
    if len(call.tensors) < 2:
        return None
    left, right = call.tensors[:2]
    if left.dtype is None or not len(left) == len(right) in (2, 3) or left[:-2] != right[:-2]:
        return None
    batch = math.prod(left[:-2])
    inner, rest = divmod(2 * left.elements * right.elements, flops * batch or 1)
    if rest or not inner or inner not in left[-2:] or inner not in right[-2:]:
        return None
    return Product(batch, math.prod(left[-2:]) // inner, inner, math.prod(right[-2:]) // inner, left.dtype)


def computed_dtype(known: Fields) -> str | None:
    """Return the dtype in which an op computes: that of its input with the most dimensions, or a mark's."""
    if fields.DTYPES not in known:
        return dtype_name(known.get(fields.DTYPE))
    call = call_in(known)
    if product := product_of(call):
        return product.dtype
    widest = max((operand for operand in call.tensors if operand.dtype), key=len, default=None)
    return dtype_name(known.get(fields.DTYPE)) if widest is None else widest.dtype


def amounts_in(known: Fields) -> dict[str, int | None]:
    """Work out `FLOPS` and `MOVED_BYTES` for an op whose producer gave only its arguments, or XLA's own figures."""
    if xla.HLO_OP in known:
        return {amount: xla.stated_work(known, amount) for amount in (fields.FLOPS, fields.MOVED_BYTES)}
    if fields.SHAPES not in known or fields.MOVED_BYTES in known or formula_of(op_of(known)) is None:
        return {}
    call = call_in(known)
    work = work_of(call) if all(operand.dtype for operand in call.tensors) else None
    return {} if work is None else {fields.FLOPS: work.flops, fields.MOVED_BYTES: work.moved_bytes}
