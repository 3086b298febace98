"""What an op's name, shapes and dtypes say of its work, however a producer spells them."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from kernelmark.model import fields, xla
from kernelmark.model.labels import Fields

_SPELLINGS = {
    ("bool", 1): "",
    ("int8", 1): "char signed_char",
    ("uint8", 1): "byte unsigned_char",
    ("float8", 1): "",
    ("bfloat16", 2): "bf16",
    ("float16", 2): "half f16",
    ("int16", 2): "short short_int uint16",
    ("float32", 4): "float f32",
    ("int32", 4): "int uint32",
    ("complex32", 4): "complexhalf",
    ("float64", 8): "double f64",
    ("int64", 8): "long long_int uint64",
    ("complex64", 8): "complexfloat",
    ("complex128", 16): "complexdouble",
}
_DTYPES = {spelling: name for (name, _), others in _SPELLINGS.items() for spelling in (name, *others.split())}
ELEMENT_BYTES = dict(_SPELLINGS.keys())

# Where the two matrices are among the inputs.
PRODUCTS = {"aten.mm": 0, "aten.bmm": 0, "aten.addmm": 1, "aten.baddbmm": 1, "aten._addmm_activation": 1}
_POINTWISE = re.compile(
    r"aten\.(add|sub|mul|div|neg|pow|exp|r?sqrt|tanh|sigmoid|relu|gelu|silu|clamp_min|(gelu|silu|threshold)_backward)_?"
)


class Product(NamedTuple):
    """`batch` times a matrix of `rows` by `inner` with one of `inner` by `columns`."""

    batch: int
    rows: int
    inner: int
    columns: int
    dtype: str

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.rows * self.inner * self.columns

    @property
    def moved_bytes(self) -> int:
        elements = self.rows * self.inner + self.inner * self.columns + self.rows * self.columns
        return self.batch * elements * ELEMENT_BYTES[self.dtype]


def dtype_name(spelled: object) -> str | None:
    plain = str(spelled).lower().removeprefix("torch.").removeprefix("c10::").replace(" ", "_")
    return "float8" if plain.startswith("float8") else _DTYPES.get(plain)


def op_of(known: Fields) -> str:
    return fields.op_name(str(known.get(fields.OP, "")))


def tensors(known: Fields) -> list[tuple[list[int], str]]:
    """The shape and dtype of each input that is a tensor."""
    shapes, dtypes = known.get(fields.SHAPES), known.get(fields.DTYPES)
    if not isinstance(shapes, list) or not isinstance(dtypes, list):
        return []
    return [
        (shape, dtype)
        for shape, spelled in zip(shapes, dtypes, strict=False)
        if (dtype := dtype_name(spelled)) and isinstance(shape, list) and all(map(_is_size, shape))
    ]


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**48


def product(known: Fields) -> Product | None:
    at = PRODUCTS.get(op_of(known))
    inputs = [] if at is None else tensors(known)[at : at + 2]
    if len(inputs) < 2:
        return None
    (left, dtype), (right, _) = inputs
    if len(left) != len(right) or len(left) not in (2, 3) or left[-1] != right[-2]:
        return None
    return Product(math.prod(left[:-2]), left[-2], left[-1], right[-1], dtype)


def from_shapes(known: Fields, amount: str) -> int | None:
    """FLOPs or bytes, for the few ops where the inputs' shapes settle them."""
    if xla.HLO_OP in known:
        work = known.get(xla.HLO_FLOPS if amount == fields.FLOPS else xla.HLO_BYTES)
        return work if type(work) is int and 0 <= work < 2**63 else None
    if found := product(known):
        return found.flops if amount == fields.FLOPS else found.moved_bytes
    if amount == fields.FLOPS or not _POINTWISE.fullmatch(op_of(known)):
        return None
    sizes = [math.prod(shape) * ELEMENT_BYTES[dtype] for shape, dtype in tensors(known) if 0 < len(shape) < 10]
    return sum(sizes) + max(sizes) if sizes else None
