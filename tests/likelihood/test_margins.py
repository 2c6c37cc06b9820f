"""Marginal effects: exact slopes, on all rows, and beside separation."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, on_backend
from scipy.special import expit

import gpureg as gr
from gpureg.formula.functions import BINARY, UNARY
from gpureg.formula.transforms import TRANSFORMS

pytestmark = pytest.mark.filterwarnings("ignore:Separation:gpureg.FitWarning")
STATISTICS = ["mean", "median", "var", "np.var", "sd", "min", "max"]
STEPS = {"ceil", "floor", "round", "sign", "trunc"}


@pytest.fixture
def table(rng):
    d = pd.DataFrame(
        {
            "x": rng.uniform(0.1, 0.9, 360),
            "z": rng.normal(size=360),
            "g": np.tile(list("abc"), 120),
            "firm": np.repeat(np.arange(12), 30),
        }
    )
    return d.assign(y=1.0 * (rng.random(360) < expit(2 * d.x - 1 + d.z)))


def by_differences(fit, d, name="x"):
    after, before = (fit.predict(d.assign(**{name: d[name] + h})) for h in (1e-6, -1e-6))
    return np.nanmean(after - before) / 2e-6


@pytest.mark.parametrize(
    "term",
    [
        *(
            f"{f}(x{' + 1' * f.endswith('cosh')})"
            for f in sorted(UNARY.keys() - STEPS - {"not", "offset"})
        ),
        *(f"I((x + 1) {sign} (x * z + 5))" for sign in ("+", "-", "*", "/", "**")),
        *(f"{f}(x, z * z)" for f in ("power", "minimum", "maximum")),
        *(f"{f}(log(x), df=4)" for f in ("bs", "ns")),
        *(f"I(x * (x - {f}(x)))" for f in STATISTICS), "standardize(x)", "ifelse(z > 0, x, x * x)",
        'cr(x, df=4, constraints="center")', "bs(x, df=3, degree=1)", "poly(x, 3)",
        "poly(x, 3, raw=True)", "scale(x)", "center(x)", "I((x - 1)**3)", "I(x * (z > 0))",
        'I(x * (g == "a"))', "x * log(x)", "poly(x, 2) * C(g, Sum)", "x:C(firm)", "g:ns(x, 2):z",
    ],
)  # fmt: skip
def test_slopes_are_those_of_the_predictions(term, table):
    fit = gr.logit(f"y ~ z + {term}", table)
    assert_close(fit.marginal_effects().effect["x"], by_differences(fit, table), 1e-7)


def test_the_cases_cover_the_functions_of_a_formula():
    smooth = {"bs", "ns", "cr", "poly", "scale", "standardize", "center"}
    assert set(TRANSFORMS) == {*smooth, *STATISTICS, "cut"}
    assert {name for name in BINARY if name.isalpha()} == {"power", "minimum", "maximum", "cbind"}


@pytest.mark.parametrize("term", ["cut(x, 3)", "I(x > 0.5)", "round(3 * x)", "x + I(x % 0.3)"])
def test_a_step_has_no_slope(term, table):
    effects = gr.logit(f"y ~ z + {term}", table).marginal_effects().effect
    assert effects.isna().to_dict() == {"z": False, "x": True}


def test_any_backend_and_block_size_with_rows_left_out(table, xp, small_blocks):
    formula = "y ~ ns(x, 3) * g + z:C(firm) + x:z"
    d = table.assign(w=np.arange(360) % 7 * 1.0, z=table.z.mask(table.index % 31 == 0))
    found = gr.logit(formula, on_backend(d, xp), weights="w").marginal_effects()
    assert_close(
        found, gr.logit(formula, d.query("w > 0").dropna(), weights="w").marginal_effects(), 1e-8
    )


@pytest.mark.parametrize(("unit", "origin"), [(1e-12, 0), (1e12, 0), (1, 2.0**40)])
@pytest.mark.parametrize("right", ["poly(x, 2) + z", "ns(x, 3) * z", "center(x) * z"])
def test_the_unit_and_origin_do_not_matter(unit, origin, right, table):
    d = table.assign(x=np.round(table.x * 1024) / 1024)
    plain, moved = (
        gr.logit(f"y ~ {right}", each).marginal_effects().loc["x", ["effect", "se"]]
        for each in (d, d.assign(x=origin + d.x * unit))
    )
    # A knot between two values is itself rounded at that origin.
    assert_close(moved * unit, plain, 1e-3 if origin and "ns" in right else 1e-8)


def test_rare_values_and_labels_count(rng):
    n = 30_000
    d = pd.DataFrame({"x": 0.0, "z": rng.normal(size=n), "g": "common"})
    d.loc[1:14, "x"], d.loc[16:29, "g"] = 1e-9 * rng.uniform(0.5, 2, 14), "rare"
    d["k"] = rng.poisson(np.exp(1 + 3e8 * d.x))
    fit = gr.glm('k ~ x * z + I(g == "rare")', d, family="poisson")
    b, effects = dict(zip(fit.names, fit.coef, strict=True)), fit.marginal_effects().effect
    assert_close(effects["x"], np.mean(fit.fitted * (b["x"] + b["x:z"] * d.z)), 1e-10)
    change = fit.predict(d.assign(g="rare")) - fit.predict(d.assign(g="common"))
    assert_close(effects["g[T.rare]"], change.mean(), 1e-10)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("right", ["x + g", "poly(x, 2, raw=True) + g", "x * g"])
@pytest.mark.parametrize("level", ["a", "c"])
def test_errors_beside_a_separated_level(family, right, level, table):
    """The separated third of the rows adds nothing to the average of the others' slopes."""
    d = table.assign(y=table.y * (table.g != level))
    found = gr.glm(f"y ~ {right}", d, family=family).marginal_effects()
    rest = gr.glm(f"y ~ {right}", d[d.g != level], family=family).marginal_effects()
    assert_close(found.loc["x", ["effect", "se"]], rest.loc["x", ["effect", "se"]] * 2 / 3, 1e-8)
    assert found.se.isna().tolist() == [False, level == "a", True]
    assert found.effect.notna().all()


