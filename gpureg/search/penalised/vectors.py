"""Operations on vectors for use within loops: NumPy's in Python, and written out for Numba."""

import numpy as np

from gpureg.backend.kernels.loops import REORDER, loop
from gpureg.backend.place import Array


@loop(lambda first, second, count: first[:count].dot(second[:count]), fastmath=REORDER)
def dot(first: Array, second: Array, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += first[i] * second[i]
    return total


@loop(lambda source, target: np.copyto(target, source), _nrt=False)
def copy_to(source: Array, target: Array) -> None:
    for k in range(len(source)):
        target[k] = source[k]


def _subtract_arrays(target: Array, factor: float, source: Array, count: int) -> None:
    target[:count] -= factor * source[:count]


@loop(_subtract_arrays, fastmath=REORDER)
def subtract(target: Array, factor: float, source: Array, count: int) -> None:
    for i in range(count):
        target[i] -= factor * source[i]


@loop(lambda row, factor, units, out: np.multiply(row * factor, units, out), fastmath=REORDER)
def multiply(row: Array, factor: float, units: Array, out: Array) -> None:
    for j in range(len(row)):
        out[j] = row[j] * factor * units[j]


@loop(lambda matrix, vector, out: matrix.dot(vector, out), fastmath=REORDER)
def times(matrix: Array, vector: Array, out: Array) -> None:
    for j in range(len(out)):
        out[j] = dot(matrix[j], vector, len(vector))


@loop(lambda out, factor, x: np.add(out, (factor * x)[:, None] * x, out), fastmath=REORDER)
def add_square(matrix: Array, factor: float, vector: Array) -> None:
    for j in range(len(vector)):
        subtract(matrix[j], -factor * vector[j], vector, len(vector))
