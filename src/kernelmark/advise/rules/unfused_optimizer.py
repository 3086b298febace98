"""An Adam step that is many small ops.

Each reads and writes all the parameters' state again: about 20 passes over memory, where one fused kernel needs 7.
Give the optimizer `fused=True`.
"""

from kernelmark.advise import remedies
from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import Op
from kernelmark.advise.savings import Replacement
from kernelmark.advise.subject import Subject
from kernelmark.model.kernel_traits import KernelTrait
from kernelmark.model.kinds import updating_optimizer
from kernelmark.model.text import counted
from kernelmark.model.units import time

_OPTIMIZERS = {"Adam", "AdamW"}
_FUSED_SHARE = 0.3, 0.5
"""Of the present time. 7 passes in the place of 20 take a third, and half if they reach less of the memory's speed."""


def check(subject: Subject) -> Finding | None:
    ops = [op for op in subject.work.ops if _is_adams(op)]
    if not ops or any(op.runs(KernelTrait.FUSED_OPTIMIZER, KernelTrait.COMPILED) for op in ops):
        return None
    old = sum(op.time_ns for op in ops)
    found = Replacement(ops, (_FUSED_SHARE[0] * old, _FUSED_SHARE[1] * old), is_one_call=True)
    kernels = counted(sum(len(op.kernels) for op in ops), "kernel")
    text = f"runs as {kernels} ({time(old)}). {subject.dialect.say(remedies.FUSED_OPTIMIZER)}."
    return subject.work.advise("unfused_optimizer", [found], lambda _: text)


def _is_adams(op: Op) -> bool:
    """Tell whether an op is Adam's own. One in a scope below that is its closure's, such as clipping the gradients."""
    return bool(op.path) and updating_optimizer(op.path[-1]) in _OPTIMIZERS
