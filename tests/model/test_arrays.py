import numpy as np
import pytest

from kernelmark.analyse.columns import sums
from kernelmark.model.arrays import distinct


@pytest.mark.parametrize("spread", [1, 1000, 2**60], ids=["a table", "a sort", "too wide to pack"])
def test_distinct_rows_are_those_that_numpy_finds(spread):
    rows = np.random.default_rng(0).integers(-2, 3, (100, 2)) * spread
    _, first, inverse = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    assert [column.tolist() for column in distinct(*rows.T)] == [first.tolist(), inverse.ravel().tolist()]


def test_sums_of_integers_are_exact_and_those_of_floats_are_rounded():
    index = np.array([2, 0, 2], np.int16)
    assert sums(index, np.array([2**60, 5, 1]), 4).tolist() == [5, 0, 2**60 + 1, 0]
    assert sums(index, np.array([2**31 - 1, 5, 1], np.int32), 3).tolist() == [5, 0, 2**31]
    assert sums(index, np.array([0.4, 0.4, 0.4]), 3).tolist() == [0, 0, 1]
    assert sums(index, None, 3).tolist() == [1, 0, 2]
