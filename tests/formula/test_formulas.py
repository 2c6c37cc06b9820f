"""Formulas: their columns against formulaic's, and the faults that others have."""

import formulaic
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, e, on_backend, x, y, z

import gpureg as gr
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import to_host
from gpureg.data.design.inputs import open_design
from gpureg.data.design.options import RowOptions
from gpureg.data.encoding import scope
from gpureg.formula.terms import parse_formula

BASE = {"x": x, "z": z, "y": y}


def design_matrix(formula, data):
    design = open_design(formula, data, RowOptions()).provisional
    blocks = design.reduce(Pass(lambda block: [to_host(make_tile(block, None).expanded())[:, :-1]]))
    return pd.DataFrame(np.concatenate(blocks), columns=design.columns.names)


def random_table(rng, n=300):
    return pd.DataFrame(
        {
            "y": rng.normal(size=n),
            "u": rng.uniform(1, 9, n),
            "v": rng.normal(size=n),
            "k": rng.integers(1, 5, n),
            "a": rng.choice(["lo", "Mid", "hi"], n),
            "b": rng.choice(["no", "yes"], n),
            "flag": rng.random(n) < 0.4,
            "g": rng.choice([f"g{i}" for i in range(12)], n),
            "my var": rng.normal(size=n),
            "o": pd.Categorical(rng.choice(["S", "M", "L"], n), ["S", "M", "L"]),
        }
    )


FACTORS = [
    "u",
    "v",
    "a",
    "b",
    "g",
    "o",
    "flag",
    "`my var`",
    "C(k)",
    "C(a, contr.sum)",
    "C(g, contr.sum)",
    "C(a, contr.treatment('lo'))",
    "C(g, Treatment(reference='g7'))",
    "C(k, levels=[4, 3, 2, 1])",
    "C(u > 4)",
    "C(k // 2)",
    "log(u)",
    "np.exp(v)",
    "I(u * v - 1)",
    "I(v > 0)",
    "{u / 2}",
    "I(a == 'hi')",
    "center(u)",
    "scale(`my var`)",
    "scale(log(u), center=False)",
    "poly(u, 3)",
    "poly(v, 2, raw=True)",
    "bs(u, df=5)",
    "bs(v, knots=[0], degree=2)",
    "cr(u, df=4)",
    "cr(v, df=3, constraints='center')",
]


def random_formula(rng):
    pool = list(rng.choice(FACTORS, 4, replace=False))

    def build(depth):
        if not depth or rng.random() < 0.25:
            return rng.choice(pool)
        if rng.random() < 0.1:
            return f"({' + '.join(rng.choice(pool, 3, replace=False))}) ** 2"
        operator = rng.choice(["+", "+", ":", "*", "/", "%in%"])
        return f"({build(depth - 1)} {operator} {build(depth - 1)})"

    ending = rng.choice(["", "", " - 1", " + 0", f" - {pool[0]}"])
    return f"y ~ {build(2)} + {pool[1]}{ending}"


def crosses_a_column_with_itself(formula, table):
    """formulaic takes x:x for x, where gpureg refuses it."""
    try:
        parse_formula(formula, tuple(table))
    except gr.FormulaError as error:
        return "crossed with itself" in str(error)
    return False


@pytest.mark.parametrize("seed", range(150))
def test_random_formulas_match_formulaic(seed, small_blocks):
    rng = np.random.default_rng(seed)
    table, formula = random_table(rng), random_formula(rng)
    while crosses_a_column_with_itself(formula, table):
        formula = random_formula(rng)
    found, expected = design_matrix(formula, table), formulaic.model_matrix(formula, table).rhs
    assert list(found.columns) == list(expected.columns), formula
    assert_close(found, expected, 1e-9, 1e-10)


@pytest.mark.parametrize("factor", [*FACTORS, "ns(u, 3)"])
def test_every_factor_on_every_backend(factor, xp, rng, small_blocks, monkeypatch):
    table = random_table(rng).drop(columns="o").assign(o="S")
    formula = f"y ~ {factor} + {factor}:C(k)"
    table.loc[::3, "o"] = "M"
    expected = design_matrix(formula, table)
    # State that is learned in parts must be that of the whole.
    monkeypatch.setattr(scope, "_STATISTIC_ROWS", 47)
    with xp.place.active():
        assert_close(design_matrix(formula, on_backend(table, xp)), expected, 1e-9, 1e-11)


