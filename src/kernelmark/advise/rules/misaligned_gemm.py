"""A matrix product whose rows do not begin on 16-byte boundaries.

The fast tensor-core kernels load 16 bytes at a time, so the library falls back on one that is several times as slow:
a vocabulary of 50,257 in bfloat16, say. Pad the size to a multiple of 64, here 50,304.
"""

from kernelmark.advise.changes import Replacement
from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import Op
from kernelmark.advise.subject import Subject
from kernelmark.analyse.op_sizes import PRODUCTS, tensors
from kernelmark.model.units import percent


def check(subject: Subject) -> Finding | None:
    found = []
    for op in subject.work.ops:
        if op.product and op.product.dtype in ("float16", "bfloat16") and _odd_size(op):
            new = op.attainable_ns(op.product.flops, op.product.moved_bytes, op.product.dtype)
            if new and op.time_ns > 1.25 * new[1]:
                found.append(Replacement([op], new))
    return subject.work.advise("misaligned_gemm", found, _say) or _padding(subject)


def _padding(subject: Subject) -> Finding | None:
    """The compiler pads such a product's inputs by itself, with a copy in each step."""
    ops = subject.work.ops
    odd = {-(-size // 8) * 8: size for op in ops for size in _sizes(op) if size % 8 and size > 64}
    copies = [op for op in ops if op.name in PRODUCTS and not op.product and op.runs("triton_poi")]
    found = [Replacement([op], (0, 0), new_ops=0) for op in copies if odd.keys() & _sizes(op)]

    def say(each: Replacement) -> str:
        size = odd[max(odd.keys() & _sizes(each.ops[0]))]
        return f"has a matrix product with a size of {size:,}, so the compiler pads a copy of its input. {_pad(size)}"

    return subject.work.advise("misaligned_gemm", found, say)


def _sizes(op: Op) -> set[int]:
    return {size for shape, _ in tensors(op.known) for size in shape}


def _pad(size: int) -> str:
    return f"Pad that size to {-(-size // 64) * 64:,} in the model."


def _odd_size(op: Op) -> int | None:
    """The number of rows matters only for a transposed input, which just the kernel's name gives away."""
    assert op.product is not None
    sizes = [op.product.inner, op.product.columns]
    if any(op.runs(f"align{elements}") for elements in (1, 2, 4)):
        sizes.append(op.product.rows)
    return max((size for size in sizes if size % 8 and size > 64), default=None)


def _say(found: Replacement) -> str:
    [op] = found.ops
    size = _odd_size(op)
    assert op.product is not None
    assert size is not None
    share = percent(1e9 * op.product.flops / op.time_ns, op.peaks[op.product.dtype])
    return (
        f"has a matrix product with a size of {size:,}, which is no multiple of 8, and reaches {share} of the "
        f"compute peak. {_pad(size)}"
    )
