"""The grid's ratios as a chart."""

import numpy as np
from matplotlib import rc_context
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure


def _text(ratio):
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.{1 + (ratio < 1)}f}"


def draw(ratios, first_ratios, shapes, path):
    """`ratios` maps a size, a feature and an interface to the fastest peer's time over gpureg's."""
    sizes, features, interfaces = (list(dict.fromkeys(each)) for each in zip(*ratios, strict=True))
    figure = Figure(
        figsize=(9.5, 0.5 + (0.7 + 0.26 * len(features)) * len(sizes)), layout="constrained"
    )
    title = "The fastest peer's time over gpureg's: above 1, gpureg is faster"
    figure.suptitle(title + "\nIn brackets, for the first call of a process" * bool(first_ratios))
    for axes, size in zip(
        figure.subplots(len(sizes), squeeze=False)[:, 0], sizes[::-1], strict=True
    ):
        cells = np.array([[ratios.get((size, f, i), np.nan) for i in interfaces] for f in features])
        axes.pcolormesh(cells, cmap="RdBu", norm=LogNorm(1 / 16, 16), edgecolor="white", lw=1)
        for (row, column), ratio in np.ndenumerate(cells):
            if not np.isnan(ratio):
                first = first_ratios.get((size, features[row], interfaces[column]))
                text = _text(ratio) + (f" ({_text(first)})" if first else "")
                colour = "black" if 1 / 5 < ratio < 5 else "white"
                axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour)
        axes.set_xticks(np.arange(len(interfaces)) + 0.5, interfaces)
        axes.set_yticks(np.arange(len(features)) + 0.5, features)
        axes.set(title="{:,} rows x {} columns".format(*shapes[size]), ylim=(len(features), 0))
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.spines[:].set_visible(False)
    # In an SVG file the figures stay text, which can be searched and compared.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "gpureg"}):
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.endswith(".svg") else None
        )
