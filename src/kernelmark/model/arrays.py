"""The column operations that matching, analysis and writing share."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kernelmark.model.trace import Bools, Ints

BLOCK = 1 << 17
"""Long columns are worked on this many values at a time, so that temporaries stay small beside the trace."""


def blocks(length: int, size: int = BLOCK) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, length, size))


def changes(*columns: Ints) -> Bools:
    """Where a run of equal rows begins."""
    begins = np.zeros(len(columns[0]), np.bool_)
    begins[:1] = True
    for column in columns:
        begins[1:] |= column[1:] != column[:-1]
    return begins


def distinct(*columns: Ints) -> tuple[Ints, Ints]:
    """Number the distinct rows of some columns, in sorted order: each one's first position, and each row's number."""
    key = np.zeros(len(columns[0]), np.int64)
    for column in columns if len(key) else ():
        low, high = int(column.min()), int(column.max())
        if (int(key.max()) + 1) * (high - low + 1) >= 2**62:
            key = np.unique(key, return_inverse=True)[1]
            column, low, high = np.unique(column, return_inverse=True)[1], 0, len(key)
        key = key * (high - low + 1) + (column.astype(np.int64) - low)
    _, first, inverse = np.unique(key, return_index=True, return_inverse=True)
    return first, inverse


def split_by(values: Ints, keys: Ints) -> list[Ints]:
    """`values` in groups of equal key, by ascending key, each in its first order."""
    if not len(values):
        return []
    if keys.min() == keys.max():
        return [values]
    order = np.argsort(keys, kind="stable")
    return np.split(values[order], np.flatnonzero(np.diff(keys[order])) + 1)
