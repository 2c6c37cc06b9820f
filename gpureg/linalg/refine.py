"""Iterative refinement, with residuals and X'Wr in compensated arithmetic."""

import math
from typing import Any

import numpy as np

from gpureg.backend.decompose import cholesky, invert_upper
from gpureg.backend.kernels.block import Block, dense_rows
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.sparse.parts import is_sparse
from gpureg.backend.kernels.sparse.tiles import SparseTile
from gpureg.backend.kernels.tile import Tile, make_tile
from gpureg.backend.place import UNIT_ROUNDOFF, Array, namespace, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.linalg import compensated
from gpureg.linalg.compensated import Double
from gpureg.linalg.solve import Solution

_MOST_STEPS = 12


def refine(
    design: Design, solution: Solution, rate: float, target: float
) -> tuple[Solution, float]:
    """Correct the coefficients until their error is below `target` or stops shrinking.

    Each step multiplies the error by about `rate`. Errors are relative to max(|coef|, se), and
    the one that is estimated to remain is returned too.
    """
    factor, place = solution.factor, place_of(solution.coef)
    xp, scale = place.xp, factor.scale
    units = _units(design, solution)
    # The pass works in `units`, and the factor in `scale`.
    to_factor = units / scale
    zeros = place.zeros(solution.coef.shape)
    coef = Double(solution.coef * (units[:-1] / units[-1]), zeros)
    reach = xp.sqrt(xp.vecdot(solution.root, solution.root)) * (to_factor[:-1] / to_factor[-1])
    # In an exact fit a coefficient of 0 has no size of its own, so the response's roundoff serves.
    noise = xp.maximum(solution.residual / math.sqrt(design.n_rows or 1), 4 * UNIT_ROUNDOFF)
    centre = (factor.centre / units)[:-1]
    previous, error, residual = math.inf, math.inf, solution.residual
    for _ in range(_MOST_STEPS):
        gradient, squares = _gradient(design, units, coef)
        step = (_centred(gradient, centre) * to_factor[:-1]) @ solution.inverse * to_factor[-1]
        size = float(xp.linalg.vector_norm(step))
        per_size = float(xp.max(reach / (xp.abs(coef.high) + reach * noise + 1e-300)))
        if not size < previous / 2:
            error = size * per_size
            break
        change = (solution.inverse @ step) * (to_factor[:-1] / to_factor[-1])
        coef, previous = coef.plus(_uncentred(change, centre)), size
        residual = xp.sqrt(xp.abs(squares * to_factor[-1] ** 2 - size**2))
        error = rate * size * per_size
        if error <= target:
            break
    return solution._replace(coef=coef.high * (units[-1] / units[:-1]), residual=residual), error


def _centred(gradient: Double, centre: Array) -> Array:
    """Return the gradient for the columns less `centre`. For a column far from 0, it cancels."""
    high, low = compensated.two_product(-centre, gradient.high[0])
    return gradient.plus(Double(high, low - centre * gradient.low[0])).high


def _uncentred(change: Array, centre: Array) -> Double:
    """Return a change in the centred columns' coefficients as one in the columns' own."""
    place = place_of(change)
    terms = to_host(place.xp.concat([change[:1], *compensated.two_product(-centre, change)]))
    high, low = place.xp.asarray(change, copy=True), place.zeros(change.shape)
    high[0] = total = math.fsum(terms)
    low[0] = math.fsum([*terms, -total])
    return Double(high, low)


