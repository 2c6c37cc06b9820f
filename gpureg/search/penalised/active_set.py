"""The Numba kernel that solves the lasso and the elastic net from cross-products.

It minimises v'Gv / 2 - c'v + sum(l1 |v|) + sum(l2 v^2) / 2, where G has a unit diagonal. On a
fixed support with fixed signs that is a linear system, so it takes Newton steps, drops a
coefficient when it would cross zero, and admits the columns that break the optimality conditions.
It stops when those hold to rounding, so strong correlation costs neither time nor accuracy.
"""

import numpy as np

from gpureg.backend.kernels.compiled.compiler import REORDER, kernel
from gpureg.backend.place import Array

TOLERANCE = 1e-13
_SMALLEST_PIVOT = 1e-14


@kernel(fastmath=REORDER)
def _dot(first: Array, second: Array, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += first[i] * second[i]
    return total


@kernel(fastmath=REORDER)
def _subtract(target: Array, factor: float, source: Array, count: int) -> None:
    for i in range(count):
        target[i] -= factor * source[i]


@kernel(fastmath=REORDER)
def _gradient(gram: Array, cross: Array, v: Array, out: Array) -> float:
    """Write c - Gv, and return the size below which its entries are rounding."""
    size = 0.0
    for j in range(len(v)):
        out[j] = cross[j]
        size = max(size, abs(cross[j]))
    for j in range(len(v)):
        if v[j] != 0:
            _subtract(out, v[j], gram[j], len(v))
            size = max(size, abs(v[j]))
    return TOLERANCE * size


@kernel(fastmath=REORDER)
def _append(lower: Array, support: Array, count: int, gram: Array, l2: Array, j: int) -> bool:
    """Extend the Cholesky factor by column j, and say whether that was independent."""
    row = lower[count]
    for i in range(count):
        row[i] = (gram[j, support[i]] - _dot(lower[i], row, i)) / lower[i, i]
    square = gram[j, j] + l2[j] - _dot(row, row, count)
    # A dependent column gets a tiny pivot. The step then runs along the null direction until some
    # coefficient reaches zero, which exchanges the two.
    row[count], support[count] = np.sqrt(max(square, _SMALLEST_PIVOT)), j
    return square > 1e-10


@kernel(fastmath=REORDER)
def _remove(lower: Array, support: Array, count: int, position: int, rotations: Array) -> None:
    """Delete a row of the factor, and rotate the rows below it back into a triangle."""
    for i in range(position, count - 1):
        support[i], row = support[i + 1], lower[i]
        for k in range(i + 2):
            row[k] = lower[i + 1, k]
        for k in range(position, i + 1):
            if k == i:
                length = np.hypot(row[k], row[k + 1])
                rotations[0, k], rotations[1, k] = row[k] / length, row[k + 1] / length
            cosine, sine, a, b = rotations[0, k], rotations[1, k], row[k], row[k + 1]
            row[k], row[k + 1] = cosine * a + sine * b, cosine * b - sine * a


@kernel(fastmath=REORDER)
def _descend(
    gram: Array, cross: Array, l1: Array, l2: Array, v: Array, gradient: Array, sweeps: int
) -> bool:
    """Run coordinate descent, and say whether it reached the optimum to rounding."""
    tolerance = _gradient(gram, cross, v, gradient) / 100
    for _ in range(sweeps):
        largest = 0.0
        for j in range(len(v)):
            correlation = gradient[j] + gram[j, j] * v[j]
            new = np.sign(correlation) * max(abs(correlation) - l1[j], 0.0) / (gram[j, j] + l2[j])
            if new != v[j]:
                _subtract(gradient, new - v[j], gram[j], len(v))
                largest, v[j] = max(largest, abs(new - v[j])), new
        if largest <= tolerance:
            return True
    return False


@kernel(fastmath=REORDER)
def _settle(
    gram: Array, cross: Array, l1: Array, l2: Array, v: Array, lower: Array, support: Array,
    count: int, work: Array,
) -> int:  # fmt: skip
    """Solve for one penalty. Return the size of the support, or -1 if it never settles."""
    gradient, signs, step, excess = work[0], work[1], work[2], work[3]
    for j in range(len(v)):
        signs[j] = np.sign(v[j])
    solved = 0
    for _ in range(200 + 50 * len(v)):
        tolerance, worst = _gradient(gram, cross, v, gradient), 0.0
        for i in range(count):
            j = support[i]
            worst = max(worst, abs(gradient[j] - l2[j] * v[j] - l1[j] * signs[j]))
        if solved > 3 or (worst <= tolerance and (solved or not count)):
            before, solved = count, 0
            for j in range(len(v)):
                excess[j] = abs(gradient[j]) - l1[j] if signs[j] == 0 else 0.0
            while True:
                j = int(np.argmax(excess))
                if excess[j] <= tolerance or count - before > 2 + before // 4:
                    break
                excess[j] = 0.0
                independent = _append(lower, support, count, gram, l2, j)
                if independent or count == before:
                    signs[j], count = np.sign(gradient[j]), count + 1
                if not independent:
                    break
            if count == before:
                return count
        for i in range(count):
            j = support[i]
            step[i] = (
                gradient[j] - l2[j] * v[j] - l1[j] * signs[j] - _dot(lower[i], step, i)
            ) / lower[i, i]
        for i in range(count - 1, -1, -1):
            step[i] /= lower[i, i]
            _subtract(step, step[i], lower[i], i)
        length, blocking = 1.0, -1
        for i in range(count):
            j = support[i]
            if step[i] * signs[j] < 0 and -v[j] / step[i] <= length:
                length, blocking = -v[j] / step[i], i
        for i in range(count):
            j = support[i]
            v[j] = signs[j] * max(signs[j] * (v[j] + length * step[i]), 0.0)
        solved += 1
        if blocking >= 0:
            v[support[blocking]] = signs[support[blocking]] = 0.0
            _remove(lower, support, count, blocking, work[4:])
            count, solved = count - 1, 0
    return -1


@kernel("i8(f8[:, ::1], f8[::1], f8[:, ::1], f8[:, ::1], f8[::1], f8[:, ::1])", fastmath=REORDER)
def solve_path(gram: Array, cross: Array, l1: Array, l2: Array, v: Array, path: Array) -> int:
    """Fill a row of `path` for each row of penalties, from `v` on. Return how many settled."""
    size = len(v)
    lower, support, work = np.empty((size, size + 1)), np.empty(size, np.int64), np.empty((6, size))
    count = -1
    for number in range(len(path)):
        if l2[number, 0] > 0:
            # A ridge part changes the factor at each penalty. Coordinate descent gets the time
            # that factoring would take, and often needs less.
            count = -1
            if _descend(gram, cross, l1[number], l2[number], v, work[0], np.count_nonzero(v) // 3):
                for j in range(size):
                    path[number, j] = v[j]
                continue
        if count < 0 or count != np.count_nonzero(v):
            count = 0
            for j in range(size):
                if v[j] != 0:
                    _append(lower, support, count, gram, l2[number], j)
                    count += 1
        count = _settle(gram, cross, l1[number], l2[number], v, lower, support, count, work)
        if count < 0:
            return number
        for j in range(size):
            path[number, j] = v[j]
    return len(path)
