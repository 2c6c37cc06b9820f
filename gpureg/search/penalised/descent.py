"""Loops over the chosen columns of a matrix that is stored by column, without its zeros.

The matrix is the tuple of `indptr`, `indices` and `data`, with unsigned positions.
"""

import numpy as np

from gpureg.backend.kernels.loops import REORDER, loop
from gpureg.backend.place import Array
from gpureg.search.penalised.active_set import shrunk
from gpureg.search.penalised.vectors import copy_to

Columns = tuple[Array, Array, Array]

# The sweeps from which Anderson's method extrapolates.
_MEMORY = 4


@loop(fastmath=REORDER)
def times(matrix: Columns, chosen: Array, v: Array, n_rows: int) -> Array:
    starts, rows, values = matrix
    out = np.zeros(n_rows)
    for k in range(len(chosen)):
        if v[k] != 0:
            for entry in range(starts[chosen[k]], starts[chosen[k] + 1]):
                out[rows[entry]] += v[k] * values[entry]
    return out


@loop(fastmath=REORDER)
def transposed_times(matrix: Columns, chosen: Array, vector: Array) -> Array:
    starts, rows, values = matrix
    out = np.empty(len(chosen))
    for k in range(len(chosen)):
        total = 0.0
        for entry in range(starts[chosen[k]], starts[chosen[k] + 1]):
            total += values[entry] * vector[rows[entry]]
        out[k] = total
    return out


def _all_others(*arguments: Array) -> Array:
    """One product with all columns takes Python less time than a look at each."""
    return np.flatnonzero(~arguments[-1])


@loop(_all_others)
def doubtful(
    gradient: Array, slack: Array, sums: Array, change: float, bounds: Array, is_chosen: Array
) -> Array:
    """Return the other columns whose gradient may be beyond its bound, and reset their `slack`.

    That is how far the gradient can have moved since it was computed: no further than the sum of
    the column's absolute values, times the largest `change` in a row's score.
    """
    found, count = np.empty(len(gradient), np.int64), 0
    for j in range(len(gradient)):
        grown = slack[j] + sums[j] * change
        is_doubtful = not is_chosen[j] and abs(gradient[j]) + grown > bounds[j]
        slack[j] = 0.0 if is_doubtful or is_chosen[j] else grown
        found[count] = j
        count += is_doubtful
    return found[:count]


@loop(fastmath=REORDER)
def gather(matrix: Columns, chosen: Array, roots: Array, out: Columns) -> tuple[Array, Array]:
    """Write some columns times the rows' `roots` to `out`, whose starts are set. Return their
    products with those, and their sums of squares.
    """
    starts, rows, values = matrix
    own_starts, own_rows, own_values = out
    sums, squares = np.empty(len(chosen)), np.empty(len(chosen))
    for k in range(len(chosen)):
        first, target, total, square = starts[chosen[k]], own_starts[k], 0.0, 0.0
        for i in range(own_starts[k + 1] - target):
            row = rows[first + i]
            value = values[first + i] * roots[row]
            own_rows[target + i], own_values[target + i] = row, value
            total += value * roots[row]
            square += value * value
        sums[k], squares[k] = total, square
    return sums, squares


@loop(fastmath=REORDER)
def model_value(
    gradient: Array, roots: Array, means: Array, l1: Array, l2: Array, start: Array, v: Array,
    fitted: Array,
) -> float:  # fmt: skip
    """Return the change in the quadratic model from `start` to `v`, which moves rows by `fitted`.

    The columns are centred by `means`, and the rows are multiplied by `roots`.
    """
    value = shift = squares = 0.0
    for k in range(len(v)):
        change = v[k] - start[k]
        if change != 0:
            smooth = l2[k] * (v[k] + start[k]) / 2 - gradient[k]
            value += l1[k] * (abs(v[k]) - abs(start[k])) + smooth * change
            shift += means[k] * change
    for row in range(len(fitted)):
        squares += (fitted[row] - roots[row] * shift) ** 2
    return value + squares / 2


