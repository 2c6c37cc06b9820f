"""What the figures of estimates and of a binary outcome draw."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, on_backend
from matplotlib.figure import Figure
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import gpureg as gr
from gpureg.inference.calibration import probability_bins


@pytest.fixture
def d(rng):
    n = 640
    d = pd.DataFrame(
        {"firm": np.arange(n) // 8, "period": np.arange(n) % 8, "x": rng.normal(size=n)}
    )
    d = d.assign(
        treated=1 * (d.firm < 40), g=rng.choice(list("abc"), n), h=rng.choice(["u", "v"], n)
    )
    d["y"] = d.x + d.treated * np.maximum(d.period - 3, 0) + rng.normal(size=n)
    return d.assign(cured=np.where(rng.random(n) < expit(d.x + (d.g == "a")), "yes", "no"))


def ticks(axes):
    return [label.get_text() for label in axes.get_yticklabels()]


def subtitle(axes):
    return " ".join(text.get_text() for text in axes.texts).replace("\n", " ")


def test_an_event_study(d, xp):
    formula = "y ~ treated:C(period, ref=3) + x + C(period) + C(firm)"
    fit = gr.ols(formula, on_backend(d, xp), cluster="firm")
    table = fit.table().filter(like="treated", axis=0)
    for figure in fit.plot_coef(), fit.plot_coef("treated:period"):
        axes = figure.axes[0]
        periods, estimates = axes.lines[2].get_data()
        assert_close(periods, range(8), 0)
        assert_close(estimates, np.insert(table.coef, 3, 0), 0)
        bars = np.array(axes.collections[0].get_segments())[:, :, 1]
        assert_close(np.delete(bars, 3, axis=0), table[["lower", "upper"]], 0)
        assert axes.get_xlabel() == "period"


def test_coefficients_by_term_and_as_ratios(d):
    fit = gr.logit('cured ~ x * C(g, ref="b") + h', d)
    assert len(ticks(fit.plot_coef().axes[0])) == 6
    figure = Figure()
    assert fit.plot_coef(["h", "g"], scale="ratio", ax=figure.subplots()) is figure
    axes, names = figure.axes[0], ["h[T.v]", *(f"C(g, ref='b')[T.{x}]" for x in "ac")]
    assert [name.replace('"', "'") for name in ticks(axes)] == names
    assert_close(axes.lines[-1].get_xdata(), fit.odds_ratios().odds_ratio[ticks(axes)], 1e-14)
    assert (axes.get_xscale(), axes.get_xlabel()) == ("log", "Odds ratio")
    with pytest.raises(gr.DataError, match="no column 'k'"):
        fit.plot_coef("k")
    with pytest.raises(gr.DataError, match="Ratios need"):
        gr.ols("y ~ x", d).plot_coef(scale="ratio")


def test_large_factors_are_left_out_unless_they_are_all_there_is(d):
    fit = gr.ols("y ~ x + g + C(firm)", d)
    assert fit.summary().labels == ["Intercept", "x", "g[T.b]", "g[T.c]"]
    assert "79 coefficients of C(firm)" in fit.summary().notes[0]
    assert ticks(fit.plot_coef().axes[0]) == ["x", "g[T.b]", "g[T.c]"]
    assert len(fit.table()) == 83
    assert len(gr.ols("y ~ C(firm)", d).summary().labels) == 80
    assert "C(firm)[T.1]" not in str(gr.glm("period ~ x + C(firm)", d, family="poisson"))


def test_effects_by_a_factor(d, xp):
    fit = gr.logit("cured ~ x * g + h + period", on_backend(d, xp))
    axes = fit.plot_effect("x", by="g", at={"period": 2}).axes[0]
    for line, level in zip(axes.lines, "abc", strict=True):
        new = {"x": line.get_xdata(), "g": level, "period": 2}
        linear = [fit.predict(new | {"h": h}, "link") for h in "uv"]
        assert_close(line.get_ydata(), expit(np.mean(linear, axis=0)), 1e-12)
    assert "Held at period = 2. Averaged over h." in subtitle(axes)
    assert axes.get_ylabel() == "Probability of cured = yes"


def test_partial_residuals_lie_about_their_own_curve(d):
    fit = gr.ols("y ~ x * h + g", d)
    points, curve = fit.plot_effect("x", by="h").axes[0].lines[2:]
    x, y = points.get_data()
    assert_close(y - np.interp(x, *curve.get_data()), fit.residuals[d.h == "v"], 0, 1e-12)


def test_dates_show_as_dates_and_durations_as_days(d, tmp_path):
    d["wait"] = pd.to_timedelta(d.firm, "D")
    d["day"] = pd.Timestamp("2021-03-01") + pd.to_timedelta(d.period, "D")
    fit = gr.ols("y ~ day + wait", d)
    fit.save(tmp_path / "fit")
    for each in fit, gr.load(tmp_path / "fit"):
        figure = each.plot_effect("day")
        ends = figure.axes[0].lines[-1].get_xdata()[[0, -1]]
        assert list(ends) == [d.day.min(), d.day.max()]
        assert figure._repr_png_().startswith(b"\x89PNG")
        axes = each.plot_effect("wait").axes[0]
        assert_close(axes.lines[-1].get_xdata()[[0, -1]], [0, 79], 0)
        assert "day = 2021-03-04" in subtitle(axes)


def test_bad_effect_plots(d):
    fit = gr.ols("y ~ x + C(firm)", d)
    for options, message in [
        ({"by": "firm"}, "80 levels"),
        ({"by": "x"}, "twice"),
        ({"ax": 1}, "Axes"),
    ]:
        with pytest.raises(gr.DataError, match=message):
            fit.plot_effect("x", **options)


@pytest.mark.parametrize("right", ["x + g", "g"])
def test_the_panels_of_a_binary_outcome(right, d, xp, small_blocks):
    d["w"] = d.period % 3
    fit = gr.logit(f"cured ~ {right}", on_backend(d, xp), weights="w")
    residuals, calibration, roc = fit.plot().axes
    p, y = fit.predict(d), d.cured == "yes"
    false, true = roc.lines[-1].get_data()
    area = np.diff(false) @ (true[1:] + true[:-1]) / 2
    assert_close(area, roc_auc_score(y, p.round(12), sample_weight=d.w), 1e-12)
    assert f"{area:.3f}" in roc.get_title()
    assert residuals.get_title() == "Binned residuals"
    if right == "g":
        shares = np.sort((y * d.w).groupby(d.g).sum() / d.w.groupby(d.g).sum())
        assert_close(calibration.lines[-1].get_xydata(), np.c_[shares, shares], 1e-8)


def test_residuals_keep_their_sign_under_a_decreasing_link(d):
    fit = gr.glm("I(exp(y / 4)) ~ g", d, family="gamma")
    assert_close(
        np.sort(fit.plot().axes[0].lines[0].get_ydata()), np.sort(fit.pearson_residuals), 1e-9
    )


def test_leverage_counts_absorbed_effects(d):
    fits = gr.ols("y ~ x | firm", d), gr.ols("y ~ x + C(firm)", d)
    found, expected = (np.sort(fit.plot().axes[3].lines[0].get_xdata()) for fit in fits)
    assert_close(found, expected, 1e-8)


def test_the_bins_of_many_rows_count_them_all(rng):
    x = rng.normal(size=50_000)
    y = rng.random(50_000) < expit(x - 3)
    fit = gr.logit(x, y)
    bins = probability_bins(fit._rows(), expit, fit._response.values)
    assert_close([bins.weight.sum(), bins.events.sum()], [50_000, y.sum()], 0)
    assert_close(bins.area(), roc_auc_score(y, x), 1e-4)
    assert_close(bins.merged(10).weight, [5000] * 10, 0.02)


def test_paths_are_standardised_with_both_penalties_marked(d):
    d["big"] = 1000 * d.treated
    fit = gr.lasso("y ~ x + big", d)
    paths, curve = fit.plot().axes
    drawn = np.sort([line.get_ydata()[-1] for line in paths.lines[:2]])
    assert_close(drawn, np.sort(fit.coef_path[-1, 1:] * d[["x", "big"]].std(ddof=0)), 1e-9)
    marked = [fit.penalty, gr.lasso("y ~ x + big", d, rule="1se").penalty]
    for lines in paths.lines[2:], curve.lines[:2]:
        assert_close([line.get_xdata()[0] for line in lines], marked, 1e-12)
