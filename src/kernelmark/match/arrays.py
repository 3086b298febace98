"""Small column operations that the matcher needs in several places."""

from __future__ import annotations

import numpy as np

from kernelmark.model.arrays import blocks, distinct
from kernelmark.model.trace import Ints


def filled(size: int | tuple[int, ...], value: int = -1) -> Ints:
    return np.full(size, value, np.int32)


def find(keys: Ints, wanted: Ints) -> Ints:
    """For each wanted value, its index in `keys`; -1 where it is negative, absent or there twice."""
    if not len(keys):
        return filled(len(wanted))
    order = np.argsort(keys, kind="stable").astype(np.int32)
    ordered = keys[order]
    order[:-1][ordered[:-1] == ordered[1:]] = -1
    found = filled(len(wanted))
    for block in blocks(len(wanted)):
        at = np.minimum(np.searchsorted(ordered, wanted[block]), len(keys) - 1)
        found[block] = np.where((ordered[at] == wanted[block]) & (wanted[block] >= 0), order[at], -1)
    return found


def gather(values: Ints, index: Ints) -> Ints:
    """`values[index]`, with -1 where the index is -1."""
    return np.append(values, np.array(-1, values.dtype))[index]


def distinct_values(*columns: Ints) -> tuple[list[tuple[int, ...]], Ints]:
    """The distinct rows of some columns, and which of them each row is."""
    first, code = distinct(*columns)
    return list(zip(*(column[first].tolist() for column in columns), strict=True)), code


def distinct_rows(matrix: Ints) -> tuple[Ints, Ints]:
    """The index of each distinct row, and which of those each row equals. Hashing beats sorting on long rows."""
    data, width = matrix.tobytes(), matrix.shape[1] * matrix.itemsize
    seen: dict[bytes, int] = {}
    which = np.array([seen.setdefault(data[i * width : (i + 1) * width], len(seen)) for i in range(len(matrix))])
    return np.unique(which, return_index=True)[1], which
