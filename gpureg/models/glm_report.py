"""What the summary and the warnings of a generalised model say about its family."""

import math

from gpureg.errors import listed
from gpureg.inference.hypotheses import Test
from gpureg.likelihood.families.base import Family, Response
from gpureg.likelihood.families.negative_binomial import POISSON_THETA, NegativeBinomial
from gpureg.likelihood.families.power import Tweedie
from gpureg.report import numbers

_WITH_DISPERSION = {
    "binomial": '"quasibinomial"',
    "poisson": '"quasipoisson" or "negative_binomial"',
}


def title(response: Response, name: str, offset: object) -> str:
    family = response.family
    parts = [f"{family.title} regression of {name}"]
    if response.event is not None:
        parts.append(f"modelling the probability of {response.event}")
    if family.title == family.label and not (family.has_counts and family.is_canonical):
        parts.append(f"with the {family.link.name} link" + " and an offset" * bool(offset))
    elif offset:
        parts.append("with an offset")
    return ", ".join(parts)


def with_df(value: float, df: int) -> str:
    return f"{numbers.fixed(value)} on {df:,} degrees of freedom"


def against_null(test: Test, df: int, df_tests: float) -> tuple[str, str]:
    p = numbers.p_equals(test.pvalue)
    if math.isinf(df_tests):
        return "Likelihood ratio", f"{with_df(test.statistic, df)}, {p}"
    return (
        "F",
        f"{numbers.fixed(test.statistic)} on {df:,} and {df_tests:,} degrees of freedom, {p}",
    )


def spread(family: Family, dispersion: float) -> list[tuple[str, str]]:
    """Return the facts that decide the variance."""
    facts = [("Variance power", f"{family.power:g}")] if isinstance(family, Tweedie) else []
    if family.estimates_dispersion:
        facts.append(("Dispersion", numbers.number(dispersion)))
    if isinstance(family, NegativeBinomial):
        text = "infinite" if family.theta == POISSON_THETA else numbers.number(family.theta)
        if not math.isnan(family.theta_se):
            text += f", standard error {numbers.number(family.theta_se)}"
        facts.append(("Theta", text if family.estimates_theta else f"{text}, as given"))
    return facts


def overdispersion(family: Family, deviance: float, df: int) -> list[str]:
    if family.name not in _WITH_DISPERSION or deviance <= 1.5 * df + 5 * df**0.5 + 1:
        return []
    return [
        "The deviance is far above its degrees of freedom, so these errors are probably too "
        f'small. Use cov="HC3", or the family {_WITH_DISPERSION[family.name]}.'
    ]


def limits_reached(family: Family, separated: list[str], *, at_edge: bool) -> list[str]:
    """Return a warning for each way in which the maximum is not an ordinary one."""
    notes = []
    if separated:
        has_firth = family.is_canonical and not family.estimates_dispersion
        notes.append(
            "Separation: some rows are predicted perfectly, so there is no finite estimate for "
            f"{listed(separated)}. The values shown are only where the search stopped, and have "
            "no standard errors or Wald tests."
            + " Pass firth=True for finite estimates."
            * has_firth
        )
    if at_edge:
        notes.append(
            f"The maximum is at the edge of what the {family.link.name} link allows: some fitted "
            "means are at the end of their range. The standard errors treat those as known, and "
            'are too small. Use conf_int(method="profile"), or another link.'
        )
    if isinstance(family, NegativeBinomial) and family.theta == POISSON_THETA:
        notes.append(
            "The counts vary no more than Poisson counts do, so theta is infinite and this is the "
            "Poisson fit."
        )
    return notes
