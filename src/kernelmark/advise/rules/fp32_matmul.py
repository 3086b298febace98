"""Matrix products and convolutions in float32 that do not use the tensor cores.

Those are up to seven times as fast, and take float32 if they may round the inputs to 10 bits (TF32). PyTorch leaves
that off for matrix products, and on for convolutions.
"""

from kernelmark.advise import remedies
from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import Op
from kernelmark.advise.savings import Replacement
from kernelmark.advise.subject import Subject
from kernelmark.analyse.peaks import TF32
from kernelmark.model.kernel_traits import KernelTrait
from kernelmark.model.units import rate

_CHANNELS_OF_A_TILE = 8
"""cuDNN takes the tensor cores for channels in multiples of this."""
_CLEARLY_SLOWER = 1.25
"""A kernel that is nearer than this to a poor one with TF32 is bound by memory, and would not gain."""


def check(subject: Subject) -> Finding | None:
    ops = [op for op in subject.work.ops if op.flops and op.dtype == "float32"]
    # One switch serves all ops of a kind. If one has TF32, the library chose to do without it for the others.
    allowed = {op.kind for op in ops if op.runs(KernelTrait.ROUNDS_TO_TF32)}
    found = []
    for op in ops:
        if op.kind not in allowed and (op.product or _suits_tensor_cores(op)) and op.runs(KernelTrait.ON_CUDA_CORES):
            new = op.attainable_ns(op.flops, op.moved_bytes, TF32)
            if new and op.time_ns > _CLEARLY_SLOWER * new[1]:
                found.append(Replacement([op], new))
    return subject.work.advise("fp32_matmul", found, lambda each: _say(subject, each.ops[0]))


def _suits_tensor_cores(op: Op) -> bool:
    """Tell whether it is a convolution with no groups and no odd channels, for which cuDNN takes TF32 if it may."""
    if (operands := op.images_and_weight) is None:
        return False
    images, weight = operands
    has_no_groups = all(image[1] in weight[:2] for image in images)
    return has_no_groups and not any(channels % _CHANNELS_OF_A_TILE for channels in weight[:2])


def _say(subject: Subject, op: Op) -> str:
    what = "a matrix product" if op.product else "a convolution"
    change = subject.dialect.say(remedies.ALLOW_TF32 if op.product else remedies.ALLOW_TF32_IN_CONVOLUTIONS)
    return (
        f"runs {what} in float32 off the tensor cores, at {rate(1e9 * op.flops / op.time_ns, 1e12)} TFLOP/s. "
        f"If less precision will do, {change}."
    )
