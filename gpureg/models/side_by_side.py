"""Several fits side by side, as a table of numbers and as a paper would print them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpureg.backend.place import to_host
from gpureg.errors import DataError
from gpureg.formula.terms import unknown_name
from gpureg.inference.restrictions import bare_name, spellings
from gpureg.models import dummies
from gpureg.models.result import EstimationSample
from gpureg.report import numbers
from gpureg.report.summary import Summary
from gpureg.report.tables import frame

if TYPE_CHECKING:
    import pandas as pd

_STATISTICS = {
    "nobs": "Rows", "rsquared": "R-squared", "rsquared_within": "Within R-squared",
    "rsquared_adj": "Adjusted R-squared", "rse": "Residual std. error", "deviance": "Deviance",
    "aic": "AIC", "bic": "BIC",
}  # fmt: skip
_STARS = {"*": 0.05, "**": 0.01, "***": 0.001}
_COVARIANCES = {"classical": "Classical", "cluster": "Clustered", "DK": "Driscoll-Kraay"}
# A factor of an interaction, in which brackets may hold colons of their own.
_PART = re.compile(r"(?:\[[^\]]*\]|\([^)]*\)|[^:])+")
_LEVEL = re.compile(r"(.+\)|[^[]+)\[(?:T\.)?(.*)\]")
_CLUSTERED_BY = re.compile(r"clusters by ([\w.]+)")

Names = str | Sequence[str] | None
Stars = bool | Sequence[float] | Mapping[str, float]


class _Column(NamedTuple):
    """One model. `estimates` has the coefficient, its error and its p-value for each name."""

    heading: Any
    sample: EstimationSample
    estimates: dict[str, tuple[float, float, float]]
    has_errors: bool
    absorbed: Mapping[str, int]
    covariance: str
    about_errors: str
    statistics: dict[str, float]


def compare(
    fits: Mapping[str, Any] | Sequence[Any],
    *,
    keep: Names = None,
    drop: Names = None,
    labels: Mapping[str, str] | None = None,
    stars: Stars = True,
    digits: int = 3,
) -> "pd.DataFrame":
    """Return a table of several fits side by side, which `export` can write.

    It prints, and exports to text, Markdown, LaTeX and HTML, as in a paper: errors in parentheses
    under the estimates, and then the absorbed effects, the covariance, the rows and the fit. There
    the dummies of a factor that has over 30, or that is left out, become one row that says "Yes".

    Parameters
    ----------
    fits : mapping of str to result, or sequence of results
        The fits, each of one model. Those in a sequence are headed (1), (2) and so on. A
        multinomial fit has a column for each class but the first.
    keep : str or list of str, optional
        The coefficients to show, in this order. Each is the name of a column or of a whole term, a
        pattern such as "year*", or else a regular expression to search the names for.
    drop : str or list of str, optional
        The coefficients to leave out, given as for `keep`.
    labels : mapping of str to str, optional
        What to call coefficients, the factors of interactions, responses, absorbed effects and
        statistics such as "Rows".
    stars : bool, or list of float, or mapping of str to float, default True
        The p-values below which an estimate gets one star, two and so on, or the p-value for each
        mark. True means 0.05, 0.01 and 0.001.
    digits : int, default 3
        The significant digits that are printed of each standard error. Its estimate gets as many
        decimals.

    Returns
    -------
    pandas.DataFrame
        The unrounded numbers, with a column for each fit. The rows are each coefficient and its
        standard error, the levels of each absorbed effect, a 1 for the covariance in use if any is
        not the classical one, and statistics such as R-squared and AIC. What a fit lacks is NaN.
        What pandas derives from the table prints as any DataFrame does.

    Examples
    --------
    >>> import gpureg as gr
    >>> small = gr.ols("body_mass_g ~ flipper_length_mm", gr.datasets.PENGUINS)
    >>> large = gr.ols("body_mass_g ~ flipper_length_mm + species", gr.datasets.PENGUINS)
    >>> gr.compare({"small": small, "large": large}).loc[["flipper_length_mm", "Rows"]].round(1)
                       small  large
    flipper_length_mm   49.7   40.7
    Rows               342.0  342.0
    """
    from gpureg.report.frames import SideBySide

    if isinstance(fits, list | tuple):
        fits = {f"({number})": fit for number, fit in enumerate(fits, 1)}
    if not isinstance(fits, Mapping) or not fits:
        raise DataError('compare takes fits by name, as in compare({"small": a, "large": b}).')
    if labels is not None and not isinstance(labels, Mapping):
        raise DataError('labels maps names to what they are called, as in {"educ": "Schooling"}.')
    if not isinstance(digits, Integral) or not 1 <= digits <= 15:
        raise DataError(f"digits must be a whole number from 1 to 15; got {digits!r}.")
    columns = [column for heading, fit in fits.items() for column in _columns(heading, fit)]
    every = list(dict.fromkeys(name for column in columns for name in column.estimates))
    kept = every if keep is None else _matching("keep", keep, every, columns)
    dropped = set() if drop is None else set(_matching("drop", drop, every, columns))
    names, called = [name for name in kept if name not in dropped], dict(labels or {})
    hidden = set() if keep is not None else _controls(columns)
    shown = [name for name in names if name not in hidden]
    paper = _paper(columns, shown, called, _marks(stars), digits)
    return SideBySide.of(_figures(columns, names, called), paper)


def _columns(heading: Any, fit: Any) -> Iterator[_Column]:
    if (
        np.ndim(getattr(fit, "names", 0)) != 1
        or not hasattr(fit, "predict")
        or hasattr(fit, "keys")
    ):
        raise DataError(
            f"compare takes fits of one model each, and {heading} is of type {type(fit).__name__}."
        )
    coef = to_host(fit.coef)
    se, p = (to_host(getattr(fit, m, np.full(coef.shape, np.nan))) for m in ("se", "pvalues"))
    headings = [heading]
    if coef.ndim == 2:
        headings = [f"{heading}: {label}" for label in list(fit.classes)[-coef.shape[1] :]]
    absorbed = dict(getattr(fit, "absorbed", {}))
    members = [m for m in _STATISTICS if hasattr(fit, m) and (absorbed or m != "rsquared_within")]
    statistics = {_STATISTICS[member]: float(getattr(fit, member)) for member in members}
    # A multinomial fit keeps the covariance with the coefficients of all its classes.
    covariance = getattr(getattr(fit, "_joint", fit), "_covariance", None)
    errors: tuple[str, str] = (
        ("", "") if covariance is None else (covariance.name, covariance.description)
    )
    values = np.stack([coef, se, p], axis=-1).reshape(len(coef), len(headings), 3)
    for i, own in enumerate(headings):
        estimates = dict(zip(fit.names, map(tuple, values[:, i].tolist()), strict=True))
        yield _Column(
            own, fit._sample, estimates, hasattr(fit, "se"), absorbed, *errors, statistics
        )


def _matching(option: str, given: Any, every: list[str], columns: list[_Column]) -> list[str]:
    known = [
        (column.sample.columns.names, spellings(column.sample.columns)[0]) for column in columns
    ]
    found = []
    for text in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(text, str):
            raise DataError(f"{option} takes names of coefficients; got {text!r}.")
        own = [names[j] for names, terms in known for j in terms.get(text, ())]
        own = own or [name for name in every if fnmatchcase(name, text)] or _searched(text, every)
        # An intercept that is absorbed in every model needs no dropping.
        if not own and (option, text) != ("drop", "Intercept"):
            raise DataError(f"For {option}: {unknown_name(text, every, 'the table')}")
        found += own
    return list(dict.fromkeys(found))


def _searched(text: str, every: list[str]) -> list[str]:
    try:
        return list(filter(re.compile(text).search, every))
    except re.error:
        return [name for name in every if text in name]


def _controls(columns: list[_Column]) -> set[str]:
    return {
        column.sample.columns.names[j]
        for column in columns
        for term in dummies.controls(column.sample)
        for j in term.columns
    }


def _marks(stars: Any) -> dict[str, float]:
    """Return the p-value for each mark, from the largest."""
    if stars is None or isinstance(stars, bool | np.bool_):
        return _STARS if stars else {}
    levels = list(stars.values()) if isinstance(stars, Mapping) else np.ravel(stars).tolist()
    if not all(isinstance(level, Real) and 0 < float(level) < 1 for level in levels):
        raise DataError(f"stars takes True, False or p-values, as in (0.1, 0.05); got {stars!r}.")
    if isinstance(stars, Mapping):
        return {str(mark): stars[mark] for mark in sorted(stars, key=stars.__getitem__)[::-1]}
    return {"*" * count: level for count, level in enumerate(sorted(set(levels))[::-1], 1)}


def _label(name: str, labels: Mapping[str, str]) -> str | None:
    """A factor also goes by the name of its column, and in either kind of quotes."""
    spelled = name, name.replace("'", '"'), bare_name(name)
    return next((str(labels[each]) for each in spelled if each in labels), None)


def _called(name: str, labels: Mapping[str, str]) -> str:
    """Return a name's label, or else label the factors of an interaction one by one."""
    if (label := _label(name, labels)) is not None:
        return label
    parts = _PART.findall(name)
    if len(parts) > 1:
        called = [_called(part, labels) for part in parts]
        return name if called == parts else " x ".join(called)
    if (level := _LEVEL.fullmatch(name)) and (label := _label(level[1], labels)) is not None:
        return f"{label}: {level[2]}"
    return name


