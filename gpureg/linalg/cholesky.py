"""Factors from cross-products: one Cholesky step, then a preconditioned second pass."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.decompose import cholesky, diagonal, invert_upper
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import UNIT_ROUNDOFF, Array, dot, namespace, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.linalg.condition import kept_conditions, product_norm, spectral_norm
from gpureg.linalg.factor import SMALLEST_SCALE, Factor, with_diagonal
from gpureg.linalg.solve import Solution, solve

# Added in turn to the diagonal of a matrix that is singular, to get a usable preconditioner.
_SHIFTS = (0.0, 1e-14, 1e-12, 1e-10)
# A column is weak when the earlier ones explain it so well that its column of the inverse has a
# squared norm above this. Rounding in the cross-products is magnified by as much.
_WEAK = 1e3
_SETTLED = 1e-11
# BLAS keeps its threads beyond so many columns. A result of so many cells fills the scratch space.
_THREADED_COLUMNS = 1500
_LARGE_CELLS = 1 << 20


class FirstStep(NamedTuple):
    """The factor of unit-diagonal cross-products plus `shift` on the diagonal, and its inverse."""

    factor: Factor
    inverse: Array
    shift: float


def first_step(gram: Array, centre: Array, intercept: bool) -> FirstStep | None:
    """Factor cross-products. Return None if they overflowed."""
    unit, scale = _unit_diagonal(gram)
    found = _shifted_cholesky(unit, 1.0)
    if found is None:
        return None
    r, shift = found
    return FirstStep(Factor(r, scale, centre, intercept), invert_upper(r), shift)


def second_step(design: Design, first: FirstStep) -> Solution | None:
    """Improve a factor by Cholesky QR. Return None if that does not settle it.

    With T the inverse of the first factor, Z T is nearly orthonormal, so its cross-products lose
    no accuracy. Only those of its weak columns need the rows again.
    """
    t = first.inverse
    xp = namespace(t)
    growth = xp.vecdot(t, t, axis=-2)
    weak = to_host(growth > _WEAK)
    if 2 * weak.sum() > len(weak):
        weak = np.ones_like(weak)
    if (found := _improved(design, first, weak)) is None:
        return None
    factor, scale, shift = found
    solution = solve(factor, design.columns.roundoff)

    # Two errors remain: rounding in the new cross-products, and rounding in the product Z T. Both
    # are measured against the columns that were kept, the response among them.
    from_gram = (UNIT_ROUNDOFF + shift) * _against_kept(scale, first.factor, solution) ** 2
    from_product = UNIT_ROUNDOFF * _against_kept(xp.sqrt(growth), first.factor, solution)
    without_response, with_response = kept_conditions(solution)
    condition = without_response if bool(solution.exact) else with_response
    allowed = max(_SETTLED, 10 * UNIT_ROUNDOFF * condition)
    return solution if from_gram + from_product <= allowed else None


def _improved(design: Design, first: FirstStep, weak: Array) -> tuple[Factor, Array, float] | None:
    """Return the new factor, the norms of the columns of Z T, and the shift that it took.

    Matrices are let go as soon as they have served, to stay within what `check_size` allows.
    """
    old, place = first.factor, place_of(first.inverse)
    whitened = _whitened_gram(design, first, weak)
    norms = place.xp.sqrt(place.xp.abs(diagonal(whitened)))
    unit, scale = _unit_diagonal(whitened)
    del whitened
    found = _shifted_cholesky(unit, place.asarray(weak))
    if found is None:
        return None
    r, shift = found
    del unit, found
    # A column that is exactly zero must stay so, whatever the shift has put in its place.
    r = (r * norms) @ old.r
    return Factor.normalised(r, old.centre, old.intercept, old.scale), scale, shift


def _against_kept(errors: Array, old: Factor, solution: Solution) -> float:
    """Return how far `errors` in the columns of Z T move the orthonormal kept columns."""
    place, units = place_of(errors), old.scale / solution.factor.scale
    norm = product_norm(errors, old.r[:, :-1], units[:-1], solution.inverse)
    if bool(solution.exact):
        return norm
    residual = place.xp.concat([-(solution.inverse @ solution.effects), place.full(1, 1.0)])
    moved = errors * (old.r @ (units * residual / solution.residual))
    return max(norm, float(place.xp.linalg.vector_norm(moved)))


def _unit_diagonal(gram: Array) -> tuple[Array, Array]:
    xp = namespace(gram)
    scale = xp.sqrt(xp.maximum(diagonal(gram), SMALLEST_SCALE**2))
    return gram / dot(scale[:, None], scale[None, :]), scale


def _shifted_cholesky(unit: Array, where: Array) -> tuple[Array, float] | None:
    for shift in _SHIFTS:
        r = cholesky(with_diagonal(unit, diagonal(unit) + shift * where) if shift else unit)
        # Not every LAPACK reports a NaN, but one anywhere reaches the last pivot.
        if r is not None and r[-1, -1] > 0:
            return r, shift
    return None


def _whitened_gram(design: Design, first: FirstStep, weak: Array) -> Array:
    """Return T' Z'WZ T, with the rows and columns that are `weak` measured afresh."""
    t, place = first.inverse, place_of(first.inverse)
    xp, size = place.xp, t.shape[0]
    if not weak.any():
        return _known_gram(first)
    fresh = _measured(design, first, weak)
    if weak.all():
        return fresh
    # Each row is a known one or a fresh one, and then so is each column.
    sources = place.put(np.where(weak, size + np.cumsum(weak) - 1, np.arange(size)))
    whitened = _known_gram(first)
    for _ in range(2):
        whitened = xp.concat([whitened.mT, fresh.mT])
        whitened = xp.take(whitened, sources, axis=0)
    return whitened


def _known_gram(first: FirstStep) -> Array:
    """Return T' Z'WZ T as the first step has it, which is the identity less the shift."""
    t = first.inverse
    if not first.shift:
        return place_of(t).eye(t.shape[0])
    known = t.mT @ t
    known *= -first.shift
    return with_diagonal(known, 1 + diagonal(known))


def _measured(design: Design, first: FirstStep, weak: Array) -> Array:
    """Return the `weak` columns of T' Z'WZ T, from a pass over the rows."""
    t, scale = first.inverse, first.factor.scale
    place, size, count = place_of(t), len(weak), int(weak.sum())
    xp, kernels, centre = place.xp, design.kernels, design.place.put(first.factor.centre)
    matrix = design.place.put(xp.take(t, place.put(np.flatnonzero(weak)), axis=1) / scale[:, None])

    def alone(block: Block) -> Array:
        return kernels.matrix_gram(kernels.times(block, centre, matrix), block.weights)

    def with_all(block: Block) -> tuple[Array, Array]:
        own = kernels.times(block, centre, matrix)
        weighted = (
            own if block.weights is None else own * block.place.float64(block.weights)[:, None]
        )
        return kernels.transposed_times(block, centre, weighted), own.mT @ weighted

    if count == size:
        return place.put(design.reduce(_products_pass(alone, size, size)))
    cross, among = map(place.put, design.reduce(_products_pass(with_all, size, count)))
    cross = t.mT @ (cross / scale[:, None])
    sources = np.where(weak, size + np.cumsum(weak) - 1, np.arange(size))
    return xp.take(xp.concat([cross, among]), place.put(sources), axis=0)


def _products_pass(work: Callable[[Block], Any], size: int, count: int) -> Pass:
    """A pass whose result is large runs on short blocks, and keeps one total for all of them."""
    if size > _THREADED_COLUMNS and size * count > _LARGE_CELLS:
        return Pass(work, row_cells=count, serial=True)
    return Pass(work, row_cells=count, result_cells=size * count, streaming=True)


def squared_condition(r: Array, inverse: Array, enough: float) -> float:
    """Return cond(R)^2 for unit columns, or a cheap bound on it if that is below `enough`."""
    cells = inverse.ravel("K") if type(r) is np.ndarray else namespace(r).reshape(inverse, (-1,))
    bound = r.shape[0] * float(dot(cells, cells))
    if bound <= enough or not math.isfinite(bound):
        return bound
    condition = spectral_norm(r) * spectral_norm(inverse)
    return condition * condition
