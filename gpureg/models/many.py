"""Thousands of regressions in one call: many responses, or one fit for each group."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from gpureg.backend.place import Array, place_of, roundoff
from gpureg.data.design.design import Design
from gpureg.data.design.fingerprint import Fingerprint
from gpureg.data.design.grouping import group_sizes, of_group
from gpureg.data.design.inputs import check_columns, open_design
from gpureg.data.design.keys import keyed, label_sets
from gpureg.data.design.lazy_responses import computed_part, open_any_responses, outline
from gpureg.data.design.options import RowOptions
from gpureg.data.design.responses import with_response
from gpureg.data.tables.screening import Input, rows_of, screen
from gpureg.errors import DataError
from gpureg.inference.batch_sandwich import choose_batch_covariance
from gpureg.linalg.batches import FactorBatch, group_factors
from gpureg.linalg.climb import factorise
from gpureg.linalg.factor import Factor
from gpureg.linalg.moments import check_enough_rows, check_size, first_pass
from gpureg.linalg.panels import of_groups
from gpureg.linalg.responses import Responses, own_factors, project
from gpureg.linalg.solve import Solution
from gpureg.linalg.verdicts import false_exact_fits, is_weak
from gpureg.models.batch import FitBatch
from gpureg.models.members import Counts, Factored, Shared
from gpureg.models.parameters import Missing, fitter
from gpureg.models.result import EstimationSample

BatchCov = Literal["classical", "HC0", "HC1", "HC2", "HC3", "HAC"]

# Responses that need more than float64 get factors of their own, if that takes no more products.
_MOST_PRODUCTS = 1 << 27


@fitter
def ols_many(
    X: Any,
    Y: Any,
    *,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
    cov: BatchCov = "classical",
    lags: int | None = None,
) -> FitBatch:
    """Fit many responses to one design by least squares, which is factored only once.

    With `missing="drop"`, each response keeps all the rows in which it is present. A Dask array of
    responses is read a chunk at a time.

    Parameters
    ----------
    X : array_like or table, shape (n, p), or str
        The predictors, without a column for the intercept, or a formula with the responses on its
        left, such as "y1 + y2 ~ x".
    Y : array_like or table, shape (n, r)
        A column for each response. After a formula it is the data, as for `ols`.
    {weights, frequencies, offset, intercept, names, missing, device, progress}
    cov : {"classical", "HC0", "HC1", "HC2", "HC3", "HAC"}, default "classical"
        The covariance of each fit's coefficients, as `ols` gives it on that fit's rows.
    lags : int, optional
        For "HAC", the longest lag with a weight. The default is floor(4 (n / 100)^(2/9)) for a
        fit of n rows.

    Returns
    -------
    FitBatch
        A fit for each response, under its name or else its position.

    References
    ----------
    Golub and Van Loan (2013). Matrix Computations, 4th edition, chapter 5. Johns Hopkins.

    Examples
    --------
    >>> import gpureg as gr
    >>> fits = gr.ols_many([0, 1, 2, 3], {"up": [1.1, 2.9, 4.9, 7.1], "down": [5, 3, 2, 2]})
    >>> fits.keys, fits.coef[:, 1].round(3)
    (['up', 'down'], array([ 2., -1.]))
    """
    choice = choose_batch_covariance(cov, lags)
    options = RowOptions(
        weights, offset, intercept, names, missing, device, progress, frequencies=frequencies
    )
    opened, matrix, keys = open_any_responses(X, Y, options)
    check_columns(opened)
    opened.expect_passes()
    with opened.active():
        design, moments = opened.first(first_pass)
        if design.n_rows != matrix.shape[0]:
            raise DataError(
                f"Y has {matrix.shape[0]:,} rows, but the predictors have {design.n_rows:,}."
            )
        if choice.name != "classical":
            check_size(design.columns.layout.n_columns, len(keys))
        if not moments.gram[-1, -1]:
            # A response of zeros would pass for a dependency, and cost another pass.
            moments.gram[-1, -1] = 1.0
        solution, solver, _ = factorise(design, moments, "auto")
        check_enough_rows(moments.nobs, solution.rank)
        own_roundoff = roundoff(outline(matrix))
        columns = replace(design.columns, roundoff=(*design.columns.roundoff[:-1], own_roundoff))
        design = design._replace(columns=columns)
        solution = _beside_rows(solution, design)
        solution = solution._replace(roundoff=(*solution.roundoff[:-1], own_roundoff))
        responses = Responses(design, matrix)
        projections, marks = project(responses, solution, solver == "cholesky")
        shared = Shared(solution, solver, projections)
        alike = Counts(
            design.n_rows, moments.n_kept, moments.nobs, moments.log_weights, by_qr=0, position=-1
        )
        counts, own = Counts(*np.tile(np.array(alike, dtype=float)[:, None], len(keys))), None
        prints = Fingerprint(projections.centre, marks, projections.scale**2).on_host()
        # Squares that are not finite come from a missing value, and those at the floor may have
        # underflowed. Both get a factor of their own.
        irregular = ~np.isfinite(prints.squares) | (prints.squares < 1e-260)
        if irregular.any() and (missing or ("drop" if isinstance(X, str) else "raise")) == "raise":
            _refuse_gaps(matrix, keys)
        unjudged = shared.unjudged()
        weak = is_weak(unjudged, counts.nobs) & ~irregular
        if weak.sum() * moments.n_kept * (len(columns.names) + 1) ** 2 <= _MOST_PRODUCTS:
            irregular |= weak
        inexact = false_exact_fits(unjudged, counts.nobs, responses.panels)
        shared = shared._replace(inexact=inexact if inexact.any() else None)
        if len(chosen := np.flatnonzero(irregular)):
            apart, own_prints = own_factors(
                responses, chosen, solution.factor.centre, projections.centre
            )
            own, own_prints = apart.members, own_prints.on_host()
            counts.n_kept[chosen], counts.nobs[chosen] = apart.n_kept, apart.nobs
            counts.log_weights[chosen], counts.by_qr[chosen] = apart.log_weights, apart.by_qr
            counts.position[chosen] = np.arange(len(chosen))
            prints.sums[chosen], prints.squares[chosen] = (
                a[:, -1] for a in _vectors(own_prints)[1:]
            )

        def fingerprint_of(number: int) -> Fingerprint:
            if (position := int(counts.position[number])) >= 0:
                return Fingerprint(*(each[position, :] for each in _vectors(own_prints)))
            assert design.fingerprint is not None
            pairs = zip(_vectors(design.fingerprint.on_host()), _vectors(prints), strict=True)
            centre, sums, squares = (np.append(common[:-1], last[number]) for common, last in pairs)
            return Fingerprint(centre, sums, squares)

        def design_of(number: int) -> Design:
            vector = computed_part(matrix, slice(None), number)
            member = with_response(design, vector, has_gaps=counts.n_kept[number] < moments.n_kept)
            return member._replace(fingerprint=fingerprint_of(number))

        sample = EstimationSample.of(design, options, moments.n_kept)
        fits = Factored(sample, counts, own, shared, design_of, prints=prints)
        fits = fits.under(choice, responses.panels, responses)
    return FitBatch(sample, keys, fits, (), matrix)._warned()


def _refuse_gaps(matrix: Array, keys: tuple[Any, ...]) -> None:
    labels = [str(key) for key in keys]

    def inputs(rows: slice) -> list[Input]:
        own = computed_part(matrix, rows, slice(None))
        return [Input("Y", rows_of(own, slice(0, own.shape[0])), labels)]

    screen(inputs, matrix.shape[0], place_of(outline(matrix)), 0, "raise")


def _vectors(fingerprint: Fingerprint) -> tuple[Array, Array, Array]:
    return fingerprint.centre, fingerprint.sums, fingerprint.squares


def _beside_rows(solution: Solution, design: Design) -> Solution:
    """Move a solution to where the rows are, since the work on a batch stays there."""

    def put(each: Array | None) -> Array | None:
        return (
            None
            if each is None
            else design.place.put(np.asarray(each) if np.isscalar(each) else each)
        )

    old = solution.factor
    factor = Factor(put(old.r), put(old.scale), put(old.centre), old.intercept)
    return solution._replace(
        factor=factor,
        inverse=put(solution.inverse),
        root=put(solution.root),
        effects=put(solution.effects),
        residual=put(solution.residual),
        coef=put(solution.coef),
        dependence=put(solution.dependence),
        withheld=put(solution.withheld),
    )


@fitter
def ols_by(
    X: Any,
    y: Any,
    *,
    by: Any,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
    cov: BatchCov = "classical",
    lags: int | None = None,
) -> FitBatch:
    """Fit the same linear model by least squares within each group of rows.

    Levels, and transforms such as `scale()` and splines, are learned from all groups together, so
    that every fit has the same columns.

    Parameters
    ----------
    {X, y}
    by : array_like, shape (n,), or str, or a list of these
        Each row's group, or the name of that column. With several, each combination that occurs
        is a group, whose key is a tuple.
    {weights, frequencies, offset, intercept, names, missing, device, progress}
    cov : {"classical", "HC0", "HC1", "HC2", "HC3", "HAC"}, default "classical"
        The covariance of each fit's coefficients, as `ols` gives it on that fit's rows.
    lags : int, optional
        For "HAC", the longest lag with a weight. The default is floor(4 (n / 100)^(2/9)) for a
        fit of n rows.

    Returns
    -------
    FitBatch
        A fit for each group, under its label.

    References
    ----------
    Golub and Van Loan (2013). Matrix Computations, 4th edition, chapter 5. Johns Hopkins.

    Examples
    --------
    >>> import gpureg as gr
    >>> fits = gr.ols_by("body_mass_g ~ flipper_length_mm", gr.datasets.PENGUINS, by="species")
    >>> fits.keys, fits.coef[:, 1].round(1)
    (['Adelie', 'Chinstrap', 'Gentoo'], array([32.8, 34.6, 54.6]))
    >>> fits["Gentoo"].nobs
    123
    """
    if by is None:
        raise DataError("by must be a column name, or a label for each row.")
    choice = choose_batch_covariance(cov, lags)
    ways = label_sets(by, X, y)
    groups = tuple(("by", way) for way in ways)
    options = RowOptions(
        weights,
        offset,
        intercept,
        names,
        missing,
        device,
        progress,
        groups,
        frequencies=frequencies,
    )
    opened = open_design(X, y, options)
    opened.expect_passes()
    with opened.active():
        design, (keys, (own, by_qr, n_kept, nobs, log_weights)) = opened.first(_factors_by_label)
        n_rows = n_kept if design.n_rows == design.n_kept else group_sizes(design, len(keys))
        positions = np.arange(len(keys), dtype=float)
        counts = Counts(n_rows, n_kept, nobs, log_weights, by_qr * 1.0, positions)

        def design_of(number: int) -> Design:
            return of_group(design, number, int(n_rows[number]))

        sample = EstimationSample.of(design, options, int(n_kept.sum()))
        fits = Factored(sample, counts, own, None, design_of)
        fits = fits.under(choice, of_groups(design, len(keys)), None)
    titles = tuple(way if isinstance(way, str) else None for way in ways)
    return FitBatch(sample, keys, fits, titles)._warned()


def _factors_by_label(design: Design) -> tuple[Design, tuple[tuple[Any, ...], FactorBatch]]:
    design, keys = keyed(design)
    design, factors = group_factors(design, len(keys))
    return design, (keys, factors)