@pytest.mark.parametrize("right", ["g * v + C(k):a", "0 + g + b:g:u", "poly(u, 2) + g"])
@pytest.mark.parametrize("noise", [1, 1e-7])
def test_coded_factors_equal_their_dummies(right, noise, xp, rng, small_blocks, monkeypatch):
    monkeypatch.setattr("gpureg.linalg.climb.SMALL_CELLS", 0)
    table = random_table(rng, 900)
    dummies = formulaic.model_matrix(right, table)
    table["y"] = dummies @ rng.normal(size=dummies.shape[1]) + noise * table.y
    fit = gr.ols(f"y ~ {right}", on_backend(table, xp), weights="u", cov="HC3")
    assert fit._sample.columns.layout.coded
    has_ones = "Intercept" in dummies
    X = dummies.to_numpy(float)[:, has_ones:]
    dense = gr.ols(X, table.y, intercept=has_ones, weights=table.u, cov="HC3", solver="qr")
    assert_close(xp.host(fit.coef), dense.coef, 1e-9)
    assert_close(xp.host(fit.se), dense.se, 1e-10 if noise == 1 else 1e-6)
    assert_close(fit.predict(table[:9]), dense.fitted[:9], 1e-9)


def test_natural_splines_span_the_natural_cubics(rng):
    table = random_table(rng)
    knots = np.quantile(table.u, [0, 1 / 3, 2 / 3, 1])

    def truncated(u):
        d = [
            (np.maximum(u - k, 0) ** 3 - np.maximum(u - knots[-1], 0) ** 3) / (knots[-1] - k)
            for k in knots[:-1]
        ]
        return np.column_stack([u, d[0] - d[2], d[1] - d[2]])

    grid = np.linspace(-3, 14, 30)
    expected = gr.ols(truncated(table.u), table.y).predict(truncated(grid))
    assert_close(gr.ols("y ~ ns(u, df=3)", table).predict({"u": grid}), expected, 1e-9)


def test_quantile_knots_are_exact_on_long_sorted_data(rng, monkeypatch):
    monkeypatch.setattr(scope, "_STATISTIC_ROWS", 3000)
    u = np.sort(np.concatenate([rng.lognormal(size=15_000), rng.integers(0, 4, 5000)]))
    fit = gr.ols("y ~ bs(u, df=9)", {"u": u, "y": rng.normal(size=len(u))})
    (knots,) = fit._sample.encoding.formula.factors[0].tree.state
    assert_close(knots, np.quantile(u, np.linspace(0, 1, 8)), 1e-14)


def test_arithmetic_is_in_float64(xp):
    big, other = (80_000 + x).astype(np.int32), (80_000 + z).astype(np.int32)
    data = {"y": y, "a": big, "b": other, "c": x.astype(np.uint8), "d": z.astype(np.uint8)}
    with xp.place.active():
        found = design_matrix(
            "y ~ 0 + I(a**2) + I(c - d) + a:b", {k: xp(v, None) for k, v in data.items()}
        )
    assert_close(found, np.column_stack([(80_000 + x) ** 2, x - z, (80_000 + x) * (80_000 + z)]), 0)


def test_a_caret_is_a_power():
    found = design_matrix("y ~ 0 + I(x^2) + I(2*x^2 + 1) + I(z^-2) + I((z / 7)^3) + I(z^0.5)", BASE)
    seventh = z / 7
    assert_close(
        found,
        np.column_stack([x * x, 2 * x * x + 1, 1 / (z * z), seventh * seventh * seventh, z**0.5]),
        0,
    )
    assert gr.ols("y ~ (x + z)^2", BASE).names == ["Intercept", "x", "z", "x:z"]


def test_the_response_is_never_a_predictor():
    assert gr.ols("scale(y) ~ .", BASE).names == ["Intercept", "x", "z"]
    assert gr.ols("y ~ .", BASE, weights="z").names == ["Intercept", "x"]
    with pytest.warns(gr.FitWarning, match="response"):
        assert gr.ols("y ~ y + x", BASE).names == ["Intercept", "x"]


@pytest.mark.parametrize("term", ["center(x)", "poly(x, 2)", "bs(x, df=4)"])
def test_state_comes_from_the_used_rows(term):
    table = pd.DataFrame(
        {"x": [*x, np.nan, 50, 99], "y": [*y + z, 1, np.nan, 3], "w": [1] * 10 + [0]},
        index=[0] * 11,
    )
    fit = gr.ols(f"y ~ {term}", table, weights="w")
    clean = gr.ols(f"y ~ {term}", {"x": x, "y": y + z})
    assert fit.n_dropped == 2
    assert_close(fit.coef, clean.coef, 1e-12)
    assert_close(fit.predict({"x": [2, 3]}), clean.fitted[2:4], 1e-12)


