"""The shapes, FLOPs and bytes of a compiled XLA instruction."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from kernelmark.formats.xplane.messages import parse
from kernelmark.model import fields, xla
from kernelmark.model.dtypes import ELEMENT_BYTES, dtype_name
from kernelmark.model.labels import Fields
from kernelmark.sizes.convolutions import convolution_flops

_TYPES = {
    1: "bool",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "uint8",
    7: "uint16",
    8: "uint32",
    9: "uint64",
    10: "float16",
    11: "float32",
    12: "float64",
    16: "bfloat16",
    19: "float8_e5m2",
    20: "float8_e4m3fn",
}
"""By PrimitiveType."""
_OF_UNKNOWN_SIZE = {
    *(b"slice", b"dynamic-slice", b"dynamic-update-slice", b"gather", b"scatter", b"select-and-scatter"),
    *(b"custom-call", b"convolution", b"ragged-dot", b"scaled-dot", b"sort"),
}
"""These touch only a part of their operands, or do work that their shapes do not show."""
_CONVOLUTIONS = {
    b"__cudnn$convForward": (2, 1),
    b"__cudnn$convBiasActivationForward": (2, 1),
    b"__cudnn$convBackwardInput": (0, 1),
    b"__cudnn$convBackwardFilter": (1, 2),
}
"""Which of the two operands and the result have the shapes of the forward pass's output and of its weight."""
_MOST_SHAPES, _MOST_DIMENSIONS = 8, 32
"""These bound the shapes in a label. A fusion can have hundreds of operands."""


class _DotDimensions(msgspec.Struct):
    lhs_contracting_dimensions: list[int]


class _GemmConfig(msgspec.Struct):
    dot_dimension_numbers: _DotDimensions


class _BackendConfig(msgspec.Struct):
    gemm_backend_config: _GemmConfig


def size_fields(instruction: Any, fused: Sequence[Any], shapes: Mapping[int, bytes]) -> Fields:
    """Return an instruction's shapes and dtypes, and its FLOPs and bytes where its shapes show them.

    `shapes` has every instruction's, by id. The shapes that are returned are a product's operands, if there is one."""
    parts = fused or [instruction]
    products = [(part, dimensions) for part in parts if (dimensions := _contracted(part)) is not None]
    shown = _operands(products[0][0] if products else instruction, shapes)[:_MOST_SHAPES]
    if not shown or not all(map(_is_tensor, shown)):
        return {}
    inputs: Fields = {
        fields.SHAPES: [list(shape.dimensions) for shape in shown],
        fields.DTYPES: [_TYPES[shape.element_type] for shape in shown],
    }
    if instruction.custom_call_target in _CONVOLUTIONS:
        return inputs | _convolution_work(instruction, _operands(instruction, shapes))
    if not (fused or products) or sum(part.opcode in _OF_UNKNOWN_SIZE for part in parts) > _calls(products):
        return inputs
    return inputs | _work(instruction, products, shapes)


def _operands(instruction: Any, shapes: Mapping[int, bytes]) -> list[Any]:
    return [parse("Shape", shapes.get(number, b"")) for number in instruction.operand_ids]


def _work(instruction: Any, products: Sequence[tuple[Any, Sequence[int]]], shapes: Mapping[int, bytes]) -> Fields:
    """Count the FLOPs of an instruction's products, and the bytes of its operands and results. Empty on any doubt."""
    # The last result of a library call is its workspace.
    moved = [*_operands(instruction, shapes), *_results(instruction)[: 1 if _calls(products) else None]]
    if not all(map(_is_tensor, moved)):
        return {}
    flops = 0
    for product, dimensions in products:
        left, result = [*_operands(product, shapes), None][0], _results(product)[0]
        if left is None or not (_is_tensor(left) and _is_tensor(result)):
            return {}
        inner = (size for at, size in enumerate(left.dimensions) if at in dimensions)
        flops += 2 * math.prod(result.dimensions) * math.prod(inner)
    moved_bytes = sum(map(_bytes, moved))
    return {xla.HLO_FLOPS: flops, xla.HLO_BYTES: moved_bytes} if max(flops, moved_bytes) < 2**63 else {}


def _convolution_work(instruction: Any, operands: list[Any]) -> Fields:
    """Count the FLOPs and bytes of one of cuDNN's convolutions. Empty on any doubt."""
    tensors = [*operands[:2], _results(instruction)[0]]
    if len(tensors) < 3 or not all(map(_is_tensor, tensors)):
        return {}
    output, weight = (tensors[at].dimensions for at in _CONVOLUTIONS[instruction.custom_call_target])
    channels = instruction.convolution_dimension_numbers.kernel_output_feature_dimension
    if not 0 <= channels < len(weight):
        return {}
    work = {
        xla.HLO_FLOPS: convolution_flops(math.prod(output), math.prod(weight), weight[channels]),
        xla.HLO_BYTES: sum(map(_bytes, tensors)),
    }
    return work if max(work.values()) < 2**63 else {}


def _contracted(instruction: Any) -> Sequence[int] | None:
    """Return the dimensions of a product's first operand that are summed over. None for any other instruction."""
    if instruction.opcode == b"dot":
        return list(instruction.dot_dimension_numbers.lhs_contracting_dimensions)
    if not instruction.custom_call_target.startswith(b"__cublas$"):
        return None
    try:
        config = msgspec.json.decode(instruction.backend_config, type=_BackendConfig, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return config.gemm_backend_config.dot_dimension_numbers.lhs_contracting_dimensions


def _calls(products: Sequence[tuple[Any, object]]) -> int:
    """Count the products that are calls of a library."""
    return sum(product.opcode == b"custom-call" for product, _ in products)


def _results(instruction: Any) -> list[Any]:
    shape = parse("Shape", instruction.shape)
    return list(shape.tuple_shapes) or [shape]


def _bytes(shape: Any) -> int:
    return int(math.prod(shape.dimensions)) * ELEMENT_BYTES[dtype_name(_TYPES[shape.element_type]) or ""]


def _is_tensor(shape: Any) -> bool:
    sizes = shape.dimensions
    return shape.element_type in _TYPES and len(sizes) <= _MOST_DIMENSIONS and min(sizes, default=0) >= 0
