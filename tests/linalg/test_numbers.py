"""Numerical inputs that regression libraries commonly get wrong."""

import mpmath
import numpy as np
import pytest
from helpers import assert_close, e, exact_fit, x, y, z

import gpureg as gr

BASE_SE = [0.074536, 0.017817]


def test_base_fit(xp):
    fit = gr.ols(xp(x), xp(y))
    assert_close(xp.host(fit.coef), [1, 2], 1e-14)
    assert_close(xp.host(fit.se), BASE_SE, 0, 5e-7)
    assert fit.names == ["Intercept", "x1"]


def test_timestamps(xp):
    fit = gr.ols(xp(1.7e9 + 60 * x), xp(y))
    assert fit.rank == 2
    assert_close(xp.host(fit.coef)[1], 1 / 30, 1e-14)
    assert_close(xp.host(fit.fitted), 1 + 2 * x, 1e-14)


@pytest.mark.parametrize("unit", [1e7, 1e-7, 1e200, 1e-200])
@pytest.mark.parametrize("copies", [1, 5000])
def test_units_do_not_matter(unit, copies, xp):
    X, response = np.tile(np.column_stack([z, x]), (copies, 1)), np.tile(y + z / 9, copies)
    plain = gr.ols(X, response)
    for scaled in gr.ols(xp(X * [unit, 1]), xp(response)), gr.ols(xp(X), xp(response * unit)):
        assert_close(xp.host(scaled.tvalues), plain.tvalues, 1e-10)
        assert_close(xp.host(scaled.pvalues), plain.pvalues, 1e-9)
        assert_close(scaled.rsquared, plain.rsquared, 1e-12)


def test_float32_years_and_their_squares(xp):
    X = np.column_stack([2000 + x, (2000 + x) ** 2]).astype(np.float32)
    response = (x - 3) ** 2 + e
    fit = gr.ols(xp(X, np.float32), xp(response))
    assert_close(xp.host(fit.coef), exact_fit(X, response)[0], 1e-13)
    assert round(xp.host(fit.coef)[2], 4) == 1.0048


DUMMIES = np.eye(3)[[0, 1, 2, 0, 1, 2, 0, 1]]


