"""Ridge, the lasso and the elastic net."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpureg.data.design.inputs import open_design
from gpureg.data.design.options import RowOptions
from gpureg.data.design.splits import choose_folds, is_one_out
from gpureg.errors import DataError, check_choice
from gpureg.likelihood.families.base import Family
from gpureg.likelihood.families.names import FamilyName, LinkName, family_of
from gpureg.models.parameters import Missing, fitter
from gpureg.models.penalised_fit import PenalisedFit
from gpureg.models.penalising import Request, find_path
from gpureg.models.penalties import checked_penalties, descending
from gpureg.models.result import EstimationSample
from gpureg.search.crossvalidation import RULES, Rule


@fitter
def elastic_net(
    X: Any,
    y: Any,
    *,
    penalty: Any = None,
    l1_ratio: float = 0.5,
    family: FamilyName = "gaussian",
    link: LinkName | None = None,
    power: float | None = None,
    theta: float | None = None,
    event: Any = None,
    standardize: bool = True,
    penalty_factor: Any = None,
    positive: bool = False,
    cv: Any = 10,
    rule: Rule = "min",
    seed: int = 0,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> PenalisedFit:
    """Fit the elastic net, whose penalty mixes those of the lasso and ridge.

    Minimise ``RSS / (2n) + penalty sum f_j (l1_ratio |s_j b_j| + (1 - l1_ratio) (s_j b_j)^2 / 2)``.

    n is the sum of the weights, s_j is column j's standard deviation with divisor n (or 1 without
    `standardize`), and f_j is its `penalty_factor`. The intercept has no penalty. With a `family`,
    the deviance takes the place of RSS, as in glmnet.

    Parameters
    ----------
    {X, y, penalty}
    l1_ratio : float, default 0.5
        The lasso's share of the penalty, from 0 for ridge to 1 for the lasso.
    {penalised_family}
    {standardize, penalty_factor, positive, penalised_cv, rule, seed}
    {weights, frequencies, offset, intercept, names, missing, device, progress}

    Returns
    -------
    PenalisedFit
        It has the coefficients for every penalty, and predicts with the chosen one.

    References
    ----------
    Zou and Hastie (2005), Regularization and variable selection via the elastic net, Journal of
    the Royal Statistical Society B 67(2). This is their naive form, which is not rescaled.

    Examples
    --------
    >>> X = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 0], [6, 1]]
    >>> y = [1.2, 1.9, 3.1, 4.2, 4.8, 6.1]
    >>> elastic_net(X, y, penalty=0.1).coef.round(2)
    array([0.37, 0.9 , 0.03])
    """
    options = RowOptions(
        weights, offset, intercept, names, missing, device, progress, frequencies=frequencies
    )
    return _penalised(
        X, y, options, l1_ratio, penalty, family_of(family, link, power, theta), event, standardize,
        penalty_factor, positive, cv, rule, seed,
    )  # fmt: skip


@fitter
def lasso(
    X: Any,
    y: Any,
    *,
    penalty: Any = None,
    family: FamilyName = "gaussian",
    link: LinkName | None = None,
    power: float | None = None,
    theta: float | None = None,
    event: Any = None,
    standardize: bool = True,
    penalty_factor: Any = None,
    positive: bool = False,
    cv: Any = 10,
    rule: Rule = "min",
    seed: int = 0,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> PenalisedFit:
    """Fit the lasso, which shrinks coefficients and sets some to exactly 0.

    Minimise ``RSS / (2n) + penalty sum f_j |s_j b_j|``.

    n is the sum of the weights, s_j is column j's standard deviation with divisor n (or 1 without
    `standardize`), and f_j is its `penalty_factor`. The intercept has no penalty. With a `family`,
    the deviance takes the place of RSS, as in glmnet.

    Parameters
    ----------
    {X, y, penalty}
    {penalised_family}
    {standardize, penalty_factor, positive, penalised_cv, rule, seed}
    {weights, frequencies, offset, intercept, names, missing, device, progress}

    Returns
    -------
    PenalisedFit
        It has the coefficients for every penalty, and predicts with the chosen one.

    References
    ----------
    Tibshirani (1996), Regression shrinkage and selection via the lasso, Journal of the Royal
    Statistical Society B 58(1).

    Friedman, Hastie and Tibshirani (2010), Regularization paths for generalized linear models via
    coordinate descent, Journal of Statistical Software 33(1).

    Examples
    --------
    >>> X = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 0], [6, 1]]
    >>> y = [1.2, 1.9, 3.1, 4.2, 4.8, 6.1]
    >>> lasso(X, y, penalty=0.1).coef.round(2)
    array([0.32, 0.92, 0.  ])
    >>> fit = lasso(X, ["no", "no", "yes", "no", "yes", "yes"], family="binomial", penalty=0.2)
    >>> fit.event, fit.coef.round(2)
    ('yes', array([-1.2 ,  0.35, -0.06]))
    """
    options = RowOptions(
        weights, offset, intercept, names, missing, device, progress, frequencies=frequencies
    )
    return _penalised(
        X, y, options, 1.0, penalty, family_of(family, link, power, theta), event, standardize,
        penalty_factor, positive, cv, rule, seed,
    )  # fmt: skip


@fitter
def ridge(
    X: Any,
    y: Any,
    *,
    penalty: Any = None,
    family: FamilyName = "gaussian",
    link: LinkName | None = None,
    power: float | None = None,
    theta: float | None = None,
    event: Any = None,
    standardize: bool = True,
    penalty_factor: Any = None,
    positive: bool = False,
    cv: Any = 10,
    rule: Rule = "min",
    seed: int = 0,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> PenalisedFit:
    """Fit ridge regression, which shrinks all coefficients towards 0.

    Minimise ``RSS / (2n) + penalty sum f_j (s_j b_j)^2 / 2``.

    n is the sum of the weights, s_j is column j's standard deviation with divisor n (or 1 without
    `standardize`), and f_j is its `penalty_factor`. The intercept has no penalty. With a `family`,
    the deviance takes the place of RSS, as in glmnet.

    Parameters
    ----------
    {X, y, penalty}
    {penalised_family}
    {standardize, penalty_factor, positive, ridge_cv, rule, seed}
    {weights, frequencies, offset, intercept, names, missing, device, progress}

    Returns
    -------
    PenalisedFit
        It has the coefficients for every penalty, and predicts with the chosen one.

    Notes
    -----
    With `standardize` or `weights`, `cv="loo"` refits without each row up to 1,000 rows and 12,000
    cells. Larger problems take the closed form e / (1 - h), which keeps the s_j of all rows. The
    two differ where one row holds much of a column's variance. A number of folds always rescales.
    The closed form does not count a row that columns without a penalty fit exactly, and warns.
    With a `family`, `positive` or wide sparse X it always refits, and takes up to 1,000 rows.

    References
    ----------
    Hoerl and Kennard (1970), Ridge regression: biased estimation for nonorthogonal problems,
    Technometrics 12(1).

    Examples
    --------
    >>> X = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 0], [6, 1]]
    >>> y = [1.2, 1.9, 3.1, 4.2, 4.8, 6.1]
    >>> ridge(X, y, penalty=0.1).coef.round(2)
    array([0.4 , 0.88, 0.14])
    """
    options = RowOptions(
        weights, offset, intercept, names, missing, device, progress, frequencies=frequencies
    )
    return _penalised(
        X, y, options, 0.0, penalty, family_of(family, link, power, theta), event, standardize,
        penalty_factor, positive, cv, rule, seed,
    )  # fmt: skip


def _penalised(
    X: Any, y: Any, options: RowOptions, l1_ratio: float, penalty: Any, family: Family, event: Any,
    standardize: bool, penalty_factor: Any, positive: bool, cv: Any, rule: Rule, seed: int,
) -> PenalisedFit:  # fmt: skip
    check_choice("rule", rule, RULES)
    check_choice("standardize", standardize, (True, False))
    check_choice("positive", positive, (True, False))
    if not isinstance(l1_ratio, int | float | np.floating) or not 0 <= l1_ratio <= 1:
        raise DataError(f"l1_ratio must be a number from 0 to 1; got {l1_ratio!r}.")
    if event is not None and not family.has_trials:
        raise DataError("event belongs to the binomial family.")
    if getattr(family, "estimates_theta", False):
        raise DataError(
            "A penalised negative binomial model needs theta=. The theta of a glm fit will do."
        )
    given = None if penalty is None else checked_penalties(penalty)
    validated = cv is not None and (given is None or given.ndim > 0)
    one_out = validated and not l1_ratio and is_one_out(cv)
    folds = choose_folds(cv, seed) if validated and not one_out else None
    request = Request(
        family, event, None if given is None else descending(given), float(l1_ratio),
        bool(standardize), penalty_factor, bool(positive), folds, one_out,
    )  # fmt: skip
    options = options._replace(groups=folds.groups if folds else (), labelled=family.has_trials)
    opened = open_design(X, y, options)
    with opened.active():
        design, nobs, spreads, penalties, coef, curve, event, sums = find_path(opened, request)
    sample = EstimationSample.of(design, options, design.n_kept)._replace(design=None)
    chosen = curve.choice(rule) if curve else len(penalties) - 1
    return PenalisedFit(
        sample, nobs, coef, chosen, curve, rule, penalties, request.l1_ratio, family, event,
        request.positive, _spreads=spreads, _residual_sums=sums,
    )  # fmt: skip
