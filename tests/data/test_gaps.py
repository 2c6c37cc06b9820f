"""What `na=` names is missing in any spelling and format, as a number and as a label."""

import numpy as np
import pandas as pd
import pytest

import gpureg as gr
from gpureg.data.tables.files.csv import reader


@pytest.fixture
def rows(rng):
    g = rng.choice([0.0, 1.0, 2.0, -999.0, 99.0], 300)
    return pd.DataFrame({"y": rng.normal(size=300) + g / 100, "x": rng.normal(size=300), "g": g})


def assert_as_without(source, kept):
    for formula, cluster in ("y ~ x + g", None), ("y ~ C(g)", None), ("y ~ x | g", "g"):
        fit, expected = (gr.ols(formula, each, cluster=cluster) for each in (source, kept))
        assert fit.nobs == len(kept)
        np.testing.assert_allclose([fit.coef, fit.se], [expected.coef, expected.se], rtol=1e-10)


@pytest.mark.parametrize("na", [-999, -999.0, 99.0, "99.00"])
@pytest.mark.parametrize(
    ("spelled", "decimal"), [("{:.0f}", "."), ("{:.3f}", "."), ("{:e}", "."), ("{:.1f}", ",")]
)
def test_a_number_in_any_spelling(monkeypatch, rows, tmp_path, na, spelled, decimal):
    monkeypatch.setattr(reader, "_BLOCK_BYTES", 2000)
    text = [spelled.format(g).replace(".", decimal) for g in rows.g]
    rows.assign(g=text).to_csv(path := tmp_path / "a.csv", sep=";", decimal=decimal, index=False)
    assert_as_without(gr.csv(path, na=na, decimal=decimal), rows[rows.g != float(na)])


@pytest.mark.parametrize(("na", "dropped"), [(99, "99"), ("099", "099"), ("000", None)])
def test_leading_zeros_make_another_code(rows, tmp_path, na, dropped):
    rows = rows.assign(g=np.resize(["0", "99", "099", "a"], len(rows)))
    rows.to_csv(path := tmp_path / "a.csv", index=False)
    assert gr.ols("y ~ x | g", gr.csv(path, na=na)).nobs == (rows.g != dropped).sum()


def test_a_truth_value_is_no_number(rows, tmp_path):
    rows.to_csv(path := tmp_path / "a.csv", index=False)
    assert gr.ols("y ~ g", gr.csv(path, na="FALSE")).nobs == len(rows)


@pytest.mark.parametrize(("dtype", "na"), [("f8", -999), ("i2", -999), ("f4", -9.9)])
@pytest.mark.parametrize("kind", ["parquet", "feather"])
def test_files_with_types(rows, tmp_path, kind, dtype, na):
    kept, stored = rows[rows.g != -999], rows.g.replace(-999, na).astype(dtype)
    words = np.resize(["a", "b", "n/a"], len(rows))
    getattr(rows.assign(g=stored, h=words), f"to_{kind}")(path := tmp_path / f"a.{kind}")
    assert_as_without(gr.csv(path, na=na), kept)
    assert gr.ols("y ~ h", gr.csv(path, na="n/a")).nobs == 200


def test_a_partition_key(rows, tmp_path):
    for g, own in rows.groupby("g"):
        (folder := tmp_path / f"g={g}").mkdir()
        own[["y", "x"]].to_parquet(folder / "0.parquet", index=False)
    assert_as_without(gr.csv(tmp_path, na=-999), rows[rows.g != -999])


@pytest.mark.parametrize(
    ("na", "values"),
    [
        ("1900-01-01", pd.to_datetime(["1900-01-01", "2020-01-01", "2020-03-01"]).date),
        ("1900-01-01 00:00:00", pd.to_datetime(["1900-01-01", "2020-01-01", "2020-03-01"])),
        (
            "2099-12-31 23:59:59",
            pd.to_datetime([4102444799, 4102444798, 0], unit="s").as_unit("ns"),
        ),
        ("99:00:00", pd.to_timedelta([99, 1, 2], "h")),
        (-np.inf, [-np.inf, 1.0, 2.0]),
    ],
)
def test_times_and_infinities_in_a_file_with_types(rows, tmp_path, na, values):
    which = np.arange(len(rows)) % 3
    rows = rows.assign(g=pd.Series(values).iloc[which].to_numpy())
    rows.to_parquet(path := tmp_path / "a.parquet")
    for formula in "y ~ g", "y ~ C(g)":
        fit, expected = (gr.ols(formula, each) for each in (gr.csv(path, na=na), rows[which > 0]))
        assert fit.nobs == 200
        np.testing.assert_allclose(fit.coef, expected.coef, rtol=1e-10)


@pytest.mark.parametrize("other", ["a1b2", "a b"])
def test_an_identifier_with_an_e_is_no_number(rows, tmp_path, other):
    rows.assign(g=np.resize(["0e12", other], len(rows))).to_csv(path := tmp_path / "a.csv")
    assert gr.ols("y ~ x | g", gr.csv(path, na=0)).nobs == len(rows)