def test_odd_column_names_are_kept_apart(rng):
    names = [
        "a b",
        "C",
        "Intercept",
        "größe",
        "a",
        "b",
        "a:b",
        "log(a)",
        "x^2",
        "Sepal.Length",
        "a_b",
    ]
    data = {name: rng.uniform(1, 2, 40) for name in ["y", *names]}
    formula = (
        "y ~ `a b` + C + Intercept + größe + `a:b` + `log(a)` + `x^2` + log(a) + "
        "log(Sepal.Length) + I(`a b` * a_b) + a:b"
    )
    fit = gr.ols(formula, data)
    columns = [data[name] for name in ("a b", "C", "Intercept", "größe", "a:b", "log(a)", "x^2")]
    columns += [
        np.log(data["a"]),
        np.log(data["Sepal.Length"]),
        data["a b"] * data["a_b"],
        data["a"] * data["b"],
    ]
    assert len(set(fit.names)) == 12
    assert_close(fit.coef, gr.ols(np.column_stack(columns), data["y"]).coef, 1e-10)
    assert gr.ols("y ~ `a b` + Intercept", data).names == ["Intercept", "a b", "`Intercept`"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + x**2", r"I\(x\*\*2\), or poly\(x, 2\)"),
        ("y ~ . - zz", "Did you mean 'z'"),
        ("y ~ log(X)", "Did you mean 'x'"),
        ("y ~ __import__('os').getcwd()", "not a function|Cannot read"),
        ("y ~ eval('x')", "not a function"),
        ("y ~ np.load('x')", "not a function"),
        ("y ~ x.cumsum()", "not a function"),
        ("y ~ I(x.real)", "no column 'x.real'"),
        ("y ~ I(x[0])", "only columns"),
        ("y ~ I(lambda: x)", "only columns"),
        ("y ~ I([i for i in x])", "only columns"),
        ("y ~ I(x @ z)", "operator"),
        ("y ~ I(0 < x < 3)", "brackets"),
        ("y ~ I(2)", "uses no column"),
        ("y ~ poly(x, 1000)", "degree must be"),
        ("y ~ poly(x, z)", "constant"),
        ("y ~ poly(x, order=2)", "options of poly"),
        ("y ~ log(poly(x, 2))", "by itself"),
        ("y ~ bs(x, df=2)", "df must be"),
        ("y ~ C(x, contr.diff)", "coding"),
        ("y ~ 2 * x", "not a term"),
        ("poly(y, 2) ~ x", "one column"),
        ("x + z", "looks like"),
        ("", "looks like"),
        ("y ~ x +", "Cannot read"),
        ("y ~ (x", "Cannot read"),
        ("y ~ `x", "backtick"),
        ("y ~ " + "x + " * 25_000 + "z", "limit is 100,000"),
        ("y ~ " + "(" * 51 + "x" + ")" * 51, "limit is 50"),
        ("y ~ I(" + "x + " * 5000 + "z)", "in a row"),
        ("y ~ " + " * ".join(f"I(x + {i})" for i in range(40)), "limit is 20,000"),
        ("y ~ (" + " + ".join(f"I(x + {i})" for i in range(40)) + ")**30", "limit is 20,000"),
    ],
    ids=lambda text: text[:30],
)
def test_refused_formulas(formula, message):
    with pytest.raises(gr.FormulaError, match=message):
        gr.ols(formula, BASE)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ log(x)", r"log\(x\) has an infinite value in row 0"),
        ("y ~ sqrt(e)", "undefined value .* row 1"),
        ("sqrt(e) ~ I(log(z) > 1)", "undefined value"),
        ("y ~ I(log(e) > 1)", "undefined value"),
        ("y ~ scale(log(x))", "infinite or undefined"),
        ("y ~ poly(e, 2)", "distinct"),
        ("y ~ bs(e, knots=[1])", "knots"),
        ("y ~ C(e, ref=7)", "reference level"),
        ("y ~ C(z, levels=[1, 2])", "level 3"),
        ("y ~ C(x < 9)", "only the level"),
        ("y ~ 0", "no columns"),
    ],
)
def test_formulas_that_the_data_cannot_satisfy(formula, message):
    with pytest.raises(gr.DataError, match=message):
        gr.ols(formula, {**BASE, "e": e})


def test_a_long_sum_of_terms(rng):
    data = {f"x{i}": rng.normal(size=3) for i in range(3000)} | {"y": np.ones(3)}
    design = open_design(
        "y ~ " + " + ".join(f"x{i}" for i in range(3000)), data, RowOptions()
    ).provisional
    assert len(design.columns.names) == 3001


def test_too_many_columns_are_refused_before_they_exist(rng, monkeypatch):
    data = {name: rng.integers(0, 150, 5000) for name in "yabc"}
    with pytest.raises(gr.DataError, match="limit is 20,000"):
        gr.ols("y ~ C(a):C(b):C(c)", data)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 10**9}))
    with pytest.raises(gr.DataError, match=r"1.0 GB of memory"):
        gr.ols("y ~ C(a):C(b // 2)", data)


