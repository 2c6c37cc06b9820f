"""The response distributions, by the names that `glm` takes and that saved fits hold."""

import math
from dataclasses import replace
from numbers import Real
from typing import Literal

from gpureg.errors import DataError, check_choice
from gpureg.likelihood.families.base import Family
from gpureg.likelihood.families.binomial import Binomial, QuasiBinomial
from gpureg.likelihood.families.negative_binomial import NegativeBinomial
from gpureg.likelihood.families.poisson import Poisson, QuasiPoisson
from gpureg.likelihood.families.power import Gamma, Gaussian, InverseGaussian, Tweedie
from gpureg.likelihood.links import LINKS

FamilyName = Literal[
    "binomial", "poisson", "quasibinomial", "quasipoisson", "negative_binomial",
    "gaussian", "gamma", "inverse_gaussian", "tweedie",
]  # fmt: skip
LinkName = Literal[
    "logit", "probit", "cloglog", "log", "identity", "inverse", "inverse_squared", "sqrt"
]

FAMILIES: dict[str, Family] = {
    kind.name: kind(LINKS[kind.links[0]])
    for kind in (
        Binomial, Poisson, QuasiBinomial, QuasiPoisson, NegativeBinomial,
        Gaussian, Gamma, InverseGaussian, Tweedie,
    )
}  # fmt: skip


def family_of(
    name: str, link: str | None = None, power: float | None = None, theta: float | None = None
) -> Family:
    """Return the family that a fitter's options describe, or raise."""
    check_choice("family", name, tuple(FAMILIES))
    family = FAMILIES[name]
    if link is not None:
        check_choice(f"The link of the {name} family", link, family.links)
        family = replace(family, link=LINKS[link])
    if isinstance(family, Tweedie):
        if not _is_finite(power) or power < 1:  # type: ignore[operator]
            raise DataError(
                "The tweedie family needs power=, a number of 1 or more: the variance is "
                f"proportional to the mean raised to it. It is {power!r}."
            )
        family = replace(family, power=float(power))  # type: ignore[arg-type]
    elif power is not None:
        raise DataError("power belongs to the tweedie family.")
    if theta is None:
        return family
    if not isinstance(family, NegativeBinomial):
        raise DataError("theta belongs to the negative_binomial family.")
    if not _is_finite(theta) or theta <= 0:
        raise DataError(f"theta must be a positive number, or None to estimate it, not {theta!r}.")
    return replace(family, theta=float(theta), estimates_theta=False)


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
