"""Figures of estimates with their intervals: coefficients, event studies and effects."""

import datetime
import textwrap
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.place import Array
from gpureg.errors import DataError
from gpureg.report.plots import BLUE, GREY, ORANGE, RED, dots, finish, in_legend, new_figure, plain

_MOST_COEFFICIENTS = 40
_MOST_TICKS = 30
COLOURS = (
    BLUE,
    ORANGE,
    "#3a9a5b",
    RED,
    "#8560b0",
    "#8c564b",
    "#d069b0",
    "#17a2b0",
    "#a0a020",
    GREY,
)


class Coefficients(NamedTuple):
    """`limits` has shape (k, 2). With a `ratio`, which says of what, their exponentials show."""

    labels: Sequence[Any]
    coef: Array
    limits: Array
    level: float
    ratio: str | None

    def drawn(self) -> tuple[Array, Array, float]:
        """Return the estimates, their limits, and the value that means no effect."""
        if not self.ratio:
            return self.coef, self.limits, 0.0
        coef, limits = (np.exp(np.clip(each, -230, 230)) for each in (self.coef, self.limits))
        return coef, limits, 1.0


def _axes(ax: Any, width: float, height: float) -> Any:
    if ax is not None and not hasattr(ax, "fill_between"):
        raise DataError(f"ax must be one Matplotlib Axes; got {type(ax).__name__}.")
    return new_figure(width, height).subplots() if ax is None else ax


def _figure_of(axes: Any) -> Any:
    # That of axes in a subfigure is one step further.
    return axes.figure.figure


def _as_ratios(axis: Any) -> None:
    from gpureg.report.figure import label_ratios

    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    label_ratios(axis)


def coefficients(shown: Coefficients, left_out: Sequence[str], ax: Any) -> Any:
    kept = np.flatnonzero(np.isfinite(shown.coef))
    if not len(kept):
        raise DataError("There is no coefficient to plot.")
    title = f"Estimates with {100 * shown.level:g}% intervals"
    if len(kept) > _MOST_COEFFICIENTS:
        title += f": the {_MOST_COEFFICIENTS} clearest of {len(kept):,}"
        doubt = np.ptp(shown.limits[kept], axis=1) / np.maximum(np.abs(shown.coef[kept]), 1e-300)
        kept = np.sort(kept[np.argsort(doubt)[:_MOST_COEFFICIENTS]])
    axes, heights = _axes(ax, 7, 1.5 + 0.28 * len(kept)), np.arange(len(kept))
    coef, limits, null = shown.drawn()
    axes.axvline(null, color=GREY, lw=0.8, ls=":")
    axes.hlines(heights, *limits[kept].T, color=BLUE, lw=2)
    axes.plot(coef[kept], heights, "o", color=BLUE)
    axes.set_yticks(heights, [plain(shown.labels[j]) for j in kept.tolist()])
    axes.set_ylim(len(kept) - 0.4, -0.6)
    if shown.ratio:
        _as_ratios(axes.xaxis)
    finish(axes, title, shown.ratio or "Estimate", "")
    _subtitle(axes, f"Not shown: {', '.join(left_out)}" if left_out else "")
    return _figure_of(axes)


def event_study(shown: Coefficients, reference: int, term: str, along: str, ax: Any) -> Any:
    """Draw an estimate for each period. That at the position `reference` is 0 by definition."""
    axes, (coef, limits, null) = _axes(ax, 7, 4.2), shown.drawn()
    are_numbers = all(isinstance(label, Real) for label in shown.labels)
    x = np.array(shown.labels, dtype=float) if are_numbers else np.arange(len(coef))
    axes.axhline(null, color=GREY, lw=0.8, ls=":")
    axes.axvline(x[reference], color=GREY, lw=0.8, ls="--")
    axes.vlines(x, *limits.T, color=BLUE, lw=2 if len(x) < 50 else 1)
    axes.plot(x, coef, "o", color=BLUE, ms=6 if len(x) < 50 else 3)
    axes.plot(x[reference], null, "o", color=BLUE, mfc="white")
    if not are_numbers:
        _level_ticks(axes, shown.labels)
    elif len(x) <= 15:
        axes.set_xticks(x, [f"{label:.10g}" for label in shown.labels])
    elif (x == np.rint(x)).all():
        axes.xaxis.get_major_locator().set_params(integer=True)
    if shown.ratio:
        _as_ratios(axes.yaxis)
    finish(axes, term, along, shown.ratio or "Estimate")
    relative = f"Relative to {along} = {shown.labels[reference]}"
    _subtitle(axes, f"{relative}, with {100 * shown.level:g}% intervals")
    return _figure_of(axes)