def test_a_blow_up_is_refused_before_all_its_terms_are_coded(rng):
    data = {f"a{i}": np.resize(list("pqr"), 30) for i in range(12)}
    data |= {name: rng.random(30) for name in ["y", *(f"x{i}" for i in range(2000))]}
    formula = "y ~ (. - " + " - ".join(list(data)[:12]) + "):" + ":".join(list(data)[:12])
    with pytest.raises(gr.DataError, match="at least 531,442 columns"):
        gr.ols(formula, data)


def test_polynomials_that_an_outlier_would_spoil_are_refused(rng):
    data = {"x": np.append(9999, rng.normal(size=200)), "y": rng.normal(size=201)}
    assert_close(gr.ols("y ~ poly(x, 2)", data).condition_number, 1, 1e-8)
    with pytest.raises(gr.DataError, match="outliers"):
        gr.ols("y ~ poly(x, 6)", data)


def test_a_name_that_python_would_respell():
    assert_close(gr.ols("y ~ I(2 * \u00b5g)", {"y": y, "\u00b5g": x}).coef, [1, 1], 1e-13)


@pytest.mark.parametrize(
    ("term", "options", "second"),
    [
        ("cut(u, 4)", {"bins": 4}, "(3, 5]"),
        ("cut(u, c(0, 2.5, 6, 1000))", {"bins": [0, 2.5, 6, 1000]}, "(2.5, 6]"),
        ("cut(u, [-Inf, 4, np.inf])", {"bins": [-np.inf, 4, np.inf]}, "(4, inf]"),
        ("cut(u, [1, 3, 5, 10], right=False)", {"bins": [1, 3, 5, 10], "right": False}, "[3, 5)"),
    ],
)
def test_cut_makes_the_steps_of_pandas(term, options, second, xp, rng, tmp_path):
    table = pd.DataFrame({"u": np.arange(60) % 9 + 1.0, "y": rng.normal(size=60)})
    fit = gr.ols(f"y ~ {term}", on_backend(table, xp))
    means = table.y.groupby(pd.cut(table.u, **options), observed=True).transform("mean")
    assert fit.names[1] == f"{term}[T.{second}]"
    assert_close(xp.host(fit.fitted), means, 1e-12)
    fit.save(tmp_path / "fit")
    assert_close(gr.load(tmp_path / "fit").predict({"u": [4, None]}), [means[3], None], 1e-12)


def test_values_beyond_the_breaks_of_cut_are_refused():
    with pytest.raises(gr.DataError, match=r"cut.*row 0"):
        gr.ols("y ~ cut(x, [0, 3, 7])", BASE)
    with pytest.raises(gr.DataError, match=r"cut.*row 1"):
        gr.ols("y ~ C(cut(x, 2), contr.sum)", BASE).predict({"x": [1, 99]})
    with pytest.raises(gr.FormulaError, match="by itself"):
        gr.ols("y ~ log(cut(x, 2))", BASE)


def test_a_computed_factor_that_is_undefined_is_refused():
    with pytest.raises(gr.DataError, match="undefined in row 0"):
        gr.ols("y ~ C(floor(sqrt(x - 1)))", BASE)


def test_cut_with_a_row_of_no_weight_and_an_empty_interval():
    data = {"x": [0, 1, 2, 1, 18, 19, 20, 999], "y": y, "w": [1] * 7 + [0]}
    fit = gr.ols("y ~ cut(x, 4)", data, weights="w")
    assert_close(fit.fitted, [y[:4].mean()] * 4 + [y[4:7].mean()] * 3 + [None], 1e-12)
    assert fit.plot_effect("x").axes


# Each row is lm(y ~ spline)'s prediction at 0, 1.5 and 13, from R 4.2.
@pytest.mark.parametrize(
    ("spline", "expected"),
    [
        ("bs(x, df=5)", [3.59764242, 7.50310213, 10.9426746]),
        ("bs(x, df=4)", [3.7096315, 6.87089032, 10.9917257]),
        ("bs(x, df=3, degree=1)", [3.55554415, 8.65426078, 11.8574949]),
        ("ns(x, df=2)", [4.44355124, 5.48162544, 13.4401943]),
        ("ns(x, df=4)", [3.76183341, 6.61635885, 10.9328229]),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_knots_that_fall_on_a_bound(spline, expected, sign, xp):
    x = sign * np.array([0, 0, 0, 0, 0, 0, 0, 1, 2, 4, 8, 13])
    y = [1.2, 0.7, 2.9, 3.1, 5.6, 4.4, 7.3, 6.1, 9.8, 8.2, 12.5, 10.9]
    with pytest.warns(gr.FitWarning, match="aliased"):
        fit = gr.ols(f"y ~ {spline}", {"x": xp(x), "y": xp(y)})
    assert_close(xp.host(fit.predict({"x": xp(sign * np.array([0, 1.5, 13]))})), expected, 1e-7)
