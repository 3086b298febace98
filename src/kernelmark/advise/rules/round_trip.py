"""Data that goes to the GPU and comes back in each step.

A kernel that is given arrays in host memory, as Numba allows, has them copied there and back on every launch. A trace
does not show what a copy holds, so this goes by copies of one size in both directions.
"""

from collections import defaultdict

from kernelmark.advise import remedies
from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import Op
from kernelmark.advise.rules.pageable_copy import pageable_bytes
from kernelmark.advise.savings import Replacement
from kernelmark.advise.subject import Subject
from kernelmark.model.transfers import is_upload
from kernelmark.model.units import size


def check(subject: Subject) -> Finding | None:
    # Once in a whole trace, it is the program's input and its result.
    if subject.steps is None:
        return None
    by_size: dict[int, list[Op]] = defaultdict(list)
    for op in subject.work.ops:
        if moved := pageable_bytes(op):
            by_size[moved].append(op)
    both_ways = (ops for ops in by_size.values() if 2 * sum(is_upload(op.kernels[0]) for op in ops) == len(ops))
    change = subject.dialect.say(remedies.KEEP_ON_THE_GPU)

    def say(found: Replacement) -> str:
        moved = size(sum(map(pageable_bytes, found.ops)) // 2)
        return f"copies {moved} to the GPU and as much back. If the host does not need it in between, {change}."

    return subject.work.advise(
        "round_trip", [Replacement(ops, (0, 0), new_ops=(0, 0), ends_waits=True) for ops in both_ways], say
    )
