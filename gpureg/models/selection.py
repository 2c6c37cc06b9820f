"""Choosing terms: the best subset, or forward, backward and mixed steps."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from gpureg.backend.decompose import qr_upper
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.inputs import open_design
from gpureg.data.design.options import RowOptions
from gpureg.data.design.reshaping import with_terms
from gpureg.data.design.splits import FoldChoice, choose_folds
from gpureg.errors import DataError, check_choice, warn
from gpureg.likelihood.families.base import Family
from gpureg.likelihood.families.names import FamilyName, LinkName, family_of
from gpureg.linalg.climb import Estimate, least_squares
from gpureg.linalg.factor import subset
from gpureg.linalg.moments import first_pass
from gpureg.linalg.solve import solve
from gpureg.models.glm import fit_opened
from gpureg.models.linear import LinearFit
from gpureg.models.parameters import Missing, fitter
from gpureg.models.result import EstimationSample
from gpureg.models.selected import AFTER_SEARCH, LABELS, METHODS, Fit, Selection
from gpureg.models.selection_by_likelihood import Likelihood
from gpureg.models.selection_path import Compared, EverySize, searched
from gpureg.search.condensed import SufficientStatistics, sufficient_statistics
from gpureg.search.crossvalidation import Curve
from gpureg.search.subsets import best, refitted
from gpureg.search.subsets.candidates import Candidates, Constraints, Criterion, Model
from gpureg.search.subsets.terms import Method, Search, Space, Squares, constraints_of, max_df


@fitter
def select(
    X: Any,
    y: Any,
    *,
    family: FamilyName = "gaussian",
    link: LinkName | None = None,
    power: float | None = None,
    theta: float | None = None,
    event: Any = None,
    method: Method = "best",
    criterion: Criterion = "bic",
    max_terms: int | None = None,
    keep: Sequence[str] = (),
    start: Literal["null", "full"] = "null",
    cv: Any = 10,
    seed: int = 0,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> Selection:
    """Choose the terms of a linear or generalised linear model that minimise a criterion.

    ``BIC = -2 log L + k log n`` and ``AIC = -2 log L + 2 k``, where k counts the coefficients and
    any variance, dispersion or theta. ``Cp = RSS / s^2 - n + 2 p``, where p counts the coefficients
    and s^2 is from the model of all terms. Whole terms move, an interaction needs the terms that
    it contains, and all models use the same rows.

    Parameters
    ----------
    {X, y}
    family : str, default "gaussian"
        Any family of `glm`. The default, with its identity link, is least squares. Otherwise each
        model is fitted by maximum likelihood, with its own passes over the rows.
    link : str, optional
        The link, as in `glm`.
    power : float, optional
        For "tweedie", the power of the mean that the variance is proportional to.
    theta : float, optional
        The shape of "negative_binomial". By default it is estimated for each model.
    event : label, optional
        For "binomial", which of two labels has its probability modelled, as in `glm`.
    method : {"best", "forward", "backward", "mixed"}, default "best"
        "best" finds the best of all subsets, among at most 256 terms (64 by likelihood), and the
        best of each size when `path` is asked for. "forward" adds and "backward" removes one term
        at a time, all the way. "mixed" does either, until no step improves the criterion.
    criterion : {"bic", "aic", "cp", "rsquared_adj", "cv"}, default "bic"
        What chooses among the models. Adjusted R-squared is maximised. "cv" repeats the search
        by BIC in each fold, and takes the size with the least mean squared error or deviance.
        "cp" and "rsquared_adj" are for least squares. A family with no likelihood takes only "cv".
    max_terms : int, optional
        The most terms in the chosen model, those of `keep` included.
    keep : sequence of str, optional
        The names of terms that are in every model.
    start : {"null", "full"}, default "null"
        Whether "mixed" begins with the terms of `keep` alone, or with all.
    {cv, seed}
    {weights, frequencies, offset, intercept, names, missing, device, progress}

    Returns
    -------
    Selection
        It has the models that were compared, and the fit of the chosen one.

    References
    ----------
    James, Witten, Hastie and Tibshirani (2021), An Introduction to Statistical Learning,
    2nd edition, section 6.1.

    Furnival and Wilson (1974), Regressions by leaps and bounds, Technometrics 16(4).

    Examples
    --------
    >>> X = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 0], [6, 1]]
    >>> y = [1.2, 1.9, 3.1, 4.2, 4.8, 6.1]
    >>> select(X, y).terms
    ('x1',)
    >>> select(X, [0, 1, 2, 5, 9, 20], family="poisson").terms
    ('x1',)
    """
    check_choice("method", method, tuple(METHODS))
    check_choice("criterion", criterion, tuple(LABELS))
    check_choice("start", start, ("null", "full"))
    chosen = family_of(family, link, power, theta)
    by_squares = chosen == family_of("gaussian") and event is None
    if not by_squares:
        _check_criterion(criterion, chosen)
    folds = choose_folds(cv, seed) if criterion == "cv" else None
    groups = folds.groups if folds else ()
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
        labelled=chosen.has_trials,
    )
    opened = open_design(X, y, options)
    if method == "best":
        most = best.MOST_TERMS if by_squares else refitted.MOST_TERMS
        best.check_terms(len(opened.provisional.columns.terms), most)
    constrain = partial(constraints_of, keep=keep, max_terms=max_terms)
    constraints = constrain(opened.provisional)
    _warn_of_ties(opened.provisional, constraints)
    if method == "best" and folds:
        best.check_every_size(constraints)
    search = Search(method, "bic" if folds else criterion, start == "full")
    with opened.active():
        if by_squares:
            source = _by_squares(opened, options, constrain, search, folds)
        else:
            likelihood = Likelihood.of(opened, chosen, event)
            source = _by_likelihood(likelihood, options, constrain, search, folds)
        return _selection(source, search, criterion)


def _warn_of_ties(design: Design, constraints: Constraints) -> None:
    """Say where the coding, and not the hierarchy of terms, keeps a model out of the search."""
    terms = design.columns.terms
    for number, needed in constraints.needs.items():
        for other in (terms[each] for each in sorted(needed - constraints.kept)):
            if not other.is_within(terms[number]):
                warn(
                    f"{terms[number].name} is tried only beside {other.name}, on which its coding "
                    "relies, so a better model may be missed. Add the intercept or the margin "
                    f"that they share, or pass keep={other.name!r}."
                )
                return


def _check_criterion(criterion: Criterion, family: Family) -> None:
    if criterion in ("cp", "rsquared_adj"):
        raise DataError(
            f'criterion="{criterion}" is for least squares. Use "bic", "aic" or "cv" instead.'
        )
    if criterion != "cv" and math.isnan(family.loglik(0.0, 1.0, 1.0)):
        raise DataError(
            f"The {family.name} family has no likelihood, and so no {LABELS[criterion]}. "
            'Use criterion="cv".'
        )


class _Models(NamedTuple):
    """The models of a design: how to search them, to test a path of them and to fit one.

    If `at_once`, the best subsets of every size are found with the choice. Otherwise that is done
    later, within `active`.
    """

    design: Design
    space: Space
    cross_validated: Callable[[Sequence[Model]], Curve]
    fit: Callable[[Sequence[int]], Fit]
    at_once: bool = False
    active: Callable[[], AbstractContextManager[object]] = nullcontext


def _selection(source: _Models, search: Search, criterion: Criterion) -> Selection:
    space, design, fit_terms = source.space, source.design, source.fit
    names = tuple(term.name for term in design.columns.terms)
    whole = search.method != "best" or criterion == "cv" or source.at_once

    def searches() -> tuple[list[Model], Curve | None]:
        models = searched(search, space, design.progress, every_size=whole)
        return models, source.cross_validated(models) if criterion == "cv" else None

    models, curve = search.on_one_path(space, searches)
    chosen = _choice(space, models, search.criterion, curve)
    models, chosen = (models, chosen) if whole else ([models[chosen]], 0)
    compared = Compared.of(space, models, names)
    if search.method == "mixed":
        compared.columns["index"] = np.arange(len(models))
    if curve:
        compared.columns.update(cv=curve.mean, cv_se=curve.se)
    elif models[chosen].df > max_df(space) / 2 and space.full is None:
        warn(
            f"With more columns than rows, {LABELS[criterion]} tends to choose far too "
            'many. Use criterion="cv".'
        )

    def fit_of(terms: tuple[str, ...]) -> Fit:
        return replace(fit_terms([*map(names.index, terms)]), _remarks=(AFTER_SEARCH,))

    fit, size, rest = fit_of(compared.terms[chosen]), compared.sizes[chosen], None
    if not whole:
        rest = EverySize(space, names, models[chosen], design.progress.wanted, source.active)
    return Selection(
        fit._sample, fit, search.method, criterion, size, compared, whole, rest, fit_of
    )


def _choice(space: Space, models: list[Model], criterion: Criterion, curve: Curve | None) -> int:
    constraints = space.constraints
    allowed = [
        number
        for number, model in enumerate(models)
        if len(model.terms) <= constraints.max_terms and (model.df or constraints.intercept)
    ]
    if not allowed:
        raise DataError("No term improves on the empty model, and there is no intercept to fit.")
    if len(allowed) == 1:
        return allowed[0]
    _, df, losses = zip(*models, strict=True)
    scores = curve.mean if curve else space.scores(criterion, np.array(df), np.array(losses))
    return allowed[np.argmin(scores[allowed])]


def _by_squares(
    opened: Opened, options: RowOptions, constrain: Callable[[Design], Constraints], search: Search,
    folds: FoldChoice | None,
) -> _Models:  # fmt: skip
    stats = sufficient_statistics(opened, folds)
    constraints, data = constrain(stats.design), stats.whole
    # The condensed rows of wide data are a copy of it, which the result must not keep.
    lean = stats._replace(whole=data._replace(rows=None), folds=[])
    if search.method == "best" and stats.estimate is None:
        data = data._replace(rows=qr_upper(data.rows))

    def cross_validated(models: Sequence[Model]) -> Curve:
        return search.cross_validated(stats, constraints, np.array([each.df for each in models]))

    space = Squares(Candidates(data, constraints, stats.log_weights))
    return _Models(stats.design, space, cross_validated, partial(_fit_terms, lean, options))


def _by_likelihood(
    likelihood: Likelihood, options: RowOptions, constrain: Callable[[Design], Constraints],
    search: Search, folds: FoldChoice | None,
) -> _Models:  # fmt: skip
    design, family, event = likelihood.stats.design, likelihood.response.family, likelihood.event
    space = likelihood.space(constrain(design))

    def cross_validated(models: Sequence[Model]) -> Curve:
        assert folds is not None
        return likelihood.cross_validated(search, space, folds, models)

    def fit(terms: Sequence[int]) -> Fit:
        return fit_opened(Opened(with_terms(design, terms)), family, event, options)

    @contextmanager
    def active() -> Iterator[None]:
        with design.active():
            design.check_unchanged()
            yield

    # A saved result has no rows to search, so a short path is found while they are at hand.
    at_once = not best.skips_beaten_sizes(space.constraints)
    return _Models(design, space, cross_validated, fit, at_once, active)


def _fit_terms(stats: SufficientStatistics, options: RowOptions, terms: Sequence[int]) -> LinearFit:
    design, whole = with_terms(stats.design, terms), stats.estimate
    if whole and whole.solver == "cholesky" and design.columns.intercept:
        columns = [0, *(j for term in terms for j in stats.design.columns.terms[term].columns)]
        roundoff = tuple(whole.solution.roundoff[j] for j in [*columns, -1])
        estimate = Estimate(solve(subset(whole.solution.factor, columns), roundoff), whole.solver)
    else:
        design, moments = first_pass(design)
        estimate = least_squares(design, moments)
    sample = EstimationSample.of(design, options, stats.n_kept)
    return LinearFit._of(sample, estimate, stats.whole.nobs, stats.log_weights)
