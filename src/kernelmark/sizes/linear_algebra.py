"""The work of factorisations and solves, by the leading terms of LAPACK's counts."""

from __future__ import annotations

import math

from kernelmark.sizes.call import Call, Formula, Work


def _cholesky(call: Call) -> Work:
    """Count a Cholesky factorisation, which reads one triangle and writes a whole matrix."""
    matrix = call.tensor(0)
    return Work(matrix.stored_bytes // 2 + matrix.dense_bytes, matrix.elements * matrix[-1] // 3)


def _lu(call: Call) -> Work:
    matrix = call.tensor(0)
    short, long = sorted(matrix[-2:])
    return Work(matrix.stored_bytes + matrix.dense_bytes, math.prod(matrix[:-2]) * short**2 * (3 * long - short) // 3)


def _triangular_solve(call: Call) -> Work:
    """Count a solve from either side. Each element of the result takes half a row of the triangle."""
    triangle, right = call.tensor(0), call.tensor(1)
    elements = max(math.prod(triangle[:-2]), math.prod(right[:-2])) * math.prod(right[-2:])
    return Work(triangle.stored_bytes // 2 + right.stored_bytes + elements * right.item_bytes, elements * triangle[-1])


FORMULAS: dict[str, Formula] = {
    r"linalg_cholesky_ex": _cholesky,
    r"linalg_lu_factor_ex": _lu,
    r"linalg_solve_triangular": _triangular_solve,
}
