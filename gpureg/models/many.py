"""Thousands of regressions in one call: many responses, or one fit for each group."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpureg.backend.place import Array, place_of, roundoff, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.fingerprint import Fingerprint
from gpureg.data.design.grouping import group_sizes, grouped, of_group
from gpureg.data.design.inputs import open_design, table_input
from gpureg.data.design.options import RowOptions
from gpureg.data.design.responses import open_responses, with_response
from gpureg.data.tables.screening import Input, rows_of, screen
from gpureg.errors import DataError, listed, warn
from gpureg.linalg.batches import FactorBatch, group_factors
from gpureg.linalg.climb import factorise
from gpureg.linalg.factor import Factor
from gpureg.linalg.moments import check_enough_rows, first_pass
from gpureg.linalg.responses import Responses, own_factors, project
from gpureg.linalg.solve import Solution
from gpureg.models.batch import Counts, FitBatch, Shared
from gpureg.models.parameters import Missing, documented
from gpureg.models.result import EstimationSample


@documented
def ols_many(
    X: Any,
    Y: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> FitBatch:
    """Fit many responses to one design by least squares, which is factored only once.

    With `missing="drop"`, each response keeps all the rows in which it is present. Dask input is
    not taken.

    Parameters
    ----------
    X : array_like or table, shape (n, p), or str
        The predictors, without a column for the intercept, or a formula with the responses on its
        left, such as "y1 + y2 ~ x".
    Y : array_like or table, shape (n, r)
        A column for each response. After a formula it is the data, as for `ols`.
    {weights, offset, intercept, names, missing, device, progress}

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
    options = RowOptions(weights, offset, intercept, names, missing, device, progress)
    opened, matrix, keys = open_responses(X, Y, options)
    with opened.active():
        design, moments = opened.first(first_pass)
        if design.n_rows != matrix.shape[0]:
            raise DataError(
                f"Y has {matrix.shape[0]:,} rows, but the predictors have {design.n_rows:,}."
            )
        if not moments.gram[-1, -1]:
            # A response of zeros would pass for a dependency, and cost another pass.
            moments.gram[-1, -1] = 1.0
        solution, solver, _ = factorise(design, moments, "auto")
        check_enough_rows(moments.nobs, solution.rank)
        columns = replace(
            design.columns, roundoff=(*design.columns.roundoff[:-1], roundoff(matrix))
        )
        design, solution = (
            design._replace(columns=columns),
            _beside_rows(solution, design)._replace(roundoff=columns.roundoff),
        )
        responses = Responses(design, matrix)
        projections, marks = project(responses, solution, solver == "cholesky")
        shared = Counts(
            design.n_rows, moments.n_kept, moments.nobs, moments.log_weights, by_qr=0, position=-1
        )
        counts, own = Counts(*np.tile(np.array(shared, dtype=float)[:, None], len(keys))), None
        # Squares that are not finite come from a missing value, and those at the floor may have
        # underflowed. Both get a factor of their own.
        scale = to_host(projections.scale)
        if len(irregular := np.flatnonzero(~np.isfinite(scale) | (scale < 1e-130))):
            if (missing or ("drop" if isinstance(X, str) else "raise")) == "raise":
                labels = [str(key) for key in keys]
                screen(
                    lambda rows: [Input("Y", rows_of(matrix, rows), labels)],
                    matrix.shape[0],
                    place_of(matrix),
                    0,
                    "raise",
                )
            apart, own_prints = own_factors(
                responses, irregular, solution.factor.centre, projections.centre
            )
            own = apart.factor
            counts.n_kept[irregular], counts.nobs[irregular] = apart.n_kept, apart.nobs
            counts.log_weights[irregular], counts.by_qr[irregular] = apart.log_weights, apart.by_qr
            counts.position[irregular] = np.arange(len(irregular))

    def fingerprint_of(number: int) -> Fingerprint:
        if (position := int(counts.position[number])) >= 0:
            return Fingerprint(*(each[position, :] for each in _vectors(own_prints)))
        assert design.fingerprint is not None
        last = projections.centre[number], marks[number], projections.scale[number] ** 2
        pairs = zip(_vectors(design.fingerprint.on_host()), map(float, last), strict=True)
        centre, sums, squares = (np.append(shared[:-1], value) for shared, value in pairs)
        return Fingerprint(centre, sums, squares)

    def design_of(number: int) -> Design:
        has_gaps = counts.n_kept[number] < moments.n_kept
        member = with_response(design, matrix[:, number], has_gaps=has_gaps)
        return member._replace(fingerprint=fingerprint_of(number))

    sample = EstimationSample.of(design, options, moments.n_kept)
    return _warned(
        FitBatch(sample, keys, counts, own, Shared(solution, solver, projections), design_of)
    )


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


@documented
def ols_by(
    X: Any,
    y: Any,
    *,
    by: Any,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> FitBatch:
    """Fit the same linear model by least squares within each group of rows.

    Levels, and transforms such as `scale()` and splines, are learned from all groups together, so
    that every fit has the same columns.

    Parameters
    ----------
    {X, y}
    by : array_like, shape (n,), or str
        Each row's group, or the name of that column.
    {weights, offset, intercept, names, missing, device, progress}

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
    if isinstance(X, str) and isinstance(by, list | tuple) and 0 < len(by) < 10:
        columns = table_input(y).names
        if all(isinstance(name, str) and name in columns for name in by):
            if len(by) > 1:
                raise DataError(f"by takes one column. Join {listed(by)} into one label first.")
            (by,) = by
    options = RowOptions(
        weights, offset, intercept, names, missing, device, progress, (("by", by),)
    )
    opened = open_design(X, y, options)
    with opened.active():
        design, (keys, (factor, by_qr, n_kept, nobs, log_weights)) = opened.first(_factors_by_label)
        n_rows = n_kept if design.n_rows == design.n_kept else group_sizes(design, len(keys))
    counts = Counts(
        n_rows, n_kept, nobs, log_weights, by_qr * 1.0, np.arange(len(keys), dtype=float)
    )

    def design_of(number: int) -> Design:
        return of_group(design, number, int(n_rows[number]))

    return _warned(
        FitBatch(
            EstimationSample.of(design, options, int(n_kept.sum())),
            keys,
            counts,
            factor,
            None,
            design_of,
        )
    )


def _factors_by_label(design: Design) -> tuple[Design, tuple[tuple[Any, ...], FactorBatch]]:
    design, (keys,) = grouped(design, used_only=False)
    if not keys:
        raise DataError("There are no rows to fit: by is missing in every row.")
    design, factors = group_factors(design, len(keys))
    return design, (keys, factors)


def _warned(batch: FitBatch) -> FitBatch:
    if messages := batch._warnings():
        warn(" ".join(messages))
    return batch
