"""A loop that picks one group after another out of the same array, with a mask.

`for c in range(k): centres[c] = points[nearest == c].mean(0)` passes over all the points k times, and waits in each
turn to learn how many were picked. A scatter-add, or a product with the groups' one-hot matrix, does all in one pass.
"""

from itertools import groupby, pairwise

from kernelmark.advise import remedies
from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import Op, gpu_time_ns
from kernelmark.advise.savings import Replacement
from kernelmark.advise.subject import Subject
from kernelmark.model.kernel_traits import KernelTrait
from kernelmark.model.units import time

_FEWEST_TURNS = 8
"""With fewer, the one pass would be little faster than the loop at its worst."""
_TURNS_LEFT = 1, 4
"""What the one pass costs, counted in turns. It reads the same data, but its atomic additions may collide."""


def check(subject: Subject) -> Finding | None:
    ops = subject.work.ops
    selections = [at for at, op in enumerate(ops) if op.runs(KernelTrait.SELECTS_BY_MASK)]
    loops = {}
    # From one selection to the next is a turn's worth of ops, wherever the loop's body begins.
    for _, alike in groupby((ops[begin:end] for begin, end in pairwise(selections)), _kernel_names):
        turns = list(alike)
        # A turn with a product does work of its own on each group, as an expert does, and one pass would not save that.
        if len(turns) + 1 >= _FEWEST_TURNS and not any(op.flops for op in turns[0]):
            loops[turns[0][0]] = len(turns) + 1, _in_one_pass(turns)

    def say(loop: Replacement) -> str:
        count = loops[loop.ops[0]][0]
        return (
            f"selects by a mask {count:,} times in a loop ({time(loop.old_ns / (count - 1))} a turn). If each turn "
            f"sums one group of the same array, {subject.dialect.say(remedies.SUM_ALL_GROUPS)}."
        )

    return subject.work.advise("masked_loop", [loop for _, loop in loops.values()], say)


def _kernel_names(turn: list[Op]) -> list[str]:
    return [kernel.name for op in turn for kernel in op.kernels]


def _in_one_pass(turns: list[list[Op]]) -> Replacement:
    """Describe the turns between a loop's first and last selection. Their two ends make one more, which stays."""
    ops = [op for turn in turns for op in turn]
    turn_ns, turn_ops = gpu_time_ns(ops) / len(turns), len(turns[0])
    fewest, most = (left - 1 for left in _TURNS_LEFT)
    return Replacement(ops, (fewest * turn_ns, most * turn_ns), (0, turn_ops), ends_waits=True)
