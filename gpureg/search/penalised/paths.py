"""What the solvers of penalised likelihoods share: their result, and guesses along a path."""

from typing import NamedTuple, Protocol

import numpy as np

from gpureg.backend.place import Array
from gpureg.search.crossvalidation import Curve

# An extrapolation whose factors are larger than this would magnify the path's kinks too much.
_LARGEST_FACTORS = 40.0


class Paths(NamedTuple):
    """A row of coefficients in the data's units for each penalty, and their held-out deviance.

    The flags say that unpenalised columns separate the responses: in all rows, or in a fold's.
    """

    coef: Array
    curve: Curve | None
    is_unbounded: bool
    has_unbounded_fold: bool


class Solver(Protocol):
    nobs: int
    # The predictors' standard deviations.
    spreads: Array

    @property
    def largest_pull(self) -> float:
        """The lasso's penalty from which every penalised coefficient is 0."""

    def paths(self, penalties: Array) -> Paths: ...


def extrapolation(earlier: Array, penalty: float, l1_ratio: float, most: int = 3) -> Array:
    """Return the factors of the last few solutions in a polynomial guess at the next."""
    nodes = np.append(earlier[-most:], penalty)
    if not penalty or nodes[-2] > 3 * penalty:
        return np.ones(1)
    # The lasso's path is nearly linear in the penalty, and that of ridge in its logarithm.
    *nodes, new = (nodes if l1_ratio else np.log(nodes)).tolist()
    while True:
        factors = np.ones(len(nodes))
        for i, node in enumerate(nodes):
            for other in nodes[:i] + nodes[i + 1 :]:
                factors[i] *= (new - other) / (node - other or np.nan)
        if np.abs(factors).sum() <= _LARGEST_FACTORS:
            return factors
        nodes = nodes[1:]