def _statistics(columns: list[_Column]) -> list[str]:
    return [name for name in _STATISTICS.values() if any(name in c.statistics for c in columns)]


def _figures(columns: list[_Column], names: list[str], labels: Mapping[str, str]) -> "pd.DataFrame":
    rows, nan = [], math.nan
    suffixes = ["", " (se)"] if any(column.has_errors for column in columns) else [""]
    for name in names:
        found = [column.estimates.get(name, (nan, nan)) for column in columns]
        label = _called(name, labels)
        rows += [(label + suffix, [x[i] for x in found]) for i, suffix in enumerate(suffixes)]
    for name in dict.fromkeys(name for column in columns for name in column.absorbed):
        levels = [column.absorbed.get(name, nan) for column in columns]
        rows.append((f"{_called(name, labels)} (absorbed levels)", levels))
    if any(column.covariance not in ("", "classical") for column in columns):
        for about in dict.fromkeys(filter(None, (column.about_errors for column in columns))):
            flags = [1.0 if column.about_errors == about else nan for column in columns]
            rows.append((about[0].upper() + about[1:], flags))
    for name in _statistics(columns):
        rows.append((_called(name, labels), [c.statistics.get(name, nan) for c in columns]))
    cells = {c.heading: [float(values[i]) for _, values in rows] for i, c in enumerate(columns)}
    return frame(cells, [label for label, _ in rows])


