"""The part of each row's leverage that the effects give it."""

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from gpureg.absorb.schur import Parts, on_host
from gpureg.absorb.solver import Solver
from gpureg.backend.place import Array, to_host
from gpureg.errors import DataError

MOST_LEVELS = 12_000
_CELLS = 1 << 22


def effect_spreads(solver: Solver) -> Array:
    """Return d' (D' W D)^- d for each row d of the dummies, on the host."""
    dummies = solver.dummies
    first, others = on_host(dummies.first), on_host(dummies.others)
    inverse, codes = to_host(solver.inverses[dummies.order[0]]), first[0].codes
    own = [1.0 if term.values is None else term.values for term in first]
    pairs = [(k, m) for k in range(len(first)) for m in range(len(first))]
    spreads: Array = sum(own[k] * own[m] * inverse[k, m][codes] for k, m in pairs)
    if not others:
        return spreads
    if (count := sum(term.size - 1 for term in others)) > MOST_LEVELS:
        raise DataError(
            f"Leverages, which HC2, HC3 and influence() need, are limited to {MOST_LEVELS:,} "
            f"levels beside the largest effect's, and there are {count:,}. Use HC1 or clusters."
        )
    parts, size = Parts.of(dummies, solver.weights, inverse), first[0].size
    whole = _generalised_inverse(parts)
    # With d2 the other effects' dummies, and M = G^-1 C, what remains is that of d2 - M' d1.
    at = [term.codes + term.start for term in others]
    values = [1.0 if term.values is None else term.values for term in others]
    for a, u in zip(at, values, strict=True):
        for b, v in zip(at, values, strict=True):
            spreads += u * v * whole[a, b]
    order = np.argsort(codes, kind="stable")
    bounds = np.append(0, np.cumsum(np.bincount(codes, minlength=size)))
    step = max(_CELLS // len(whole), 1)
    for start in range(0, size, step):
        stop = min(start + step, size)
        rows = order[bounds[start] : bounds[stop]]
        local = codes[rows] - start
        means = [parts.means[k * size + start : k * size + stop] for k in range(len(first))]
        for k, mean in enumerate(means):
            carried = mean @ whole
            total = sum(
                -2 * _of(v, rows) * carried[local, a[rows]] for a, v in zip(at, values, strict=True)
            )
            for m, other in enumerate(means):
                total += _of(own[m], rows) * other.multiply(carried).sum(axis=1)[local]
            spreads[rows] += _of(own[k], rows) * total
    return spreads


def _of(values: Array | float, rows: Array) -> Array | float:
    return values if isinstance(values, float) else values[rows]


def _generalised_inverse(parts: Parts) -> Array:
    weights = parts.own.diagonal()
    scales = sparse.diags_array(np.where(weights > 0, weights, np.inf) ** -0.5)
    matrix = (scales @ parts.matrix() @ scales).toarray(order="F")
    if not matrix.diagonal().max() > 1e-10:
        return np.zeros(matrix.shape)
    upper, pivots, rank, _ = lapack.dpstrf(matrix, tol=1e-10, overwrite_a=True)
    kept, inverse = pivots[:rank] - 1, np.triu(lapack.dpotri(upper[:rank, :rank])[0])
    matrix[...] = 0.0
    own = scales.diagonal()[kept]
    matrix[np.ix_(kept, kept)] = (inverse + np.triu(inverse, 1).T) * own * own[:, None]
    return matrix.T
