"""Whatever text or file they are given, the parsers and the loader raise only gpureg's errors."""

import json
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import on_backend

import gpureg as gr

pytestmark = pytest.mark.filterwarnings("ignore")
WORDS = [
    "x", "z", "g", "y", ".", "0", "1", "2", "2.5", "1e999", "+", "+", "-", ":", "*", "/", "**",
    "^", "%in%", "~", "(", ")", "(", ")", ",", "=", "==", "<", "`", "'", "\"", "[", "]", "{", "}",
    "|", "\\", "#", "\u0000", "\n", "I(", "C(", "log(", "poly(", "bs(", "ns(", "cr(", "scale(",
    "Q(", "df=", "knots=", "raw=", "ref=", "levels=", "contr.sum", "True", "None", "'a'", "[1,2]",
    "g[T.b]", "cut(",
]  # fmt: skip


def texts(seed):
    rng = np.random.default_rng(seed)
    for _ in range(1500):
        text = rng.choice(["", " "]).join(rng.choice(WORDS, rng.integers(1, 8)))
        yield text + ")" * max(text.count("(") - text.count(")"), 0)


@pytest.mark.parametrize("seed", range(3))
def test_formulas_and_restrictions(seed, rng):
    data = {
        "y": rng.normal(size=30),
        "x": rng.uniform(size=30),
        "z": rng.normal(size=30),
        "g": list("abc") * 10,
    }
    fit, accepted = gr.ols("y ~ x + z + g", data), 0
    for text in texts(seed):
        for call in lambda text: gr.ols(f"y ~ {text}", data), fit.test:
            with suppress(gr.DataError, gr.FormulaError):
                accepted += bool(call(text))
    assert accepted > 20


PIECES = {
    "response": [
        "y", "k", "g", "b", "cbind(k, 9 - k)", "cbind(k)", "cbind(g, k)", "cbind(k, x, z)", "y + k",
        "factor(k)", "offset(x)", "ifelse(b, g, 'z')", "g %in% c('a')", "y > 0", "1", "", ".",
    ],
    "term": [
        "x", "z", "g", "b", "k", "t", "y", "1", "0", ".", "x:g", "x %in% g", "g[x]", "g[x, z]",
        "g[g]", "g[]", "g[1]", "g[[x]]", "g[log(x)]", "g[t]", "g[y]", "g[.]", "g[x - 1]", "g:k[x]",
        "g^k", "g[offset(x)]", "g[poly(x, 2)]", "offset(x)", "offset(g)", "offset()", "offset(1)",
        "offset(x):z", "offset(x, z)", "offset(poly(x, 2))", "offset(t)", "cbind(x, z)",
        "factor(k)", "factor()", "factor(1)", "factor(g, levels=c('b', 'a'))",
        "factor(k, labels=1)",
        "relevel(g, 'b')", "relevel(x, g)", "ifelse(b, x, z)", "ifelse(x > z, 'u', 1)",
        "ifelse(g, 1, 2)", "ifelse(b, t, g)", "ifelse(1, 2, 3)", "I(g %in% c('a', 1))",
        "I(k %in% c())", "I(x %in% z)", "I(t %in% 1)", "I(b | x > z)", "I(!b)", "(x | g)",
        "interaction(g, k)", "as.numeric(g)", "pmax(x, g)", "`no such`", "I(2 * x)",
    ],
}  # fmt: skip
SHAPES = ["{} ~ {}", "{} ~ {} | {}", "{} ~ {} | {} ~ {}", "{} ~ {} | {} | {} ~ {}"]
FITTERS = [
    *[(gr.ols, 1), (partial(gr.glm, family="poisson"), 1), (gr.iv, 2), (gr.iv, 3)] * 2,
    (gr.ols, 0), (gr.logit, 0), (gr.logit, 1), (gr.multinomial, 0), (gr.ols_many, 0),
    (gr.select, 0), (partial(gr.ridge, penalty=1), 0), (partial(gr.ols_rolling, window=20), 0),
]  # fmt: skip


def formulas_with_parts(rng, count):
    """Yield fitters with formulas, of which most have the parts that the fitter takes."""

    def pick(choices, usual=0):
        return choices[rng.integers(usual if usual and rng.random() < 0.6 else len(choices))]

    def side():
        terms = [pick(PIECES["term"], 5) for _ in range(rng.integers(1, 3))]
        return pick([" + ", ":", " * ", " - ", " / ", " | ", " ~ "], 1).join(terms)

    for _ in range(count):
        fitter, shape = pick(FITTERS)
        shape = SHAPES[shape] if rng.random() < 0.9 else pick(SHAPES)
        yield fitter, shape.format(pick(PIECES["response"], 2), *(side() for _ in range(4)))


def mixed_table(rng):
    table = pd.DataFrame(rng.uniform(size=(40, 3)), columns=["y", "x", "z"])
    return table.assign(
        g=rng.choice(list("abc"), 40),
        k=rng.integers(0, 4, 40),
        b=rng.random(40) < 0.5,
        t=pd.date_range("2024-01-01", periods=40),
    )


def test_formulas_with_parts(rng, tmp_path):
    table, accepted = mixed_table(rng), 0
    for fitter, text in formulas_with_parts(rng, 600):
        try:
            fit = fitter(text, table)
        except (gr.DataError, gr.FormulaError):
            continue
        accepted += 1
        fit.save(tmp_path / "fit")
        loaded = gr.load(tmp_path / "fit")
        assert str(loaded) == str(fit), text
        with suppress(gr.DataError):
            loaded.predict(table)
    assert accepted > 50