def refine_root(design: Design, solution: Solution) -> Solution:
    """Correct the inverse factor, and so the standard errors, by one accurate Cholesky QR pass."""
    place, scale = place_of(solution.coef), solution.factor.scale
    xp, units = place.xp, _units(design, solution)
    root = solution.root * (units / scale)[:-1, None]
    root = xp.concat([root, place.zeros((1, root.shape[1]))])
    sizes = _power_of_two(xp.max(xp.abs(root), axis=0))
    matrix, rows_units = design.place.put(root / sizes), design.place.put(units)

    def work(block: Block) -> Array:
        tiles, bits = _sliced(block, rows_units)
        right = Double(matrix, block.place.zeros(matrix.shape))
        q = compensated.product([tile.times for tile in tiles], right, bits).high
        return q.mT @ (
            q if block.weights is None else q * block.place.float64(block.weights)[:, None]
        )

    gram = (
        place.put(design.reduce(Pass(work, row_cells=4 * root.shape[0]))) * sizes * sizes[:, None]
    )
    r = cholesky(gram + place.eye(gram.shape[0]) * place.float64(solution.aliased))
    if r is None:
        return solution
    # The root is only ever multiplied by its own transpose, so the small rotation between it and
    # `inverse` that this brings is of no account.
    return solution._replace(root=solution.root @ invert_upper(r))


def _power_of_two(values: Array) -> Array:
    # On the host, because a GPU's pow() is not exact.
    exponents = np.frexp(np.maximum(to_host(values), 1e-300))[1]
    return place_of(values).put(np.ldexp(0.5, exponents))


def _units(design: Design, solution: Solution) -> Array:
    """Return a power of two near each column's typical size, the same within a coded part."""
    factor, xp = solution.factor, namespace(solution.coef)
    spread = factor.scale / (factor.scale[0] if factor.intercept else math.sqrt(design.n_rows or 1))
    units = _power_of_two(xp.abs(factor.centre) + spread)
    for part in design.columns.layout.coded:
        units[part] = xp.max(units[part])
    return units


def _scaled(block: Block, units: Array) -> Tile | SparseTile:
    """Return Z / `units`."""
    if is_sparse(block):
        return SparseTile.scaled(block, units)
    tile = make_tile(block._replace(weights=None), None)
    divisors = [dense_rows(block.layout, units, block.place)]
    divisors += [units[part.start] for part in block.layout.coded]
    arrays = [array / divisor for array, divisor in zip(tile.arrays(), divisors, strict=True)]
    if block.weights is not None:
        # A row without weight may hold anything, and must not set the size of the slices.
        counts = block.place.float64(block.place.float64(block.weights) > 0)
        arrays = [array * (counts[:, None] if array.ndim == 2 else counts) for array in arrays]
    return tile.holding(arrays)


def _sliced(block: Block, units: Array) -> tuple[list[Tile | SparseTile], int]:
    """Return the three slices of Z / `units`, and their bits."""
    tile = _scaled(block, units)
    arrays = tile.arrays()
    bits = compensated.slice_bits(max(block.n_rows, block.layout.n_columns + 1))
    bound = compensated.largest(arrays)
    parts = [compensated.slices(array, bound, bits) for array in arrays]
    return [tile.holding(list(level)) for level in zip(*parts, strict=True)], bits


def _gradient(design: Design, units: Array, coef: Double) -> tuple[Double, Array]:
    """Return X'Wr and r'Wr, with every column divided by its unit."""
    place = place_of(units)
    ends = (place.full(1, 1.0), place.zeros(1))
    vector = Double(*(
        design.place.put(place.xp.concat([-part, end]))[:, None]
        for part, end in zip(coef, ends, strict=True)
    ))  # fmt: skip
    rows_units = design.place.put(units)

    def work(block: Block) -> tuple[Double, Array]:
        tiles, bits = _sliced(block, rows_units)
        residuals = weighted = compensated.product([tile.times for tile in tiles], vector, bits)
        if block.weights is not None:
            weights = block.place.float64(block.weights)[:, None]
            high, low = compensated.two_product(weights, residuals.high)
            weighted = Double(high, low + weights * residuals.low)
        gradient = compensated.product([tile.transposed_times for tile in tiles], weighted, bits)
        return gradient, residuals.high[:, 0] @ weighted.high[:, 0]

    def combine(first: Any, second: Any) -> tuple[Double, Array]:
        return first[0].plus(second[0]), first[1] + second[1]

    width = 4 * design.columns.layout.n_dense
    gradient, squares = design.reduce(Pass(work, combine, row_cells=width))
    return Double(*(place.put(part[:-1, 0]) for part in gradient)), place.put(squares)
