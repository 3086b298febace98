"""Small matrix products that take the same input, such as attention's q, k and v.

Each is over before the GPU is up to speed. Concatenate their weights, do one product, and split its result. A trace
does not show which tensor an op reads, so this goes by the usual names of such layers.
"""

from collections import defaultdict

from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import Op, gpu_time_ns
from kernelmark.advise.savings import Replacement
from kernelmark.advise.subject import Subject
from kernelmark.model.units import time

_FAMILIES = "q_proj k_proj v_proj", "wq wk wv", "query key value", "to_q to_k to_v", "gate_proj up_proj", "w1 w3"
_FAMILY = {name: family for family in _FAMILIES for name in family.split()}
_LONGEST_START_NS = 6_000
"""The most that a product spends on starting and on a last wave of blocks that does not fill the GPU."""


def check(subject: Subject) -> Finding | None:
    siblings: dict[object, dict[str, Op]] = defaultdict(dict)
    for op in subject.work.ops:
        if op.product and op.path and op.path[-1] in _FAMILY and not op.is_backward:
            key = op.path[:-1], _FAMILY[op.path[-1]], op.product._replace(columns=0)
            siblings[key].setdefault(op.path[-1], op)
    found = []
    for ops in (list(each.values()) for each in siblings.values() if len(each) > 1):
        products = [op.product for op in ops if op.product]
        merged = products[0]._replace(columns=sum(each.columns for each in products))
        new = ops[0].attainable_ns(merged.flops, merged.moved_bytes, merged.dtype)
        # The merged product is no faster than the slowest of its parts, and each part saves one start at most.
        if new:
            slowest, old = max(op.time_ns for op in ops), gpu_time_ns(ops)
            floor = max(slowest, old - _LONGEST_START_NS * (len(ops) - 1))
            # The host makes one product and a split. At worst the split's views cost what the launches did.
            found.append(Replacement(ops, (max(new[0], floor), max(new[1], floor)), new_ops=(2, len(ops))))
    return subject.work.advise("sibling_gemms", found, _say)


def _say(found: Replacement) -> str:
    *others, last = (op.path[-1] for op in found.ops)
    return (
        f"runs {', '.join(others)} and {last} as small matrix products of their own ({time(found.old_ns)} together). "
        "If they take the same input, concatenate their weights into one."
    )
