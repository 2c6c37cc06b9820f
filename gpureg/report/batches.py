"""The reports of many fits, and the plot of rolling ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.place import Array
from gpureg.report import numbers
from gpureg.report.plots import BLUE, GREY, finish, in_legend, new_figure
from gpureg.report.summary import Summary

MOST_PANELS = 12
MOST_GROUPS = 8
# A longer path is drawn through the extremes of so many stretches of it.
_STRETCHES = 1000


class Fit(NamedTuple):
    heading: str
    nobs: float
    coef: Array
    se: Array
    t: Array
    p: Array
    rse: float
    rsquared: float


def heading(key: Any, by: Sequence[str | None]) -> str:
    if len(by) < 2:
        return f"Group {key}" if by else str(key)
    pairs = zip(by, key, strict=True)
    return ", ".join(f"{name} = {label}" if name else str(label) for name, label in pairs)


def errors_line(name: str, lags: int | None) -> list[str]:
    """Name a covariance, unless it is the classical one."""
    if name == "HAC":
        return [
            "Newey-West (HAC) standard errors"
            + ("." if lags is None else f" with {lags:,} lag(s).")
        ]
    return [] if name == "classical" else [f"{name} robust standard errors."]


def range_of_rows(nobs: Array) -> str:
    least, most = (f"{count:,.0f}" for count in (nobs.min(), nobs.max()))
    return f"{most} rows" if least == most else f"{least} to {most} rows"


def quartiles(coef: Array) -> dict[str, list[str]]:
    known = [each[~np.isnan(each)] for each in coef.T]
    found = [np.quantile(each, [0.25, 0.5, 0.75]) if len(each) else [np.nan] * 3 for each in known]
    labels = "Lower quartile", "Median", "Upper quartile"
    return {label: [numbers.number(own[i]) for own in found] for i, label in enumerate(labels)}


def one_by_one(
    title: str, about: list[str], names: list[str], fits: list[Fit], notes: list[str]
) -> Summary:
    """Return a table with a row for each fit, followed by each fit's coefficients."""
    following = None
    for fit in reversed(fits):
        table = {
            "Estimate": [numbers.number(value, 5) for value in fit.coef],
            "Std. error": list(map(numbers.number, fit.se)),
            "t": list(map(numbers.fixed, fit.t)),
            "p": list(map(numbers.probability, fit.p)),
            "": list(map(numbers.stars, fit.p)),
        }
        following = Summary(fit.heading, (), names, table, following=following)
    overview = {
        "Rows": [f"{fit.nobs:.0f}" for fit in fits],
        "Residual std. error": [numbers.number(fit.rse) for fit in fits],
        "R-squared": [numbers.fixed(fit.rsquared, 4) for fit in fits],
    }
    return Summary(title, about, [fit.heading for fit in fits], overview, (), notes, following)


class Path(NamedTuple):
    """One group's windows in order: where each ends, and its coefficients with their limits."""

    label: str
    x: Array
    coef: Array
    lower: Array
    upper: Array


def rolling(title: str, along: str, names: Sequence[str], paths: list[Path], level: float) -> Any:
    """Draw each coefficient's path and band, in a panel of its own."""
    n_across = 1 if len(names) <= 4 else 2
    n_down = -(-len(names) // n_across)
    figure = new_figure(8 if n_across == 1 else 11, 1.0 + 1.9 * n_down)
    figure.get_layout_engine().set(h_pad=0.08)
    panels = figure.subplots(n_down, n_across, sharex=True, squeeze=False).ravel()
    for j, (axes, name) in enumerate(zip(panels, names, strict=False)):
        lines = []
        for number, path in enumerate(paths):
            colour = BLUE if len(paths) == 1 else f"C{number}"
            x, coef, lower, upper = _thinned(
                path.x, path.coef[:, j], path.lower[:, j], path.upper[:, j]
            )
            axes.fill_between(x, lower, upper, color=colour, alpha=0.2, lw=0)
            lines += axes.plot(x, coef, color=colour, lw=1)
        lowers, uppers = [path.lower[:, j] for path in paths], [path.upper[:, j] for path in paths]
        _limit(axes, np.concatenate(lowers), np.concatenate(uppers))
        is_lowest = j + n_across >= len(names)
        axes.tick_params(labelbottom=is_lowest)
        finish(axes, name, along if is_lowest else "", "")
    for axes in panels[len(names) :]:
        axes.remove()
    if paths[0].x.dtype.kind == "M":
        from gpureg.report.figure import label_dates

        label_dates(panels[0].xaxis)
    else:
        panels[0].xaxis.get_major_locator().set_params(nbins=6)
    if paths[0].label:
        labels = [in_legend(path.label) for path in paths]
        figure.legend(lines, labels, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"{title}, with {100 * level:g}% bands".replace("$", r"\$"))
    return figure


def _thinned(x: Array, coef: Array, lower: Array, upper: Array) -> tuple[Array, ...]:
    if len(x) <= 4 * _STRETCHES:
        return x, coef, lower, upper
    starts = np.linspace(0, len(x), _STRETCHES, endpoint=False).astype(int)
    ends = np.stack([starts, np.append(starts[1:], len(x)) - 1], axis=1).ravel()
    least, most = np.fmin.reduceat(coef, starts), np.fmax.reduceat(coef, starts)
    rises = coef[ends[1::2]] >= coef[starts]
    line = np.stack([np.where(rises, least, most), np.where(rises, most, least)], axis=1).ravel()
    band = np.fmin.reduceat(lower, starts), np.fmax.reduceat(upper, starts)
    return x[ends], line, band[0].repeat(2), band[1].repeat(2)


def _limit(axes: Any, lower: Array, upper: Array) -> None:
    """Keep the first few windows, whose bands are vast, from flattening all the others."""
    known = np.isfinite(lower) & np.isfinite(upper)
    low, high = axes.get_ylim()
    if known.any():
        least, most = np.quantile(lower[known], 0.02), np.quantile(upper[known], 0.98)
        if (reach := most - least) > 0:
            low, high = max(low, least - reach / 2), min(high, most + reach / 2)
    axes.axhline(0, color=GREY, lw=0.6, ls=":")
    axes.set_ylim(low, high)
