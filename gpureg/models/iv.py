"""The fitter of two-stage least squares."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from gpureg.absorb.linear import Projection, projected
from gpureg.absorb.opening import Model, open_instrumented, open_model
from gpureg.backend.place import place_of, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.options import RowOptions
from gpureg.data.design.reshaping import column_numbers
from gpureg.data.design.selecting import of_terms
from gpureg.errors import DataError, FormulaError, listed, warn
from gpureg.inference.coefficients import choose_covariance
from gpureg.inference.two_stage import Stages, second_stage
from gpureg.linalg.climb import Estimate, least_squares
from gpureg.linalg.moments import Moments, first_pass
from gpureg.models.absorbed_linear import AbsorbedFit
from gpureg.models.instrumented import AbsorbedInstrumentedFit, InstrumentedFit, Instruments
from gpureg.models.linear import LinearFit
from gpureg.models.parameters import Cov, Missing, fitter
from gpureg.models.result import EstimationSample

Fit = TypeVar("Fit", bound=LinearFit)


@fitter
def iv(
    X: Any,
    y: Any,
    *,
    endogenous: Any = None,
    instruments: Any = None,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    absorb: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
    cov: Cov = "classical",
    cluster: Any = None,
    lags: int | None = None,
    time: Any = None,
) -> InstrumentedFit:
    """Fit a linear model with endogenous regressors by two-stage least squares.

    A formula is "y ~ x | endogenous ~ instruments", or "y ~ x | effects | endogenous ~ instruments"
    with absorbed effects. The exogenous regressors are instruments too. Weak instruments give a
    warning, and a model that is not identified raises.

    Parameters
    ----------
    {X, y}
    endogenous : array_like or table, shape (n, q), or str, or a list of str, optional
        With `(X, y)`, the regressors that may be correlated with the error, or their names in X.
        The coefficients are the intercept, those of X, and then these. `names` covers X and these.
    instruments : array_like or table, shape (n, r), or str, or a list of str, optional
        With `(X, y)`, the instruments that are not regressors, or their names in X.
    {weights, frequencies, offset, absorb, intercept, names, missing, device, progress}
    {cov, cluster, lags, time}

    Returns
    -------
    InstrumentedFit
        The fit, which prints as its summary.

    References
    ----------
    Wooldridge (2010). Econometric Analysis of Cross Section and Panel Data, 2nd edition,
    chapters 5 and 6. MIT Press.

    Examples
    --------
    >>> import gpureg as gr
    >>> fit = gr.iv("body_mass_g ~ sex | flipper_length_mm ~ species", gr.datasets.PENGUINS)
    >>> fit.names
    ['Intercept', 'sex[T.male]', 'flipper_length_mm']
    >>> list(fit.iv_tests().index)
    ['first_stage[flipper_length_mm]', 'wu_hausman', 'sargan']
    """
    choice = choose_covariance(cov, cluster, lags, time)
    options = RowOptions(
        weights,
        offset,
        intercept,
        names,
        missing,
        device,
        progress,
        choice.groups,
        frequencies=frequencies,
    )
    if not isinstance(X, str):
        model = open_instrumented(X, y, options, absorb, endogenous, instruments)
    elif endogenous is None and instruments is None:
        model = open_model(X, y, options, absorb, iv=True)
    else:
        raise DataError('endogenous= and instruments= are for (X, y). A formula has "| e ~ z".')
    if not model.counts[1]:
        raise DataError("The model has no endogenous regressor. Use ols.")
    model.opened.expect_passes()
    with model.opened.active():
        fit = _two_stages(model)._under(choice, reopen=False)
        for message in fit._warnings():
            warn(message)
    return fit


def _two_stages(model: Model) -> InstrumentedFit:
    projection = None
    if model.effects:
        projection, (_, whole, moments) = projected(model)
    else:
        whole, moments = model.opened.first(first_pass)
    n_exogenous, n_endogenous, _ = model.counts
    regressors = range(n_exogenous + n_endogenous)
    outside = [*range(n_exogenous), *range(len(regressors), sum(model.counts))]
    _check_coding(whole, outside)
    size = len(column_numbers(whole.columns, range(n_exogenous)))
    endogenous = column_numbers(whole.columns, regressors)[size:]
    names = [whole.columns.names[j] for j in endogenous]
    widths = [len(term.columns) for term in whole.columns.terms[n_exogenous : len(regressors)]]
    if not (widths and all(widths)):
        raise DataError(
            "An endogenous term adds no column to the exogenous regressors. Its interactions are "
            "endogenous too, so write them beside it."
        )
    first = {
        name: _first_stage(model, whole, moments, projection, outside, j)
        for name, j in zip(names, endogenous, strict=True)
    }
    some = first[names[0]]
    n_excluded = int((~to_host(some._solution.aliased))[size:].sum())
    if n_excluded < len(names):
        idle = [name for name in some.names[size:] if name in some.aliased]
        raise DataError(
            f"The model is not identified: it has {len(names)} endogenous column(s), "
            f"{listed(names)}, and only {n_excluded} instrument(s) beside the exogenous regressors."
            + f" These add nothing to the regressors and the effects: {listed(idle)}."
            * bool(idle)
        )
    stages = Stages.of(
        whole,
        regressors,
        outside,
        size,
        [fit._predictor for fit in first.values()],
        [not fit.rse for fit in first.values()],
    )
    design, own, estimate = second_stage(stages, moments)
    aliased = to_host(estimate.solution.aliased)[size:]
    if lost := [name for name, flag in zip(names, aliased, strict=True) if flag]:
        raise DataError(
            f"The model is not identified: the instruments predict nothing of {listed(lost)} "
            "beyond the other regressors and any effects."
        )
    gram, intercept = to_host(moments.gram), whole.columns.intercept
    total = float(np.sqrt(max(gram[-1, -1] - intercept * gram[0, -1] ** 2 / gram[0, 0], 0.0)))
    known = Instruments(first, size, n_excluded, stages)
    if projection is None:
        return replace(
            _fit_of(InstrumentedFit, model, design, own, estimate), _instruments=known, _total=total
        )
    fit = _fit_of(AbsorbedInstrumentedFit, model, design, own, estimate)
    kept = [*range(size + len(names)), len(whole.columns.names)]
    fit = fit._absorbing(model, _narrowed(projection, regressors, kept), total)
    return replace(fit, _instruments=known, _total=total)


def _check_coding(whole: Design, outside: list[int]) -> None:
    """Refuse instruments that would lose a dummy to the endogenous terms before them."""
    if whole.encoding and whole.encoding.levels:
        alone = of_terms(whole, outside).encoding
        if alone and alone.term_widths != [len(whole.columns.terms[t].columns) for t in outside]:
            raise FormulaError(
                "The endogenous terms and the instruments have a constant or a factor in common. "
                "Put it among the exogenous terms: keep the intercept, or add the factor."
            )


def _fit_of(
    kind: type[Fit], model: Model, design: Design, moments: Moments, estimate: Estimate
) -> Fit:
    sample = EstimationSample.of(design, model.options, moments.n_kept)
    return kind._of(sample, estimate, moments.nobs, moments.log_weights)


def _narrowed(projection: Projection, terms: Sequence[int], kept: list[int]) -> Projection:
    """Return the projection of some terms. `kept` are their columns, and last the response."""
    raw = projection.raw
    response = kept[-1] if kept[-1] < len(raw.columns.names) else None
    return projection._replace(
        raw=of_terms(raw, terms, response),
        spread=projection.spread.of_columns(kept),
        within=projection.within.of_columns(kept),
    )


def _first_stage(
    model: Model, whole: Design, moments: Moments, projection: Projection | None,
    terms: list[int], j: int,
) -> LinearFit:  # fmt: skip
    """Regress one column of the whole design on the exogenous terms and the instruments."""
    kept = [*column_numbers(whole.columns, terms), j]
    model = model._replace(options=model.options._replace(offset=None, formula=None))
    stated = whole.stated._replace(formula=None, written_offset="", has_offset=False)
    if projection is None:
        assert whole.fingerprint is not None
        known, own = whole.fingerprint.of_columns(kept), _of_columns(moments, kept)
        design = of_terms(whole, terms, j)._replace(stated=stated, fingerprint=known)
        return _fit_of(LinearFit, model, design, own, least_squares(design, own))
    projection = _narrowed(projection, terms, kept)
    roundoff = (*(whole.columns.roundoff[at] for at in kept[:-1]), whole.columns.roundoff[-1])
    design = projection.within.design(projection.raw, roundoff)
    # This design's response is rounded otherwise than the whole one's column, so it is read anew.
    design, own = first_pass(design._replace(stated=stated))
    fit = _fit_of(AbsorbedFit, model, design, own, least_squares(design, own))
    return fit._absorbing(model._replace(regressors=tuple(terms)), projection)


def _of_columns(moments: Moments, kept: list[int]) -> Moments:
    place = place_of(moments.gram)
    take, chosen = place.xp.take, place.put(np.array(kept))
    gram = take(take(moments.gram, chosen, axis=0), chosen, axis=1)
    return moments._replace(gram=gram, centre=take(moments.centre, chosen))
