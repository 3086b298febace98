"""The work of matrix products."""

from __future__ import annotations

import math
from typing import NamedTuple

from kernelmark.model.dtypes import ELEMENT_BYTES, dtype_name
from kernelmark.sizes.call import Call, Formula, UnknownSizeError, Work, stored_bytes

_PLAIN = "mm", "bmm", "mv", "dot", "_scaled_mm", "_scaled_mm_v2", "_int_mm"
_WITH_BIAS = "addmm", "baddbmm", "addmv", "_addmm_activation"
_FIRST_MATRIX = {f"aten.{op}": position for position, ops in enumerate((_PLAIN, _WITH_BIAS)) for op in ops}
"""The left matrix's place among the tensors. The right one comes next."""
_RESULT_BYTES = {"float8": 2, "int8": 4}
"""Products of such narrow inputs usually give wider results."""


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
    def result_bytes(self) -> int:
        return self.batch * self.rows * self.columns * _RESULT_BYTES.get(self.dtype, ELEMENT_BYTES[self.dtype])

    @property
    def moved_bytes(self) -> int:
        return self.batch * self.inner * (self.rows + self.columns) * ELEMENT_BYTES[self.dtype] + self.result_bytes


def product_of(call: Call) -> Product | None:
    """Describe a call that multiplies two plain matrices or vectors, or two batches of matrices."""
    at = _FIRST_MATRIX.get(call.op)
    if at is None or len(call.tensors) < at + 2:
        return None
    left, right = call.tensors[at : at + 2]
    # A packed dtype, such as two float4 in a byte, has no name of ours, and its shape is not the matrix's.
    dtype = dtype_name(left.dtype)
    if dtype is None or (len(left), len(right)) not in ((1, 1), (2, 1), (2, 2), (3, 3)):
        return None
    *batch, rows, inner = (1, *left) if len(left) == 1 else left
    *_, also_inner, columns = (*right, 1) if len(right) == 1 else right
    return Product(math.prod(batch), rows, inner, columns, dtype) if inner == also_inner else None


def _plain(call: Call) -> Work:
    product = product_of(call)
    if product is None:
        raise UnknownSizeError
    # What follows the matrices is their scales, which are small, or in a saved trace the tensor for the result.
    read = stored_bytes(call.tensors[: _FIRST_MATRIX[call.op] + 2])
    return Work(read + call.written_bytes(lambda: product.result_bytes), product.flops)


def _grouped(call: Call) -> Work:
    """Count one product for each expert. A side with two dimensions is cut into groups, by offsets on the GPU."""
    left, right = call.tensor(0), call.tensor(1)
    dtype = dtype_name(left.dtype)
    if dtype is None or not {len(left), len(right)} <= {2, 3} or left[-1] != right[-2]:
        raise UnknownSizeError
    product = Product(left[0] if len(left) == len(right) == 3 else 1, left[-2], left[-1], right[-1], dtype)
    read = stored_bytes([left, right])
    if len(left) < len(right) and product.rows < right[0]:
        # With fewer tokens than experts, some experts' weights are not read.
        read = left.stored_bytes + right.stored_bytes * product.rows // right[0]
    results = 1
    if len(left) == len(right) == 2:
        # The inner dimension is the one that is cut, so each group has a result of its own.
        results = next((each.elements for each in call.tensors if each.dtype == "int32"), 1)
    return Work(read + call.written_bytes(lambda: results * product.result_bytes), product.flops)


def _with_int8_weights(call: Call) -> Work:
    values, weights = call.tensor(0), call.tensor(1)
    (rows, inner), (columns, _) = values, weights
    written = call.written_bytes(lambda: rows * columns * values.item_bytes)
    return Work(stored_bytes([values, weights]) + written, 2 * rows * inner * columns)


FORMULAS: dict[str, Formula] = {
    "|".join(_PLAIN + _WITH_BIAS): _plain,
    r"_(scaled_)?grouped_mm(_v2)?": _grouped,
    r"_weight_int8pack_mm": _with_int8_weights,
}
