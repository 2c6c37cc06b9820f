"""The tests between nested fits."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.place import Array, to_host
from gpureg.data.design.selecting import rewritten
from gpureg.errors import DataError
from gpureg.inference import hypotheses
from gpureg.inference.anova import added
from gpureg.inference.hypotheses import Test
from gpureg.inference.nesting import matching_columns
from gpureg.inference.residuals import Rows
from gpureg.linalg.climb import factorise
from gpureg.linalg.moments import first_pass
from gpureg.models.linear import LinearFit
from gpureg.models.wald import WaldFit
from gpureg.report.tables import frame_of_rows

if TYPE_CHECKING:
    import pandas as pd


def anova(*fits: Any) -> "pd.DataFrame":
    """Test each of some nested fits against the one before it.

    Linear fits get F tests, with the error variance and the covariance of the largest. Generalised
    fits get likelihood-ratio tests, and so must have one family and link, classical errors and no
    Firth's correction. Negative binomial fits each keep their own `theta`, as in R.

    Parameters
    ----------
    *fits : LinearFit or GeneralisedFit
        Two or more fits of one kind, on the same rows. Of each two neighbours, one must be a
        special case of the other, as a line is of a spline.

    Returns
    -------
    pandas.DataFrame
        A row for each fit. The columns are df_resid, rss, df, ss, f and p or, for generalised
        fits, df_resid, deviance, df, chi2 and p.

    References
    ----------
    Chambers and Hastie (1992). Statistical Models in S, chapters 4 and 6. Wadsworth.

    Examples
    --------
    >>> import gpureg as gr
    >>> small = gr.ols("body_mass_g ~ flipper_length_mm", gr.datasets.PENGUINS)
    >>> large = gr.ols("body_mass_g ~ flipper_length_mm + species", gr.datasets.PENGUINS)
    >>> gr.anova(small, large)[["df_resid", "df", "f"]].round(2)
       df_resid   df      f
    0       340  NaN    NaN
    1       338  2.0  18.39
    """
    kinds = {
        fit.kind.removeprefix("absorbed ") if isinstance(fit, WaldFit) else None for fit in fits
    }
    if len(fits) < 2 or len(kinds) > 1 or None in kinds:
        raise DataError(
            "anova compares two or more fits of one kind, from ols or glm. For one fit, or a "
            "multinomial one, call its anova()."
        )
    if "iv" in kinds:
        raise DataError(
            "Two-stage fits have no sums of squares to compare. Use the largest fit's test()."
        )
    if not isinstance(fits[0], LinearFit):
        _check_one_likelihood(fits)
    largest = max(fits, key=_size)
    with largest._sample.active():
        for pair in pairwise(fits):
            _check_nested(*sorted(pair, key=_size))
        if not isinstance(largest, LinearFit):
            return _deviance_table(fits, largest)
        rows = [(fits[0].df_resid, fits[0].rss, *[math.nan] * 4)]
        for before, fit in pairwise(fits):
            test = _between(before, fit, largest)
            df, gain = _size(fit) - _size(before), before.rss - fit.rss
            rows.append((fit.df_resid, fit.rss, df, gain, test.statistic, test.pvalue))
    return frame_of_rows(rows, ("df_resid", "rss", "df", "ss", "f", "p"))


def _size(fit: WaldFit) -> int:
    """Count the parameters, with those of absorbed effects."""
    return fit.nobs - fit.df_resid


def _check_one_likelihood(fits: Sequence[Any]) -> None:
    models = {(fit.family, fit.link, fit.power) for fit in fits}
    if len(models) > 1 or any(fit.firth or fit.cov != "classical" for fit in fits):
        raise DataError(
            "A likelihood-ratio test needs fits of one family, link and power, with classical "
            "errors and without Firth's correction. Otherwise use the largest fit's test()."
        )
    if len({fit.theta if _has_given_shape(fit) else None for fit in fits}) > 1:
        raise DataError("The fits must each estimate theta, or all be given the same one.")


def _has_given_shape(fit: Any) -> bool:
    return fit.theta is not None and not fit._response.family.n_nuisance


def _deviance_table(fits: Sequence[Any], largest: Any) -> "pd.DataFrame":
    rows = [(fits[0].df_resid, fits[0].deviance, *[math.nan] * 3)]
    for before, fit in pairwise(fits):
        # Deviances under different shapes have different zeros, which the likelihood allows for.
        has_shape = fit.theta is not None
        drop = 2 * (fit.loglik - before.loglik) if has_shape else before.deviance - fit.deviance
        df = _size(fit) - _size(before)
        test = largest._deviance_test(abs(drop), abs(df))
        rows.append((fit.df_resid, fit.deviance, df, test.statistic, test.pvalue))
    statistic = "chi2" if math.isinf(largest._df_tests) else "F"
    return frame_of_rows(rows, ("df_resid", "deviance", "df", statistic, "p"))


def _between(first: LinearFit, second: LinearFit, largest: LinearFit) -> Test:
    small, large = sorted((first, second), key=_size)
    if largest.cov == "classical":
        statistic = max(small.rss - large.rss, 0.0) / largest.rse**2 if largest.rse else math.nan
        return Test.of(statistic, _size(large) - _size(small), largest.df_resid)
    solution = largest._solution
    inner, outer = (
        matching_columns(fit._solution.factor, solution.factor) for fit in (small, large)
    )
    if (
        inner is None
        or not small.absorbed == large.absorbed == largest.absorbed
        or outer is None
        or small._sample.columns.intercept != solution.factor.intercept
    ):
        raise DataError(
            "Under a robust covariance, each fit must be the largest with some columns left out. "
            "Use its test(), or compare classical fits."
        )
    directions = added(solution, inner, [j for j in outer if j not in inner])
    return largest._wald(hypotheses.along(solution, directions), directions)


def _check_nested(small: Any, large: Any) -> None:
    if small.nobs != large.nobs:
        has_singletons = bool(small.n_singletons or large.n_singletons)
        raise DataError(
            f"The fits are on different rows: {small.nobs:,} and {large.nobs:,} of them. Drop the "
            f"rows with missing values{', and the singletons,' * has_singletons} first."
        )
    linear = isinstance(small, LinearFit)
    alike = small.absorbed == large.absorbed
    factors = small._solution.factor, large._solution.factor
    if linear and alike and matching_columns(*factors) is not None:
        return
    if small._sample.design is None or large._sample.design is None:
        # A generalised model's factor depends on its fit, so only names can be compared.
        by_name = alike and small._sample.columns.named and set(small.names) <= set(large.names)
        if not linear and by_name and _has_same_response(small, large):
            return
        raise DataError(
            "The smaller fit's rows and columns are not among the larger one's, and without their "
            "data it cannot be checked that they are nested in some other way."
        )
    before, after = _by_row(small), _by_row(large)
    given = (before.response, after.response), (before.weights, after.weights)
    # Putting a centre back rounds the response at the size of that centre.
    slack = 1e-14 * np.abs(after.response).max() * bool(small.absorbed or large.absorbed)
    if not all(
        a.shape == b.shape and np.allclose(a, b, 1e-12, most)
        for (a, b), most in zip(given, (slack, 0), strict=True)
    ):
        raise DataError("The fits are on different rows, responses or weights.")
    # Under separation or at an edge, the scores vanish or are not orthogonal to the columns.
    by_scores = linear or large.absorbed or not (large._n_unbounded or large._at_edge)
    if not (_is_orthogonal if by_scores else _is_spanned)(large, before, after):
        raise DataError("The fits are not nested: the smaller is not a special case of the larger.")


def _has_same_response(small: Any, large: Any) -> bool:
    return small.event == large.event and math.isclose(small.null_deviance, large.null_deviance)


def _is_orthogonal(large: Any, before: "_ByRow", after: "_ByRow") -> bool:
    """Say whether the larger fit's scores are orthogonal to the step between the linear predictors.

    They are if the fits are nested, even as a line is in a spline with which it shares no column.
    """
    step, scores = after.linear - before.linear, after.working_weights * after.residuals
    lengths = math.sqrt(step @ (after.working_weights * step)) * math.sqrt(scores @ after.residuals)
    tolerance = 1e-7 * lengths + 1e-12 * (np.abs(after.linear) @ np.abs(scores))
    if not isinstance(large, LinearFit):
        # An iterated fit's scores are zero only to its search's tolerance, in the deviance's units.
        tolerance += 1e-8 * min(1.0, large.null_deviance / large.nobs)
    return bool(abs(step @ scores) <= tolerance)


def _is_spanned(large: Any, before: "_ByRow", after: "_ByRow") -> bool:
    """Say whether the larger fit's columns span the step between the linear predictors."""
    design, step = large._sample.rows(), np.zeros(len(after.has_weight))
    step[after.has_weight] = after.linear - before.linear
    response = design.place.put(step)

    def rewrite(block: Block, rows: slice) -> Block:
        return block._replace(response=response[rows], offset=None)

    solution = factorise(
        *first_pass(rewritten(design, design.columns, rewrite, 0)), "auto"
    ).solution
    left = float(solution.residual * solution.factor.scale[-1])
    return left <= 1e-7 * math.sqrt(after.weights @ (before.linear**2 + after.linear**2))


class _ByRow(NamedTuple):
    """Vectors on the host, for the rows that `has_weight` flags among all."""

    response: Array
    weights: Array
    linear: Array
    residuals: Array
    working_weights: Array
    has_weight: Array


def _by_row(fit: Any) -> _ByRow:
    described = None if isinstance(fit, LinearFit) else fit._response

    def vectors(rows: Rows) -> tuple[Array, ...]:
        block, weights = rows.block, rows.weighted(rows.block.place.full(rows.block.n_rows, 1.0))
        # Two fits of the same labels may model different events.
        response = described.values(block) if described else block.place.float64(block.response)
        return response, block.row_weights(), rows.linear, rows.residuals, weights

    with fit._sample.active():
        rows = fit._rows()
        response, weights, linear, residuals, working = (
            np.asarray(to_host(each)) for each in rows.map_rows(vectors, 5)
        )
    if isinstance(fit, LinearFit):
        # Beside absorbed effects, the rows hold the response less its centre.
        response = response + getattr(rows, "centre", 0.0)
        linear = response - residuals
    used = weights > 0
    return _ByRow(response[used], weights[used], linear[used], residuals[used], working[used], used)
