"""The column operations that matching, analysis and writing share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernelmark.model.numbering import Numbering

Ints = NDArray[np.signedinteger[Any]]
Bools = NDArray[np.bool_]

BLOCK = 1 << 17
"""Long columns are worked on this many values at a time, so that temporaries stay small beside the trace."""


def blocks(length: int, size: int = BLOCK) -> Iterator[slice]:
    """Yield slices that cut a column of this length into blocks."""
    return (slice(start, start + size) for start in range(0, length, size))


def concatenated(first: ArrayLike, second: ArrayLike) -> NDArray[Any]:
    """Join two arrays or numbers into one column, in which a Python int counts as 64 bits.

    Use it in place of `np.append`, which warns of such an int from NumPy 2.6 on, and is to narrow it. A last entry
    added to a table serves the index -1, which is how columns say "none"."""
    return np.concatenate((np.ravel(first), np.ravel(second)))


def changes(*columns: Ints) -> Bools:
    """Mark the rows of some columns that differ from the row before. The first row is always marked."""
    begins = np.zeros(len(columns[0]), np.bool_)
    begins[:1] = True
    for column in columns:
        begins[1:] |= column[1:] != column[:-1]
    return begins


def distinct(*columns: Ints) -> tuple[Ints, Ints]:
    """Number the distinct rows of some columns, in sorted order.

    Returns the position of each distinct row's first occurrence, and each row's number, as `np.unique` does for one
    column."""
    key = np.zeros(len(columns[0]), np.int64)
    for column in columns if len(key) else ():
        low, high = int(column.min()), int(column.max())
        if (int(key.max()) + 1) * (high - low + 1) >= 2**62:
            key = np.unique(key, return_inverse=True)[1]
            column, low, high = np.unique(column, return_inverse=True)[1], 0, len(key)
        key = key * (high - low + 1) + (column.astype(np.int64) - low)
    if key.max(initial=0) >= len(key):
        _, first, inverse = np.unique(key, return_index=True, return_inverse=True)
        return first, inverse
    # Keys that are fewer than the rows, as is usual, index a table and need no sorting.
    first = np.full(key.max() + 1, len(key))
    np.minimum.at(first, key, np.arange(len(key)))
    occurs = first < len(key)
    return first[occurs], (np.cumsum(occurs) - 1)[key]


def split_by(values: Ints, keys: Ints) -> list[Ints]:
    """Split `values` into groups of equal key, by ascending key. Each group keeps its order."""
    if not len(values):
        return []
    if keys.min() == keys.max():
        return [values]
    order = np.argsort(keys, kind="stable")
    return np.split(values[order], np.flatnonzero(np.diff(keys[order])) + 1)


def filled(size: int | tuple[int, ...], value: int = -1) -> Ints:
    """Make a column of 32-bit integers that all have one value, by default -1 for "none"."""
    return np.full(size, value, np.int32)


def find(keys: Ints, wanted: Ints) -> Ints:
    """Look up each wanted value's index in `keys`; -1 where it is negative, absent or there twice."""
    if not len(keys):
        return filled(len(wanted))
    order = np.argsort(keys, kind="stable").astype(np.int32)
    ordered = keys[order]
    order[:-1][ordered[:-1] == ordered[1:]] = -1
    index = filled(len(wanted))
    for block in blocks(len(wanted)):
        at = np.minimum(np.searchsorted(ordered, wanted[block]), len(keys) - 1)
        index[block] = np.where((ordered[at] == wanted[block]) & (wanted[block] >= 0), order[at], -1)
    return index


def gather(values: Ints, index: Ints) -> Ints:
    """Return `values[index]`, with -1 where the index is -1."""
    return concatenated(values, np.array(-1, values.dtype)).take(index)


def distinct_values(*columns: Ints) -> tuple[list[tuple[int, ...]], Ints]:
    """Return the distinct rows of some columns as tuples, and which of them each row is."""
    first, code = distinct(*columns)
    return list(zip(*(column[first].tolist() for column in columns), strict=True)), code


def distinct_rows(matrix: Ints) -> tuple[Ints, Ints]:
    """Do for a matrix what `distinct` does for columns, in order of first occurrence.

    It hashes the rows, which beats sorting when they are long."""
    data, width = matrix.tobytes(), matrix.shape[1] * matrix.itemsize
    seen: Numbering[bytes] = Numbering()
    which = np.array([seen[data[i * width : (i + 1) * width]] for i in range(len(matrix))])
    return np.unique(which, return_index=True)[1], which
