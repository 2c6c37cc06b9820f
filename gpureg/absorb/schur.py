"""The equations of the smaller effects once the largest is eliminated, as a sparse matrix.

They are S = D2' W D2 - C' G^-1 C, where C = D1' W D2 and G = D1' W D1. All of this is on the host.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from gpureg.absorb.dummies import Dummies
from gpureg.backend.kernels.levels import Term, product
from gpureg.backend.place import Array, to_host

# S is singular, so this share of each level's weight is added before it is factored.
_SHIFT = 1e-10
_SAMPLED_ROWS = 64
_FEW_LEVELS = 48


def on_host(terms: Sequence[Term]) -> list[Term]:
    return [
        term._replace(
            codes=to_host(term.codes), values=None if term.values is None else to_host(term.values)
        )
        for term in terms
    ]


def _crossed(first: Term, second: Term, weights: Array | None) -> Any:
    """Return the cross-products of two terms, without the rows that are left out."""
    values = product(product(first.values, second.values), weights)
    shape = first.size, second.size
    if first.codes is second.codes:
        matrix = sparse.diags_array(np.bincount(first.codes, values, first.size).astype(float))
    elif first.size * second.size <= len(first.codes):
        cells = np.bincount(first.codes * second.size + second.codes, values, shape[0] * shape[1])
        matrix = cells.reshape(shape).astype(float)
    else:
        matrix = sparse.coo_array(_spells(first.codes, second.codes, values), shape=shape)
    matrix = sparse.csr_array(matrix)
    matrix.data[matrix.indptr[-2] :] = 0.0
    return matrix


def _spells(first: Array, second: Array, values: Array | None) -> tuple[Array, tuple[Array, Array]]:
    """Merge runs of rows in one cell, such as a worker's years at a firm, before the sort."""
    is_new = np.append(True, (first[1:] != first[:-1]) | (second[1:] != second[:-1]))
    if 2 * np.count_nonzero(is_new) > len(first):
        return np.ones(len(first)) if values is None else values, (first, second)
    starts = np.flatnonzero(is_new)
    sums = np.diff(starts, append=len(first)) if values is None else np.add.reduceat(values, starts)
    return sums.astype(float), (first[starts], second[starts])


def _joined(blocks: list[list[Any]]) -> Any:
    return (
        blocks[0][0]
        if len(blocks) == len(blocks[0]) == 1
        else sparse.block_array(blocks, format="csr")
    )


def _scaled(factors: Array, matrix: Any) -> Any:
    """Multiply each row by its factor."""
    data = matrix.data * np.repeat(factors, np.diff(matrix.indptr))
    return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


class Parts(NamedTuple):
    """`own` is D2' W D2, `cross` is C, and `means` is G^-1 C."""

    own: Any
    cross: Any
    means: Any

    @classmethod
    def of(cls, dummies: Dummies, weights: Array | None, inverse: Array) -> "Parts":
        first, others = on_host(dummies.first), on_host(dummies.others)
        weights, inverse = None if weights is None else to_host(weights), to_host(inverse)
        lower = {
            (i, j): _crossed(a, b, weights)
            for i, a in enumerate(others)
            for j, b in enumerate(others[: i + 1])
        }
        steps = range(len(others))
        own = [[lower[i, j] if j <= i else lower[j, i].T for j in steps] for i in steps]
        cross = [_joined([[_crossed(a, b, weights) for b in others]]) for a in first]
        means = [reduce(add, map(_scaled, row, cross)) for row in inverse]
        return cls(_joined(own), *(_joined([[part] for part in each]) for each in (cross, means)))

    @property
    def operations(self) -> float:
        """How many products it takes to form S."""
        return float(np.diff(self.cross.indptr).astype(float) @ np.diff(self.means.indptr))

    def matrix(self, most_entries: float = np.inf) -> Any:
        """Return S, or None if a sample of its rows shows that it has too many entries."""
        by_level, size = self.cross.T.tocsr(), self.own.shape[0]
        if min(self.operations, size**2) > most_entries:
            sample = by_level[:: max(size // _SAMPLED_ROWS, 1)] @ self.means
            if sample.nnz / sample.shape[0] * size > most_entries:
                return None
        return self.own - by_level @ self.means


def formed(
    dummies: Dummies, weights: Array | None, inverse: Array, times: Callable[[Array], Array],
    most_operations: float,
) -> Any:  # fmt: skip
    """Return S, or None if it would take too many operations or entries.

    A few levels that meet nearly all others, as years do, would take most of the operations. Their
    columns come from `times`, which is the product with S.
    """
    others, n_few = dummies.order[1:], 0
    while len(others) > 1 and n_few + dummies.effects[others[-1]].n_dummies <= _FEW_LEVELS:
        n_few += dummies.effects[others.pop()].n_dummies
    parts = Parts.of(dummies.only([dummies.order[0], *others]), weights, inverse)
    if parts.operations > most_operations:
        return None
    matrix = parts.matrix(4 * dummies.n_rows + 1e6)
    if matrix is None or not n_few:
        return matrix
    size = matrix.shape[0]
    steps = np.eye(size + n_few, dummies.kernels.width(n_few), -size)
    for term in dummies.others:
        steps[term.span.stop - 1] = 0.0
    columns = to_host(times(dummies.place.put(steps)))[:, :n_few]
    side = sparse.csr_array(columns[:size])
    blocks = [[matrix, side], [side.T.tocsr(), sparse.csr_array(columns[size:])]]
    return sparse.block_array(blocks, format="csr")


def factored(
    matrix: Any, weights: Array, most_operations: float
) -> Callable[[Array], Array] | None:
    """Return what solves with S, unless its factor would take too many operations.

    `weights` is the diagonal of D2' W D2. The levels are ordered to keep the factor within a band,
    with those last that meet nearly all others, as years do.
    """
    size, degrees = matrix.shape[0], np.diff(matrix.indptr)
    scales = np.where(weights > 0, weights, np.inf) ** -0.5
    scaled = matrix * scales[:, None] * scales + _SHIFT * sparse.eye_array(size)
    scaled = sparse.csr_array(scaled)
    is_hub = degrees > max(size / 4, 32)
    rest = np.flatnonzero(~is_hub)
    if len(rest):
        rest = rest[reverse_cuthill_mckee(scaled[rest][:, rest], symmetric_mode=True)]
    order = np.concatenate([rest, np.flatnonzero(is_hub)])
    scaled = scaled[order][:, order]
    firsts = np.minimum.reduceat(scaled.indices, scaled.indptr[:-1])
    heights = np.cumsum(np.bincount(firsts, minlength=size)) - np.arange(size)
    if heights.astype(float) @ heights > most_operations:
        return None
    factor = splu(scaled.T, "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})
    scales, back = scales[order, None], np.argsort(order)
    return lambda table: (factor.solve(table[order] * scales) * scales)[back]