@pytest.mark.parametrize("term", ["poly(x, 3)", "ns(x, knots=[0.5], lower_bound=0, upper_bound=1)"])
def test_errors_through_a_basis_in_a_separated_fit(term, table, xp):
    d = table.assign(y=np.maximum(table.y, table.g == "b"))
    found = gr.logit(f"y ~ {term} + g", on_backend(d, xp), cov="HC0").marginal_effects()
    rest = gr.logit(f"y ~ {term} + g", d[d.g != "b"], cov="HC0").marginal_effects()
    assert_close(found.loc["x", ["effect", "se"]], rest.loc["x", ["effect", "se"]] * 2 / 3, 1e-8)


def test_the_slope_of_a_separating_input_is_not_a_number(table):
    d = table.assign(x=np.maximum(table.x - 0.7, 0), y=np.maximum(table.y, table.x > 0.7))
    found = gr.logit("y ~ x + z", d).marginal_effects()
    assert found[["effect", "se"]].isna().to_numpy().tolist() == [[True, True], [False, False]]


def test_complete_separation_by_a_number_leaves_no_effect(table):
    found = gr.logit("y ~ x + g", table.assign(y=table.x > 0.5)).marginal_effects()
    assert found.isna().all(axis=None)


def by_the_delta_method(fit, rows, inverse):
    """Return effects and errors for the columns x, z, x z and g's two dummies, by differences."""

    def mean(b, d):
        linear = b[0] + b[1] * d.x + b[2] * d.z + b[5] * d.x * d.z
        return inverse(linear + b[3] * (d.g == "b") + b[4] * (d.g == "c")).to_numpy().mean()

    def effects(b):
        steps = [[rows.assign(**{n: rows[n] + h}) for h in (1e-4, -1e-4)] for n in "xz"]
        slopes = [(mean(b, up) - mean(b, down)) / 2e-4 for up, down in steps]
        levels = [mean(b, rows.assign(g=level)) for level in "abc"]
        return np.array([*slopes, levels[1] - levels[0], levels[2] - levels[0]])

    moves = 1e-5 * np.eye(6)
    gradient = np.array([effects(fit.coef + h) - effects(fit.coef - h) for h in moves]) / 2e-5
    return np.c_[effects(fit.coef), np.sqrt(np.diag(gradient.T @ fit.vcov @ gradient))]


@pytest.mark.parametrize("at", [{}, {"z": 1.5, "g": "b"}])
@pytest.mark.parametrize(
    ("options", "inverse"),
    [
        ({}, lambda linear: linear),
        ({"family": "binomial", "link": "cloglog"}, lambda linear: -np.expm1(-np.exp(linear))),
        ({"family": "gamma", "cluster": "firm"}, lambda linear: 1 / linear),
    ],
)
def test_errors_under_any_link_and_at_given_values(options, inverse, at, table):
    d = table.assign(y=table.y + (options.get("family") == "gamma"))
    fit = (gr.glm if options else gr.ols)("y ~ x * z + g", d, **options)
    found = fit.marginal_effects(at=at)[["effect", "se"]]
    assert_close(found, by_the_delta_method(fit, d.assign(**at), inverse), 1e-6)


def test_several_values_in_a_matrix_and_a_table(table, xp):
    at = {"z": [-1, 2], "x": 0.5}
    matrix = gr.logit(xp(table[["x", "z"]].to_numpy()), xp(table.y), names=["x", "z"])
    found = matrix.marginal_effects(at=at)
    assert list(found.index) == [(-1, "x"), (-1, "z"), (2, "x"), (2, "z")]
    assert_close(found, gr.logit("y ~ x + z", on_backend(table, xp)).marginal_effects(at=at), 1e-9)
    b = xp.host(matrix.coef)
    p = expit(b @ [1, 0.5, 2])
    assert_close(found.effect[2], p * (1 - p) * b[1:], 1e-12)


@pytest.mark.parametrize("right", ["x + z + g", "0 + g + x + z", "x + z + C(g, Sum)"])
def test_an_additive_linear_fit_has_its_coefficients_for_effects(right, table):
    found = gr.ols(f"y ~ {right}", table, cov="HC3").marginal_effects()
    expected = gr.ols("y ~ x + z + g", table, cov="HC3").table()[1:]
    assert_close(found.sort_values("effect"), expected.sort_values("coef"), 1e-10)
