"""Searches over terms, against R and against brute force."""

import _thread
import itertools
import threading

import formulaic
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, cases, conditioned, formula_fit, matrices, on_backend, x, y

import gpureg as gr
from gpureg.backend import threads
from gpureg.search.subsets import best


def check_subsets(case, xp):
    X, response, options, _ = matrices(case)
    method, values = case["options"]["method"].replace("exhaustive", "best"), case["values"]
    path = gr.select(
        xp(X), xp(response), method=method, max_terms=case["options"]["nvmax"], **options
    ).path
    assert list(path.index) == list(range(case["options"]["nvmax"] + 1))
    assert [set(terms) for terms in path["terms"][1:]] == [
        set(np.atleast_1d(each)) for each in values["selected"]
    ]
    if "rss" in values:
        for ours, theirs in {
            "rss": "rss",
            "rsquared": "r_squared",
            "rsquared_adj": "adj_r_squared",
            "cp": "cp",
        }.items():
            assert_close(path[ours][1:], values[theirs], 1e-8)
        assert_close(path["bic"][1:] - path["bic"][0] + np.log(len(X)), values["bic"], 1e-8)


@cases("subsets")
def test_subsets_match_leaps(case, xp):
    check_subsets(case, xp)


@cases("book", lambda case: case["options"]["kind"] == "subsets")
def test_subsets_match_the_book(case, xp):
    check_subsets(case, xp)


@cases("step")
def test_mixed_steps_match_r(case, xp):
    options, values = case["options"], case["values"]
    criterion = options["criterion"].lower()
    result = formula_fit(
        case, xp, gr.select, method="mixed", start=options["start"], criterion=criterion
    )
    path = result.path
    moves = [
        f"{'+' if len(b) > len(a) else '-'} {(set(a) ^ set(b)).pop()}"
        for a, b in itertools.pairwise(path["terms"])
    ]
    assert (moves, set(result.terms)) == (values["moves"], set(values["selected"]))
    assert_close(np.diff(path[criterion]), np.diff(values["criterion"]), 1e-7)
    assert_close(
        [result.fit.rss, getattr(result.fit, criterion)],
        [values["rss"], path[criterion].iloc[-1]],
        1e-10,
    )
    xp.host(result.fit.coef)


def random_table(rng, n=90):
    table = pd.DataFrame(rng.normal(size=(n, 4)) + rng.normal(size=(n, 1)), columns=list("uvst"))
    table = table.assign(
        a=rng.choice(list("pqr"), n), b=rng.choice(list("klmn"), n), w=rng.uniform(0.5, 2, n)
    )
    signal = np.column_stack(
        [
            table.u,
            table.v,
            table.a == "p",
            table.u * (table.a == "q"),
            table.u * table.v,
            table.b == "k",
        ]
    )
    return table.assign(
        y=signal @ (rng.normal(size=6) * rng.integers(0, 2, 6)) + rng.normal(size=n)
    )


