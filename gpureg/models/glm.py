"""The fitters of generalised linear models."""

from collections.abc import Sequence
from typing import Any

from gpureg.data.design.design import Opened
from gpureg.data.design.inputs import absorbs, open_design
from gpureg.data.design.options import RowOptions
from gpureg.errors import check_choice
from gpureg.inference.coefficients import CovarianceChoice, choose_covariance
from gpureg.likelihood.families.base import Family
from gpureg.likelihood.families.names import FamilyName, LinkName, family_of
from gpureg.likelihood.fitting import fit_likelihood
from gpureg.models.generalised import GeneralisedFit
from gpureg.models.parameters import Cov, Missing, fitter

_CLASSICAL = choose_covariance("classical", None, None)


@fitter
def glm(
    X: Any,
    y: Any,
    *,
    family: FamilyName = "binomial",
    link: LinkName | None = None,
    power: float | None = None,
    theta: float | None = None,
    event: Any = None,
    firth: bool = False,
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
) -> GeneralisedFit:
    """Fit a generalised linear model by maximum likelihood, with standard errors and tests.

    The model is `link(E y) = offset + X b`, with no penalty. Pass `(X, y)` or `(formula, data)`.
    If some rows can be predicted perfectly, a warning names the columns with no finite estimate.

    Parameters
    ----------
    {X, y}
    family : str, default "binomial"
        "binomial" takes two labels, proportions, or `cbind(events, others)` in a formula. Numbers
        strictly between 0 and 1 are always proportions. "poisson" and "negative_binomial" take
        counts. "quasibinomial", "quasipoisson", "gaussian", "gamma", "inverse_gaussian" and
        "tweedie" estimate a dispersion, and their tests use t and F.
    link : str, optional
        "logit", "probit", "cloglog", "log", "identity", "inverse", "inverse_squared" or "sqrt". The
        default is R's: "logit" for trials, "log" for counts and "tweedie", "identity" for
        "gaussian", "inverse" for "gamma", and "inverse_squared" for "inverse_gaussian".
    power : float, optional
        "tweedie" needs it: the variance is proportional to the mean to this power, of 1 or more.
        Between 1 and 2, the response may be exactly 0.
    theta : float, optional
        The shape of "negative_binomial". By default it is estimated by maximum likelihood.
    event : label, optional
        Which of two labels has its probability modelled. By default it is the second in the
        declared order of the levels or, if they have none, in sorted order.
    firth : bool, default False
        Whether to apply Firth's correction, which gives finite estimates even under separation.
    weights : array_like, shape (n,), or str, optional
        What multiplies each row's log-likelihood, or the name of that column. For proportions
        these are the numbers of trials. A row of weight 0 is left out.
    {frequencies, offset, absorb, intercept, names, missing, device, progress}
    {cov, cluster, lags, time}

    Returns
    -------
    GeneralisedFit
        The fit, which prints as its summary.

    References
    ----------
    McCullagh and Nelder (1989). Generalized Linear Models, 2nd edition. Chapman and Hall.

    Firth (1993). Bias reduction of maximum likelihood estimates. Biometrika 80.

    Venables and Ripley (2002). Modern Applied Statistics with S, 4th edition. Springer.

    Examples
    --------
    >>> import gpureg as gr
    >>> fit = gr.glm([0, 0, 1, 1], [1, 3, 5, 7], family="poisson")
    >>> fit.coef.round(3), fit.se.round(3)
    (array([0.693, 1.099]), array([0.5  , 0.577]))
    >>> gr.glm([0, 1], [0.2, 0.5], weights=[10, 20]).coef.round(3)
    array([-1.386,  1.386])
    >>> fit = gr.glm([0, 0, 1, 1], [1, 3, 5, 7], family="gamma", link="log")
    >>> fit.coef.round(3), round(fit.dispersion, 3)
    (array([0.693, 1.099]), 0.278)
    """
    chosen = family_of(family, link, power, theta)
    check_choice("firth", firth, (True, False))
    choice = choose_covariance(cov, cluster, lags, time)
    options = RowOptions(
        weights,
        offset,
        intercept,
        names,
        missing,
        device,
        progress,
        groups=choice.groups,
        frequencies=frequencies,
        labelled=chosen.has_trials,
    )
    if not absorbs(X, absorb):
        return fit_opened(open_design(X, y, options), chosen, event, options, bool(firth), choice)
    from gpureg.absorb.opening import open_model
    from gpureg.models.absorbed_glm import absorbed_glm

    model = open_model(X, y, options, absorb)
    if model.effects:
        return absorbed_glm(model, chosen, event, choice, firth=firth)
    return fit_opened(model.opened, chosen, event, model.options, bool(firth), choice)


def fit_opened(
    opened: Opened, family: Family, event: Any, options: RowOptions, firth: bool = False,
    choice: CovarianceChoice = _CLASSICAL,
) -> GeneralisedFit:  # fmt: skip
    with opened.active():
        has_offset = opened.provisional.stated.has_offset
        fitted = fit_likelihood(opened, family, event, firth=firth, has_offset=has_offset)
        return GeneralisedFit._of(fitted, options, firth=firth)._finished(fitted, choice)


@fitter
def logit(
    X: Any,
    y: Any,
    *,
    event: Any = None,
    firth: bool = False,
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
) -> GeneralisedFit:
    """Fit a logistic regression by maximum likelihood, as `glm` does with the binomial family.

    The model is `log(p / (1 - p)) = offset + X b`, with no penalty. The response has two labels,
    or is proportions. Numbers strictly between 0 and 1 are always proportions.

    Parameters
    ----------
    {X, y}
    event : label, optional
        Which of two labels has its probability modelled. By default it is the second in the
        declared order of the levels or, if they have none, in sorted order.
    firth : bool, default False
        Whether to apply Firth's correction, which gives finite estimates even under separation.
    weights : array_like, shape (n,), or str, optional
        What multiplies each row's log-likelihood, or the name of that column. For proportions
        these are the numbers of trials. A row of weight 0 is left out.
    {frequencies, offset, absorb, intercept, names, missing, device, progress}
    {cov, cluster, lags, time}

    Returns
    -------
    GeneralisedFit
        The fit, which prints as its summary.

    References
    ----------
    McCullagh and Nelder (1989). Generalized Linear Models, 2nd edition. Chapman and Hall.

    Firth (1993). Bias reduction of maximum likelihood estimates. Biometrika 80.

    Examples
    --------
    >>> import gpureg as gr
    >>> fit = gr.logit([0, 0, 0, 1, 1, 1], ["no", "no", "yes", "no", "yes", "yes"])
    >>> fit.event, fit.coef.round(3)
    ('yes', array([-0.693,  1.386]))
    >>> gr.logit("sex ~ body_mass_g", gr.datasets.PENGUINS, event="female").event
    'female'
    """
    return glm(
        X,
        y,
        event=event,
        firth=firth,
        weights=weights,
        frequencies=frequencies,
        offset=offset,
        absorb=absorb,
        intercept=intercept,
        names=names,
        missing=missing,
        device=device,
        progress=progress,
        cov=cov,
        cluster=cluster,
        lags=lags,
        time=time,
    )
