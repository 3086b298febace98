"""Exact integers from JSON numbers. A float cannot hold a timestamp's nanoseconds, so none is ever made."""

from __future__ import annotations

import array
import decimal
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kernelmark.model.text import whole_number

NO_TIME = -(1 << 63)
_MAX_NS = 1 << 62
"""The year 2116. Below it, the sum or difference of two times cannot overflow."""
_SCALES = np.array([1000, 100, 10, 1])
_MAX_TEXT = 64
"""A longer text is no time. This bounds the precision that converting one exactly needs."""
_EXACT = decimal.Context(prec=2 * _MAX_TEXT, rounding=decimal.ROUND_HALF_EVEN)

Text = bytes | msgspec.Raw


def nanoseconds(microseconds: Sequence[Text]) -> NDArray[np.int64]:
    """Convert times in microseconds, given as JSON numbers or numbers in quotes. Anything else gives NO_TIME.

    Plain decimals are converted all at once, by dropping their points. The rest go through `one_time`."""
    joined = b",".join(microseconds) + b","
    if not microseconds or joined.translate(None, b"0123456789.,"):
        return np.fromiter(map(one_time, microseconds), np.int64, len(microseconds))
    text = np.frombuffer(joined, np.uint8)
    ends, points = np.flatnonzero(text == ord(",")), np.flatnonzero(text == ord("."))
    decimals = np.zeros(len(ends), np.int64)
    pointed = np.searchsorted(ends, points) if len(points) < len(ends) else slice(None)
    decimals[pointed] = ends[pointed] - points - 1
    # Too many digits give the largest integer, which the bound below catches.
    digits = np.fromstring(joined[:-1].replace(b".", b""), np.int64, sep=",")
    scale = _SCALES[np.minimum(decimals, 3)]
    values: NDArray[np.int64] = digits * scale
    for row in np.flatnonzero((decimals > 3) | (digits >= _MAX_NS // scale)).tolist():
        values[row] = one_time(microseconds[row])
    return values


def one_time(microseconds: Text) -> int:
    """Convert one time in microseconds to nanoseconds, rounding half to even. What is no time gives NO_TIME."""
    text = bytes(microseconds).strip(b'" ')
    if len(text) > _MAX_TEXT:
        return NO_TIME
    whole, _, fraction = text.partition(b".")
    if whole.isdigit() and len(fraction) <= 3 and (fraction.isdigit() or not fraction):
        value = int(whole + fraction.ljust(3, b"0"))
        return value if value < _MAX_NS else NO_TIME
    try:
        exact = _EXACT.scaleb(decimal.Decimal(text.decode()), 3)
        return int(_EXACT.to_integral_value(exact)) if _EXACT.abs(exact) < _MAX_NS else NO_TIME
    except (ArithmeticError, ValueError):
        return NO_TIME


def ids(values: Sequence[Any]) -> NDArray[np.int64]:
    """Convert decoded values to a column of ids, with -1 for whatever is no id."""
    try:
        numbers = array.array("q", values)
    except (TypeError, OverflowError):
        numbers = array.array("q", [n if n is not None and 0 <= n < 1 << 63 else -1 for n in map(whole_number, values)])
    return np.maximum(np.array(numbers, np.int64), -1)