def _paper(
    columns: list[_Column],
    names: list[str],
    labels: Mapping[str, str],
    marks: dict[str, float],
    digits: int,
) -> Summary:
    has_errors = any(column.has_errors for column in columns)
    responses = [_called(column.sample.columns.response, labels) for column in columns]
    rows = [(_called("Response", labels), responses)]
    for name in names:
        cells = [_cells(column, name, marks, digits) for column in columns]
        rows.append((_called(name, labels), [estimate for estimate, _ in cells]))
        rows += [("", [error for _, error in cells])] * has_errors
    rules = (1, len(rows))
    effects = [_effects(column, set(names)) for column in columns]
    # An effect is the same in whichever order its factors are written.
    called = {_cell_key(name): name for own in reversed(effects) for name in own}
    present = [set(map(_cell_key, _effects(column, set()))) for column in columns]
    for key in dict.fromkeys(_cell_key(name) for own in effects for name in own):
        name = called[key]
        label = _label(name, labels) or f"{_called(name, labels)} effects"
        rows.append((label, ["Yes" if key in own else "No" for own in present]))
    if has_errors:
        kinds = [_covariance(column, labels) for column in columns]
        rows.append((_called("Standard errors", labels), kinds))
    for name in _statistics(columns):
        cells_of = [_statistic(name, column.statistics.get(name, math.nan)) for column in columns]
        rows.append((_called(name, labels), cells_of))
    table = {str(c.heading): [own[i] for _, own in rows] for i, c in enumerate(columns)}
    if len(table) < len(columns):
        raise DataError("Two of the fits have the same heading.")
    notes = _notes(columns, marks) if has_errors else []
    return Summary("", (), [label for label, _ in rows], table, (), notes, rules=rules)


def _covariance(column: _Column, labels: Mapping[str, str]) -> str:
    kind = _COVARIANCES.get(column.covariance, column.covariance)
    ways = [_called(name, labels) for name in _CLUSTERED_BY.findall(column.about_errors)]
    return f"{kind} by {', '.join(ways)}" if ways else kind


def _cell_key(name: str) -> frozenset[str]:
    return frozenset(_PART.findall(name))


def _effects(column: _Column, shown: set[str]) -> list[str]:
    """Return the absorbed effects, and the factors of which no dummy is shown."""
    names = column.sample.columns.names
    hidden = [
        ":".join(bare_name(x) if x.endswith(")") else x for x in _PART.findall(term.name))
        for term in dummies.factor_terms(column.sample)
        if term.columns and shown.isdisjoint(names[j] for j in term.columns)
    ]
    return [*column.absorbed, *hidden]


def _cells(column: _Column, name: str, marks: dict[str, float], digits: int) -> tuple[str, str]:
    if name not in column.estimates:
        return "", ""
    coef, se, p = column.estimates[name]
    mark = next((mark for mark, level in reversed(marks.items()) if p < level), "")
    if not (math.isfinite(coef) and 0 < se < math.inf):
        return numbers.number(coef, digits + 1), f"({numbers.number(se)})" * column.has_errors
    decimals = max(digits - 1 - math.floor(math.log10(se)), 0)
    if decimals > digits + 5 or max(abs(coef), se) >= 1e9:
        return f"{coef:.{digits}e}{mark}", f"({se:.{digits - 1}e})"
    return f"{coef:z.{decimals}f}{mark}", f"({se:.{decimals}f})"


def _statistic(name: str, value: float) -> str:
    if math.isnan(value):
        return ""
    if name == "Rows":
        return f"{value:,.0f}"
    if name.endswith("R-squared"):
        return numbers.fixed(value, 3)
    return numbers.fixed(value, 1) if name in ("AIC", "BIC") else numbers.number(value)


def _notes(columns: list[_Column], marks: dict[str, float]) -> list[str]:
    users: dict[str, list[str]] = {}
    for column in columns:
        if column.about_errors:
            users.setdefault(column.about_errors, []).append(str(column.heading))
    kinds = [f"{about} for {', '.join(own)}" for about, own in users.items()]
    listed = "; ".join(kinds if len(users) > 1 else users) or "standard errors"
    note = f"In parentheses are {listed}."
    legend = ", ".join(f"{mark} p < {level:g}" for mark, level in marks.items())
    return [note, f"{legend}."] if legend else [note]
