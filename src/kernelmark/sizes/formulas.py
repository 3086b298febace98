"""Finds the formula for an op, and applies it."""

from __future__ import annotations

import functools
import re

from kernelmark.sizes import attention, convolutions, linear_algebra, products, traffic
from kernelmark.sizes.call import Call, Formula, UnknownSizeError, Work

_FORMULAS = products.FORMULAS | convolutions.FORMULAS | attention.FORMULAS | linear_algebra.FORMULAS | traffic.FORMULAS
"""By a pattern for the whole name of one of PyTorch's own ops, without "aten."."""
_LARGEST = 2**63
"""Amounts are kept in columns of int64."""


@functools.lru_cache(4096)
def formula_of(op: str) -> Formula | None:
    """Return the formula for an op such as `aten.mm`, if there is one."""
    namespace, _, name = op.partition(".")
    if namespace != "aten":
        return None
    return next((formula for names, formula in _FORMULAS.items() if re.fullmatch(names, name)), None)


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
