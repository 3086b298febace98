"""Kernels that only change a tensor's layout or dtype.

They compute nothing: weights that are cast in each step, `.contiguous()` before a matrix product, or cuDNN turning
NCHW into NHWC and back. Keep the tensor in the form in which it is used.
"""

from kernelmark.advise import remedies
from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import Op
from kernelmark.advise.savings import BEST, WORST, Replacement
from kernelmark.advise.subject import Subject
from kernelmark.analyse.limits import TINY_NS
from kernelmark.analyse.peaks import MEMORY
from kernelmark.model.fields import SOURCE
from kernelmark.model.kernel_traits import KernelTrait, kernel_traits
from kernelmark.model.ops import OpKind, needs_channels_first
from kernelmark.model.units import time
from kernelmark.model.user_code import is_installed

_COPIES = OpKind.CAST, OpKind.COPY
_LEFT_AT_WORST = 0.25
"""Of a copy's time. The next op no longer finds its input in the cache, and may read it with strides."""
_STRIDED_COPY = 6
"""PyTorch changes a layout with its general copy, whose reads are scattered. At worst that takes this many times as
long as a plain copy. The benchmark `costs` measures it."""
_PASSES_OF_A_NORM = 1.5
"""A batch norm reads its input once for the statistics, and again to write the result."""


def check(subject: Subject) -> Finding | None:
    work = subject.work
    found = [
        Replacement([op], (0, _LEFT_AT_WORST * op.time_ns), new_ops=(0, 0))
        for op in work.ops
        if _is_the_programs_copy(op)
    ]
    saved, added = _with_channels_last(subject)
    if not work.is_much_of_the_gpu_time([*found, *saved, *added]):
        return None
    by_the_way = [*added, *_quicker_norms(subject)] if saved else []
    return work.advise("copies", [*found, *saved], lambda each: _say(subject, each), by_the_way=by_the_way)


def _with_channels_last(subject: Subject) -> tuple[list[Replacement], list[Replacement]]:
    """List the changes of layout that channels last would save, and those that it would add, if it is sure to gain."""
    duration, saved, added = subject.analysis.gpu.duration, [], []
    for op in subject.work.ops:
        if op.runs(KernelTrait.LAYOUT_CHANGE):
            left = sum(
                int(duration[event])
                for event, kernel in zip(op.events, op.kernels, strict=True)
                if KernelTrait.LAYOUT_CHANGE not in kernel_traits(kernel.name)
            )
            saved.append(Replacement([op], (left, left)))
    for op in filter(_needs_channels_first, subject.work.all_ops):
        # Its input is copied to NCHW, and the next convolution copies its result back. Each copy reads and writes.
        copy = op.attainable_ns(0, 2 * op.tensors[0].dense_bytes, MEMORY) if op.tensors else None
        if copy is None:
            return [], []
        new_ns = op.time_ns + 2 * copy[BEST], op.time_ns + 2 * _STRIDED_COPY * copy[WORST]
        added.append(Replacement([op], new_ns, new_ops=(3, 3)))
    return (saved, added) if sum(change.gain_ns(WORST) for change in (*saved, *added)) > 0 else ([], [])


def _quicker_norms(subject: Subject) -> list[Replacement]:
    """List the batch norms that have better kernels with channels last. At worst they take as long as before."""
    found = []
    for op in subject.work.ops:
        is_slow = op.runs(KernelTrait.BLOCK_PER_CHANNEL) and op.moved_bytes and not _needs_channels_first(op)
        if is_slow and (new_ns := op.attainable_ns(0, _PASSES_OF_A_NORM * op.moved_bytes, MEMORY)):
            found.append(Replacement([op], (min(new_ns[BEST], op.time_ns), op.time_ns)))
    return found


def _needs_channels_first(op: Op) -> bool:
    # An instance norm runs as a batch norm of one sample, with the channels of all samples.
    is_instance_norm = "batch_norm" in op.name and bool(op.tensors) and op.tensors[0][:1] == (1,)
    return is_instance_norm or needs_channels_first(op.name)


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
