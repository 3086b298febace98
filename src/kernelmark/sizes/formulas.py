"""Finds the formula for an op, and applies it."""

from __future__ import annotations

import functools
import re

from kernelmark.sizes import attention, convolutions, detection, linear_algebra, products, recurrent, traffic
from kernelmark.sizes.call import Call, Formula, UnknownSizeError, Work

_FORMULAS = {
    "aten": {
        names: formula
        for family in (products, convolutions, attention, recurrent, linear_algebra, traffic)
        for names, formula in family.FORMULAS.items()
    },
    "torchvision": detection.FORMULAS,
}
"""By an op's namespace, and then by a pattern for the whole of its name.

Other ops have no size. Their tensors would mislead: a product reads them many times, and a paged cache only in part."""
_LARGEST = 2**63
"""Amounts are kept in columns of int64."""


@functools.lru_cache(4096)
def formula_of(op: str) -> Formula | None:
    """Return the formula for an op such as `aten.mm`, if there is one."""
    namespace, _, name = op.partition(".")
    formulas = _FORMULAS.get(namespace, {})
    return next((formula for names, formula in formulas.items() if re.fullmatch(names, name)), None)


def work_of(call: Call, otherwise: Formula | None = None) -> Work | None:
    """Return what a call must do, or None if that is not known. `otherwise` serves an op that has no formula."""
    formula = formula_of(call.op) or otherwise
    if formula is None:
        return None
    try:
        work = formula(call)
    except (UnknownSizeError, LookupError, TypeError, ValueError, ZeroDivisionError):
        # A trace can hold any arguments, and so can a call that is about to fail.
        return None
    return work if all(0 <= (amount or 0) < _LARGEST for amount in work) else None
