"""The diagnostic panels of a binary outcome."""

import math
from typing import Any

import numpy as np

from gpureg.backend.place import Array
from gpureg.inference.calibration import Bins
from gpureg.report.plots import BLUE, GREY, RED, finish, new_figure, plain

_Z = 1.959964
_MOST_BINS = 100
_CALIBRATION_BINS = 10


def diagnostics(bins: Bins, nobs: int, outcome: str) -> Any:
    figure = new_figure(12, 4.2)
    residuals, calibration, roc = figure.subplots(1, 3)
    _residual_panel(residuals, bins.merged(min(max(math.isqrt(nobs), 2), _MOST_BINS)))
    _calibration_panel(calibration, bins.merged(min(max(nobs // 10, 2), _CALIBRATION_BINS)))
    roc.plot([0, 1], [0, 1], color=GREY, lw=0.8, ls=":")
    roc.plot(*bins.roc(), color=BLUE)
    finish(roc, f"ROC curve, with area {bins.area():.3f}", "1 - specificity", "Sensitivity")
    figure.suptitle(f"Diagnostics for {plain(outcome)}, in the {nobs:,} fitted rows", size=11)
    return figure


def _residual_panel(axes: Any, bins: Bins) -> None:
    p, residual = bins.expected / bins.weight, (bins.events - bins.expected) / bins.weight
    margin = _Z * np.sqrt(bins.variance) / bins.weight
    label = "Where 95% should lie"
    axes.fill_between(p, -margin, margin, color=GREY, alpha=0.2, lw=0, label=label)
    axes.axhline(0, color=GREY, lw=0.8, ls=":")
    outside = np.abs(residual) > margin
    for chosen, colour in ((~outside, BLUE), (outside, RED)):
        axes.plot(p[chosen], residual[chosen], "o", color=colour, ms=4)
    axes.legend(frameon=False, fontsize=8)
    finish(axes, "Binned residuals", "Fitted probability", "Mean residual")


def _calibration_panel(axes: Any, bins: Bins) -> None:
    p, observed = bins.expected / bins.weight, bins.events / bins.weight
    # The number of unweighted rows that would give the same variance.
    with np.errstate(divide="ignore", invalid="ignore"):
        sizes = np.where(
            bins.variance > 0, p * (1 - p) * bins.weight**2 / bins.variance, bins.weight
        )
    lower, upper = _wilson(observed, sizes)
    reach = [min(lower.min(), p.min()), max(upper.max(), p.max())]
    axes.plot(reach, reach, color=GREY, lw=0.8, ls=":")
    axes.vlines(p, lower, upper, color=BLUE, lw=1.2)
    axes.plot(p, observed, "o", color=BLUE, ms=4)
    finish(axes, "Calibration, with 95% intervals", "Fitted probability", "Observed share")


def _wilson(share: Array, size: Array) -> tuple[Array, Array]:
    pull = _Z**2 / size
    margin = np.sqrt(np.maximum(pull * share * (1 - share), 0) + pull**2 / 4)
    return (share + pull / 2 - margin) / (1 + pull), (share + pull / 2 + margin) / (1 + pull)
