"""The fitter of the multinomial logit."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gpureg.backend.decompose import cholesky
from gpureg.backend.place import UNIT_ROUNDOFF, Array, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.inputs import open_design
from gpureg.data.design.options import RowOptions
from gpureg.data.tables.levels import positions_in
from gpureg.errors import DataError, FormulaError, listed, warn
from gpureg.inference.coefficients import CLASSICAL, choose_covariance
from gpureg.likelihood.multinomial.nested import Nested
from gpureg.likelihood.multinomial.optimum import Optimum
from gpureg.likelihood.multinomial.sums import class_weights
from gpureg.linalg.climb import factorise, is_small, warn_of_lost_digits
from gpureg.linalg.moments import check_size, first_pass
from gpureg.linalg.solve import Solution
from gpureg.models.multinomial_fit import MultinomialFit
from gpureg.models.multinomial_joint import Estimates, JointFit
from gpureg.models.parameters import Cov, Missing, fitter
from gpureg.models.result import EstimationSample


@fitter
def multinomial(
    X: Any,
    y: Any,
    *,
    reference: Any = None,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
    cov: Cov = "classical",
    cluster: Any = None,
    lags: int | None = None,
    time: Any = None,
) -> MultinomialFit:
    """Fit a multinomial logit by maximum likelihood, with standard errors and tests.

    The model is `log(P(class c) / P(first class)) = offset + X b[:, c]`, with no penalty. The
    response has from 2 to 200 labels. Pass `(X, y)` or `(formula, data)`. If some class can be
    ruled out for some rows, a warning names the coefficients with no finite estimate.

    Parameters
    ----------
    {X, y}
    reference : label, optional
        The class with which the others are compared, and which comes first in `classes`. By
        default it is the first in the declared order or, if there is none, in sorted order.
    weights : array_like, shape (n,), or str, optional
        What multiplies each row's log-likelihood, or the name of that column. A row of weight 0
        is left out.
    {frequencies, offset, intercept, names, missing, device, progress, cov, cluster, lags, time}

    Returns
    -------
    MultinomialFit
        The fit, which prints as its summary.

    References
    ----------
    Agresti (2013). Categorical Data Analysis, 3rd edition, chapter 8. Wiley.

    Albert and Anderson (1984). On the existence of maximum likelihood estimates in logistic
    regression models. Biometrika 71.

    Examples
    --------
    >>> import gpureg as gr
    >>> fit = gr.multinomial([0, 0, 0, 0, 1, 1, 1, 1], list("aabcabcc"))
    >>> fit.classes, fit.coef[1].round(3)
    (['a', 'b', 'c'], array([0.693, 1.386]))
    """
    choice = choose_covariance(cov, cluster, lags, time)
    options = RowOptions(
        weights, offset, intercept, names, missing, device, progress, choice.groups,
        labelled=True, frequencies=frequencies,
    )  # fmt: skip
    opened = open_design(X, y, options)
    if opened.provisional.stated.has_trials:
        raise FormulaError(
            "multinomial takes one column of labels, and not cbind(). For counts, give each "
            "class a row of its own, and pass frequencies=."
        )
    opened.expect_passes()
    with opened.active():
        design, moments = opened.first(first_pass)
        classes, codes, totals = _classes(design, reference)
        # Newton's steps hold as many further matrices as one fold would.
        check_size(len(design.columns.names) * (len(classes) - 1), n_folds=1)
        own = factorise(design, moments, "auto", small=is_small(design, moments)).solution
        nested = Nested(design, _on_host(own), codes, totals)
        optimum = nested.maximise(np.eye(len(nested.kept))[:, nested.kept])
        sample = EstimationSample.of(design, options, moments.n_kept)
        found = _estimates(nested, optimum)
        joint = JointFit.of(sample, classes, found, moments.nobs, CLASSICAL)
        fit = MultinomialFit(
            sample, joint, classes, totals, optimum.deviance, nested.null_deviance()
        )
        for message in fit._warnings():
            warn(message)
        return fit._under(choice, reopen=False)


def _classes(design: Design, reference: Any) -> tuple[tuple[Any, ...], Array, Array]:
    """Return the labels with the reference first, how blocks hold each, and their weights."""
    found, levels, name = class_weights(design), design.response_levels, design.columns.response
    if levels:
        labels = [levels[int(code)] for code in found]
    else:
        whole = all(code.is_integer() for code in found)
        labels = [int(code) if whole else code for code in found]
    first = 0
    if reference is not None:
        if getattr(reference, "shape", None) == () and not isinstance(reference, np.generic):
            reference = to_host(reference).item()
        first = int(positions_in(labels, [reference])[0]) if isinstance(reference, Hashable) else -1
        if first < 0:
            known = listed(list(map(repr, labels)))
            raise DataError(f"reference is {reference!r}, but {name} has the classes {known}.")
    elif getattr(levels, "is_order_unknown", False):
        raise DataError(
            f"{name} is categorical, but its order was lost in storage or differs between parts. "
            f"Name the class to compare the others with, as in reference={labels[0]!r}."
        )
    order = [first, *(i for i in range(len(labels)) if i != first)]
    codes, totals = np.array(list(found.items()))[order].T
    return tuple(labels[i] for i in order), codes.copy(), totals.copy()


def _on_host(solution: Solution) -> Solution:
    arrays = (None if each is None else to_host(each) for each in solution[2:])
    return Solution(solution.factor.on_host(), solution.roundoff, *arrays)


def _estimates(nested: Nested, optimum: Optimum) -> Estimates:
    """Put the aliased columns back, with no coefficient and an information of 1."""
    kept = np.tile(nested.kept, len(nested.codes) - 1)
    coef, upper = np.zeros(len(kept)), np.eye(len(kept))
    unbounded = np.zeros((len(kept), optimum.unbounded.shape[1]))
    coef[kept], unbounded[kept] = optimum.coef, optimum.unbounded
    if (factor := cholesky(optimum.information)) is None:
        raise DataError(
            "The information at the maximum is singular in float64. Look for extreme values in "
            "the predictors, the offset or the weights."
        )
    upper[np.ix_(kept, kept)] = factor
    shares = np.diagonal(factor) ** 2 / np.diagonal(optimum.information)
    if not unbounded.size:
        warn_of_lost_digits(UNIT_ROUNDOFF / shares.min(initial=math.inf))
    return Estimates(nested.solution, nested.codes, coef, upper, unbounded)
