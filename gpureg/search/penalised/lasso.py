"""Lasso and elastic-net paths."""

import threading
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpureg.backend.place import Array
from gpureg.errors import DataError
from gpureg.search.condensed import host_norms
from gpureg.search.penalised.active_set import solve_path
from gpureg.search.penalised.spectral import ridge_path
from gpureg.search.standardised import Standardised

# With more columns than rows, cross-products are formed for this many beyond the support.
_SPARE_COLUMNS = 300
_PENALTIES_PER_CHECK = 20
_UNSETTLED = (
    "The penalty is too small for predictors as nearly collinear as these. Use a larger one."
)


def largest_penalty(problem: Standardised, l1_ratio: float) -> float:
    """Return the penalty from which every penalised coefficient is 0."""
    residuals, is_free = problem.b, problem.l1_weights == 0
    if is_free.any() and residuals.any():
        free = problem.a[:, is_free]
        alone = replace(problem, a=free, l1_weights=np.zeros(free.shape[1]))
        residuals = residuals - free @ _WorkingSet(alone, 1.0).advance(np.zeros(1))[0]
    correlations = _pulls(problem, residuals @ problem.a)[~is_free] / problem.l1_weights[~is_free]
    return float(correlations.max(initial=0.0)) / max(l1_ratio, 1e-3) or 1.0


def _pulls(problem: Standardised, correlations: Array) -> Array:
    """Return how hard each column is drawn from zero, in a direction that it may take."""
    return correlations if problem.positive else np.abs(correlations)


def sparse_path(
    problem: Standardised, penalties: Array, l1_ratio: float, stop: threading.Event | None = None
) -> Array:
    """Return the minimiser for each of the descending `penalties`."""
    path = np.zeros((len(penalties), problem.a.shape[1]))
    if not penalties[-1] and not problem.positive:
        path[-1], penalties = ridge_path(problem, np.zeros(1))[0], penalties[:-1]
    if not path.size or not len(penalties) or not problem.b.any():
        return path
    approach, (n_rows, width) = penalties[:0], problem.a.shape
    # Among more columns than rows, a way down from the largest penalty keeps the support small.
    if width >= n_rows and 0 < penalties[0] < (top := largest_penalty(problem, l1_ratio)) / 2:
        approach = np.geomspace(top, penalties[0], 20)[1:-1]
    solver, every = _WorkingSet(problem, l1_ratio), np.concatenate([approach, penalties])
    done = 0
    while done < len(every) and not (stop and stop.is_set()):
        for solution in solver.advance(every[done:]):
            if done >= len(approach):
                path[done - len(approach)] = solution
            done += 1
    return path


