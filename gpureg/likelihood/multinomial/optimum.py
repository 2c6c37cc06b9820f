"""Newton's method for the multinomial logit, and the limit that it has under separation."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpureg.backend.decompose import cholesky, invert_upper
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import UNIT_ROUNDOFF, Array, to_host
from gpureg.data.design.reshaping import projected, thinned
from gpureg.errors import DataError
from gpureg.inference.prediction import for_rows
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.families.names import FAMILIES
from gpureg.likelihood.multinomial.expanded import margins_design
from gpureg.likelihood.multinomial.sums import Model, Sums, lags, log_odds
from gpureg.likelihood.separation import find_separation, null_space
from gpureg.linalg.moments import working_place

_MOST_STEPS = 100
_MOST_HALVINGS = 40
# Steps are measured by the root mean square of the change in the log odds.
_CONVERGED = 1e-9
_ROUGH = 1e-2
_LONGEST = 10.0
# An old information matrix is kept while it shortens each step by this factor.
_CONTRACTION = 0.25
# Up to this condition number, sums over the columns as they are keep about ten digits.
_WELL_CONDITIONED = 1e3
# The basis rounds a column in proportion to its norm in all rows, which may be so many times its
# norm in the rows that are not separated.
_FEW_ROWS, _MOST_ROUNDOFF = 1e3, 1e-4
# The error in the log odds, from that rounding, beyond which a fit is refused.
_MOST_NOISE = 1e-2
# A direction with less information than this, for each row's weight, may be separated.
_WEAK = 1e-8
# The log odds at which a separated class has no probability that float64 could add to 1.
_FAR = 45.0
_SAMPLE_ROWS_EACH = 40


class Optimum(NamedTuple):
    """The columns of `unbounded` are orthonormal directions in which the likelihood only levels.

    The information along those is set to 1, which leaves alone whatever the data determine.
    """

    coef: Array
    deviance: float
    information: Array
    unbounded: Array


def conditioned(model: Model, condition: float) -> Model:
    """Return the model with its basis applied to the rows, if sums would otherwise lose digits."""
    model = model._replace(roundoff=min(_FEW_ROWS * UNIT_ROUNDOFF * condition, _MOST_ROUNDOFF))
    if condition <= _WELL_CONDITIONED:
        return model
    width = model.basis.shape[1]
    design = projected(model.design, model.centre, model.basis)
    return model._replace(design=design, centre=np.zeros(width + 1), basis=np.eye(width))


def maximise(model: Model, start: Array) -> Optimum:
    """Return the maximum or, if there is none, a point that is as good as the limit."""
    none = np.zeros((model.size, 0))
    if not model.size:
        return Optimum(start, model.sums(start, informed=False).deviance, none, none)
    found = _climb(model, _sample_start(model, start), None, _CONVERGED, is_proved=False)
    if found is not None:
        return Optimum(*found, none)
    unbounded, free = none, None
    if (separated := _separation(model)) is not None:
        direction, null = separated
        both = np.linalg.qr(null, mode="complete")[0]
        unbounded, free = both[:, : null.shape[1]], both[:, null.shape[1] :]
        # Steps taken far along the direction would lose their digits to it.
        model, start = model._replace(separating=direction), free @ (free.T @ start)
    if (found := _climb(model, start, free, _CONVERGED, is_proved=True)) is None:
        raise DataError(
            "The fit did not converge. Look for extreme values in the predictors, the offset or "
            "the weights."
        )
    coef, deviance, information = found
    if free is not None:
        information = free @ information @ free.T + unbounded @ unbounded.T
        coef = _near_limit(model, coef, direction)
    if model.roundoff / _FEW_ROWS * np.linalg.norm(coef) > _MOST_NOISE * math.sqrt(model.weight):
        raise DataError(
            "Some columns are so nearly collinear that the classes are told apart by their "
            "rounding errors. Drop one of them, or replace it by its difference from the others."
        )
    return Optimum(coef, deviance, information, unbounded)


def _near_limit(model: Model, coef: Array, direction: Array) -> Array:
    """Go along the separating direction just until all that it rules out is `_FAR` behind."""
    place, kernels, xp = model.design.place, model.design.kernels, model.design.place.xp
    centre = place.put(model.centre)
    matrix, away = (for_rows(model.slopes(each), place) for each in (coef, direction))

    def work(block: Block) -> Array:
        linear = log_odds(block, kernels.times(block, centre, matrix), block.offset)
        behind = lags(block, kernels.times(block, centre, away))
        out = (behind > 0) & (block.row_weights() > 0)
        best = xp.max(xp.where(out, -math.inf, linear), axis=0)
        needed = xp.where(out, (_FAR + linear - best) / xp.where(out, behind, 1.0), 0.0)
        return xp.max(needed) if block.n_rows else xp.sum(needed)

    job = Pass(work, xp.maximum, row_cells=4 * len(model.codes), streaming=True)
    return coef + float(model.design.reduce(job)) * direction


def _separation(model: Model) -> tuple[Array, Array] | None:
    """Return a direction that separates all that can be, and those that the rest leave open."""
    design = margins_design(model)
    centre = working_place(design).zeros(model.size + 1)
    found = find_separation(design, Response(FAMILIES["binomial"]), centre)
    if found is None:
        return None
    if found.rest is None:
        return to_host(found.direction), np.eye(model.size)
    return to_host(found.direction), to_host(null_space(found.rest, found.whole, found.centre))


def _sample_start(model: Model, start: Array) -> Array:
    """Return the fit to a sample of the rows, which spares the first passes over all of them."""
    n_rows = model.design.n_rows or 0
    count = min(n_rows // 8, 10 * _SAMPLE_ROWS_EACH * model.size)
    if count < max(_SAMPLE_ROWS_EACH * model.size, 2000):
        return start
    sample = thinned(model.design, count)
    weight = model.weight * (sample.n_rows or 0) / n_rows
    # The basis is as nearly orthonormal there, but for this factor.
    factor = math.sqrt(model.weight / weight) if weight else 1.0
    own = model._replace(design=sample, basis=model.basis * factor, weight=weight or 1.0)
    found = _climb(own, start / factor, None, _ROUGH, is_proved=False)
    return start if found is None else found[0] * factor


def _climb(
    model: Model, coef: Array, free: Array | None, tolerance: float, *, is_proved: bool
) -> tuple[Array, float, Array] | None:
    """Return the coefficients, the deviance and the information along any `free` directions.

    Unless a maximum `is_proved` to exist, give up at the first sign that there may be none.
    """
    unit, last = math.sqrt(model.weight), math.inf
    for _ in range(_MOST_STEPS):
        sums = model.sums(coef, informed=True)
        assert sums.information is not None
        information = sums.information if free is None else free.T @ sums.information @ free
        if not len(information):
            return coef, sums.deviance, information
        upper = _factored(information, damped=is_proved)
        if upper is None or (not is_proved and upper.diagonal().min() ** 2 < _WEAK):
            return None
        solve = partial(_step, invert_upper(upper) if free is None else free @ invert_upper(upper))
        step = solve(sums.score)
        size, gain = float(np.linalg.norm(step)) / unit, float(step @ sums.score)
        # With little information, the rounding of the score keeps the steps from shrinking.
        is_noise = gain < (100 * _rounding(model, coef)) ** 2 * model.weight
        at_floor = is_proved and is_noise and size > last / 2
        if size <= tolerance or at_floor:
            return coef + step, max(sums.deviance - gain, 0.0), information
        # Far from the maximum the information all but vanishes, and a step has no natural length.
        longest = _LONGEST + float(np.linalg.norm(coef)) / unit
        if (moved := _searched(model, coef, step * min(longest / size, 1.0), sums)) is None:
            return None
        history = [_Secant(moved[0] - coef, sums.score - moved[1].score)]
        last, coef = size, _followed(model, *moved, solve, history, tolerance)
    return None


class _Secant(NamedTuple):
    """A step, and how far the score fell along it."""

    step: Array
    fall: Array


def _followed(
    model: Model, coef: Array, sums: Sums, solve: Callable[[Array], Array],
    history: list[_Secant], tolerance: float,
) -> Array:  # fmt: skip
    """Go on with an old information matrix for as long as the steps shrink quickly.

    A pass for the score alone costs a fraction of one for the information.
    """
    unit = math.sqrt(model.weight)
    while history[-1].step @ history[-1].fall > 0:
        step = _updated_step(solve, sums.score, history)
        size, before = (float(np.linalg.norm(each)) / unit for each in (step, history[-1].step))
        if not size <= _CONTRACTION * before:
            break
        if size * size <= 0.3 * tolerance * before:
            return coef + step
        if (trial := _no_worse(model, coef + step, sums)) is None:
            break
        history.append(_Secant(step, sums.score - trial.score))
        coef, sums = coef + step, trial
    return coef


def _updated_step(solve: Callable[[Array], Array], score: Array, history: list[_Secant]) -> Array:
    """Return the step under the information with a BFGS update for each secant."""
    if not history:
        return solve(score)
    step, fall = history[-1]
    share = step @ score / (step @ fall)
    inner = _updated_step(solve, score - share * fall, history[:-1])
    return inner + step * (share - fall @ inner / (step @ fall))


def _factored(information: Array, *, damped: bool) -> Array | None:
    """Return the Cholesky factor, if need be and if `damped` of a matrix with a larger diagonal."""
    if not np.isfinite(information).all():
        return None
    for ridge in (0.0, 1e-12, 1e-6)[: 3 if damped else 1]:
        if (upper := cholesky(information + ridge * np.eye(len(information)))) is not None:
            return upper
    return None


def _step(root: Array, score: Array) -> Array:
    """`root` times its transpose is the inverse of the information."""
    return root @ (score @ root)


def _rounding(model: Model, coef: Array) -> float:
    """Return a bound on the error of the log odds, and so on the deviance's relative error."""
    return max(1e-12, 16 * UNIT_ROUNDOFF * float(np.linalg.norm(coef)) / math.sqrt(model.weight))


def _no_worse(model: Model, coef: Array, old: Sums) -> Sums | None:
    """Return the sums at `coef`, unless the deviance there is higher by more than rounding."""
    new = model.sums(coef, informed=False)
    return new if new.deviance <= old.deviance * (1 + _rounding(model, coef)) else None


def _searched(model: Model, coef: Array, step: Array, sums: Sums) -> tuple[Array, Sums] | None:
    """Take the step, or the first of its halves that does not raise the deviance."""
    for _ in range(_MOST_HALVINGS):
        if (trial := _no_worse(model, coef + step, sums)) is not None:
            return coef + step, trial
        step = step / 2
    return None