@pytest.mark.parametrize("copies", [1, 5000])
@pytest.mark.parametrize(
    ("X", "lost"),
    [
        (np.column_stack([x, 2 * x, z]), 1),
        (np.column_stack([DUMMIES, x]), 2),
        (np.column_stack([x, np.full(8, 0.1), z]), 1),
        (np.column_stack([np.zeros(8), x, z]), 0),
    ],
    ids=["multiple", "dummies", "constant", "zero"],
)
def test_aliased_column(X, lost, copies, xp):
    X, response = np.tile(X, (copies, 1)), np.tile(y + z / 9, copies)
    with pytest.warns(gr.FitWarning, match=f"x{lost + 1}") as caught:
        fit = gr.ols(xp(X), xp(response))
    assert len(caught) == 1
    assert caught[0].filename == __file__
    reduced = gr.ols(np.delete(X, lost, axis=1), response)
    assert fit.aliased == [f"x{lost + 1}"]
    assert (fit.rank, fit.df_resid) == (reduced.rank, reduced.df_resid)
    for member in ("coef", "se", "tvalues"):
        expected = np.insert(getattr(reduced, member), lost + 1, np.nan)
        assert_close(xp.host(getattr(fit, member)), expected, 1e-10)
    assert np.isnan(xp.host(fit.vcov)[lost + 1]).all()
    assert_close([fit.fvalue, fit.aic], [reduced.fvalue, reduced.aic], 1e-10)
    assert_close(xp.host(fit.predict(xp(X[:8]))), reduced.fitted[:8], 1e-11)

    new = X[:3].copy()
    new[1, lost] += 1e-4
    with pytest.warns(gr.FitWarning, match="1 new row"):
        interval = fit.predict_interval(xp(new))
    assert np.isnan(interval.to_pandas()).all(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize("shape", [(3, 2), (3, 8), (1, 1), (40, 3000)])
def test_too_few_rows(shape, xp, rng):
    with pytest.raises(gr.DataError, match=r"ridge, lasso .*forward"):
        gr.ols(xp(rng.normal(size=shape)), xp(rng.normal(size=shape[0])))


def test_more_columns_than_rows_but_few_independent(xp):
    with pytest.warns(gr.FitWarning, match="x2"):
        fit = gr.ols(xp(np.outer(x, np.arange(1, 13))), xp(y))
    assert (fit.rank, fit.df_resid) == (2, 6)
    assert_close(xp.host(fit.se)[:2], BASE_SE, 0, 5e-7)


@pytest.mark.parametrize("copies", [1, 5000])
@pytest.mark.parametrize(
    ("coef", "rsquared"), [([0.7, 0, 0], np.nan), ([0, 0, 0], np.nan), ([1, 2, 0], 1)]
)
def test_exact_fit(coef, rsquared, copies, xp):
    X = np.tile(np.column_stack([x, z]), (copies, 1))
    with pytest.warns(gr.FitWarning, match="exact"):
        fit = gr.ols(xp(X), xp(coef[0] + X @ coef[1:]))
    assert_close(xp.host(fit.coef), coef, 1e-15)
    assert (fit.rss, fit.rse) == (0, 0)
    assert_close(fit.rsquared, rsquared, 0)
    assert not xp.host(fit.se).any()
    assert not xp.host(fit.residuals).any()
    undefined = [*xp.host(fit.tvalues), *xp.host(fit.pvalues), fit.fvalue, fit.f_pvalue, fit.aic]
    assert np.isnan(undefined).all()
    assert "exact" in str(fit)


def test_p_values_that_underflow(xp):
    line = np.arange(400.0)
    fit = gr.ols(xp(line), xp(1 + 2 * line + np.tile(e, 50) / 100))
    t = mpmath.mpf(float(xp.host(fit.tvalues)[1]))
    tail = mpmath.betainc(199, 0.5, 0, 398 / (398 + t**2), regularized=True)
    assert xp.host(fit.pvalues)[1] == 0
    assert_close(xp.host(fit.log10_pvalues)[1], float(mpmath.log10(tail)), 1e-13)
    assert "<1e-300" in str(fit.summary())
    assert "p < 1e-300" in str(fit.summary())


@pytest.mark.parametrize(("t", "df"), [(38, 1e7), (45, 3000), (1e4, 1e9), (1e200, 2), (36.4, 1e6)])
def test_far_tail_of_t(t, df):
    from gpureg.backend.tails import log10_t_two_sided

    with mpmath.workdps(60):
        t, df = mpmath.mpf(t), mpmath.mpf(df)

        def log_density(s):
            return -(df + 1) / 2 * mpmath.log1p(s * s / df)

        decay = (df + t * t) / ((df + 1) * t)
        area = decay * mpmath.quad(
            lambda s: mpmath.exp(log_density(t + decay * s) - log_density(t)), [0, 10, mpmath.inf]
        )
        scale = 2 / (mpmath.sqrt(df) * mpmath.beta(df / 2, 0.5))
        expected = (log_density(t) + mpmath.log(area * scale)) / mpmath.log(10)
    assert_close(log10_t_two_sided(np.array([float(t)]), float(df)), [expected], 1e-10)


def test_zero_weights(xp):
    wild = np.where(x < 4, y, 1e30)
    fit = gr.ols(xp(x), xp(wild), weights=xp([1, 1, 1, 1, 0, 0, 0, 0]))
    assert (fit.nobs, fit.df_resid, fit.n_dropped) == (4, 2, 0)
    assert round(xp.host(fit.se)[1], 4) == 0.0632
    assert_close(fit.loglik, gr.ols(x[:4], y[:4]).loglik, 1e-12)
    assert_close(xp.host(fit.fitted), 1 + 2 * x, 1e-13)
    with pytest.raises(gr.DataError, match="weights has a negative value in row 2"):
        gr.ols(xp(x), xp(y), weights=xp([1, 1, -1, 1, 1, 1, 1, 1]))
    with pytest.raises(gr.DataError, match="every weight is 0"):
        gr.ols(xp(x), xp(y), weights=xp(np.zeros(8)))


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    memory = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    memory[...] = array
    return memory


@pytest.mark.parametrize("xp", ["numpy", "numba"], indirect=True)
@pytest.mark.parametrize(
    "stored",
    [
        read_only,
        unaligned,
        np.asfortranarray,
        lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
        lambda a: np.repeat(a, 3, axis=0)[::3],
        lambda a: np.flip(np.flip(a).copy()),
        lambda a: a.astype(">f8"),
        lambda a: a.astype(np.longdouble),
        lambda a: a.astype(np.uint8),
        lambda a: a.astype(object),
        np.ma.array,
        np.ndarray.tolist,
    ],
)
def test_any_storage_gives_the_same_answer(stored, xp, rng, small_blocks):
    X, response, weights = (
        rng.integers(1, 200, size).astype(float) for size in [(900, 3), 900, 900]
    )
    inputs = [stored(array) for array in (X, response, weights)]
    fit = gr.ols(*inputs[:2], weights=inputs[2])
    coef, se, _ = exact_fit(X, response, weights)
    assert_close(fit.coef, coef, 1e-11)
    assert_close(fit.se, se, 1e-12)
    assert_close(fit.fitted, fit.predict(inputs[0]), 1e-12)
    for given, original in zip(inputs, (X, response, weights), strict=True):
        assert np.array_equal(given, original)


def test_memory_map(tmp_path):
    np.save(tmp_path / "x.npy", x)
    assert_close(gr.ols(np.load(tmp_path / "x.npy", mmap_mode="r"), y).coef, [1, 2], 1e-14)


def test_masked_is_missing():
    masked = np.ma.array(x.astype(int), mask=x == 5)
    with pytest.raises(gr.DataError, match=r"X has a missing value .* x1, row 5"):
        gr.ols(masked, y)
    fit = gr.ols(masked, y, missing="drop")
    assert_close(fit.coef, exact_fit(x[x != 5], y[x != 5])[0], 1e-13)
    assert np.isnan(fit.residuals).tolist() == (x == 5).tolist()


XZ = np.column_stack([x, z])


def changed(array, where, value):
    array = np.array(array)
    array[where] = value
    return array


@pytest.mark.parametrize(
    ("X", "response", "options", "message"),
    [
        (y, XZ, {}, r"y must be one column.*\(X, y\)"),
        (XZ + 1j, y, {}, "X holds complex"),
        (XZ, y + 1j, {}, "y holds complex"),
        (XZ[:0], y[:0], {}, "has no rows"),
        (XZ, y[:7], {}, "y has 7 rows"),
        (XZ, y, {"weights": z[:3]}, "weights has 3 rows"),
        (XZ[:, :, None], y, {}, "X must have one or two dimensions"),
        (changed(XZ, ([6, 3], [0, 1]), np.nan), y, {}, "X has a missing .* column x2, row 3"),
        (XZ, changed(y, 4, np.nan), {}, "y has a missing .* row 4"),
        (XZ, y, {"offset": changed(z, 1, np.nan)}, "offset has a missing .* row 1"),
        (changed(XZ, (2, 0), np.nan), y, {"weights": x != 2}, "X has a missing .* row 2"),
        (changed(XZ, (5, 0), -np.inf), y, {}, "X has an infinite .* column x1, row 5"),
        (changed(XZ, 5, [np.nan, np.inf]), y, {"missing": "drop"}, "infinite .* x2, row 5"),
        (XZ, y, {"weights": changed(z, 7, np.inf)}, "weights has an infinite .* row 7"),
        (XZ, y * np.nan, {"missing": "drop"}, "every row has a missing value"),
        (XZ[:, :0], y, {"intercept": False}, "no columns"),
    ],
)
def test_bad_input_names_its_cause(X, response, options, message, xp):
    options = {k: xp(v, None) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    with pytest.raises(gr.DataError, match=message):
        gr.ols(xp(X, None), xp(response, None), **options)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (x.astype(str), {}, "X must hold numbers"),
        ([[1, 2], [3]], {}, "not a rectangular"),
        (None, {}, "X must be an array"),
        (XZ, {"names": ["a"]}, "names has 1 entries"),
        (XZ, {"names": ["a", "a"]}, "'a' twice"),
        (XZ, {"solver": "svd"}, "solver must be one of"),
        (XZ, {"missing": "skip"}, "missing must be one of"),
        (XZ, {"intercept": "no"}, "intercept must be one of"),
        (XZ, {"weights": "w"}, "names a column"),
        (np.zeros((8, 20_000)), {}, "limit is 20,000"),
    ],
)
def test_bad_arguments(X, options, message):
    with pytest.raises(gr.DataError, match=message):
        gr.ols(X, y, **options)
