"""Convolutions for which cuDNN has picked a poor kernel.

cuDNN chooses among many kernels by rules of thumb, which can fail on unusual shapes such as volumes with few channels.
With `torch.backends.cudnn.benchmark` it times them at the first call with each shape. Only that trial shows whether a
better one exists, so the finding gives no saving.
"""

from kernelmark.advise.finding import NOTABLE, Finding, brief, with_line
from kernelmark.advise.ops import Op, gpu_time_ns
from kernelmark.advise.savings import WORST, Replacement
from kernelmark.advise.subject import Subject
from kernelmark.analyse.peaks import TF32
from kernelmark.model.fields import SOURCE
from kernelmark.model.kernel_traits import KernelTrait, kernel_traits
from kernelmark.model.text import counted
from kernelmark.model.units import percent, time

_POOR_CHOICE = 10
"""A kernel that takes this many times as long as a good one. Awkward shapes alone cost the best kernel a few times."""


def check(subject: Subject) -> Finding | None:
    # With changing shapes, each new one would have its trial.
    if subject.analysis.labelled.trace.facts.cudnn_benchmark is not False or subject.changing_shapes:
        return None
    found = [change for op in subject.work.all_ops if (change := _with_a_good_kernel(subject, op))]
    savings = subject.work.savings
    # It may win anything from nothing to all, so it ranks by half.
    if not found or (stake_ns := savings.of(found).middle_ns / 2) <= NOTABLE * savings.elapsed_ns:
        return None
    [op] = max(found, key=lambda change: change.old_ns).ops
    label, source = "/".join(op.path) or None, str(op.known.get(SOURCE) or "") or None
    slow_ns, all_ns = sum(change.old_ns for change in found), gpu_time_ns(subject.work.all_ops)
    text = (
        f"cuDNN's kernels for {counted(len(found), 'convolution')} are over {_POOR_CHOICE} times as slow as their "
        f"sizes allow, and take {percent(slow_ns, all_ns)} of the GPU time. The longest ({time(op.time_ns)}) is in "
        f"{with_line(brief(label or 'unlabelled work'), source)}. Set torch.backends.cudnn.benchmark = True, so that "
        "cuDNN times its kernels and takes the fastest. Only that shows how much it saves."
    )
    return Finding("cudnn_benchmark", text, label, round(stake_ns * savings.samples), source, claims_saving=False)


def _with_a_good_kernel(subject: Subject, op: Op) -> Replacement | None:
    """Describe a convolution without its poor kernel, if it has one."""
    if not op.flops or op.dtype is None or not op.runs(KernelTrait.CUDNNS_CONVOLUTION):
        return None
    rounds = op.dtype == "float32" and op.runs(KernelTrait.ROUNDS_TO_TF32)
    good = op.attainable_ns(op.flops, op.moved_bytes, TF32 if rounds else op.dtype)
    slowest_ns = max(
        int(subject.analysis.gpu.duration[event])
        for event, kernel in zip(op.events, op.kernels, strict=True)
        if KernelTrait.CUDNNS_CONVOLUTION in kernel_traits(kernel.name)
    )
    if good is None or slowest_ns <= _POOR_CHOICE * good[WORST]:
        return None
    new_ns = op.time_ns - slowest_ns + good[WORST]
    return Replacement([op], (new_ns, new_ns))
