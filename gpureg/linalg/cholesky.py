"""Factors from cross-products: one Cholesky step, then a preconditioned second pass."""

from typing import NamedTuple

from gpureg.backend import products
from gpureg.backend.block import Block
from gpureg.backend.decompose import cholesky, diagonal, invert_upper
from gpureg.backend.passes import Pass
from gpureg.backend.place import UNIT_ROUNDOFF, Array, namespace, place_of
from gpureg.data.design import Design
from gpureg.linalg.condition import kept_conditions, spectral_norm
from gpureg.linalg.factor import SMALLEST_SCALE, Factor
from gpureg.linalg.solve import Solution, solve

# Added in turn to the diagonal of a matrix that is singular, to get a usable preconditioner.
_SHIFTS = (0.0, 1e-14, 1e-12, 1e-10)
# A column is weak when the earlier ones explain it so well that its column of the inverse has a
# squared norm above this. Rounding in the cross-products is magnified by as much.
_WEAK = 1e3
_SETTLED = 1e-11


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
    old, t = first.factor, first.inverse
    place = place_of(t)
    xp = place.xp
    growth = xp.vecdot(t, t, axis=-2)
    weak = growth > _WEAK
    if 2 * int(xp.count_nonzero(weak)) > t.shape[0]:
        weak = xp.ones_like(weak)
    whitened = _whitened_gram(design, first, weak)
    unit, scale = _unit_diagonal(whitened)
    found = _shifted_cholesky(unit, place.float64(weak))
    if found is None:
        return None
    # A column that is exactly zero must stay so, whatever the shift has put in its place.
    r = (found[0] * xp.sqrt(xp.abs(diagonal(whitened)))) @ old.r
    factor = Factor.normalised(r, old.centre, old.intercept, old.scale)
    solution = solve(factor, design.columns.roundoff)

    # Two errors remain: rounding in the new cross-products, and rounding in the product Z T. Both
    # are measured against the columns that were kept, the response among them.
    basis = (old.r * (old.scale / factor.scale)) @ _kept_inverse(solution)
    from_gram = (UNIT_ROUNDOFF + found[1]) * spectral_norm(scale[:, None] * basis) ** 2
    from_product = UNIT_ROUNDOFF * spectral_norm(xp.sqrt(growth)[:, None] * basis)
    without_response, with_response = kept_conditions(solution)
    condition = without_response if bool(solution.exact) else with_response
    allowed = max(_SETTLED, 10 * UNIT_ROUNDOFF * condition)
    return solution if from_gram + from_product <= allowed else None


def _unit_diagonal(gram: Array) -> tuple[Array, Array]:
    xp = namespace(gram)
    scale = xp.sqrt(xp.maximum(diagonal(gram), SMALLEST_SCALE**2))
    unit = gram / scale
    unit /= scale[:, None]
    return unit, scale


def _shifted_cholesky(unit: Array, where: Array) -> tuple[Array, float] | None:
    place = place_of(unit)
    for shift in _SHIFTS:
        r = cholesky(unit + place.eye(unit.shape[0]) * (shift * where) if shift else unit)
        # Not every LAPACK reports a NaN, but one anywhere reaches the last pivot.
        if r is not None and r[-1, -1] > 0:
            return r, shift
    return None


def _whitened_gram(design: Design, first: FirstStep, weak: Array) -> Array:
    """Return T' Z'WZ T, with the rows and columns that are `weak` measured afresh."""
    t, scale = first.inverse, first.factor.scale
    place = place_of(t)
    xp, size = place.xp, t.shape[0]
    chosen = xp.nonzero(weak)[0]
    count = chosen.shape[0]
    centre = design.place.put(first.factor.centre)
    matrix = design.place.put(xp.take(t, chosen, axis=1) / scale[:, None])
    if count == size:

        def alone(block: Block) -> Array:
            return products.matrix_gram(products.times(block, centre, matrix), block.weights)

        return place.put(
            design.reduce(Pass(alone, row_cells=size, result_cells=size**2, products=True))
        )

    def with_all(block: Block) -> tuple[Array, Array]:
        own = products.times(block, centre, matrix)
        weighted = (
            own if block.weights is None else own * block.place.float64(block.weights)[:, None]
        )
        return products.transposed_times(block, centre, weighted), own.mT @ weighted

    job = Pass(
        with_all, row_cells=count, result_cells=size * count, streaming=count <= 2, products=True
    )
    cross, among = map(place.put, design.reduce(job))
    cross = t.mT @ (cross / scale[:, None])
    select = xp.take(place.eye(size), chosen, axis=1)
    strong = place.float64(~weak)
    mixed = (cross * strong[:, None]) @ select.mT
    known = place.eye(size) - first.shift * (t.mT @ t) if first.shift else place.eye(size)
    fresh = select @ among @ select.mT
    return known * strong * strong[:, None] + mixed + mixed.mT + fresh


def _kept_inverse(solution: Solution) -> Array:
    """Return the inverse of the kept columns' factor, with the response as its last column."""
    place = place_of(solution.inverse)
    xp, size = place.xp, solution.inverse.shape[0]
    last = place.zeros(size + 1)
    if not bool(solution.exact):
        last = xp.concat([-(solution.inverse @ solution.effects), place.full(1, 1.0)])
        last = last / solution.residual
    return xp.concat([xp.concat([solution.inverse, place.zeros((1, size))]), last[:, None]], axis=1)