@pytest.mark.parametrize(
    ("fitter", "text", "message"),
    [
        (gr.ols, "factor(k) ~ x | g", "Write this response without them"),
        (gr.iv, "factor(k) ~ 1 | x ~ z", "Write this response without them"),
        (gr.ols, "cbind(k, 9 - k) ~ x | g", "for the binomial families"),
        (gr.iv, "cbind(k, 9 - k) ~ 1 | x ~ z", "for the binomial families"),
        (partial(gr.glm, family="poisson"), "cbind(k, 9 - k) ~ x | g", "for the binomial families"),
        (gr.ols, "g ~ x:g", "g is the response"),
        (gr.multinomial, "g ~ x:g", "g is the response"),
        (gr.ols_many, "y + x ~ 0", "no columns"),
        (gr.iv, "y ~ x:g | x ~ z", "adds no column"),
        (gr.iv, "y ~ x:g | x + b ~ z + k", "adds no column"),
        (gr.ols, "y ~ x:g | k[x]", "Add x to the regressors"),
    ],
)
def test_formulas_that_parse_but_make_no_model(fitter, text, message, rng):
    with pytest.raises((gr.DataError, gr.FormulaError), match=message):
        fitter(text, mixed_table(rng))


@pytest.mark.parametrize("solver", ["auto", "qr"])
def test_effects_alone_that_fit_exactly(solver, rng, xp, capfd):
    table = mixed_table(rng).drop(columns="t")
    fit = gr.ols("k ~ 1 | k", on_backend(table, xp), solver=solver)
    np.testing.assert_allclose(xp.host(fit.fitted), table.k, atol=1e-12)
    assert fit.rsquared == 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "options",
    [
        {"cov": "HC3"},
        {"cov": "CR2", "cluster": "g"},
        {"cov": "DK", "time": "g"},
        {"cov": "HAC"},
        {"cov": "HAC", "time": "t"},
        {"cluster": ["g", "b"]},
    ],
)
def test_effects_alone_under_a_robust_covariance(options, rng):
    table = mixed_table(rng)
    fit = gr.ols("y ~ 1 | k", table, **options)
    assert fit.se.shape == (0,)
    dummies = gr.ols("y ~ C(k)", table)
    np.testing.assert_allclose(fit.influence().to_pandas(), dummies.influence().to_pandas())
    with pytest.raises(gr.DataError, match="only absorbed effects"):
        fit.with_cov().bootstrap()


@pytest.mark.parametrize("family", ["gaussian", "gamma", "inverse_gaussian"])
@pytest.mark.parametrize("terms", ["1", "x"])
def test_effects_under_links_that_have_units(family, terms, rng):
    table = mixed_table(rng)
    fit = gr.glm(f"I(y + 1) ~ {terms} | k", table, family=family)
    dummies = gr.glm(f"I(y + 1) ~ {terms} + C(k)", table, family=family)
    np.testing.assert_allclose(fit.fitted, dummies.fitted, rtol=1e-8)


def test_a_chosen_model_keeps_an_offset_of_dates(rng):
    table, text = mixed_table(rng), "y ~ x + offset(t)"
    found = gr.select(text, table, keep=["x"]).predict(table)
    np.testing.assert_allclose(found, gr.ols(text, table).predict(table), rtol=1e-9)


def places(value):
    for key in (
        value.keys()
        if isinstance(value, dict)
        else range(len(value))
        if isinstance(value, list)
        else ()
    ):
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("storage/saved/*.gpureg")), ids=lambda path: path.stem
)
def test_headers_with_one_wrong_value(path, tmp_path, rng):
    wrong, refused = [None, -1, 10**30, 0.5, "x", [], [[]], {}, True, {"$array": "0.npy"}], 0
    with zipfile.ZipFile(path) as source:
        entries = {name: source.read(name) for name in source.namelist()}
    for _ in range(200):
        header = json.loads(entries["model.json"])
        spots = list(places(header))
        parent, key = spots[rng.integers(len(spots))]
        parent[key] = wrong[rng.integers(len(wrong))]
        with zipfile.ZipFile(tmp_path / "model", "w") as target:
            for name, content in (entries | {"model.json": json.dumps(header)}).items():
                target.writestr(name, content)
        try:
            model = gr.load(tmp_path / "model")
            str(model.fit() if isinstance(model, gr.Accumulator) else model)
        except gr.DataError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    "name", ["a.csv", "r.csv", "a.csv.gz", "a.csv.bz2", "a.parquet", "a.arrow"]
)
def test_files_with_a_few_wrong_bytes(name, tmp_path, rng):
    table = pd.DataFrame({"y": rng.normal(size=12), "g": list("abc") * 4, "k": [1, 2] * 6})
    table["t"], table["c"] = pd.date_range("2024-01-01", periods=12), table.g.astype("category")
    path, outcomes = tmp_path / name, set()
    if name == "r.csv":
        table.to_csv(path, quoting=2, index_label=False)
    elif name == "a.arrow":
        table.to_feather(path, compression="uncompressed")
    elif name == "a.parquet":
        table.to_parquet(path, compression=None)
    else:
        table.to_csv(path)
    whole = np.fromfile(path, np.uint8)
    for _ in range(300):
        content = whole[: rng.integers(10 * len(whole)) + 1].copy()
        content[rng.integers(len(content), size=2)] = rng.choice(list(b'\0\xff\x7f\n\r",\\ 1a'), 2)
        content.tofile(path)
        try:
            gr.ols(str(rng.choice(["y ~ g + t", "y ~ c + C(k)", "y ~ ."])), path)
            outcomes.add("fitted")
        except (gr.DataError, gr.FormulaError):
            outcomes.add("refused")
    assert "refused" in outcomes