class Curve(NamedTuple):
    """Means along an axis, with bands as (lower, upper) by name, and some rows as (x, y)."""

    label: str
    fit: Array
    bands: dict[str, tuple[Array, Array]]
    points: tuple[Array, Array] | None


class Effect(NamedTuple):
    """`grid` holds the levels of a factor, numbers or dates. `held` says where the others are."""

    name: str
    response: str
    grid: Sequence[Any]
    is_factor: bool
    curves: list[Curve]
    held: str


def effect(shown: Effect, ax: Any) -> Any:
    axes, n_curves = _axes(ax, 7, 4.8), len(shown.curves)
    is_dated = not shown.is_factor and isinstance(shown.grid[0], datetime.datetime)
    grid = np.array(shown.grid, dtype="datetime64[us]" if is_dated else object)
    for i, curve in enumerate(shown.curves):
        colour, shift = COLOURS[i], 0.6 * (i - (n_curves - 1) / 2) / n_curves
        x = np.arange(len(grid)) + shift if shown.is_factor else grid
        x = x if is_dated else x.astype(float)
        if curve.points is not None:
            at, y = curve.points
            if shown.is_factor:
                at = at + shift + np.random.default_rng(0).uniform(-0.15, 0.15, len(y)) / n_curves
            at = np.rint(at * 86_400e6).astype("datetime64[us]") if is_dated else at
            dots(axes, at, y, GREY if n_curves == 1 else colour)
            if n_curves == 1:
                axes.lines[-1].set_label("Rows, adjusted for the other predictors")
        _bands(axes, x, curve, colour, n_curves, is_factor=shown.is_factor)
        label = in_legend(curve.label) if curve.label else None
        marks = {"marker": "o", "ls": "", "ms": 7} if shown.is_factor else {}
        axes.plot(x, curve.fit, color=colour, label=label, **marks)
    if shown.is_factor:
        _level_ticks(axes, shown.grid)
    elif is_dated:
        from gpureg.report.figure import label_dates

        label_dates(axes.xaxis)
    style = {"frameon": False, "fontsize": 8}
    if ax is None:
        axes.figure.legend(loc="outside lower center", ncols=4, handleheight=2, **style)
    else:
        axes.legend(**style)
    finish(axes, f"Effect of {shown.name}", shown.name, shown.response)
    _subtitle(axes, shown.held)
    return _figure_of(axes)


def _bands(axes: Any, x: Array, curve: Curve, colour: str, count: int, *, is_factor: bool) -> None:
    shades = (0.45, 0.15) if count == 1 or is_factor else (0.2,)
    widths = (7.0, 18.0) if len(curve.bands) > 1 else (3.0,)
    for (name, band), alpha, width in zip(curve.bands.items(), shades, widths, strict=False):
        style = {"color": colour, "label": name if count == 1 else None}
        if is_factor:
            width = min(width, 12 * width / (len(x) * count))
            axes.vlines(x, *band, alpha=1.6 * alpha, lw=width, **style)
        else:
            axes.fill_between(x, *band, alpha=alpha, lw=0, **style)


def _level_ticks(axes: Any, levels: Sequence[Any]) -> None:
    step = -(-len(levels) // _MOST_TICKS)
    labels = [plain(level) for level in levels[::step]]
    crowded = len(labels) * max(map(len, labels)) > 60
    axes.set_xticks(range(0, len(levels), step), labels, rotation=90 * crowded)
    axes.set_xlim(-0.6, len(levels) - 0.4)


def _subtitle(axes: Any, text: str) -> None:
    """Put small lines between the title and the axes."""
    inches = axes.get_position().width * axes.figure.bbox.width / axes.figure.dpi
    if lines := textwrap.wrap(text, max(int(16 * inches), 20), max_lines=3, placeholder=" ..."):
        axes.annotate(
            "\n".join(lines).replace("$", r"\$"), (0.5, 1), (0, 4), xycoords="axes fraction",
            textcoords="offset points", ha="center", va="bottom", size=8, color="#444444",
        )  # fmt: skip
        axes.set_title(axes.get_title(), pad=8 + 10 * len(lines))
