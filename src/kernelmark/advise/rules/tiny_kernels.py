"""A long run of kernels that each take little more than their start.

Even in a graph a kernel costs over a microsecond, so a loop that scales 200 small tensors takes 300 µs for 5 µs of
work. Use one op on all of them (`torch._foreach_mul_`), or compile the code.
"""

from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import gpu_time_ns
from kernelmark.advise.savings import Replacement
from kernelmark.advise.subject import Subject
from kernelmark.analyse.limits import TINY_NS
from kernelmark.model.units import time

_FEWEST = 20
"""Any model has shorter runs, such as the dozen kernels of a rotary embedding."""
_LEFT = 0.05, 0.3
"""The share of their time that the fused kernels would still take."""


def check(subject: Subject) -> Finding | None:
    # In eager code their launches cost more than they do, which is another rule's matter.
    runs = subject.work.runs(lambda op: op.replay >= 0 and op.time_ns < TINY_NS * len(op.kernels), _FEWEST)
    times = [(ops, gpu_time_ns(ops)) for ops in runs]
    found = (Replacement(ops, (_LEFT[0] * old, _LEFT[1] * old)) for ops, old in times)
    change = f"{subject.how_to_fuse}, or use one op on all the tensors."
    return subject.work.advise("tiny_kernels", found, lambda each: f"{_say(each)} {change}")


def _say(found: Replacement) -> str:
    kernels = sum(len(op.kernels) for op in found.ops)
    return f"runs {kernels:,} tiny kernels in a row ({time(found.old_ns / kernels)} each)."
