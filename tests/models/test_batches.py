"""Many responses, and one fit for each group."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, conditioned, on_backend
from statsmodels.stats.multitest import multipletests

import gpureg as gr

pytestmark = pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
MEMBERS = ("coef", "se", "tvalues", "pvalues", "rsquared", "rse", "fvalue", "f_pvalue", "nobs")


def check_member(batch, key, alone, xp, rows=True):
    number, member = batch.keys.index(key), batch[key]
    for name in MEMBERS:
        expected, own = getattr(alone, name), getattr(member, name)
        # A coefficient's error is relative to max(|coef|, se).
        size = np.fmax(
            np.fmax(np.abs(expected), {"coef": alone.se, "tvalues": 1}.get(name, 0)), 1e-300
        )
        for found in (
            xp.host(getattr(batch, name))[number],
            own if np.isscalar(own) else xp.host(own),
        ):
            assert_close(found / size, expected / size, 0, 1e-6 if "pvalue" in name else 1e-9)
    assert_close(member.aic, alone.aic, 1e-9)
    assert (member.aliased, member.n_dropped) == (alone.aliased, alone.n_dropped)
    if rows:
        assert_close(xp.host(member.residuals), alone.residuals, 0, 1e-9)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("condition", [3, 1e5])
def test_each_response_equals_its_own_fit(condition, intercept, xp, rng, small_blocks):
    X, _ = conditioned(rng, 300, 4, condition)
    X[:, 3], X[7, 0] = np.arange(300) >= 290, np.nan
    weights, offset = rng.uniform(size=300) * (np.arange(300) != 3), rng.normal(size=300)
    Y = (
        np.nan_to_num(X) @ rng.normal(size=(4, 70))
        + rng.normal(size=(300, 70)) * np.resize([1, 1e-4], 70)
        + offset[:, None]
    )
    Y[:, 2] += 1e6 * intercept
    Y[rng.random(Y.shape) < 0.1 * (np.arange(70) >= 60)] = np.nan
    Y[280:, 68], Y[4:, 69] = np.nan, np.nan
    options = {"intercept": intercept, "missing": "drop"}
    batch = gr.ols_many(xp(X), xp(Y), weights=xp(weights), offset=xp(offset), **options)
    for j in (0, 1, 2, 59, 60, 61, 68):
        check_member(batch, j, gr.ols(X, Y[:, j], weights=weights, offset=offset, **options), xp)
    assert np.isnan(xp.host(batch.coef)[69]).all()
    assert batch.table()["reason"][[67, 68, 69]].unique().tolist() == [
        "",
        "rank deficient",
        "too few rows",
    ]


def test_an_aliased_design_and_exact_responses(xp, rng):
    X = rng.normal(size=(40, 2))
    X, Y = (
        np.column_stack([X, X.sum(axis=1)]),
        np.column_stack(
            [rng.normal(size=40), 1 + X[:, 0], np.full(40, 0.3), rng.normal(size=40) * 1e200]
        ),
    )
    with pytest.warns(gr.FitWarning, match="Rank deficient in 4 of 4"):
        batch = gr.ols_many(xp(X), xp(Y))
    for j in range(4):
        check_member(batch, j, gr.ols(X, Y[:, j]), xp, rows=j < 3)


def test_named_responses():
    penguins, both = gr.datasets.penguins(), ["body_mass_g", "bill_depth_mm"]
    penguins.loc[:9, "bill_depth_mm"] = np.nan
    from_frames = gr.ols_many(penguins[["species", "sex"]], penguins[both], missing="drop")
    for batch in from_frames, gr.ols_many(f"{' + '.join(both)} ~ species + sex", penguins):
        assert batch.keys == both
        assert str(batch[both[1]]).replace("cholesky", "") == str(
            gr.ols(f"{both[1]} ~ species + sex", penguins)
        )
        assert_close(
            batch[both[0]].predict(penguins),
            gr.ols(f"{both[0]} ~ species + sex", penguins).predict(penguins),
            1e-12,
        )


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (np.nan, {}, "Y has a missing .* column 1, row 4"),
        (np.inf, {"missing": "drop"}, "infinite value in column 1"),
    ],
)
def test_bad_responses(change, options, message, xp, rng):
    X, Y = rng.normal(size=(2, 9, 3))
    Y[4, 1] = change
    with pytest.raises(gr.DataError, match=message):
        gr.ols_many(xp(X), xp(Y), **options)
    with pytest.raises(gr.DataError, match="Y has 8 rows"):
        gr.ols_many(xp(X), xp(Y[1:]))


@pytest.fixture
def stores(rng):
    store = rng.permutation(np.repeat(np.arange(30), [2, *rng.integers(8, 90, 29)]))
    table = pd.DataFrame(
        {"store": store, "x": rng.normal(size=len(store)), "z": rng.normal(size=len(store))}
    )
    table["t"] = 1.7e9 + 1e5 * store + 60 * rng.normal(size=len(store))
    table.loc[store == 1, "z"] = 2 * table.x
    table.loc[store == 2, "z"] = table.x + 1e-5 * table.z
    table["y"] = store * table.x + rng.normal(size=len(store))
    table.loc[(store == 3) | ((store == 4) & (table.z > 1)), "y"] = np.nan
    return table.assign(
        w=rng.uniform(size=len(store)) * (rng.random(len(store)) > 0.05),
        kind=rng.choice(list("abcdefghijk"), len(store)),
    )


@pytest.mark.parametrize("right", ["x + z", "x + z + t", "0 + x + z"])
def test_each_group_equals_its_own_fit(right, stores, xp, small_blocks):
    formula = f"y ~ {right}"
    batch = gr.ols_by(formula, on_backend(stores, xp), by="store", weights="w")
    assert batch.keys == list(range(30))
    for key in (1, 2, 4, 5, 29):
        check_member(
            batch, key, gr.ols(formula, stores[stores.store == key], weights="w"), xp, rows=key != 2
        )
    assert np.isnan([xp.host(batch.coef)[[0, 3]], xp.host(batch.pvalues)[[0, 3]]]).all()
    assert batch.table()["reason"].groupby("key").first()[:4].tolist() == [
        "too few rows",
        "rank deficient",
        "",
        "too few rows",
    ]
    with pytest.raises(gr.DataError, match="more rows than"):
        batch[0]


def test_groups_of_a_matrix_a_coded_factor_and_a_stream(stores, xp):
    labels = np.where(stores.store % 2, "odd", "even")
    batch = gr.ols_by(xp(stores[["x", "z"]]), xp(stores.y), by=labels, missing="drop")
    check_member(
        batch,
        "odd",
        gr.ols(
            stores[["x", "z"]][labels == "odd"].to_numpy(),
            stores.y[labels == "odd"],
            missing="drop",
        ),
        xp,
    )
    streamed = gr.ols_by("y ~ x + kind", [stores[:500], stores[500:]], by=labels)
    alone = gr.ols("y ~ x + kind", stores[labels == "even"])
    assert_close(
        [streamed.se[0], streamed["even"].with_cov("HC1").se],
        [alone.se, alone.with_cov("HC1").se],
        1e-10,
    )


def test_adjusted_p_values(stores):
    table = gr.ols_by("y ~ x + z", stores, by="store").table().xs("z", level="name")
    tested = table.dropna()
    assert_close(tested["p_holm"], multipletests(tested["p"], method="holm")[1], 1e-13)
    assert_close(tested["p_bh"], multipletests(tested["p"], method="fdr_bh")[1], 1e-13)
    assert table[["p", "p_holm", "p_bh"]].isna().sum().tolist() == [3, 3, 3]


def test_saving(stores, xp, tmp_path):
    data = on_backend(stores, xp)
    for batch, key in (
        (gr.ols_by("y ~ x + z", data, by="store"), 7),
        (gr.ols_many("y + t ~ x + kind", data), "t"),
    ):
        batch.save(tmp_path / "batch")
        for other in gr.load(tmp_path / "batch"), pickle.loads(pickle.dumps(batch)):
            pd.testing.assert_frame_equal(other.table(), batch.table(), rtol=1e-8)
            assert (str(other), str(other[key])) == (str(batch), str(batch[key]))


def factor_table():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {
            "x": rng.normal(size=300),
            "g": rng.choice(list("abc"), 300),
            "s": rng.choice(["p", "q"], 300),
        }
    )
    return data.assign(y=data.x + rng.normal(size=300), z=rng.normal(size=300))


@pytest.mark.parametrize(("level", "unknown"), [("a", [0, 2, 3]), ("c", [3])])
def test_a_fit_that_lacks_a_level_reports_no_other_contrast_under_its_name(level, unknown):
    data = factor_table()
    lacking = (data.s == "q") & (data.g == level)
    by = gr.ols_by("y ~ x + g", data[~lacking], by="s")
    many = gr.ols_many("y + z ~ x + g", data.assign(z=data.z.where(data.g != level)))
    for batch in (by, many):
        assert not np.isnan(batch.coef[0]).any()
        assert np.flatnonzero(np.isnan(batch.coef[1])).tolist() == unknown
        assert np.flatnonzero(np.isnan(batch.pvalues[1])).tolist() == unknown
    alone = gr.ols("y ~ x + g", data[~lacking & (data.s == "q")])
    assert_close(by.coef[1, 1], alone.coef[1], 1e-9)


def test_an_undefined_response_is_refused_and_a_missing_one_dropped():
    data = factor_table()
    with pytest.raises(gr.DataError, match=r"log\(y\) is undefined in row"):
        gr.ols_many("log(y) + z ~ x", data)
    batch = gr.ols_many("log(y) + z ~ x", data.assign(y=data.y.where(data.y > 0)))
    assert batch.nobs.tolist() == [(data.y > 0).sum(), 300]


def test_keys_as_people_write_them():
    data = factor_table().assign(t=pd.to_datetime(["2020-01-01", "2020-01-02"] * 150))
    batch = gr.ols_by("y ~ scale(x)", data, by=["t"])
    day = pd.Timestamp("2020-01-02")
    for key in (day, day.to_pydatetime(), day.to_datetime64(), day.date()):
        assert_close(batch[key].coef, batch.coef[1], 1e-12)
    assert "together set scale(x)" in str(batch.summary())
    with pytest.raises(KeyError, match="no fit for 'other'"):
        batch["other"]
    both = gr.ols_by("y ~ x", data, by=["s", "t"])
    assert_close(both["q", day].coef, both.coef[3], 1e-12)


def test_a_member_names_its_rows_as_the_whole_frame_does():
    frame, formula = pd.read_csv(gr.datasets.PENGUINS), "body_mass_g ~ flipper_length_mm"
    member = gr.ols_by(formula, frame, by="species")["Gentoo"]
    alone = gr.ols(formula, frame[frame.species == "Gentoo"])
    pd.testing.assert_frame_equal(member.influence().to_pandas(), alone.influence().to_pandas())
