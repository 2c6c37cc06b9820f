"""How much collinearity among the predictors inflates the variances."""

import math
from collections import Counter

import numpy as np

from gpureg.backend.decompose import qr_upper
from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.encoding.encoding import Columns, Encoding
from gpureg.errors import listed
from gpureg.inference.anova import dependent_columns
from gpureg.linalg.solve import Solution

_INFLATED = 10
_BY_CONSTRUCTION = 1e4
_MOST_DEPENDENCIES = 20


def inflation(solution: Solution, columns: Columns) -> Array:
    """Return the logarithm of each term's generalised variance inflation factor, on the host.

    That is the determinant of the term's own cross-products times that of its part of the inverse.
    """
    first, xp = int(columns.intercept), place_of(solution.root).xp
    r, inverse = solution.factor.r[first:, :-1], solution.inverse
    single = to_host(xp.log(xp.vecdot(r, r, axis=-2) * xp.vecdot(inverse, inverse)))
    entangled, logs = dependent_columns(solution), []
    for term in columns.terms:
        own = slice(term.columns.start, term.columns.stop)
        if entangled[own].any():
            logs.append(math.inf)
        elif len(term.columns) < 2:
            logs.append(single[own].sum())
        else:
            uppers = (qr_upper(r[:, own]), qr_upper(inverse[own, :].mT))
            logs.append(
                2 * sum(float(xp.sum(xp.log(xp.abs(xp.linalg.diagonal(u))))) for u in uppers)
            )
    return np.array(logs)


def aliasing_notes(solution: Solution, columns: Columns) -> list[str]:
    """Name the aliased columns and, where a dependency runs through dummies, all of its terms.

    The column that loses its estimate is only the last in the dependency. Beside a dummy for each
    person that is one of the dummies, although the cause is a regressor such as schooling.
    """
    if solution.dependence is None:
        return []
    aliased = np.flatnonzero(to_host(solution.aliased))
    involved = np.abs(to_host(solution.dependence)[:, aliased]) > 1e-8
    notes = [
        f"No estimate for {listed([columns.names[j] for j in aliased])}: aliased, that is constant "
        "or a linear combination of earlier columns."
    ]
    terms = [term for term in columns.terms if term.columns]
    if all(columns.names[term.columns[0]] == term.name for term in terms):
        return notes
    taking_part = np.array([involved[term.columns].any(axis=0) for term in terms])
    dependencies = dict.fromkeys(tuple(np.flatnonzero(flags)) for flags in taking_part.T)
    among = [[terms[i].name for i in each] for each in dependencies if len(each) > 1]
    if among:
        named = [f"{', '.join(names[:-1])} and {names[-1]}" for names in among[:_MOST_DEPENDENCIES]]
        more = "; and more" if len(among) > len(named) else ""
        notes[0] += (
            f" These terms depend on each other: {'; '.join(named)}{more}. The data cannot tell "
            "their effects apart, so their other coefficients depend on which column is left out."
        )
    return notes


def collinearity_notes(
    solution: Solution, columns: Columns, encoding: Encoding | None
) -> list[str]:
    """Name the terms whose standard errors collinearity makes more than about three times larger.

    Powers and interactions of one variable are collinear by construction, so they get more room.
    """
    variables = [{name} for name in columns.names[columns.intercept :]]
    if encoding is not None:
        variables = [
            {v for factor in term for v in factor.tree.variables} for term in encoding.formula.terms
        ]
    uses = Counter(name for each in variables for name in each)
    flagged = {}
    for term, own, log in zip(columns.terms, variables, inflation(solution, columns), strict=False):
        limit = _BY_CONSTRUCTION if any(uses[name] > 1 for name in own) else _INFLATED
        if term.columns and math.log(limit) < (per_column := log / len(term.columns)) < math.inf:
            flagged[term.name] = per_column
    if not flagged or not columns.intercept:
        return []
    return [
        f"Nearly collinear: {listed(list(flagged))}. Their separate effects are poorly determined, "
        f"with variances inflated up to {math.exp(max(flagged.values())):.3g} times. See vif()."
    ]
