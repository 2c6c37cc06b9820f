"""What counts as a constant, a dependency and an exact fit, alone and in a batch."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, exact_fit, on_backend
from threadpoolctl import threadpool_limits

import gpureg as gr
from gpureg.linalg import rank

CLOCKS = {
    "float32 minutes": lambda n: (1.7e9 + 60 * np.arange(n)).astype(np.float32),
    "float32 steps": lambda n: (1 + np.arange(n) % 2 * 2.0**-23).astype(np.float32),
    "float16 years": lambda n: (2000 + np.arange(n) % 5).astype(np.float16),
    "int64 nanoseconds": lambda n: 1_700_000_000_000_000_000 + 1024 * (np.arange(n) % 7),
    "float64 counter": lambda n: 1e15 + np.arange(n) % 3,
}
each_clock = pytest.mark.parametrize("clock", CLOCKS)


def timed(clock, n_rows, rng):
    """Return X with a coarse column, the same less its first row in float64, and a response."""
    t = CLOCKS[clock](n_rows)
    X = np.column_stack([t, rng.integers(-9, 9, n_rows).astype(t.dtype)])
    moved = (X - X[0]).astype(float)
    return X, moved, (moved / moved.std(axis=0)).sum(axis=1) + rng.normal(size=n_rows) / 5


@each_clock
@pytest.mark.parametrize("n_rows", [8, 40_000])
def test_a_column_that_varies_in_its_last_digits_is_kept(clock, n_rows, xp, rng):
    if clock == "float16 years" and xp.name.startswith("strict"):
        pytest.skip("the Array API has no float16")
    X, moved, y = timed(clock, n_rows, rng)
    fit, (coef, se, _) = gr.ols(xp(X, None), xp(y)), exact_fit(moved, y)
    assert_close(xp.host(fit.coef)[1:], coef[1:], 1e-9)
    assert_close(xp.host(fit.se)[1:], se[1:], 1e-9)


def _accumulated(X, y):
    return gr.Accumulator().update(X[:30], y[:30]).update(X[30:], y[30:]).fit().coef


FITTERS = {
    "ridge": lambda X, y: gr.ridge(X, y).coef,
    "lasso": lambda X, y: gr.lasso(X, y, penalty=0.01).coef,
    "pcr": lambda X, y: gr.pcr(X, y).coef,
    "best": lambda X, y: gr.select(X, y).fit.coef,
    "forward": lambda X, y: gr.select(X, y, method="forward").fit.coef,
    "many": lambda X, y: gr.ols_many(X, y).coef[0],
    "by": lambda X, y: gr.ols_by(X, y, by=np.arange(len(y)) < 40).coef[1],
    "accumulator": _accumulated,
}


@each_clock
@pytest.mark.parametrize("fitter", FITTERS)
def test_every_fitter_keeps_it(clock, fitter, rng):
    X, moved, y = timed(clock, 80, rng)
    assert_close(FITTERS[fitter](X, y)[1:], FITTERS[fitter](moved, y)[1:], 1e-7)


@pytest.mark.parametrize("n_rows", [20, 700])
def test_a_dependency_among_float32_times_is_found(n_rows, xp, rng):
    start, length = 1.7e9 + 600 * np.arange(n_rows), rng.uniform(0, 4000, n_rows)
    X = np.column_stack([start, length, start + length])
    with pytest.warns(gr.FitWarning, match="aliased"):
        assert gr.ols(xp(X, np.float32), xp(rng.normal(size=n_rows))).aliased == ["x3"]


@pytest.mark.parametrize("width", [3, 300])
def test_constants_stay_constants(width, rng):
    X, y = rng.normal(size=(200, width)), rng.normal(size=200)
    X[:, 1], X[:, 2] = np.sin(X[:, 0]) ** 2 + np.cos(X[:, 0]) ** 2, 0.7
    assert not gr.ridge(X, y, penalty=0.1, weights=rng.random(200)).coef[2:4].any()
    with pytest.warns(gr.FitWarning, match="aliased"):
        assert gr.ols(X[:, :3], y).aliased == ["x2", "x3"]


NOISY = {
    "microseconds": lambda i, e: (i, 1_700_000_000_000_000 + 1000 * i + e),
    "nanoseconds of a day": lambda i, e: (i, 86_400_000_000_000 // len(i) * i + e),
    "float32 counts": lambda i, e: (i, (1.2e7 + e).astype(np.float32)),
    "a far predictor": lambda i, e: (1e15 + i, i + e * len(i) / 5000),
}


@pytest.mark.parametrize("kind", NOISY)
@pytest.mark.parametrize("n_rows", [50, 60_000])
def test_real_noise_is_no_exact_fit(kind, n_rows, xp, rng):
    x, y = NOISY[kind](np.arange(n_rows), rng.integers(-3, 4, n_rows))
    fit, (coef, se, rss) = gr.ols(xp(x), xp(y, None)), exact_fit(x, y)
    assert_close([xp.host(fit.se)[1], fit.rss], [se[1], rss], 1e-10)
    assert_close(xp.host(fit.coef), coef, 1e-10)


def test_searches_and_batches_see_that_noise_too(rng):
    X = np.column_stack([np.arange(300.0), rng.integers(0, 9, 300)])
    y = 1.7e15 + X @ [1000, 2] + rng.integers(-3, 4, 300)
    _, se, rss = exact_fit(X, y)
    assert_close(gr.ols_many(X, y).se[0], se, 1e-6)
    assert_close(gr.ols_by(X, y, by=np.zeros(300)).se[0], se, 1e-6)
    assert_close(gr.select(X, y).fit.rss, rss, 1e-6)
    y = 1.7e15 + X[:, 1]
    assert_close(gr.lasso(X, y, penalty=0).coef[2], 1, 1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_a_computed_response_is_exact(seed):
    rng = np.random.default_rng(seed)
    n_rows, width = [(60, 3), (300, 40), (50_000, 5)][seed % 3]
    X = rng.normal(size=(n_rows, width)) + rng.choice([0, 5, 2000])
    with pytest.warns(gr.FitWarning, match="exact"):
        assert gr.ols(X, 0.3 + X @ rng.normal(size=width)).rss == 0


def test_an_exact_fit_keeps_a_small_step_in_a_large_response():
    x = np.arange(20) % 2
    with pytest.warns(gr.FitWarning, match="exact"):
        fit = gr.ols(x, 1.7e15 + x)
    assert_close([*fit.coef, fit.rsquared], [1.7e15, 1, 1], 1e-14)


def test_only_deficient_groups_are_judged_again(xp, rng, monkeypatch):
    X, y, g = rng.normal(size=(300, 3)), rng.normal(size=300), np.arange(300) % 10
    X[g == 3, 1], X[g == 7, 2] = 2 * X[g == 3, 0], 0.1
    sizes, qr_upper = [], rank.qr_upper
    monkeypatch.setattr(rank, "qr_upper", lambda m: sizes.append(m.shape[0]) or qr_upper(m))
    with pytest.warns(gr.FitWarning, match="Rank deficient in 2 of 10"):
        batch = gr.ols_by(xp(X), xp(y), by=xp(g, None))
    assert set(sizes) == {2}
    for key, kept in {0: [0, 1, 2], 3: [0, 2], 7: [0, 1], 9: [0, 1, 2]}.items():
        expected = np.full((2, 4), np.nan)
        expected[:, [0, *np.add(kept, 1)]] = exact_fit(X[g == key][:, kept], y[g == key])[:2]
        assert_close([xp.host(batch.coef)[key], xp.host(batch.se)[key]], expected, 1e-10)


def test_a_key_may_be_an_entry_of_an_array(xp, rng):
    g = xp(np.arange(40) % 4, None)
    batch = gr.ols_by(xp(rng.normal(size=40)), xp(rng.normal(size=40)), by=g)
    assert_close(xp.host(batch[g[2]].coef), xp.host(batch.coef)[2], 1e-13)
    with pytest.raises(KeyError, match="no fit"):
        batch[[1, 2]]


@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
@pytest.mark.parametrize("right", ["x + f", "x * f", "x + C(f, contr.sum)", "f + x + z"])
def test_a_member_without_the_baseline_agrees_with_its_batch(right, xp, rng):
    table = pd.DataFrame(rng.normal(size=(120, 3)), columns=["x", "y", "z"])
    table = table.assign(f=list("pqrs") * 30, g=np.arange(120) // 40).query("g != 1 or f != 'p'")
    table.loc[table.g == 2, "z"] = 2 * table.x
    batch = gr.ols_by(f"y ~ {right}", on_backend(table, xp), by="g")
    for key in range(3):
        member, alone = batch[key], gr.ols(f"y ~ {right}", table[table.g == key])
        for name in ("coef", "se", "pvalues"):
            expected = xp.host(getattr(batch, name))[key]
            assert_close(xp.host(getattr(member, name)), expected, 1e-9)
            assert_close(getattr(pickle.loads(pickle.dumps(member)), name), expected, 1e-9)
        assert_close(xp.host(member.fitted), alone.fitted, 1e-9)
        if key != 1:
            assert_close(xp.host(member.coef), alone.coef, 1e-9)
    assert np.isnan(xp.host(batch[1].coef)[0])
    assert "lack the levels" in " ".join(str(batch[1]).split())


@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
def test_such_a_member_tests_only_what_its_rows_determine(rng):
    table = pd.DataFrame({"y": rng.normal(size=40), "f": list("pqrs") * 5 + list("qrss") * 5})
    member = gr.ols_by("y ~ f", table, by=np.arange(40) // 20)[1]
    alone = gr.ols("y ~ f", table[20:])
    assert_close(member.test("f[T.r] = f[T.q]").pvalue, alone.pvalues[1], 1e-10)
    with pytest.raises(gr.DataError, match="rows lack"):
        member.test("f[T.q] = 0")


@pytest.mark.parametrize("n_groups", [1, 3])
def test_it_is_kept_where_other_columns_stand_for_the_intercept(n_groups, xp, rng):
    X, moved, y = timed("float32 minutes", 12, rng)
    dummies = np.eye(n_groups)[np.arange(12) % n_groups]
    fit = gr.ols(xp(np.hstack([dummies, X]), np.float32), xp(y), intercept=False)
    expected = exact_fit(np.hstack([dummies, moved]), y, intercept=False)[0]
    assert_close(xp.host(fit.coef)[-2:], expected[-2:], 1e-9)


def test_the_memory_of_nested_factors_is_what_the_limit_assumes(rng):
    unit = np.arange(8000) % 1000
    table = {"unit": unit, "firm": unit % 100, "y": rng.normal(size=8000)}
    gr.ols("y ~ C(firm)", table)
    tracemalloc.start()
    try:
        # Each thread has scratch space of its own, which is counted apart.
        with threadpool_limits(1), pytest.warns(gr.FitWarning, match="aliased"):
            fit = gr.ols("y ~ C(firm) + C(unit)", table)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 8 * len(fit.names) ** 2
    means = np.bincount(unit, table["y"]) / 8
    assert fit.rank == 1000
    assert_close(fit.fitted, means[unit], 0, 1e-10)
