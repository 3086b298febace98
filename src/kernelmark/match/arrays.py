"""Small column operations that the matcher needs in several places."""

from __future__ import annotations

import numpy as np

from kernelmark.model.trace import Ints


def filled(size: int | tuple[int, ...], value: int = -1) -> Ints:
    return np.full(size, value, np.int32)


def find(keys: Ints, wanted: Ints) -> Ints:
    """For each wanted value, its index in `keys`; -1 where it is negative, absent or there twice."""
    if not len(keys):
        return filled(len(wanted))
    order = np.argsort(keys, kind="stable").astype(np.int32)
    ordered = keys[order]
    at = np.searchsorted(ordered, wanted)
    once = (np.searchsorted(ordered, wanted, "right") - at == 1) & (wanted >= 0)
    return np.where(once, order.take(at, mode="clip"), np.int32(-1))


def gather(values: Ints, index: Ints) -> Ints:
    """`values[index]`, with -1 where the index is -1."""
    return np.append(values, np.array(-1, values.dtype))[index]


def distinct(*columns: Ints) -> tuple[list[tuple[int, ...]], Ints]:
    """The distinct rows of columns whose values are -1 or more, and which of them each row is."""
    code = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        packed = code * (int(column.max(initial=0)) + 2) + column + 1
        _, first, code = np.unique(packed, return_index=True, return_inverse=True)
    return list(zip(*(column[first].tolist() for column in columns), strict=True)), code


def distinct_rows(matrix: Ints) -> tuple[Ints, Ints]:
    """The index of each distinct row, and which of those each row equals. Hashing beats sorting on long rows."""
    data, width = matrix.tobytes(), matrix.shape[1] * matrix.itemsize
    seen: dict[bytes, int] = {}
    which = np.array([seen.setdefault(data[i * width : (i + 1) * width], len(seen)) for i in range(len(matrix))])
    return np.unique(which, return_index=True)[1], which


def split_by(values: Ints, keys: Ints) -> list[Ints]:
    """`values` in groups of equal key, by ascending key, each in its first order."""
    if not len(values):
        return []
    order = np.argsort(keys, kind="stable")
    return np.split(values[order], np.flatnonzero(np.diff(keys[order])) + 1)
