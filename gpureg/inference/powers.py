"""Negative powers of I - H, for stacks of symmetric H on the host.

An eigenvalue of I - H up to `tolerance` counts as 0, and so does its power.
"""

import math

import numpy as np

from gpureg.backend.place import UNIT_ROUNDOFF, Array

# Leverages sum to the rank, so few clusters lie beyond the norm up to which a series is faster.
_SERIES_NORM = 0.08
# Clusters of up to this many rows, or twice the columns, are decomposed whole.
_FEW_ROWS = 32
# Below this share of its cluster's largest, a variance acts as 0 does.
_LEAST_VARIANCE = 1e-9
# The trapezoidal rule's error is about exp(-pi^2 / step).
_STEP = 0.42


def power_times(
    hat: Array, power: float, matrix: Array, tolerance: float
) -> tuple[Array, tuple[Array, Array]]:
    """Return (I - `hat`)^`power` `matrix`, and each null vector with its place in the stack."""
    norms = np.sqrt(np.einsum("gij,gij->g", hat, hat))
    (far,) = np.nonzero(norms > _SERIES_NORM)
    values, vectors = np.linalg.eigh(hat[far])
    is_null = 1 - values <= tolerance * np.maximum(1 - values[:, :1], 1)
    powers = np.where(is_null, np.inf, 1 - values) ** power
    result = np.empty(matrix.shape)
    result[far] = vectors @ (powers[..., None] * (vectors.mT @ matrix[far]))
    if len(far) < len(hat):
        near = norms <= _SERIES_NORM if len(far) else slice(None)
        result[near] = _series(hat[near], power, matrix[near], float(norms[near].max()))
    which, column = np.nonzero(is_null)
    return result, (far[which], vectors[which, :, column])


def _series(hat: Array, power: float, matrix: Array, norm: float) -> Array:
    """Sum the binomial series by Horner's rule."""
    n_terms = int(math.log(100 * UNIT_ROUNDOFF) / math.log(max(norm, 1e-300)))
    total = matrix = np.ascontiguousarray(matrix)
    for term in range(n_terms, 0, -1):
        total = hat @ total
        total *= (term - 1 - power) / term
        total += matrix
    return total


def rescaled_root_times(q: Array, variances: Array, tolerance: float) -> Array:
    """Return D (D (I - Q Q') D)^(-1/2) Q for the diagonal D of `variances`.

    The part along null vectors of I - Q Q' is left out, since no residual has any.
    """
    variances = np.maximum(variances / variances.max(axis=1, keepdims=True), _LEAST_VARIANCE)
    if q.shape[1] > max(_FEW_ROWS, 2 * q.shape[2]):
        return _by_quadrature(q, variances[..., None], tolerance)
    values, vectors = np.linalg.eigh(q @ q.mT)
    is_null = (1 - values <= tolerance)[:, None, :]
    roots = np.sqrt(np.maximum(1 - values, tolerance))[:, None, :]
    # The polar factor of D (I - Q Q')^(1/2) gives the answer without squaring D's range.
    left, _, right = np.linalg.svd(variances[..., None] * vectors * np.where(is_null, 0.0, roots))
    return (vectors * np.where(is_null, 0.0, 1 / roots)) @ ((left @ right).mT @ q)


def _by_quadrature(q: Array, d: Array, tolerance: float) -> Array:
    """Take B^(-1/2) as 2 / pi times the integral of (B + t^2)^-1 over t > 0.

    Woodbury's identity solves for each t in time that is linear in the rows.
    """
    values, vectors = np.linalg.eigh(q.mT @ q)
    is_null = 1 - values <= tolerance
    gaps, q = np.where(is_null, 0.0, 1 - values), q @ vectors
    # The eigenvalues ascend, so the null vectors come last.
    n_null = int(is_null.sum(axis=1).max())
    flags = is_null[:, None, ::-1][..., :n_null]
    nulls = q[..., ::-1][..., :n_null] * flags
    of_b = np.linalg.qr(nulls / d)[0] * flags if n_null else nulls
    target = q - of_b @ (of_b.mT @ q)
    lowest = float(d.min()) * math.sqrt(np.where(is_null, 1.0, gaps).min())
    diagonal, scaled, total = gaps[..., None] * np.eye(q.shape[2]), d * target, np.zeros(q.shape)
    for t, weight in zip(*_nodes(lowest), strict=True):
        inverse = 1 / (d * d + t * t)
        shrunk = q * inverse
        inner = np.linalg.solve(diagonal + t * t * (shrunk.mT @ q), shrunk.mT @ scaled)
        total += (weight * inverse) * (scaled + (d * d) * (q @ inner))
    return (total - nulls @ (nulls.mT @ total)) @ vectors.mT


def _nodes(lowest: float) -> tuple[Array, Array]:
    """Return a rule for square roots between `lowest` and 1: even in log t, with fast tails."""
    first, last = math.log(lowest) - 1.5, 1.5
    x = np.arange(first - 3.0, last + 3.0 + _STEP, _STEP)
    above, below = np.exp(x - last), np.exp(first - x)
    t = np.exp(x + above - below)
    return t, t * (1 + above + below) * (2 * _STEP / math.pi)
