"""The loops that solve the lasso and the elastic net from cross-products.

It minimises v'Gv / 2 - c'v + sum(l1 |v|) + sum(l2 v^2) / 2, where G has a unit diagonal. On a
fixed support with fixed signs that is a linear system, so it takes Newton steps, drops a
coefficient when it would cross zero, and admits the columns that break the optimality conditions.
It stops when those hold to rounding, so strong correlation costs neither time nor accuracy.
The coefficients that are flagged `positive` may not be negative.

A quicker method has the first try: coordinate descent when compiled, and `exchanges.py` in Python.
"""

import numpy as np

from gpureg.backend.kernels.loops import REORDER, loop
from gpureg.backend.place import Array
from gpureg.search.penalised.exchanges import exchange, pulls_of
from gpureg.search.penalised.support import append, factor_support, remove, substitute
from gpureg.search.penalised.vectors import add_square, copy_to, dot, multiply, subtract, times

TOLERANCE = 1e-13
# Keeps a Newton step from following rounding errors along a direction that changes nothing.
_DAMPING = 1e-12
_SCOUTING_SWEEPS = 8


@loop(inline="always")
def shrunk(correlation: float, l1: float, positive: bool) -> float:
    if correlation > l1:
        return correlation - l1
    return correlation + l1 if correlation < -l1 and not positive else 0.0


def _gradient_of_arrays(gram: Array, cross: Array, v: Array, out: Array) -> float:
    np.subtract(cross, gram @ v, out=out)
    return TOLERANCE * np.maximum(np.abs(cross), np.abs(v)).max(initial=0.0)


@loop(_gradient_of_arrays, fastmath=REORDER)
def _gradient(gram: Array, cross: Array, v: Array, out: Array) -> float:
    """Write c - Gv, and return the size below which its entries are rounding."""
    size = 0.0
    for j in range(len(v)):
        out[j] = cross[j]
        size = max(size, abs(cross[j]))
    for j in range(len(v)):
        if v[j] != 0:
            subtract(out, v[j], gram[j], len(v))
            size = max(size, abs(v[j]))
    return TOLERANCE * size


def _exchange_one(
    gram: Array, l1: Array, l2: Array, positive: Array, v: Array, gradient: Array, _: int,
    tolerance: float,
) -> bool:  # fmt: skip
    problem = gram[None], [0], gradient[None], l1[None], l2[None], positive
    return bool(exchange(*problem, v[None], np.array([tolerance]))[0])


@loop(_exchange_one, fastmath=REORDER)
def _attempt(
    gram: Array, l1: Array, l2: Array, positive: Array, v: Array, gradient: Array, sweeps: int,
    tolerance: float,
) -> bool:  # fmt: skip
    """Try to solve to within `tolerance`, and say if that worked. `gradient` follows `v`."""
    for _ in range(sweeps):
        largest = 0.0
        for j in range(len(v)):
            old, diagonal = v[j], gram[j, j]
            new = shrunk(gradient[j] + diagonal * old, l1[j], positive[j])
            if new or old:
                curvature = diagonal + l2[j]
                v[j] = new = new / curvature if new else 0.0
                if new != old:
                    subtract(gradient, new - old, gram[j], len(v))
                    if abs(new - old) * curvature > largest:
                        largest = abs(new - old) * curvature
        if largest <= tolerance:
            return True
    return False


