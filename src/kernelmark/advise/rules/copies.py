"""Kernels that only change a tensor's layout or dtype.

They compute nothing: weights that are cast in each step, `.contiguous()` before a matrix product, or cuDNN turning
NCHW into NHWC and back. Keep the tensor in the form in which it is used.
"""

from kernelmark.advise import remedies
from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import Op
from kernelmark.advise.savings import Replacement
from kernelmark.advise.subject import Subject
from kernelmark.analyse.limits import TINY_NS
from kernelmark.model.fields import SOURCE
from kernelmark.model.kernel_traits import KernelTrait, kernel_traits
from kernelmark.model.ops import OpKind
from kernelmark.model.units import time
from kernelmark.model.user_code import is_installed

_COPIES = OpKind.CAST, OpKind.COPY
_LEFT_AT_WORST = 0.25
"""Of a copy's time. The next op no longer finds its input in the cache, and may read it with strides."""


def check(subject: Subject) -> Finding | None:
    ops, gpu = subject.work.ops, subject.analysis.gpu
    found = []
    for op in ops:
        if _is_the_programs_copy(op):
            found.append(Replacement([op], (0, _LEFT_AT_WORST * op.time_ns), new_ops=(0, 0)))
        elif op.runs(KernelTrait.LAYOUT_CHANGE):
            left = sum(
                int(gpu.duration[event])
                for event, kernel in zip(op.events, op.kernels, strict=True)
                if KernelTrait.LAYOUT_CHANGE not in kernel_traits(kernel.name)
            )
            found.append(Replacement([op], (left, left)))
    if not subject.work.is_much_of_the_gpu_time(found):
        return None
    return subject.work.advise("copies", found, lambda each: _say(subject, each))


def _is_the_programs_copy(op: Op) -> bool:
    """Tell whether it is a large copy that the user can leave out, which one in a library or in backward is not."""
    is_alone = all(kernel.type == "kernel" for kernel in op.kernels) and len(op.tensors) <= 1
    is_written = not op.is_backward and not is_installed(str(op.known.get(SOURCE)))
    return op.kind in _COPIES and is_alone and is_written and op.time_ns > TINY_NS


def _say(subject: Subject, found: Replacement) -> str:
    [op] = found.ops
    if op.kind not in _COPIES:
        spent = time(op.time_ns - found.new_ns[0])
        change = subject.dialect.say(remedies.CHANNELS_LAST)
        return f"turns NCHW into NHWC and back around a convolution ({spent}). {change}."
    if op.kind is OpKind.CAST:
        return f"casts {_tensor(op)} ({time(op.time_ns)}). If you can, keep it in the dtype in which it is used."
    return f"copies {_tensor(op)} ({time(op.time_ns)}). If the next op takes it as it is, leave the copy out."


def _tensor(op: Op) -> str:
    return next((f"a {'×'.join(map(str, shape))} tensor" for shape in op.tensors), "a tensor")
