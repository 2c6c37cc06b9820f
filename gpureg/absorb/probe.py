"""What the solver makes of effects that are known, since they were drawn at random."""

from collections.abc import Iterator

import numpy as np

from gpureg.absorb.dummies import Dummies
from gpureg.absorb.solver import Solver
from gpureg.backend.kernels.levels import of_rows
from gpureg.backend.place import Array, to_host

# Weights that span less than this leave every row's effects their digits.
_PLAIN_SPAN = 1e6


def unrecovered(solver: Solver) -> Array:
    """Return, on the host, random coefficients less their fit. No row should move with these."""
    dummies, weights = solver.dummies, solver.weights
    place, xp = dummies.place, dummies.place.xp
    drawn = np.random.default_rng(1).standard_normal(dummies.size)
    for term in dummies.terms:
        if term.values is not None:
            drawn[term.span] /= float(xp.max(xp.abs(term.values))) or 1.0
    sums = place.zeros((dummies.size, dummies.kernels.width(1)))
    for rows, tile in _products(dummies, drawn):
        dummies.kernels.add_sums(sums, dummies.of_rows(rows), tile, of_rows(weights, rows))
    dummies.clear_left_out(sums)
    weight = dummies.n_rows if weights is None else float(xp.sum(weights))
    return drawn - to_host(solver.solve(sums, place.full(sums.shape[1], weight**0.5), 0.0))[:, 0]


def has_uneven_weights(solver: Solver) -> bool:
    """Say whether some rows may be so light that the iterations barely notice them."""
    weights, xp = solver.weights, solver.dummies.place.xp
    if weights is None or solver.sweep is None:
        return False
    return bool(xp.max(weights) > _PLAIN_SPAN * xp.min(xp.where(weights > 0, weights, xp.inf)))


def lost_digits(solver: Solver) -> list[str]:
    """Return a warning if some row's effects come out far from the drawn ones."""
    if not has_uneven_weights(solver):
        return []
    dummies, left = solver.dummies, unrecovered(solver)
    xp = dummies.place.xp
    for term in dummies.terms:
        left[term.span.stop - 1] = 0.0
    error = max(float(xp.max(xp.abs(tile))) for _, tile in _products(dummies, left))
    if error < 1e-5:
        return []
    return [
        "Some levels are joined only by rows of almost no weight. The coefficients are not "
        "affected, but the effects, and the fitted values of such rows, have only about "
        f"{max(-int(np.log10(error)) - 1, 0)} digit(s)."
    ]


def _products(dummies: Dummies, coef: Array) -> Iterator[tuple[slice, Array]]:
    """Yield runs of rows, each with a tile whose first column is D `coef`."""
    place, kernels = dummies.place, dummies.kernels
    width = kernels.width(1)
    table = place.put(np.pad(-coef[:, None], ((0, 0), (0, width - 1))))
    step = kernels.block_rows(place, width, dummies.size)
    for start in range(0, dummies.n_rows, step):
        rows = slice(start, min(start + step, dummies.n_rows))
        tile = place.zeros((width, rows.stop - start)).mT
        kernels.subtract(tile, dummies.of_rows(rows), table)
        yield rows, tile
