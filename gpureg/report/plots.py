"""Figures. Each function takes small arrays on the host and returns a Matplotlib figure."""

from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.place import Array
from gpureg.backend.tails import normal_quantiles
from gpureg.formula.text import excerpt
from gpureg.inference.points import EXTREME_ROWS, SAMPLE_ROWS, Points

BLUE, ORANGE, RED, GREY = "#2a6fb0", "#d9822b", "#b3282d", "#777777"


def new_figure(width: float, height: float) -> Any:
    """Return a figure that pyplot does not hold on to, and that a notebook shows once."""
    try:
        from gpureg.report.figure import ReportFigure
    except ImportError as error:
        raise ImportError(
            'Plots need Matplotlib. From a clone of gpureg, run pip install ".[plot]".'
        ) from error
    return ReportFigure(figsize=(width, height), layout="constrained")


def plain(text: object) -> str:
    """Keep Matplotlib from reading a name as mathematics."""
    return excerpt(str(text)).replace("$", r"\$")


def in_legend(text: object) -> str:
    """Matplotlib would leave out a label that starts with an underscore."""
    return f" {plain(text)}"


def finish(axes: Any, title: str, x_label: str, y_label: str) -> None:
    axes.set(title=plain(title), xlabel=plain(x_label), ylabel=plain(y_label))
    axes.spines[["top", "right"]].set_visible(False)


def dots(axes: Any, x: Array, y: Array, colour: str = BLUE) -> None:
    crowded = len(x) > 500
    axes.plot(
        x, y, "o", color=colour, ms=2.5 if crowded else 4, alpha=0.3 if crowded else 0.6, mew=0
    )


class AxisTitles(NamedTuple):
    """What a model calls the `Points` of the same names."""

    fitted: str
    residual: str
    standard: str


OF_LEAST_SQUARES = AxisTitles("Fitted value", "Residual", "Standardised residual")
OF_ANY_LIKELIHOOD = AxisTitles(
    "Linear predictor", "Pearson residual", "Standardised deviance residual"
)


def diagnostics(points: Points, nobs: int, rank: int, response: str, titles: AxisTitles) -> Any:
    figure = new_figure(9, 7)
    (shape, normal), (spread, influence) = figure.subplots(2, 2)
    sampled, size = points.sampled > 0, np.abs(points.standard)

    def panel(axes: Any, x: Array, y: Array, notable: Array, *, trend: bool) -> None:
        dots(axes, x[sampled], y[sampled])
        dots(axes, x[~sampled], y[~sampled], ORANGE)
        if trend:
            axes.plot(*_trend(x[sampled], y[sampled]), color=RED, lw=1.5)
        for i in np.argsort(-np.nan_to_num(notable))[:3]:
            axes.annotate(
                plain(points.label(i)),
                (x[i], y[i]),
                xytext=(3, 2),
                textcoords="offset points",
                size=8,
            )

    panel(shape, points.fitted, points.residual, size, trend=True)
    shape.axhline(0, color=GREY, lw=0.8, ls=":")
    finish(shape, "Residuals against fitted values", titles.fitted, titles.residual)
    _quantile_panel(normal, points, nobs)
    finish(normal, "Normal quantiles", "Theoretical quantile", titles.standard)
    panel(spread, points.fitted, np.sqrt(size), size, trend=True)
    finish(spread, "Scale and location", titles.fitted, "Root of |standardised residual|")
    panel(influence, points.hat, points.standard, points.cooks, trend=False)
    _cooks_contours(influence, rank)
    finish(influence, "Residuals against leverage", "Leverage", titles.standard)
    shown = (
        f": a sample of {nobs:,} rows, and the most extreme in orange" if nobs > SAMPLE_ROWS else ""
    )
    figure.suptitle(f"Diagnostics for {plain(response)}{shown}", size=11)
    return figure


def _trend(x: Array, y: Array) -> tuple[Array, Array]:
    """Return a local linear smooth of the points."""
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    if len(x) < 10 or not np.ptp(x):
        return x[:0], y[:0]
    grid = np.linspace(np.quantile(x, 0.002), np.quantile(x, 0.998), 50)
    distance = (x - grid[:, None]) / np.ptp(x)
    reach = np.quantile(np.abs(distance), 0.5, axis=1, keepdims=True) + 0.01
    weights = np.exp(-2 * (distance / reach) ** 2)
    s0, s1, s2 = ((weights * distance**power).sum(axis=1) for power in range(3))
    s2 = s2 + 1e-6 * s0
    return grid, (s2 * (weights @ y) - s1 * ((weights * distance) @ y)) / (s0 * s2 - s1**2)


def _quantile_panel(axes: Any, points: Points, nobs: int) -> None:
    """The sample gives the body, and the extremes, whose ranks are exact, give the tails."""
    known = np.isfinite(points.standard)
    body = np.sort(np.repeat(points.standard[known], points.sampled[known].astype(int)))
    dots(axes, normal_quantiles((np.arange(len(body)) + 0.5) / max(len(body), 1)), body)
    copies = np.minimum(points.copies[known], EXTREME_ROWS).astype(int)
    if nobs > SAMPLE_ROWS and copies.sum() > EXTREME_ROWS:
        every = np.sort(np.repeat(points.standard[known], copies))
        tail = normal_quantiles((np.arange(EXTREME_ROWS) + 0.5) / nobs)
        dots(
            axes,
            np.r_[tail, -tail],
            np.r_[every[:EXTREME_ROWS], every[::-1][:EXTREME_ROWS]],
            ORANGE,
        )
    axes.axline((0, 0), slope=1, color=GREY, lw=0.8, ls=":")


def _cooks_contours(axes: Any, rank: int) -> None:
    (_, right), limits = axes.get_xlim(), axes.get_ylim()
    hat = np.linspace(1e-3, 1, 200) * min(right, 0.999)
    height = np.sqrt(0.5 * rank * (1 - hat) / hat)
    if height[-1] < np.abs(limits).max():
        axes.plot(hat, height, hat, -height, color=GREY, lw=0.8, ls="--")
        axes.lines[-1].set_label("Cook's distance 0.5")
        axes.legend(frameon=False, fontsize=8)
    axes.set(xlim=(0, right), ylim=limits)
