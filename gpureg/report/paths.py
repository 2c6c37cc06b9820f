"""Figures of searches: a criterion by size, coefficient paths and cross-validation curves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.place import Array
from gpureg.report.plots import BLUE, GREY, RED, finish, in_legend, new_figure

_NAMED_PATHS = 8
_MOST_PATHS = 200
_RULES = (("min", "Least error", "--"), ("1se", "Within one standard error", ":"))


class Axis(NamedTuple):
    values: Array
    label: str
    logarithmic: bool


def criterion(
    title: str, along: str, name: str, x: Array, values: Array, se: Array | None, chosen: int
) -> Any:
    figure = new_figure(6.5, 4)
    axes = figure.subplots()
    _curve(axes, x, values, se, chosen)
    axes.xaxis.get_major_locator().set_params(integer=True)
    finish(axes, title, along, name[0].upper() + name[1:])
    return figure


def _curve(axes: Any, x: Array, values: Array, se: Array | None, chosen: int) -> None:
    if se is not None:
        axes.fill_between(
            x, values - se, values + se, color=BLUE, alpha=0.15, lw=0, label="One standard error"
        )
    axes.plot(x, values, "o-", color=BLUE, ms=3, lw=1)
    axes.plot(x[chosen], values[chosen], "o", color=RED, ms=8, label="Chosen")
    axes.legend(edgecolor="none", framealpha=0.9, fontsize=8)


def coefficient_path(
    along: Axis,
    names: Sequence[str],
    path: Array,
    curve: Any,
    chosen: int,
    *,
    spreads: Array | None = None,
    measure: str = "Mean squared error",
) -> Any:
    """Draw the paths, naming those that are largest at the chosen model, beside the curve.

    With `spreads`, the columns' standard deviations, the paths are standardised.
    """
    path = path if spreads is None else path * spreads
    figure = new_figure(10 if curve else 6.5, 4.2)
    panels = figure.subplots(1, 2 if curve else 1, squeeze=False)[0]
    order = np.lexsort((-np.abs(path).max(axis=0), -np.abs(path[chosen])))
    order = order[path[:, order].any(axis=0)][:_MOST_PATHS]
    marker = "o" if len(path) == 1 else ""
    if len(order) > _NAMED_PATHS:
        panels[0].plot(
            along.values,
            path[:, order[_NAMED_PATHS:]],
            color=GREY,
            lw=0.6,
            alpha=0.5,
            marker=marker,
        )
    named = order[:_NAMED_PATHS]
    if len(named):
        lines = panels[0].plot(along.values, path[:, named], marker=marker)
        figure.legend(
            lines,
            [in_legend(names[j]) for j in named],
            loc="outside lower center",
            ncols=4,
            frameon=False,
            fontsize=8,
        )
    units = "Estimate" if spreads is None else "Estimate per standard deviation"
    finish(panels[0], "Coefficients", along.label, units)
    if curve:
        for rule, label, style in _RULES:
            at = along.values[curve.choice(rule)]
            for axes in panels:
                axes.axvline(at, color=RED, lw=0.9, ls=style, label=f"{label}, {at:.4g}")
        _curve(panels[1], along.values, curve.mean, curve.se, chosen)
        finish(panels[1], "Cross-validation", along.label, measure)
    else:
        panels[0].axvline(along.values[chosen], color=RED, lw=0.8, ls=":")
    for axes in panels:
        if not along.logarithmic:
            axes.xaxis.get_major_locator().set_params(integer=True)
        elif along.values.all():
            axes.set_xscale("log")
        elif along.values.any():
            axes.set_xscale("symlog", linthresh=along.values[along.values > 0].min())
    return figure