@loop(fastmath=REORDER)
def _settle(
    gram: Array, cross: Array, l1: Array, l2: Array, positive: Array, v: Array, lower: Array,
    support: Array, count: int, work: Array,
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
                excess[j] = 0.0 if signs[j] else abs(shrunk(gradient[j], l1[j], positive[j]))
            while True:
                j = int(np.argmax(excess))
                if excess[j] <= tolerance or count - before > 2 + before // 4:
                    break
                excess[j] = 0.0
                independent = append(lower, support, count, gram, l2, j)
                if independent or count == before:
                    signs[j], count = np.sign(gradient[j]), count + 1
                if not independent:
                    break
            if count == before:
                return count
        for i in range(count):
            j = support[i]
            step[i] = gradient[j] - l2[j] * v[j] - l1[j] * signs[j]
        substitute(lower, step, count, False)
        substitute(lower, step, count, True)
        length, blocking = 1.0, -1
        for i in range(count):
            j = support[i]
            has_kink = l1[j] > 0 or positive[j]
            if has_kink and step[i] * signs[j] < 0 and -v[j] / step[i] <= length:
                length, blocking = -v[j] / step[i], i
        for i in range(count):
            j = support[i]
            v[j] += length * step[i]
            if (l1[j] > 0 or positive[j]) and v[j] * signs[j] < 0:
                v[j] = 0.0
        solved += 1
        if blocking >= 0:
            v[support[blocking]] = signs[support[blocking]] = 0.0
            remove(lower, support, count, blocking, work[4:])
            count, solved = count - 1, 0
    return -1


@loop(lambda _: False)
def _keeps_factor(l2: Array) -> bool:
    """A ridge part changes the factor at each penalty. In Python, updating it never pays."""
    return not l2.any()


@loop(fastmath=REORDER)
def solve_path(
    gram: Array, cross: Array, l1: Array, l2: Array, positive: Array, v: Array, path: Array
) -> int:
    """Fill a row of `path` for each row of penalties, from `v` on. Return how many settled."""
    size = len(v)
    lower, support, work = np.empty((size, size + 1)), np.empty(size, np.int64), np.empty((6, size))
    count, failed = -1, 0
    for number in range(len(path)):
        if not _keeps_factor(l2[number]):
            # Coordinate descent gets the time that factoring would take, and often needs less.
            count, sweeps = -1, int(np.count_nonzero(v)) // 3
            if sweeps < 2 * failed:
                # It needs more sweeps as the penalty falls. A few still find most of the support.
                sweeps = _SCOUTING_SWEEPS
            rounding = _gradient(gram, cross, v, work[0]) / 100
            if _attempt(gram, l1[number], l2[number], positive, v, work[0], sweeps, rounding):
                copy_to(v, path[number])
                continue
            failed = max(failed, sweeps)
        if count < 0 or count != np.count_nonzero(v):
            count = factor_support(lower, support, gram, l2[number], v)
        count = _settle(
            gram, cross, l1[number], l2[number], positive, v, lower, support, count, work
        )
        if count < 0:
            return number
        copy_to(v, path[number])
    return len(path)


def _violations(gradients: Array, l1: Array, l2: Array, positive: Array, v: Array) -> Array:
    inside = np.abs(gradients - l2 * v - np.copysign(l1, v))
    errors = np.where(v, inside, pulls_of(gradients, positive) - l1).max(axis=-1, initial=0.0)
    return np.where(np.isfinite(gradients).all(axis=-1), errors, np.inf)[()]


@loop(_violations)
def violation(gradient: Array, l1: Array, l2: Array, positive: Array, v: Array) -> float:
    """Return the largest error in the optimality conditions. `gradient` points downhill."""
    worst = 0.0
    for j in range(len(v)):
        if not np.isfinite(gradient[j]):
            return np.inf
        if v[j]:
            worst = max(worst, abs(gradient[j] - l2[j] * v[j] - l1[j] * np.sign(v[j])))
        else:
            worst = max(worst, abs(shrunk(gradient[j], l1[j], positive[j])))
    return worst


@loop(fastmath=REORDER)
def newton_step(
    hessian: Array, gradient: Array, l1: Array, l2: Array, positive: Array, v: Array,
    tolerance: float,
) -> None:  # fmt: skip
    """Move `v` to the minimum of the penalty plus a loss's quadratic expansion about `v`.

    The Hessian's diagonal may have any size. Descent gets about the time that factoring takes.
    """
    size, remaining = len(v), gradient.copy()
    if _attempt(hessian, l1, l2, positive, v, remaining, 20 + size // 4, tolerance):
        return
    units, gram = np.empty(size), np.empty((size, size))
    own_l1, own_l2 = np.empty(size), np.empty(size)
    for j in range(size):
        curvature = hessian[j, j] + l2[j]
        units[j] = 1 / np.sqrt(curvature) if curvature > 0 else 1.0
        own_l1[j], own_l2[j] = l1[j] * units[j], l2[j] * units[j] ** 2
        v[j] /= units[j]
    for i in range(size):
        multiply(hessian[i], units[i], units, gram[i])
        gram[i, i] += _DAMPING
        remaining[i] = remaining[i] * units[i] + dot(gram[i], v, size)
    lower, support, work = np.empty((size, size + 1)), np.empty(size, np.int64), np.empty((6, size))
    count = factor_support(lower, support, gram, own_l2, v)
    _settle(gram, remaining, own_l1, own_l2, positive, v, lower, support, count, work)
    for j in range(size):
        v[j] *= units[j]


def _steps_together(
    hessians: Array, which: Array, gradients: Array, l1: Array, l2: Array, positive: Array,
    points: Array, accuracy: float,
) -> Array:  # fmt: skip
    violations = _violations(gradients, l1, l2, positive, points)
    tolerances = np.where(violations > 0, accuracy * violations, np.inf)
    is_solved = exchange(hessians, which, gradients, l1, l2, positive, points, tolerances)
    for i in np.flatnonzero(~is_solved & np.isfinite(tolerances)):
        own = hessians[which[i]], gradients[i], l1[i], l2[i], positive
        newton_step(*own, points[i], tolerances[i])
    return violations


@loop(_steps_together)
def newton_steps(
    hessians: Array, which: Array, gradients: Array, l1: Array, l2: Array, positive: Array,
    points: Array, accuracy: float,
) -> Array:  # fmt: skip
    """Step from each row of `points`, with the Hessian that `which` names. Return the violations
    from before the steps.
    """
    violations = np.empty(len(points))
    for i in range(len(points)):
        violations[i] = violation(gradients[i], l1[i], l2[i], positive, points[i])
        if 0 < violations[i] < np.inf:
            tolerance = accuracy * violations[i]
            newton_step(
                hessians[which[i]], gradients[i], l1[i], l2[i], positive, points[i], tolerance
            )
    return violations


@loop(fastmath=REORDER)
def secant_updates(hessians: Array, which: Array, steps: Array, changes: Array) -> None:
    """Make Hessians agree with the gradients' changes over some steps, by the BFGS formula."""
    size = steps.shape[1]
    expected = np.empty(size)
    for i in range(len(steps)):
        hessian, step, change = hessians[which[i]], steps[i], changes[i]
        times(hessian, step, expected)
        old, new = dot(expected, step, size), dot(change, step, size)
        if old > 0 and old / 2 < new < 2 * old:
            add_square(hessian, -1 / old, expected)
            add_square(hessian, 1 / new, change)