@loop(fastmath=REORDER)
def _anderson(points: Array) -> Array:
    """Return the multiples of the points' differences to take from the last, to reach their limit.

    Bertrand and Massias (2021), Anderson acceleration of coordinate descent.
    """
    count = len(points) - 1
    system = np.ones((count, count + 1))
    for i in range(count):
        for j in range(i + 1):
            total = 0.0
            for k in range(points.shape[1]):
                total += (points[i + 1, k] - points[i, k]) * (points[j + 1, k] - points[j, k])
            system[i, j] = system[j, i] = total
        system[i, i] *= 1 + 1e-12
    for i in range(count):
        for j in range(count):
            factor = 0.0 if j == i else system[j, i] / system[i, i]
            for k in range(count + 1):
                system[j, k] -= factor * system[i, k]
    shares, total = np.zeros(count), 0.0
    for i in range(count):
        shares[i] = total
        total += system[i, count] / system[i, i]
    for i in range(count):
        shares[i] /= total
    return shares


@loop(fastmath=REORDER)
def _extrapolate(history: Array, shares: Array, out: Array) -> None:
    for k in range(len(out)):
        out[k] = history[-1, k]
    for i in range(1, len(shares)):
        for k in range(len(out)):
            out[k] -= shares[i] * (history[i + 1, k] - history[i, k])


@loop(fastmath=REORDER)
def descend(
    matrix: Columns, gradient: Array, roots: Array, means: Array, diagonal: Array, l1: Array,
    l2: Array, positive: Array, start: Array, v: Array, fitted: Array, sweeps: int,
    tolerance: float,
) -> bool:  # fmt: skip
    """Run coordinate descent on the model of `model_value`, and say whether it converged.

    `matrix` is from `gather`, and `diagonal` is that of the centred Hessian.
    `v` and `fitted` are updated.
    """
    starts, rows, values = matrix
    points, images = np.empty((_MEMORY + 1, len(v))), np.empty((_MEMORY + 1, len(fitted)))
    total_weight = (roots * roots).sum()
    for sweep in range(sweeps):
        if sweep % _MEMORY == 0:
            copy_to(v, points[0])
        shift = largest = 0.0
        for k in range(len(v)):
            shift += means[k] * (v[k] - start[k])
        for k in range(len(v)):
            first, last, product = starts[k], starts[k + 1], 0.0
            for entry in range(first, last):
                product += values[entry] * fitted[rows[entry]]
            slope = gradient[k] - (product - total_weight * means[k] * shift)
            new = shrunk(slope + diagonal[k] * v[k], l1[k], positive[k])
            new = new / (diagonal[k] + l2[k]) if new else 0.0
            change = new - v[k]
            if change != 0:
                for entry in range(first, last):
                    fitted[rows[entry]] += change * values[entry]
                v[k], shift = new, shift + means[k] * change
                largest = max(largest, abs(change) * (diagonal[k] + l2[k]))
        if largest <= tolerance:
            return True
        copy_to(v, points[sweep % _MEMORY + 1])
        copy_to(fitted, images[sweep % _MEMORY + 1])
        if (sweep + 1) % _MEMORY == 0 and sweep + 1 < sweeps:
            shares, guess, image = _anderson(points), points[0], images[0]
            _extrapolate(points, shares, guess)
            _extrapolate(images, shares, image)
            for k in range(len(v)):
                if guess[k] * v[k] <= 0 and guess[k] and (l1[k] > 0 or positive[k]):
                    for entry in range(starts[k], starts[k + 1]):
                        image[rows[entry]] -= guess[k] * values[entry]
                    guess[k] = 0.0
            old = model_value(gradient, roots, means, l1, l2, start, v, fitted)
            if model_value(gradient, roots, means, l1, l2, start, guess, image) < old:
                copy_to(guess, v)
                copy_to(image, fitted)
    return False
