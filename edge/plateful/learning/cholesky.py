"""Blocked Cholesky routines. A single LAPACK call would hold the GIL and stall Classify."""

import numpy as np
from scipy.linalg import cholesky

from plateful.domain.arrays import FloatArray

_BLOCK_SIZE = 128


def factorize_in_place(matrix: FloatArray) -> FloatArray:
    """Return `matrix` with its lower triangle overwritten by its Cholesky factor."""
    for start in range(0, len(matrix), _BLOCK_SIZE):
        factored, panel = matrix[start:, :start], matrix[start:, start : start + _BLOCK_SIZE]
        panel -= factored @ factored[:_BLOCK_SIZE].T
        diagonal_block = cholesky(panel[:_BLOCK_SIZE], lower=True, check_finite=False)
        panel[:_BLOCK_SIZE] = diagonal_block
        panel[_BLOCK_SIZE:] = panel[_BLOCK_SIZE:] @ np.linalg.inv(diagonal_block).T
    return matrix


def invert_factor_in_place(factor: FloatArray) -> FloatArray:
    """Return `factor`, a result of `factorize_in_place`, overwritten by its inverse."""
    for start in range(0, len(factor), _BLOCK_SIZE):
        stop = start + _BLOCK_SIZE
        rows = factor[start:stop]
        diagonal_block = np.tril(np.linalg.inv(rows[:, start:stop]))
        rows[:, :start] = -diagonal_block @ (rows[:, :start] @ factor[:start, :start])
        rows[:, start:stop], rows[:, stop:] = diagonal_block, 0
    return factor
