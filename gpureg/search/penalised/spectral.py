"""The paths of ridge, principal components and partial least squares, from the singular values."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.decompose import qr_upper
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, Place, namespace, row_dots, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.reshaping import with_ones
from gpureg.errors import DataError, warn
from gpureg.linalg.factor import column_norms
from gpureg.search.crossvalidation import Curve, curve_of
from gpureg.search.standardised import Standardised

# What is left of the response below this share is rounding, and gives no further component.
_EXHAUSTED = 1e-14
# A leverage within this of 1 is 1.
_NO_FREEDOM = 1e-9


def ridge_path(problem: Standardised, penalties: Array) -> Array:
    values, effects, right = problem.spectrum
    return effects * values / (values**2 + penalties[:, None]) @ right


def ridge_range(problem: Standardised) -> tuple[float, float]:
    """Return penalties for nearly all shrinkage of the first component, and little of the last."""
    squares = problem.spectrum.values**2 if len(problem.spectrum.values) else np.ones(1)
    return 1e3 * squares[0], min(1e-3, 0.01 * len(squares) / problem.data.nobs) * squares[-1]


class Components(NamedTuple):
    """The fits on 1, 2, ... components, and each component's share of the predictors' variance."""

    solutions: Array
    shares: Array


def component_path(problem: Standardised, count: int) -> Components:
    """Return the fits on 1 to `count` components. Beyond the rank, the last repeats."""
    values, effects, right = (each[:count] for each in problem.spectrum)
    path, shares = np.zeros((count, right.shape[1])), np.zeros(count)
    path[: len(values)] = (effects / values)[:, None] * right
    shares[: len(values)] = values**2 / np.sum(problem.spectrum.values**2)
    return Components(np.cumsum(path, axis=0, out=path), shares)


def latent_path(problem: Standardised, count: int) -> Components:
    """Return `count` fits by partial least squares. Once one is least squares, it repeats.

    The fit on k components is the best within the first k weight vectors, which come from the
    bidiagonalisation of Golub and Kahan. In the singular vectors' coordinates A is diagonal. Both
    bases are orthogonalised anew and the response is deflated, as Bjorck and Indahl (2017) advise.
    """
    values, effects, right = problem.spectrum
    size, rest = min(count, len(values)), effects.copy()
    weights, scores, directions = np.zeros((3, size, len(values)))
    steps, shares = np.zeros((count, len(values))), np.zeros(count)
    for k in range(size):
        weight = _orthogonal(values * rest, weights[:k])[0]
        if np.linalg.norm(rest) <= _EXHAUSTED * np.linalg.norm(effects) or not weight.any():
            break
        weights[k] = weight / np.linalg.norm(weight)
        score, along = _orthogonal(values * weights[k], scores[:k])
        if (norm := np.linalg.norm(score)) <= _EXHAUSTED * values[-1]:
            break
        scores[k], directions[k] = score / norm, (weights[k] - along @ directions[:k]) / norm
        effect = scores[k] @ rest
        rest -= effect * scores[k]
        steps[k], shares[k] = effect * directions[k], np.sum((values * scores[k]) ** 2)
    return Components(np.cumsum(steps, axis=0) @ right, shares / np.sum(values**2))


def _orthogonal(vector: Array, basis: Array) -> tuple[Array, Array]:
    """Return what orthonormal rows leave of a vector, and its coordinates along them."""
    first = basis @ vector
    vector = vector - first @ basis
    second = basis @ vector
    return vector - second @ basis, first + second


def leave_one_out(design: Design, problem: Standardised, penalties: Array) -> Curve:
    """Return ridge's errors on each row when it is left out, from one pass.

    That error is e / (1 - h) under the penalty that one row fewer would bring.
    """
    data, design = problem.data, with_ones(design)
    place, values, right = design.place, problem.spectrum.values, problem.spectrum.right
    penalties = penalties * (1 - 1 / data.nobs)
    root_weight, size = math.sqrt(data.weight), len(data.means) + 1
    # Scores on the components, whose leverage shrinks, and on the unpenalised columns.
    shrinking = np.zeros((size, len(values)))
    shrinking[problem.penalised + 1] = right.T / problem.units[:, None]
    shrinking[problem.unpenalised + 1] = -problem.unpenalised_coef[:, :-1] @ right.T
    fixed = np.zeros((size, len(problem.unpenalised) + 1))
    centre = np.zeros(size)
    if problem.intercept:
        fixed[0, 0], centre[1:] = 1.0, data.means
    if len(problem.unpenalised):
        columns = data.as_modelled(problem.intercept)[:, problem.unpenalised]
        # Aliased columns are judged as `standardise` judges them.
        norms = column_norms(columns)
        inverse = np.linalg.pinv(columns / norms, rcond=1e-12) * (root_weight / norms[:, None])
        root = qr_upper(inverse.T).T
        fixed[problem.unpenalised + 1, 1 : 1 + root.shape[1]] = root
    slopes = problem.models(ridge_path(problem, penalties))[:, 1:]
    residuals = np.vstack([np.zeros(len(penalties)), -slopes.T, np.ones(len(penalties))])
    shares = np.vstack(
        [1 / (values[:, None] ** 2 + penalties), np.ones((fixed.shape[1], len(penalties)))]
    )
    matrix = place.put(np.hstack([shrinking, fixed, residuals]))
    shares = place.put(shares / data.weight)
    centre, kernels, n_shrinking = place.put(centre), design.kernels, len(values)
    saturation = _Saturation.of(problem, penalties, place)
    total_weight = float(data.weight)

    def work(block: Block) -> tuple[Any, ...]:
        xp, product = place.xp, kernels.times(block, centre, matrix)
        scores, left = product[:, : shares.shape[0]], product[:, shares.shape[0] :]
        weights = own = block.row_weights()
        if block.frequencies is not None:
            # A leverage belongs to one copy of a row.
            own = weights / xp.clip(place.float64(block.frequencies), 1.0, None)
        errors = left / (1 - own[:, None] * ((scores * scores) @ shares))
        free = 1 - own / total_weight * row_dots(scores[:, n_shrinking:], scores[:, n_shrinking:])
        errors = saturation.mended(errors, left, scores[:, :n_shrinking], own / total_weight, free)
        is_known = free > _NO_FREEDOM
        squares = xp.where(is_known[:, None], errors * errors, 0.0)
        counts = weights @ place.float64(is_known), xp.sum(place.float64(~is_known))
        return weights @ squares, weights @ (squares * squares), *counts

    job = Pass(work, row_cells=matrix.shape[1])
    total, squares, weight, n_unknown = map(to_host, design.reduce(job))
    if n_unknown:
        cause = "columns without a penalty fit exactly, so that the other rows cannot predict them"
        if not weight:
            raise DataError(f'cv="loo" has only rows that {cause}. Give more columns a penalty.')
        warn(f'cv="loo" does not count {int(n_unknown):,} row(s) that {cause}.')
    curve = curve_of(total, squares, float(weight), data.nobs - int(n_unknown))
    return curve._replace(mean=np.where(np.isnan(curve.mean), np.inf, curve.mean))


class _Saturation(NamedTuple):
    """For a row that least squares fits exactly, e and 1 - h are both multiples of the penalty.

    `for_errors` and `for_leverage` give each without that factor, from the row's scores, so their
    ratio holds down to 0. Such a row's 1 - h is within `noise` of 0 without a penalty, and its
    part in the mean squared error within `least_square`.
    """

    inverse_squares: Array
    for_errors: Array
    for_leverage: Array
    first_penalty: float
    noise: float
    least_square: float

    @classmethod
    def of(cls, problem: Standardised, penalties: Array, place: Place) -> "_Saturation":
        values, effects, right = problem.spectrum
        shares = 1 / (values[:, None] ** 2 + penalties)
        condition = float(np.linalg.norm(right * column_norms(problem.a) / values[:, None]))
        noise = min(1e-13 * max(condition, 1.0) ** 2, _NO_FREEDOM + 1e-14 * condition)
        # Up to this spread, the spectrum comes from eigenvalues, whose errors grow with it.
        if len(values) and (spread := (values.max() / values.min()) ** 2) <= 1e5:
            noise = max(noise, 1e-14 * spread)
        return cls(
            place.put(values**-2.0), place.put((effects / values)[:, None] * shares),
            place.put(shares / values[:, None] ** 2), float(penalties[0]), float(noise),
            float((1e3 * noise) ** 2 * (problem.b @ problem.b)),
        )  # fmt: skip

    def mended(
        self, errors: Array, residuals: Array, scores: Array, own: Array, free: Array
    ) -> Array:
        """`own` is a row's share of the weight, and `free` its 1 - h on the unpenalised columns."""
        xp, squares = namespace(errors), own[:, None] * scores * scores
        is_exact = free - squares @ self.inverse_squares < self.noise
        if not bool(xp.any(is_exact)):
            return errors
        # A far outlier has a leverage as near to 1, but keeps a residual.
        lost = scores @ self.for_errors
        left = residuals[:, 0] - self.first_penalty * lost[:, 0]
        is_exact = is_exact & (own * left * left <= self.least_square)
        return xp.where(is_exact[:, None], lost / (squares @ self.for_leverage), errors)
