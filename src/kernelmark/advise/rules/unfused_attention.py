"""Attention written as a matrix product, a softmax and another product.

It writes the scores, which grow with the square of the length, to memory and reads them back several times. A fused
kernel, such as PyTorch's `scaled_dot_product_attention`, keeps them on the chip.
"""

from kernelmark.advise import remedies
from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import Op
from kernelmark.advise.savings import Replacement
from kernelmark.advise.subject import Subject
from kernelmark.model.ops import OpKind
from kernelmark.model.units import time

_MOST_BETWEEN = 8
"""Scaling, masks, casts and dropout lie between the softmax and the products."""
_SLOWER_THAN_GEMM = 1.8
"""A fused kernel does the softmax too, on cores that are far slower."""


def check(subject: Subject) -> Finding | None:
    ops, found = subject.work.ops, list[Replacement]()
    for at in (at for at, op in enumerate(ops) if _is_softmax(op) and op.elements):
        before = next((n for n in range(at - 1, max(at - _MOST_BETWEEN, 0) - 1, -1) if ops[n].product), None)
        after = next((n for n in range(at + 1, min(at + _MOST_BETWEEN + 1, len(ops))) if ops[n].product), None)
        if before is None or after is None or (found and found[-1].ops[0] is ops[before]):
            continue
        if fused := _fused(ops[before : after + 1], ops[at].elements):
            found.append(fused)
    change = subject.dialect.say(remedies.FUSED_ATTENTION)
    return subject.work.advise("unfused_attention", found, lambda each: f"{_say(each)} {change}.")


def _is_softmax(op: Op) -> bool:
    """Tell whether an op may be a softmax. XLA names a fusion after any op in it, so there only its size can tell."""
    return op.kind is OpKind.SOFTMAX or (op.is_xlas and not op.flops and not op.is_backward)


def _fused(ops: list[Op], scores: int) -> Replacement | None:
    """Describe the ops as one fused kernel, if the first makes the scores and the last takes them."""
    first, second = ops[0].product, ops[-1].product
    assert first is not None
    assert second is not None
    makes = first.batch * first.rows * first.columns
    # XLA may swap a product's sides.
    takes = second.batch * second.inner * second.rows, second.batch * second.inner * second.columns
    if first.batch < 2 or makes != scores or scores not in takes or first.dtype not in ("float16", "bfloat16"):
        return None
    # With no softmax to go by, a batch of small MLPs looks the same, but for self-attention's square scores.
    if ops[0].is_xlas and not first.inner < first.rows == first.columns:
        return None
    moved = first.moved_bytes + second.moved_bytes - 4 * scores
    new = ops[0].attainable_ns(_SLOWER_THAN_GEMM * (first.flops + second.flops), moved, first.dtype)
    return Replacement(ops, new) if new else None


def _say(found: Replacement) -> str:
    return f"computes attention in {len(found.ops)} ops, which pass its scores through memory ({time(found.old_ns)})."
