"""A matrix product whose rows do not begin on 16-byte boundaries.

The fast tensor-core kernels load 16 bytes at a time, so the library falls back on one that is several times as slow:
a vocabulary of 50,257 in bfloat16, say. Pad the size to a multiple of 64, here 50,304.
"""

from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import Op
from kernelmark.advise.savings import Replacement
from kernelmark.advise.subject import Subject
from kernelmark.model.kernel_traits import KernelTrait
from kernelmark.model.ops import OpKind
from kernelmark.model.units import percent

_ALIGNMENT = 8
"""So many 16-bit numbers make 16 bytes."""
_TILE = 64
"""A multiple of this also fills the kernels' tiles. A size below it is small however it is aligned."""
_CLEARLY_SLOWER = 1.25
"""Where a kernel's name shows no fallback, only a time this far beyond a poor kernel's does."""


def check(subject: Subject) -> Finding | None:
    ops = subject.work.ops
    fallbacks = [KernelTrait.UNALIGNED]
    # Where other products get Hopper's kernels or newer, an older one is a fallback too.
    if any(op.runs(KernelTrait.FOR_HOPPER_OR_LATER) for op in ops):
        fallbacks.append(KernelTrait.FOR_TURING_OR_AMPERE)
    padded = {_rounded_up(size, _ALIGNMENT): size for op in ops for size in _sizes(op) if _is_odd(size)}
    found, odd_size = [], {}
    for op in ops:
        if (product := op.product) and product.dtype in ("float16", "bfloat16"):
            falls_back = op.runs(*fallbacks)
            # The number of rows matters only for a transposed input, which just the kernel's name gives away.
            sizes = [product.inner, product.columns, *([product.rows] if falls_back else [])]
            new = op.attainable_ns(product.flops, product.moved_bytes, product.dtype)
            if any(map(_is_odd, sizes)) and new and op.time_ns > (1 if falls_back else _CLEARLY_SLOWER) * new[1]:
                found.append(Replacement([op], new))
                odd_size[op] = max(filter(_is_odd, sizes))
        elif (
            op.kind is OpKind.PRODUCT
            and op.runs(KernelTrait.COMPILED_POINTWISE)
            and (shared := padded.keys() & _sizes(op))
        ):
            # The compiler pads such a product's inputs by itself, with a copy in each step.
            found.append(Replacement([op], (0, 0), new_ops=(0, 0)))
            odd_size[op] = padded[max(shared)]
    return subject.work.advise("misaligned_gemm", found, lambda each: _say(each.ops[0], odd_size[each.ops[0]]))


def _is_odd(size: int) -> bool:
    return size % _ALIGNMENT > 0 and size > _TILE


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _sizes(op: Op) -> set[int]:
    return {size for shape in op.tensors for size in shape}


def _say(op: Op, size: int) -> str:
    effect = "so the compiler pads a copy of its input"
    if op.product:
        share = percent(1e9 * op.product.flops / op.time_ns, op.peaks[op.product.dtype])
        effect = f"and reaches {share} of the compute peak"
    return (
        f"has a matrix product with a size of {size:,}, which is no multiple of 8, {effect}. "
        f"Pad that size to {_rounded_up(size, _TILE):,} in the model."
    )
