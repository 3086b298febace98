"""A run of matrix products of one shape, each too small to fill the GPU.

A loop over experts or heads leaves most of the GPU's cores idle in each turn. Stack the matrices, and do one batched
product (`bmm`).
"""

from kernelmark.advise import remedies
from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import Op, gpu_time_ns
from kernelmark.advise.savings import Replacement
from kernelmark.advise.subject import Subject
from kernelmark.model.ops import OpKind
from kernelmark.model.units import time

_FEWEST = 8
"""A few products of one shape in a row are usual in any layer, and mostly depend on each other."""


def check(subject: Subject) -> Finding | None:
    found = []
    for ops in subject.work.runs(_shape_of_product, _FEWEST):
        flops, moved = (sum(op.flops for op in ops), sum(op.moved_bytes for op in ops))
        if product := ops[0].product:
            flops, moved = len(ops) * product.flops, len(ops) * product.moved_bytes
        new = ops[0].attainable_ns(flops, moved, ops[0].dtype or "")
        # Stacking the matrices has a cost too, so the batched product must be twice as fast at its worst.
        if new and gpu_time_ns(ops) > 2 * new[1]:
            found.append(Replacement(ops, new))
    return subject.work.advise("small_gemms", found, lambda each: _say(each, subject.dialect.say(remedies.BATCH)))


def _shape_of_product(op: Op) -> object:
    """Return a value that is equal for products of one shape. XLA reshapes some, so that no matrices show."""
    return op.product or (op.is_xlas and op.kind is OpKind.PRODUCT and op.flops and op.tensors)


def _say(found: Replacement, change: str) -> str:
    one = found.ops[0].product
    shape = f"{one.rows:,}×{one.inner:,} by {one.inner:,}×{one.columns:,}" if one else "one shape"
    return (
        f"runs {len(found.ops):,} matrix products of {shape} in a row, each too small to fill the GPU "
        f"({time(found.old_ns / len(found.ops))}). If they are independent, {change}."
    )
