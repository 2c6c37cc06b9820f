"""Folders whose files differ in format or in place: each row and each label counts once."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close

import gpureg as gr


@pytest.fixture
def table(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pd.DataFrame(
        {"x": rng.normal(size=48), "y": rng.normal(size=48), "k": np.arange(48) % 4}
    )


def write(table, name):
    Path(name).parent.mkdir(exist_ok=True)
    if ".csv" in name:
        table.to_csv(name, index=False)
    else:
        (table.to_feather if name.endswith("feather") else table.to_parquet)(name)


@pytest.mark.parametrize(
    "copy",
    ["a.feather", "a.csv.gz", "a.parquet", "a.snappy.parquet", "a.pq/0.parquet", "old/a.csv"],
)
def test_a_copy_in_a_folder(copy, table):
    write(table, "a.csv")
    write(table, copy)
    for path in ".", "*":
        with pytest.raises(gr.DataError, match=r"(two formats|copies).*glob"):
            gr.ols("y ~ x", path)
    assert gr.ols("y ~ x", "*.csv").nobs == 48
    assert gr.ols("y ~ x", "**/*.csv").nobs == 48 * (1 + copy.endswith(".csv"))


def test_notes_that_start_with_a_digit(table):
    write(table, "a.csv")
    Path("2024 notes.txt").write_text("Collected in May.\n")
    with pytest.warns(gr.FitWarning, match="2024 notes.txt"):
        assert gr.ols("y ~ x", ".").nobs == 48


@pytest.mark.parametrize("codes", ["EUR NA APAC", "NA EU ASIA OCE", "NA SA EUR AFR", "NA EU Asia"])
def test_na_among_regions(codes, table):
    write(table.assign(g=np.resize(codes.split(), 48)), "a.csv")
    with pytest.raises(gr.DataError, match="NA among codes"):
        gr.ols("y ~ g", "a.csv")
    assert gr.ols("y ~ g", gr.csv("a.csv", keep_default_na=False)).nobs == 48


@pytest.mark.parametrize("words", ["MALE FEMALE NA", "YES NO NA", "LOW HIGH NA", "red blue NA"])
def test_na_among_words(words, table):
    write(table.assign(g=np.resize(words.split(), 48)), "a.csv")
    assert gr.ols("y ~ g", "a.csv").nobs == 32


@pytest.mark.parametrize("hours", [1, 24, -13, 0.0001])
def test_durations_are_one_label_in_every_format(hours, table):
    rows = table.assign(
        k=pd.to_timedelta(table.k * hours, unit="h").dt.round("ms").dt.as_unit("us")
    )
    write(rows[:24], "a.csv")
    write(rows[24:], "b.parquet")
    assert_close(
        gr.ols("y ~ x", ".", cluster="k").se, gr.ols("y ~ x", table, cluster="k").se, 1e-12
    )
    assert len(gr.ols("y ~ C(k)", ".").names) == 4


@pytest.mark.parametrize(("stored", "written"), [("k{} ", "k{} "), ("0099{}", "99{}")])
def test_a_label_that_lost_its_padding_in_a_csv_file(stored, written, table):
    write(table.assign(k=table.k.map(stored.format))[24:], "b.parquet")
    write(table.assign(k=table.k.map(written.format))[:24], "a.csv")
    for fit in (
        lambda: gr.ols("y ~ x", ".", cluster="k"),
        lambda: gr.ols_by("y ~ x", ".", by="k"),
        lambda: gr.ols("y ~ C(k)", "."),
    ):
        with pytest.raises(gr.DataError, match="padding"):
            fit()
    write(table.assign(k=table.k.map("0099{}".format))[24:], "b.parquet")
    write(table.assign(k=table.k.map("0099{}".format))[:24], "a.csv")
    assert_close(
        gr.ols("y ~ x", ".", cluster="k").se, gr.ols("y ~ x", table, cluster="k").se, 1e-12
    )


@pytest.mark.parametrize("step", [1, -1])
def test_dates_in_one_part_and_clock_times_in_another(step, table):
    clock = pd.to_timedelta(table.index, "min")
    parts = [table.assign(t=pd.Timestamp("2024-01-01") + clock), table.assign(t=clock)][::step]
    for number, part in enumerate(parts):
        write(part, f"{number}.csv")
    for source in parts, ".":
        with pytest.raises(gr.DataError, match="'t' holds dates in some rows"):
            gr.ols("y ~ t", source)
    blank = parts[1].assign(t=parts[1].t.where(table.k < 0))
    assert gr.ols("y ~ t", [blank, parts[0], blank]).nobs == 48


@pytest.mark.parametrize(("link", "target"), [("latest", "run1"), ("run1/latest.csv", "a.csv")])
def test_a_link_to_another_part(link, target, table):
    write(table, "run1/a.csv")
    Path(link).symlink_to(target)
    for path in ".", "*/*.csv":
        with pytest.raises(gr.DataError, match="are one file"):
            gr.ols("y ~ x", path)


def test_links_into_a_store(table):
    write(table, "store/blob.csv")
    for key in "ab":
        Path(f"rows/g={key}").mkdir(parents=True)
        Path(f"rows/g={key}/0.csv").symlink_to("../../store/blob.csv")
    assert gr.ols("y ~ x + g", "rows").nobs == 96


@pytest.mark.parametrize("name", ["a.csv.1", "sales.2024-01"])
def test_a_name_that_ends_in_a_number(name, table):
    write(table, "a.csv")
    table.to_csv(name, index=False)
    with pytest.warns(gr.FitWarning, match=name):
        assert gr.ols("y ~ x", ".").nobs == 48


@pytest.mark.parametrize("step", [1, -1])
def test_dates_in_the_fit_and_clock_times_in_new_rows(step, table):
    clock = pd.to_timedelta(table.index, "min")
    old, new = [table.assign(t=pd.Timestamp("2024-01-01") + clock), table.assign(t=clock)][::step]
    fit = gr.ols("y ~ t", old)
    fit.save("fit.gpureg")
    renamed = gr.ols(old[["t"]], old.y, names=["when"])
    total = gr.Accumulator("y ~ t").update(old)
    calls = fit.predict, gr.load("fit.gpureg").predict, total.update
    for call in *calls, lambda rows: renamed.predict(rows[["t"]].set_axis(["when"], axis=1)):
        with pytest.raises(gr.DataError, match=r"held .*, but now holds"):
            call(new)
    assert_close(gr.load("fit.gpureg").predict(old), fit.fitted, 1e-9)
    assert np.isnan(fit.predict(new.assign(t=new.t.where(table.k < 0)))).all()


def test_effects_at_a_date_when_one_part_has_none(table):
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(table.index, "D")
    table = table.assign(t=days.where(table.index >= 8), b=(table.y > 0) * 1)
    write(table[:8], "a.csv")
    write(table[8:], "b.csv")
    fit, at = gr.logit("b ~ x + t", "."), pd.Timestamp("2024-02-01")
    p = fit.predict(table[8:].assign(t=at))
    effects = fit.marginal_effects(at={"t": at})
    assert_close(effects.iloc[0, 0], fit.coef[1] * np.mean(p * (1 - p)), 1e-9)