@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.parametrize("seed", range(24))
@pytest.mark.filterwarnings("ignore:No estimate")
def test_best_subset_is_that_of_brute_force(seed, pruned, monkeypatch):
    if pruned:
        monkeypatch.setattr(best, "_EXHAUSTIVE", 0)
    rng = np.random.default_rng(seed)
    table, criterion = random_table(rng), ["bic", "aic", "cp", "rsquared_adj"][seed % 4]
    terms = ["u", "v", "s", "a", "b", "I(u - s)" if seed % 3 else "t", "u:a", "u:v", "a:b"]
    keep, most = [(), ("s",), ("u:v",)][seed // 8], 4 if seed % 5 == 0 else 9
    table = table[(table.a != "r") | (table.b != "n")] if seed % 2 else table
    formula = f"y ~ {' + '.join(terms)}"
    result = gr.select(formula, table, criterion=criterion, keep=keep, max_terms=most, weights="w")

    design = formulaic.model_matrix(formula, table).rhs
    roots = np.sqrt(table.w.to_numpy())
    n = len(table)
    slices = dict(zip(["1", *terms], design.model_spec.term_indices.values(), strict=True))

    def fit(chosen):
        X = (
            design.to_numpy(float)[:, [j for term in ("1", *chosen) for j in slices[term]]]
            * roots[:, None]
        )
        coef, _, rank, _ = np.linalg.lstsq(X, table.y * roots, rcond=1e-10)
        return rank, ((table.y * roots - X @ coef) ** 2).sum()

    def score(rank, rss):
        variance = full[1] / (n - full[0])
        return {
            "bic": n * np.log(rss) + rank * np.log(n),
            "aic": n * np.log(rss) + 2 * rank,
            "cp": rss / variance + 2 * rank,
            "rsquared_adj": rss / (n - rank),
        }[criterion]

    full = fit(terms)
    subsets = (set(c) for size in range(most + 1) for c in itertools.combinations(terms, size))
    fits = [
        fit(each)
        for each in subsets
        if set(keep) <= each and all(set(t.split(":")) <= each for t in each)
    ]
    assert_close(score(result.fit.rank, result.fit.rss), min(score(*each) for each in fits), 1e-10)
    least = pd.DataFrame(fits).groupby(0)[1].min()
    assert_close(result.path["rss"], least[result.path.index + 1], 1e-10)
    assert pruned or len(result.path) == len(least)


@pytest.mark.parametrize("method", ["best", "forward", "backward", "mixed"])
def test_whole_terms_move_on_the_same_rows(method, xp, rng):
    table = random_table(rng, 400).assign(
        noise=rng.integers(0, 20, 400).astype(str), copy=lambda t: 2 * t.u
    )
    table["y"] = 0.25 * table.s + table.u * (table.a == "q") + rng.normal(size=400)
    table.loc[:9, "t"] = np.nan
    result = gr.select(
        "y ~ noise + s + t + u * a + copy", on_backend(table, xp), method=method, start="full"
    )
    # A forward search may pass through t on its way, and never takes a term back.
    assert set(result.terms) - {"t" if method == "forward" else ""} == {"s", "u", "a", "u:a"}
    for row in result.path.itertuples():
        assert "u:a" not in row.terms or {"u", "a"} <= set(row.terms)
        if not {"u", "copy"} <= set(row.terms):
            other = gr.ols(f"y ~ {' + '.join(('1', *row.terms))}", table[10:])
            assert_close(
                [row.aic, row.bic, row.rsquared_adj],
                [other.aic, other.bic, other.rsquared_adj],
                1e-10,
                1e-13,
            )
            assert method == "mixed" or row.Index == other.df_model
    same = gr.ols(f"y ~ {' + '.join(result.terms)}", table[10:], cluster="b")
    assert_close(xp.host(result.fit.with_cov(cluster="b").se), same.se, 1e-10)
    assert_close(xp.host(result.fit.residuals), [np.nan] * 10 + list(same.residuals), 0, 1e-11)
    assert_close(result.predict(table[list(result.terms[:-1])][10:]), same.fitted, 0, 1e-11)
    assert "ignore that search" in " ".join(str(result.fit).split())


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("method", ["best", "forward", "backward"])
def test_cross_validation_repeats_the_search(method, intercept, rng):
    X, response = conditioned(rng, 80, 6, 5, noise=2)
    folds, options = np.arange(80) % 4, {"method": method, "intercept": intercept}
    result, squares = gr.select(X, response, criterion="cv", cv=folds, **options), np.zeros(7)
    for test in (folds == fold for fold in range(4)):
        for size, terms in gr.select(X[~test], response[~test], **options).path["terms"].items():
            Z = np.column_stack(
                [np.full(80, float(intercept)), X[:, [int(term[1:]) - 1 for term in terms]]]
            )
            squares[size] += (
                (response - Z @ np.linalg.lstsq(Z[~test], response[~test])[0])[test] ** 2
            ).sum()
    assert_close(result.path["cv"], squares / 80, 1e-10)
    assert len(result.terms) == squares.argmin()
    chosen = X[:, [int(term[1:]) - 1 for term in result.terms]]
    for new in X, chosen, pd.DataFrame(X):
        assert_close(result.predict(new), result.fit.fitted, 1e-11)


def test_an_exact_fit_takes_the_fewest_terms(rng):
    X = rng.normal(size=(50, 6))
    for method in ("best", "forward", "backward", "mixed"):
        assert gr.select(X, X[:, 1] - X[:, 4], method=method).terms == ("x2", "x5")


def test_more_columns_than_rows(rng):
    X = rng.normal(size=(60, 500))
    response = X[:, :2] @ [4, 4] + rng.normal(size=60)
    assert gr.select(X, response, method="forward", criterion="cv").terms == ("x1", "x2")
    with pytest.warns(gr.FitWarning, match='criterion="cv"'):
        gr.select(X, response, method="forward")
    for options in {"method": "backward"}, {"method": "forward", "criterion": "cp"}:
        with pytest.raises(gr.DataError, match="more rows than columns"):
            gr.select(X, response, **options)


def test_256_terms_are_searched_and_257_refused(rng):
    X = rng.normal(size=(400, 257))
    response = X[:, [0, 255]] @ [1, 1] + rng.normal(size=400)
    found = gr.select(X[:, :256], response, max_terms=2)
    assert (found.terms, list(found.path.index)) == (("x1", "x256"), [0, 1, 2])
    with pytest.raises(gr.DataError, match=r"limit .* is 256"):
        gr.select(X, response)


@pytest.mark.parametrize(("criterion", "width"), [("cv", 64), ("aic", 250)])
def test_a_long_search_answers_an_interrupt(criterion, width, rng, interruptible, monkeypatch):
    monkeypatch.setattr(threads, "thread_limit", lambda: 3)
    gr.select(rng.normal(size=(80, 30)), rng.normal(size=80))
    timer = threading.Timer(0.3, _thread.interrupt_main)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        X = rng.normal(size=(width + 16, width))
        gr.select(X, X.sum(axis=1) + rng.normal(size=len(X)) * (width - 63.99), criterion=criterion)
    timer.join()
    # A worker that was just being started is not waited for, but must stop too.
    for worker in (each for each in threading.enumerate() if each.name.startswith("gpureg")):
        worker.join(20)
        assert not worker.is_alive()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": ["x2"]}, "no term 'x2'"),
        ({"keep": "x1", "max_terms": 0}, "max_terms"),
        ({"method": "all"}, "method must"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gr.DataError, match=message):
        gr.select(x, y, **options)


@pytest.mark.parametrize("seed", range(8))
def test_pruning_loses_no_best_subset(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 14)) @ (np.eye(14) + rng.normal(size=(14, 14)) * seed / 12)
    response = X @ rng.normal(size=14) * (seed % 2) + 3 * rng.normal(size=60)
    pruned = gr.select(X, response).path
    monkeypatch.setattr(best, "_EXHAUSTIVE", 14)
    assert pruned["terms"].equals(gr.select(X, response).path["terms"])