class _WorkingSet:
    """Moves along the path a few penalties at a time, on a working set of the columns."""

    def __init__(self, problem: Standardised, l1_ratio: float) -> None:
        self.problem, self.l1_ratio = problem, l1_ratio
        norms = host_norms(problem.a)
        self.norms = np.where(norms > 0, norms, 1.0)
        self.solution = np.zeros(len(norms))
        self.working, self.gram = np.zeros(0, dtype=int), np.zeros((0, 0))
        self.spare = _SPARE_COLUMNS

    @cached_property
    def per_weight(self) -> Array:
        return 1 / np.maximum(self.problem.l1_weights, 1e-100)

    @cached_property
    def priority(self) -> Array:
        return _pulls(self.problem, self.problem.b @ self.problem.a) * self.per_weight

    def advance(self, penalties: Array) -> Array:
        """Return the solutions for the first few penalties. It may take another call to get any."""
        a, b, weights = self.problem.a, self.problem.b, self.problem.l1_weights
        n_rows, width = a.shape
        n_active = np.count_nonzero(self.solution)
        if width <= max(n_rows, 2 * _SPARE_COLUMNS):
            return self._on(np.arange(width), penalties[: max(1, int(3e7 / width**2))])
        is_ridged = self.l1_ratio < 1 and penalties[0] > 0 and weights.all()
        if is_ridged and n_active + self.spare > 2 * n_rows + 2 * _SPARE_COLUMNS:
            self.solution = _dual_newton(self.problem, penalties[0], self.l1_ratio, self.solution)
            return self.solution[None, :]
        start, penalties = self.solution, penalties[:_PENALTIES_PER_CHECK]
        count = min(n_active + self.spare, width)
        working = np.sort(
            np.argpartition(np.where(start != 0, -np.inf, -self.priority), count - 1)[:count]
        )
        solutions = self._on(working, penalties)
        correlations = _pulls(self.problem, (b - solutions[:, working] @ a[:, working].T) @ a)
        correlations *= self.per_weight
        rounding = 1e-12 * np.linalg.norm(b) * self.norms * self.per_weight
        broken = correlations - rounding > self.l1_ratio * penalties[:, None]
        broken[:, working] = False
        n_valid = int(np.append(broken.any(axis=1), True).argmax())
        self.solution = solutions[n_valid - 1] if n_valid else start
        latest = correlations[min(n_valid, len(correlations) - 1)]
        self.priority = np.maximum(latest, correlations[-1])
        self.spare = _SPARE_COLUMNS if n_valid else 2 * self.spare
        return solutions[:n_valid]

    def _on(self, working: Array, penalties: Array) -> Array:
        norms = self.norms[working]
        if len(working) != len(self.working) or (working != self.working).any():
            unit = self.problem.a[:, working] / norms
            self.working, self.gram, self.cross = working, unit.T @ unit, self.problem.b @ unit
        weights, start = self.problem.l1_weights[working], self.solution[working] * norms
        l1 = self.l1_ratio * penalties[:, None] * (weights / norms)
        l2 = (1 - self.l1_ratio) * penalties[:, None] * ((weights > 0) / norms**2)
        positive = np.full(len(working), self.problem.positive)
        path = np.empty((len(penalties), len(working)))
        n_solved = solve_path(self.gram, self.cross, l1, l2, positive, start, path)
        if n_solved < len(path):
            raise DataError(_UNSETTLED)
        solutions = np.zeros((len(penalties), len(self.norms)))
        solutions[:, working] = path / norms
        self.solution = solutions[-1]
        return solutions


def _dual_newton(problem: Standardised, penalty: float, l1_ratio: float, start: Array) -> Array:
    """Solve an elastic net whose support far outnumbers the rows, with the residuals as unknowns.

    They minimise |r|^2 / 2 - b'r + |shrink(A'r)|^2 / (2 l2), which is piecewise quadratic.
    """
    a, b = problem.a, problem.b
    l1, l2 = penalty * l1_ratio * problem.l1_weights, penalty * (1 - l1_ratio)

    def solution_at(correlations: Array) -> Array:
        return (correlations - np.clip(correlations, -np.inf if problem.positive else -l1, l1)) / l2

    residuals = b - a @ start
    for _ in range(200):
        correlations = residuals @ a
        solution = solution_at(correlations)
        active = a[:, solution != 0]
        gradient = residuals - b + active @ solution[solution != 0]
        step = -np.linalg.solve(np.eye(len(b)) + active @ active.T / l2, gradient)
        change = step @ a
        following = solution_at(correlations + change)
        negligible = np.linalg.norm(step) <= 1e-15 * np.linalg.norm(b)
        if negligible or np.array_equal(np.sign(following), np.sign(solution)):
            return following
        low, high = 0.0, 2.0
        for _ in range(20):
            length = (low + high) / 2
            trial = solution_at(correlations + length * change)
            slope = (residuals + length * step - b) @ step + trial @ change
            low, high = (length, high) if slope < 0 else (low, length)
        residuals = residuals + length * step
    raise DataError(_UNSETTLED)


def polished(problem: Standardised, penalties: Array, l1_ratio: float, path: Array) -> Array:
    """Solve again on each support by QR, which does not square the condition number."""
    from scipy.linalg import solve_triangular

    for penalty, solution in zip(penalties, path, strict=True):
        support = np.flatnonzero(solution)
        if penalty > 0 and 0 < len(support) <= len(problem.b):
            signs = np.sign(solution[support])
            ridge = np.sqrt(penalty * (1 - l1_ratio)) * np.diag(problem.l1_weights[support] > 0)
            q, r = np.linalg.qr(np.vstack([problem.a[:, support], ridge]))
            if np.diagonal(r).all():
                shrinkage = solve_triangular(
                    r, penalty * l1_ratio * problem.l1_weights[support] * signs, trans="T"
                )
                better = solve_triangular(r, problem.b @ q[: len(problem.b)] - shrinkage)
                if np.array_equal(np.sign(better), signs):
                    solution[support] = better
    return path
