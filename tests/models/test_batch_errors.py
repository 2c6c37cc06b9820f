"""Robust errors, several keys, values for each row, and the verdicts of a batch's members."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, coefficient_error, exact_fit, on_backend

import gpureg as gr

pytestmark = pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
COVS = [{"cov": "HC0"}, {"cov": "HC1"}, {"cov": "HC2"}, {"cov": "HC3"}]
COVS += [{"cov": "HAC"}, {"cov": "HAC", "lags": 9}]


@pytest.fixture
def table(rng):
    data = pd.DataFrame(rng.normal(size=(500, 3)), columns=["x", "z", "o"])
    data["g"] = rng.choice(4, 500, p=[0.6, 0.25, 0.1, 0.05])
    data["s"] = rng.choice(["p", "q"], 500)
    for name in ("y", "u", "v"):
        data[name] = data.g * data.x + rng.normal(size=500) * (1 + data.z.abs())
    data.loc[[5, 6, 400], "x"], data.loc[::9, "v"] = np.nan, np.nan
    return data.assign(
        w=rng.uniform(size=500) * (rng.random(500) > 0.05), f=rng.integers(0, 4, 500)
    )


def check_errors(batch, key, alone, host=np.asarray):
    number, member = batch.keys.index(key), batch[key]
    for name in ("coef", "se", "pvalues", "fvalue", "f_pvalue", "nobs"):
        assert_close(host(getattr(batch, name))[number], getattr(alone, name), 1e-9)
    assert_close(host(batch.conf_int(0.9))[number], alone.conf_int(0.9), 1e-9)
    assert_close(host(member.vcov), alone.vcov, 1e-8)
    assert_close(member.aic, alone.aic, 1e-10)
    assert member._covariance.description == alone._covariance.description


@pytest.mark.parametrize("errors", COVS, ids=lambda errors: "-".join(map(str, errors.values())))
def test_robust_errors_equal_those_of_each_fit(errors, table, small_blocks):
    check_robust(errors, table, table, np.asarray)


@pytest.mark.parametrize("cov", ["HC3", "HAC"])
def test_robust_errors_on_every_backend(cov, table, xp, small_blocks):
    small_blocks(8000)
    check_robust({"cov": cov}, table, on_backend(table, xp), xp.host)


def check_robust(errors, table, data, host):
    options = {"weights": "w", "offset": "o", **errors}
    groups = gr.ols_by("y ~ x + z", data, by="g", **options)
    for key in (0, 3):
        check_errors(groups, key, gr.ols("y ~ x + z", table[table.g == key], **options), host)
    responses = gr.ols_many("y + u + v ~ x + z", data, **options)
    for key in ("u", "v"):
        check_errors(responses, key, gr.ols(f"{key} ~ x + z", table, **options), host)


@pytest.mark.parametrize("cov", ["classical", "HC1", "HC3", "HAC"])
def test_frequencies(cov, table, small_blocks):
    table.loc[::20, "f"] = 30
    repeated, options = table.loc[table.index.repeat(table.f)], {"weights": "w", "cov": cov}
    groups = gr.ols_by("y ~ x", table, by="g", frequencies="f", **options)
    check_errors(groups, 1, gr.ols("y ~ x", repeated[repeated.g == 1], **options))
    responses = gr.ols_many("y + v ~ x", table, frequencies="f", **options)
    for key in responses:
        check_errors(responses, key, gr.ols(f"{key} ~ x", repeated, **options))


def test_errors_that_are_undefined(table):
    table["lone"] = (table.index == table.index[table.g == 1][0]) * 1.0
    table.loc[table.g == 2, "y"] = 2 * table.x
    fits = gr.ols_by("y ~ x + lone", table, by="g", cov="HC3")
    assert fits.reasons.tolist()[:3] == ["rank deficient", "row of leverage 1", "rank deficient"]
    for key in range(3):
        check_errors(fits, key, gr.ols("y ~ x + lone", table[table.g == key], cov="HC3"))
    check_errors(
        gr.ols_many("u ~ lone", table, cov="HC2"), "u", gr.ols("u ~ lone", table, cov="HC2")
    )
    with pytest.warns(gr.FitWarning, match="Too many lags in 1 of 4"):
        fits = gr.ols_by("u ~ x", table, by="g", cov="HAC", lags=35)
    assert np.isnan(fits.se[:, 0]).tolist() == [False, False, False, True]


@pytest.mark.parametrize("cov", ["HC1", "HC3", "HAC"])
def test_rows_without_residuals_are_given_as_the_reason(cov, table, xp):
    # In group 0 no untreated row responds, so nothing measures the intercept's variance.
    table = table.assign(treated=(table.s == "q") * 1.0)
    table["y"] *= np.where(table.g == 0, table.treated, 1.0)
    own, words = table[table.g == 0], "rows without residuals"
    with pytest.warns(gr.FitWarning, match="Rows without residuals in 1 of 4"):
        groups = gr.ols_by("y ~ treated", on_backend(table, xp), by="g", cov=cov)
    assert groups.reasons.tolist() == [words, "", "", ""]
    assert_close(xp.host(groups.se)[0], [None, gr.ols("y ~ treated", own, cov=cov).se[1]], 1e-9)
    responses = gr.ols_many("y + u + v ~ treated", on_backend(own, xp), cov=cov)
    assert responses.reasons.tolist() == [words, "", ""]
    windows = gr.ols_rolling("y ~ treated", on_backend(own[:45], xp), window=40, cov=cov)
    assert pickle.loads(pickle.dumps(windows)).reasons[-1] == words
    for member in (groups[0], responses["y"], windows[-1]):
        assert "residuals." in str(member) and "residuals." not in str(groups[1])


def test_several_columns_make_a_key(table, xp):
    table = table[(table.g != 1) | (table.s == "q")].assign(big=lambda d: d.z > 0)
    table.loc[table.index[:3], "s"] = None
    expected = dict(list(table.groupby(["s", "g", "big"])))
    fits = gr.ols_by("y ~ x", on_backend(table, xp), by=["s", "g", "big"])
    assert fits.keys == list(expected)
    assert fits.table().index.names == ["s", "g", "big", "name"]
    check_errors(fits, ("q", 1, True), gr.ols("y ~ x", expected["q", 1, True]), xp.host)
    for by in (table[["s", "g", "big"]], [table.s, "g", table.big.to_numpy()]):
        assert_close(gr.ols_by("y ~ x", table, by=by).se, xp.host(fits.se), 1e-9)


def test_values_for_each_row_of_groups(table, xp, small_blocks):
    data, options = on_backend(table, xp), {"weights": "w", "offset": "o"}
    fits, expected = gr.ols_by("y ~ x + z", data, by=["g", "s"], **options), np.empty((2, 500))
    for _, rows in table.groupby(["g", "s"]):
        alone = gr.ols("y ~ x + z", rows, **options)
        expected[:, rows.index] = alone.fitted, alone.residuals
    assert_close([xp.host(fits.fitted), xp.host(fits.residuals)], expected, 0, 1e-11)
    assert_close(xp.host(fits.predict(data)), expected[0], 0, 1e-11)
    assert_close(pickle.loads(pickle.dumps(fits)).predict(table[::-1]), expected[0, ::-1], 0, 1e-11)


def test_values_for_each_row_of_responses(table, xp):
    data, options = on_backend(table, xp), {"weights": "w", "offset": "o"}
    fits = gr.ols_many("y + v ~ x + s", data, **options)
    for j, key in enumerate(fits):
        alone = gr.ols(f"{key} ~ x + s", table, **options)
        assert_close(xp.host(fits.fitted)[:, j], alone.fitted, 0, 1e-11)
        assert_close(xp.host(fits.residuals)[:, j], alone.residuals, 0, 1e-11)
        assert_close(xp.host(fits.predict(data))[:, j], alone.predict(table), 0, 1e-11)


def test_predictions_that_no_fit_determines(table):
    table.loc[table.g == 1, "z"] = 2 * table.x
    fits = gr.ols_by("y ~ x + z", table, by="g")
    new = pd.DataFrame({"x": 1.0, "z": [2.0, 3, 3, 3, 3], "g": [1, 1, 0, 7, None]})
    with pytest.raises(gr.DataError, match="no fit for the group 7"):
        fits.predict(new)
    with pytest.warns(gr.FitWarning, match=r"1 new row.* break"):
        assert np.isnan(fits.predict(new, unseen="nan")).tolist() == [
            False,
            True,
            False,
            True,
            True,
        ]
    responses = gr.ols_many("y + u ~ x + z", table.assign(u=table.u.where(table.g == 1)))
    assert np.isnan(responses.predict(new[:2])).tolist() == [[False, False], [False, True]]
    plain = gr.ols_by(table[["z"]].to_numpy(), table.y, by=table.s, missing="drop")
    assert_close(plain.predict([[1.0]], by=["q"]), plain["q"].predict([[1.0]]), 1e-12)
    with pytest.raises(gr.DataError, match="as by="):
        plain.predict([[1.0]])


def test_changed_responses_are_noticed(rng):
    X, Y = rng.normal(size=(2, 30, 3))
    fits = gr.ols_many(X, Y)
    Y[4, 2] += 1e-6
    with pytest.raises(gr.DataError, match="has changed"):
        _ = fits.residuals


@pytest.mark.parametrize("cov", ["classical", "HC3", "HAC"])
@pytest.mark.parametrize("lazy", ["X", "Y", "XY"])
def test_dask_responses(lazy, cov, rng, small_blocks):
    import dask.array as da

    X, Y = rng.normal(size=(90, 2)), rng.normal(size=(90, 7))
    X[3, 0] = Y[50, 5] = Y[51, 0] = np.nan
    given = (
        da.from_array(X, (40, 1)) if "X" in lazy else X,
        da.from_array(Y, (25, 4)) if "Y" in lazy else Y,
    )
    fits, expected = (gr.ols_many(*each, missing="drop", cov=cov) for each in (given, (X, Y)))
    assert isinstance(fits.residuals, da.Array)
    for name in ("coef", "se", "fitted", "residuals"):
        assert_close(np.asarray(getattr(fits, name)), getattr(expected, name), 0, 1e-12)
    assert_close(np.asarray(fits[5].residuals), expected.residuals[:, 5], 0, 1e-12)
    with pytest.raises(gr.DataError, match=r"Y has a missing .* column 5, row 40"):
        gr.ols_many(given[0][10:51], given[1][10:51])


def test_dask_frames(table):
    import dask.dataframe as dd

    frame, expected = dd.from_pandas(table, npartitions=3), gr.ols_many("y + v ~ x + s", table)
    for fits in (
        gr.ols_many(frame[["x", "s"]], frame[["y", "v"]], missing="drop"),
        gr.ols_many("y + v ~ x + s", frame),
    ):
        assert fits.keys == ["y", "v"]
        assert_close(fits.se, expected.se, 1e-10)
        assert_close(fits.predict(frame).compute(), expected.predict(table), 1e-10)
    lazy, expected = (gr.ols_by("y ~ x", d, by=["g", "s"], cov="HAC") for d in (frame, table))
    assert_close(lazy.se, expected.se, 1e-10)
    assert_close(lazy.residuals.compute(), expected.residuals, 1e-10)
    assert_close(lazy.predict(frame).compute(), expected.fitted, 1e-10)


def test_a_few_fits_are_printed_and_many_summarised(table):
    fits = gr.ols_by("y ~ x", table, by="s", cov="HC1")
    text, alone = str(fits), gr.ols("y ~ x", table[table.s == "q"], cov="HC1").summary().table
    assert "Median" not in text and "HC1 robust" in text
    assert f"{alone['Estimate'][1]} {alone['Std. error'][1]}" in " ".join(
        text.split("Group q")[-1].split()
    )
    assert "Median" in str(gr.ols_by("y ~ x", table, by=table.index % 11))


def test_saving_keeps_the_covariance_and_the_keys(table, tmp_path):
    for fits in (
        gr.ols_by("y ~ x", table, by=["g", "s"], cov="HC3"),
        gr.ols_many("y + v ~ x", table, cov="HAC", lags=2),
    ):
        fits.save(tmp_path / "fits")
        other, key = gr.load(tmp_path / "fits"), fits.keys[1]
        pd.testing.assert_frame_equal(other.table(), fits.table())
        assert (str(other), str(other[key])) == (str(fits), str(fits[key]))


def every_batch(X, y, xp):
    """Yield batches whose last fit is that of these rows."""
    X2, y2 = np.vstack([X[::-1] * 0.5, X]), np.append(np.sin(np.arange(len(y))), y)
    yield gr.ols_by(xp(X2), xp(y2), by=np.arange(len(y2)) >= len(y))
    yield gr.ols_many(xp(X), xp(np.column_stack([y2[: len(y)], y])))
    gap = np.column_stack([np.append(0, y2[: len(y)]), np.append(np.nan, y)])
    yield gr.ols_many(xp(np.vstack([X[:1], X])), xp(gap), missing="drop")
    yield gr.ols_rolling(xp(X2[len(y) - 3 :]), xp(y2[len(y) - 3 :]), window=len(y))


@pytest.mark.parametrize("differs", ["column", "response", "nothing"])
def test_one_row_that_differs_is_seen_as_by_ols(differs, xp, rng):
    X = np.column_stack([rng.normal(size=4000), np.full(4000, 1e9)])
    y = 1e9 + X[:, 0] if differs != "column" else rng.normal(size=4000)
    X[7, 1] += 1e-5 * (differs == "column")
    y[7] += 1e-5 * (differs == "response")
    alone = gr.ols(X, y)
    assert (alone.aliased == [], alone.rse == 0) == (differs == "column", differs == "nothing")
    for batch in every_batch(X, y, xp):
        member = batch[batch.keys[-1]]
        assert member.aliased == alone.aliased
        assert_close([xp.host(batch.rse)[-1], member.rse], [alone.rse] * 2, 1e-8)
        assert_close(pickle.loads(pickle.dumps(batch)).se[-1], alone.se, 1e-8)


@pytest.mark.parametrize("trouble", ["burst", "collinear", "close"])
def test_members_keep_nine_digits_where_a_qr_would_not(trouble, xp, rng):
    X, noise = rng.normal(size=(300, 3)) + 1, rng.normal(size=300)
    X[20:22] *= 1e8 if trouble == "burst" else 1
    X[:, 2] = X[:, 1] + 1e-7 * X[:, 2] if trouble == "collinear" else X[:, 2]
    y = X @ [1, 0, 0.3] + noise * (1e-9 if trouble == "close" else 1)
    coef, se, _ = exact_fit(X, y)
    for batch in every_batch(X, y, xp):
        assert coefficient_error(xp.host(batch.coef)[-1], coef, se) < 1e-9
        assert_close(xp.host(batch.se)[-1], se, 1e-9)


@pytest.mark.parametrize("seed", [*range(15), 107, 257])
def test_awkward_fits_agree_with_ols(seed):
    rng = np.random.default_rng(seed)
    n_rows, width = int(rng.integers(8, 200)), int(rng.integers(1, 5))
    X = rng.normal(size=(n_rows, width)).round(int(rng.choice([0, 2, 15])))
    X = X * 10.0 ** rng.integers(-6, 7, width) + rng.choice([0, 0, 1e4], width)
    X[:, -1] = [X[:, -1], 0.1, 3 * X[:, 0], 0][rng.choice(4, p=[0.55, 0.15, 0.15, 0.15])]
    y = X @ rng.integers(-2, 3, width) + rng.normal(size=n_rows) * rng.choice([0, 1e-2, 1e3])
    alone = gr.ols(X, y)
    for batch in every_batch(X, y, np.asarray):
        assert batch[batch.keys[-1]].aliased == alone.aliased
        assert_close(batch.se[-1], alone.se, 1e-9)
        if alone.rse:
            assert (
                coefficient_error(
                    *(a[~np.isnan(alone.se)] for a in (batch.coef[-1], alone.coef, alone.se))
                )
                < 1e-9
            )
