"""The options of the penalised fitters: their descriptions and their checks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.data.encoding.encoding import Columns
from gpureg.data.tables.arrays import as_array
from gpureg.errors import DataError
from gpureg.formula.terms import unknown_name
from gpureg.models.parameters import SHARED

SHARED["penalty"] = """penalty : float or sequence of float, optional
    The strength of the penalty, 0 or more. A number is fitted alone. A sequence is
    cross-validated, and so is the default, a grid of 100 that suits the data."""
SHARED["penalty_factor"] = """penalty_factor : array_like, shape (p,), or mapping, optional
    What multiplies each column's penalty, by default 1: an entry for each column but the
    intercept, or a mapping from the names of columns or terms. It is not rescaled. 0 leaves a
    column unpenalised, and infinity removes it."""
SHARED["positive"] = """positive : bool, default False
    Whether to keep every slope at 0 or above. The intercept stays free."""
SHARED["penalised_family"] = """family : str, default "gaussian"
    The distribution of the response: any that `glm` takes, such as "binomial" or "poisson".
link : str, optional
    By default, R's for the family.
power : float, optional
    For "tweedie", the power of the mean to which the variance is proportional.
theta : float, optional
    For "negative_binomial", its shape, which is not estimated here.
event : label, optional
    For "binomial", which of two labels is modelled. By default it is the second."""
_FOLDS = """cv : int, or array_like, shape (n,), or str, or splitter, or None, default 10
    The folds for cross-validation: their number, a label for each row, a column's name, a
    scikit-learn splitter, or pairs of training and test indices. With None, the path is not
    cross-validated, and its smallest penalty is chosen."""
SHARED["penalised_cv"] = _FOLDS
SHARED["ridge_cv"] = _FOLDS + ' "loo" leaves out one row at a time.'


def checked_penalties(penalty: Any) -> Array:
    penalties = to_host(as_array(penalty, "penalty")).astype(float)
    valid = np.isfinite(penalties) & (penalties >= 0)
    if penalties.ndim > 1 or not penalties.size or not valid.all():
        raise DataError("penalty must be a number that is 0 or more, a sequence of such, or None.")
    return penalties


def descending(penalties: Array) -> Array:
    return np.array(sorted(set(penalties.ravel().tolist()), reverse=True))


def position_of(penalty: Any, penalties: Array) -> int:
    """Return the place of a penalty on a path, allowing for the rounding of its last digits."""
    wanted = checked_penalties(penalty)
    if wanted.ndim:
        raise DataError("To predict, penalty must be one number. It is any of fit.penalties.")
    nearest = int(np.abs(penalties - wanted).argmin())
    if abs(penalties[nearest] - wanted) > 1e-7 * wanted:
        raise DataError(
            f"The penalty {float(wanted):.10g} is not on the path, whose nearest is "
            f"{penalties[nearest]:.10g}. Take one of fit.penalties, or fit again with this one."
        )
    return nearest


def checked_penalty_factors(given: Any, columns: Columns) -> Array:
    first = int(columns.intercept)
    factors = np.ones(len(columns.names))
    if given is None:
        return factors[first:]
    if isinstance(given, Mapping):
        known = {term.name: term.columns for term in columns.terms}
        known |= {name: range(j, j + 1) for j, name in enumerate(columns.names)}
        for name, value in given.items():
            if name not in known:
                unknown = unknown_name(str(name), known, "the model")
                raise DataError(f"For penalty_factor: {unknown}")
            factors[known[name]] = as_array(value, "penalty_factor")
    else:
        values = to_host(as_array(given, "penalty_factor"))
        if values.shape != (len(factors) - first,):
            raise DataError(
                f"penalty_factor needs an entry for each of the {len(factors) - first} "
                "columns, without the intercept."
            )
        factors[first:] = values
    if not (factors >= 0).all():
        raise DataError("penalty_factor must be 0 or more for every column.")
    return factors[first:]