@pytest.mark.parametrize("method", ["best", "mixed"])
def test_another_size_on_the_path(method, rng, tmp_path):
    X = rng.normal(size=(80, 5))
    y = X @ [2, 0, 1, 0, 0.6] + rng.normal(size=80)
    found = gr.select(X, y, method=method)
    for size, terms in found.path["terms"].items():
        other, columns = found.with_size(size), [int(term[1:]) - 1 for term in terms]
        ones = np.column_stack([np.ones(80), X[:, columns]])
        assert other.terms == terms
        assert_close(other.predict(X), ones @ np.linalg.lstsq(ones, y)[0], 1e-10)
    with pytest.raises(gr.DataError, match="has no"):
        found.with_size(6)
    y += X[:, 1]
    with pytest.raises(gr.DataError, match="has changed"):
        found.with_size(1)
    found.save(tmp_path / "found")
    with pytest.raises(gr.DataError, match="no rows"):
        gr.load(tmp_path / "found").with_size(1)


@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
@pytest.mark.parametrize("method", ["best", "forward", "backward"])
def test_an_empty_level_does_not_hide_the_rest_of_its_term(method, rng):
    data = {"g": np.resize(list("abc"), 90), "x": rng.normal(size=90)}
    data["y"] = 3 * (data["g"] == "b") + rng.normal(size=90)
    found = gr.select("y ~ x + C(g, levels=['a', 'b', 'c', 'd'])", data, method=method)
    assert_close(found.path.rss, gr.select("y ~ x + g", data, method=method).path.rss, 1e-10)


@pytest.mark.parametrize(("right", "first"), [("0 + a + b", "a"), ("x:a + x:b", "x:a")])
def test_a_term_that_its_coding_ties_to_another_is_named(right, first, rng):
    d = {name: rng.choice(["p", "q", "r"], 60) for name in "ab"}
    d |= {"x": rng.normal(size=60), "y": rng.normal(size=60)}
    with pytest.warns(gr.FitWarning, match=f"b is tried only beside {first}"):
        gr.select(f"y ~ {right}", d)
    assert first in gr.select(f"y ~ {right}", d, keep=first).terms
