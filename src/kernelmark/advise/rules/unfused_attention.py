"""Attention written as a matrix product, a softmax and another product.

It writes the scores, which grow with the square of the length, to memory and reads them back several times. A fused
kernel, such as PyTorch's `scaled_dot_product_attention`, keeps them on the chip.
"""

from collections.abc import Collection

from kernelmark.advise import remedies
from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import Op, Span
from kernelmark.advise.savings import Replacement
from kernelmark.advise.subject import Subject
from kernelmark.model.facts import PYTORCH
from kernelmark.model.ops import OpKind
from kernelmark.model.units import time

_MOST_BETWEEN = 8
"""Scaling, masks, casts and dropout lie between the softmax and the products."""
_SLOWER_THAN_GEMM = 1.8
"""A fused kernel does the softmax too, on cores that are far slower."""
_BACKWARD_WORK = 2.5
"""In times the forward pass. The backward pass has four products for its two, and a fused one redoes the scores."""


def check(subject: Subject) -> Finding | None:
    # cuDNN's kernel takes only 16 bits. PyTorch has one for float32 too.
    dtypes = "float16", "bfloat16", *(["float32"] if PYTORCH in subject.dialect.names else [])
    ops, found, backward = subject.work.ops, list[Replacement](), list[Replacement]()
    fused_ns: dict[int, Span] = {}  # By the number of scores.
    for at, softmax in ((at, op) for at, op in enumerate(ops) if _is_softmax(op) and op.elements):
        around = _between_products(ops, at, 2 if softmax.is_backward else 1)
        if not around or (found and found[-1].ops[0] is around[0]):
            continue
        if softmax.is_backward and softmax.elements in fused_ns:
            best, worst = (_BACKWARD_WORK * time_ns for time_ns in fused_ns[softmax.elements])
            backward.append(Replacement(around, (best, worst), is_one_call=True))
        elif not softmax.is_backward and (fused := _fused(around, softmax.elements, dtypes)):
            found.append(fused)
            fused_ns[softmax.elements] = fused.new_ns
    change = subject.dialect.say(remedies.FUSED_ATTENTION)
    return subject.work.advise("unfused_attention", found, lambda each: f"{_say(each)} {change}.", by_the_way=backward)


def _between_products(ops: list[Op], at: int, count: int) -> list[Op]:
    """Take the ops around one, as far as `count` products on each side. The list is empty if those are not near."""
    before = [n for n in range(max(at - _MOST_BETWEEN, 0), at) if ops[n].product]
    after = [n for n in range(at + 1, min(at + _MOST_BETWEEN + 1, len(ops))) if ops[n].product]
    return ops[before[-count] : after[count - 1] + 1] if min(len(before), len(after)) >= count else []


def _is_softmax(op: Op) -> bool:
    """Tell whether an op may be a softmax. XLA names a fusion after any op in it, so there only its size can tell."""
    return op.kind is OpKind.SOFTMAX or (op.is_xlas and not op.flops and not op.is_backward)


def _fused(ops: list[Op], scores: int, dtypes: Collection[str]) -> Replacement | None:
    """Describe the ops as one fused kernel, if the first makes the scores and the last takes them."""
    first, second = ops[0].product, ops[-1].product
    assert first is not None
    assert second is not None
    makes = first.batch * first.rows * first.columns
    # XLA may swap a product's sides.
    takes = second.batch * second.inner * second.rows, second.batch * second.inner * second.columns
    if first.batch < 2 or makes != scores or scores not in takes or first.dtype not in dtypes:
        return None
    # With no softmax to go by, a batch of small MLPs looks the same, but for self-attention's square scores.
    if ops[0].is_xlas and not first.inner < first.rows == first.columns:
        return None
    moved = first.moved_bytes + second.moved_bytes - 2 * first.result_bytes
    new = ops[0].attainable_ns(_SLOWER_THAN_GEMM * (first.flops + second.flops), moved, first.dtype)
    return Replacement(ops, new, is_one_call=True) if new else None


def _say(found: Replacement) -> str:
    return f"computes attention in {len(found.ops)} ops, which pass its scores through memory ({time(found.old_ns)})."
