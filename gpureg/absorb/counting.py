"""How many parameters the effects count as."""

from collections.abc import Sequence

import numpy as np

# Imported ahead of any absorbed fit, so that SciPy's BLAS too is held to one thread.
from scipy.linalg import lapack

from gpureg.absorb.dummies import Dummies
from gpureg.absorb.panel import Panel, chunk_codes, gathered, with_shared_codes
from gpureg.backend.place import HOST, Array
from gpureg.data.design.design import Design

# With varying slopes, the redundancy of two effects is found from a matrix of up to this size.
_MOST_DENSE = 4000
_FIRST_ROWS = 4096


def n_parameters(panel: Panel, nested: Sequence[bool] = ()) -> int:
    """Count the levels and slopes, less the redundant ones. A `nested` effect has one level.

    The count is exact for the first two effects, and each further one has one level too many.
    """
    nested = nested or [False] * len(panel.codes)
    dummies = Dummies(panel.codes, HOST, panel.host_kernels)
    total = 0
    for e, own in enumerate(panel.codes):
        n_slopes = 0
        if own.slopes:
            inverse = dummies.only([e]).level_inverses(None)[0]
            n_slopes = int(np.count_nonzero(np.diagonal(inverse)[:, 1:]))
        total += (1 if nested[e] else own.size - 1) + n_slopes
    if len(panel.codes) == 1:
        return total
    redundant = 1 if any(nested[:2]) else _redundant(dummies.only([0, 1]), panel.used is None)
    return total - redundant - (len(panel.codes) - 2)


def _redundant(pair: Dummies, uses_all: bool) -> int:
    first, second = pair.effects
    if (first.slopes or second.slopes) and pair.effects[pair.order[1]].n_dummies <= _MOST_DENSE:
        from gpureg.absorb.schur import Parts

        inverses = pair.level_inverses(None)
        parts = Parts.of(pair, None, inverses[pair.order[0]])
        (kept,) = np.nonzero(np.diagonal(inverses[pair.order[1]]).T.ravel())
        scales = parts.own.diagonal()[kept] ** -0.5
        matrix = parts.matrix()[kept][:, kept].toarray() * scales * scales[:, None]
        rank = lapack.dpstrf(matrix, tol=1e-10)[2] if matrix.diagonal().max() > 1e-10 else 0
        return len(kept) - int(rank)
    # The levels for rows that are left out are joined if there are such rows.
    count = pair.kernels.components(first.codes, second.codes, (first.size, second.size))
    return count - (2 if uses_all or first.codes.max() < first.size - 1 else 1)


def nested_in(panel: Panel, design: Design, n_ways: int) -> list[bool]:
    """Say for each effect whether its levels lie within the clusters of some way.

    `design` has the clusters' labels first.
    """
    clusters: list[Array] = gathered(with_shared_codes(design, slice(n_ways))[0], chunk_codes)
    names = set(next(design.chunks.each(lambda chunk: chunk.keys.groups[:n_ways])))
    return [
        bool(names & set(levels.columns))
        or any(
            _is_within(own.codes[:_FIRST_ROWS], own.size, way[:_FIRST_ROWS])
            and _is_within(own.codes, own.size, way)
            for way in clusters
        )
        for levels, own in zip(panel.levels, panel.codes, strict=True)
    ]


def _is_within(codes: Array, size: int, clusters: Array) -> bool:
    of_level = np.zeros(size, clusters.dtype)
    of_level[codes] = clusters
    return bool(((of_level[codes] == clusters) | (codes == size - 1)).all())
