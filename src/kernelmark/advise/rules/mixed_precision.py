"""A neural network whose products, convolutions and attention run in float32.

The tensor cores do those up to 15 times as fast in 16 bits, and most networks train as well. Code that is no network
may need its precision, and gets the milder advice of `fp32_matmul`.
"""

from kernelmark.advise import remedies
from kernelmark.advise.finding import NOTABLE, Finding
from kernelmark.advise.ops import Op, gpu_time_ns
from kernelmark.advise.savings import BEST, WORST, Replacement
from kernelmark.advise.subject import Subject
from kernelmark.analyse.peaks import TF32
from kernelmark.model import fields
from kernelmark.model.kernel_traits import KernelTrait
from kernelmark.model.ops import OpKind, is_grouped_product
from kernelmark.model.units import percent

_HEAVY = OpKind.PRODUCT, OpKind.CONVOLUTION, OpKind.ATTENTION
_16_BITS = "bfloat16", "float16"
_CASTS = 0, 0.5
"""What autocast adds to an op's time on the host, as a share of it. A product has two casts at most, each a quarter as
dear to launch. At best its inputs are in 16 bits already."""
_LOST_EFFICIENCY = 1.5
"""The same shapes fill the faster units less well. On a poor day, a kernel is this much further from its new peak."""


def check(subject: Subject) -> Finding | None:
    ops = subject.work.ops
    heavy = [op for op in ops if op.kind in _HEAVY and op.flops and not op.is_depthwise]
    if not heavy or not any(op.is_backward or fields.CLASS in op.known for op in heavy):
        return None
    in_use = next((op.dtype for op in heavy if op.dtype in _16_BITS), None)
    narrow = in_use or next((dtype for dtype in _16_BITS if dtype in heavy[0].peaks), None)
    if narrow is None:
        return None
    found = [change for op in heavy if op.dtype == "float32" and (change := _narrowed(op, narrow))]
    share = percent(sum(change.old_ns for change in found), gpu_time_ns(ops))

    def say(_: Replacement) -> str:
        if in_use:
            return (
                f"computes in float32 for {share} of the GPU time, although the rest of the model is in {narrow}. "
                f"Autocast does not reach every op: if less precision will do, cast its weights and inputs to {narrow}."
            )
        return (
            f"computes in float32 for {share} of the GPU time. If less precision will do, "
            f"{subject.dialect.say(remedies.USE_16_BITS[narrow])}."
        )

    # It changes the results, so a small gain is not worth checking them again.
    return subject.work.advise("mixed_precision", found, say, worth=NOTABLE, says_all=True)


def _narrowed(op: Op, dtype: str) -> Replacement | None:
    """Describe the op in a 16-bit dtype, if that is sure to be faster."""
    new = op.attainable_ns(op.flops, op.moved_bytes / 2, dtype)
    old_peak = op.peaks.get(TF32 if op.runs(KernelTrait.ROUNDS_TO_TF32) else "float32")
    if new is None or old_peak is None:
        return None
    # A kernel that its shape keeps far from the old peak stays as far from the new one.
    scaled = op.time_ns * old_peak / op.peaks[dtype]
    least, most = max(new[0], scaled), max(new[1], _LOST_EFFICIENCY * scaled)
    if most >= op.time_ns:
        return None
    if is_grouped_product(op.name):
        # In float32 it reads its offsets back and launches a kernel for each group. In 16 bits it is one kernel.
        fewest, most_ops = ((1 + casts) / len(op.kernels) for casts in _CASTS)
        return Replacement([op], (least, most), (fewest, most_ops), ends_waits=True)
    return Replacement([op], (least, most), (1 + _CASTS[BEST], 1 + _CASTS[WORST]))
