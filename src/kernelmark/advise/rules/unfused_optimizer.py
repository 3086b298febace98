"""An Adam step that is many small ops.

Each reads and writes all the parameters' state again: about 20 passes over memory, where one fused kernel needs 7.
Give the optimizer `fused=True`.
"""

from collections.abc import Sequence

from kernelmark.advise import remedies
from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import Op, gpu_time_ns
from kernelmark.advise.savings import Replacement
from kernelmark.advise.subject import Subject
from kernelmark.model.fields import SOURCE
from kernelmark.model.kernel_traits import KernelTrait
from kernelmark.model.kinds import updating_optimizer
from kernelmark.model.text import counted
from kernelmark.model.units import time

_OPTIMIZERS = {"Adam", "AdamW"}
_FUSED_SHARE = 0.3, 0.5
"""Of the present time. 7 passes in the place of 20 take a third, and half if they reach less of the memory's speed."""
_FUSED_OPS = 2, 3
"""On the host. One op counts the step and one updates. That one checks five lists of tensors, so it may cost two."""


def check(subject: Subject) -> Finding | None:
    # What the host does between two optimizers' steps is none of their cost, so each is replaced on its own.
    calls = list(subject.work.runs(_is_adams, 1))
    if any(op.runs(KernelTrait.FUSED_OPTIMIZER, KernelTrait.COMPILED) for ops in calls for op in ops):
        return None

    def say(call: Replacement) -> str:
        kernels = counted(sum(len(op.kernels) for op in call.ops), "kernel")
        return f"runs as {kernels} ({time(call.old_ns)}). {_change(subject, call.ops)}."

    return subject.work.advise("unfused_optimizer", map(_fused, calls), say)


def _change(subject: Subject, ops: Sequence[Op]) -> str:
    """Word the change. Many libraries have an Adam of their own, which takes no `fused`.

    PyTorch's frames never count as an op's source, so all the ops of its own optimizer have the line that called it."""
    if len({op.known.get(SOURCE) for op in ops}) > 1:
        return remedies.PYTORCHS_OPTIMIZER.format(name=updating_optimizer(ops[0].path[-1]))
    return subject.dialect.say(remedies.FUSED_OPTIMIZER)


def _fused(ops: list[Op]) -> Replacement:
    old_ns = gpu_time_ns(ops)
    return Replacement(ops, (_FUSED_SHARE[0] * old_ns, _FUSED_SHARE[1] * old_ns), _FUSED_OPS, is_one_call=True)


def _is_adams(op: Op) -> bool:
    """Tell whether an op is Adam's own. One in a scope below that is its closure's, such as clipping the gradients."""
    return bool(op.path) and updating_optimizer(op.path[-1]) in _OPTIMIZERS
