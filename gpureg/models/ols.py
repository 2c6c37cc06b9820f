"""The fitter of least squares."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from gpureg.backend.place import HOST
from gpureg.data.design.inputs import absorbs, open_design
from gpureg.data.design.options import RowOptions
from gpureg.errors import check_choice, warn
from gpureg.inference.coefficients import choose_covariance
from gpureg.linalg.climb import SOLVERS, least_squares
from gpureg.linalg.moments import first_pass
from gpureg.linalg.single import from_single, has_true_single
from gpureg.models.linear import LinearFit
from gpureg.models.parameters import Cov, Missing, fitter
from gpureg.models.result import EstimationSample

_PRECISIONS = {
    "single": "Cross-products were formed in single precision, so errors have about 5 digits.",
    "double": "This ran in double precision: single would have lost digits, or gained no time.",
}


@fitter
def ols(
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    absorb: Any = None,
    intercept: bool = True,
    names: Sequence[str] | None = None,
    missing: Missing | None = None,
    device: str | None = None,
    progress: bool | None = None,
    solver: Literal["auto", "cholesky", "qr"] = "auto",
    precision: Literal["double", "single"] = "double",
    cov: Cov = "classical",
    cluster: Any = None,
    lags: int | None = None,
    time: Any = None,
) -> LinearFit:
    """Fit a linear model by least squares, with standard errors, tests and diagnostics.

    The model is `y = offset + X b + e`, where row i of e has the variance `sigma^2 / weights[i]`.
    Pass `(X, y)` or `(formula, data)`. A column that depends on earlier ones is aliased: it gets
    NaN, with a warning.

    Parameters
    ----------
    {X, y, weights, frequencies, offset, absorb, intercept, names, missing, device, progress}
    solver : {"auto", "cholesky", "qr"}, default "auto"
        "auto" starts from the normal equations, and goes on to QR and to refinement as far as
        accuracy needs. "cholesky" raises where it would lose accuracy.
    precision : {"double", "single"}, default "double"
        "single" is for cards on which float64 is slow, such as the T4 and L4. It forms the centred
        cross-products in float32, and refines the coefficients and the RSS in float64. It moves to
        full precision on the CPU, and whenever standard errors would have under 5 digits, which is
        from a condition number of about 6. The summary and `LinearFit.precision` say which ran.
    {cov, cluster, lags, time}

    Returns
    -------
    LinearFit
        The fit, which prints as its summary. With absorbed effects it is an `AbsorbedFit`.

    References
    ----------
    Golub and Van Loan (2013). Matrix Computations, 4th edition, chapter 5. Johns Hopkins.

    Examples
    --------
    >>> import gpureg as gr
    >>> fit = gr.ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
    >>> fit.coef.round(3), fit.se.round(3)
    (array([1., 2.]), array([0.118, 0.063]))
    >>> gr.ols("body_mass_g ~ species", gr.datasets.PENGUINS, cov="HC3").names
    ['Intercept', 'species[T.Chinstrap]', 'species[T.Gentoo]']
    >>> gr.ols("body_mass_g ~ bill_depth_mm | species + year", gr.datasets.PENGUINS).absorbed
    {'species': 3, 'year': 3}
    """
    check_choice("solver", solver, SOLVERS)
    check_choice("precision", precision, ("double", "single"))
    choice = choose_covariance(cov, cluster, lags, time)
    options = RowOptions(
        weights, offset, intercept, names, missing, device, progress, choice.groups,
        frequencies=frequencies,
    )  # fmt: skip
    if absorbs(X, absorb):
        from gpureg.absorb.opening import open_model
        from gpureg.models.absorbed_linear import absorbed_ols

        model = open_model(X, y, options, absorb)
        if model.effects:
            return absorbed_ols(model, solver, choice)
        opened, options = model.opened, model.options
    else:
        opened = open_design(X, y, options)
    if choice.name != "classical" or solver == "qr":
        opened.expect_passes()
    with opened.active():
        estimate, place = None, opened.provisional.place
        if (
            precision == "single"
            and solver != "qr"
            and place is not HOST
            and has_true_single(place)
        ):
            design, moments = opened.first(partial(first_pass, single=True))
            estimate = from_single(design, moments)
        if estimate is None:
            design, moments = opened.first(first_pass)
            estimate = least_squares(design, moments, solver)
        fit = LinearFit._of(
            EstimationSample.of(design, options, moments.n_kept),
            estimate,
            moments.nobs,
            moments.log_weights,
        )
        if precision == "single":
            fit = replace(fit, _remarks=(_PRECISIONS[fit.precision],))
        for message in fit._warnings():
            warn(message)
        return fit if choice.name == "classical" else fit._under(choice, reopen=False)
