"""Whole numbers as labels are handled in arrays. They must mean what they do one by one."""

import pickle

import numpy as np
import pandas as pd
import pytest

import gpureg as gr
from gpureg.data.tables import integer_levels
from gpureg.data.tables.files import inputs
from gpureg.data.tables.files.csv import reader
from gpureg.data.tables.table import Numbers, labels_of

N_ROWS = 1200


@pytest.fixture(params=["whole", "streamed"])
def in_blocks(request, monkeypatch):
    monkeypatch.setattr(reader, "_BLOCK_BYTES", 2000)
    monkeypatch.setattr(reader, "_BATCH_BYTES", 10_000)
    monkeypatch.setattr(integer_levels, "_FEW", 5)
    if request.param == "streamed":
        monkeypatch.setattr(inputs, "KEEP_BYTES", 0)


def rows(rng, step=1):
    ids = rng.integers(0, 40, N_ROWS)
    x = rng.normal(size=N_ROWS) + ids / 10
    return pd.DataFrame({"y": x + np.sin(ids) + rng.normal(size=N_ROWS), "x": x, "id": ids * step})


def assert_as_with_dummies(source, frame):
    """`frame` has one text for each label."""
    fit, used = gr.ols("y ~ x | id", source, cluster="id"), frame.dropna()
    dummies = pd.get_dummies(used.id).to_numpy(float)
    slope = np.linalg.lstsq(np.column_stack([used.x, dummies]), used.y)[0][0]
    assert (fit.nobs, len(fit.fixed_effects()["id"])) == dummies.shape
    np.testing.assert_allclose(fit.coef, [slope], rtol=1e-10)
    np.testing.assert_allclose(fit.se, gr.ols("y ~ x | id", frame, cluster="id").se, rtol=1e-10)
    return fit


@pytest.mark.parametrize("step", [1, 7919, 10**16 + 1, 2 * 10**17 + 1, -3])
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_identifiers_stay_integers(in_blocks, rng, tmp_path, step, kind):
    frame, path = rows(rng, step), tmp_path / f"rows.{kind}"
    getattr(frame, f"to_{kind}")(path, index=False)
    fit = assert_as_with_dummies(path, frame.astype({"id": str}))
    assert list(fit.fixed_effects()["id"].index) == sorted(set(frame.id))
    fit.save(tmp_path / "model")
    for model in (fit, gr.load(tmp_path / "model")):
        np.testing.assert_allclose(model.predict(path), fit.fitted, atol=1e-9)


@pytest.mark.parametrize(
    ("late", "meant"),
    [("007", "007"), ("0x7", "0x7"), ("+7", "+7"), ("seven", "seven"), ("7.0", "7"), (" 7", "7")],
)
def test_another_spelling_late_in_the_file(in_blocks, rng, tmp_path, late, meant):
    frame, path = rows(rng).astype({"id": str}), tmp_path / "rows.csv"
    frame.assign(id=[*frame.id[:-9], *[late] * 9]).to_csv(path, index=False)
    assert_as_with_dummies(path, frame.assign(id=[*frame.id[:-9], *[meant] * 9]))


@pytest.mark.parametrize("gap", ["", "NA", "999"])
def test_missing_identifiers(in_blocks, rng, tmp_path, gap):
    frame, path = rows(rng).astype({"id": str}), tmp_path / "rows.csv"
    frame.loc[rng.random(N_ROWS) < 0.05, "id"] = None
    frame.loc[400:800, "id"] = None
    frame.to_csv(path, index=False, na_rep=gap)
    assert_as_with_dummies(gr.csv(path, na="999"), frame)


@pytest.mark.parametrize("step", [2, 1000])
def test_a_new_identifier_is_not_taken_for_its_neighbour(in_blocks, rng, tmp_path, step):
    frame, path = rows(rng, step), tmp_path / "new.csv"
    fit = gr.ols("y ~ x | id", frame)
    new = frame.assign(id=frame.id + rng.choice([0, 1, 10**6], N_ROWS))
    new.to_csv(path, index=False)
    expected = np.where(new.id == frame.id, fit.fitted, np.nan)
    for source in (new, path):
        np.testing.assert_allclose(fit.predict(source, unseen="nan"), expected, atol=1e-9)


@pytest.mark.parametrize("dtype", ["i1", "u1", ">i4", "i8", "u8"])
@pytest.mark.parametrize("reach", [200, 2**62])
def test_integers_of_any_type_keep_their_values(rng, dtype, reach):
    limits = np.iinfo(dtype)
    lowest = max(limits.min, limits.max - reach)
    given = [limits.max - int(each) for each in rng.integers(0, limits.max - lowest, 3000)]
    labels = labels_of(Numbers(np.array(given, dtype), "integer"))
    assert [labels.levels[code] for code in labels.codes] == given
    assert sorted(labels.levels) == sorted(set(given))


def test_late_text_among_zeros_and_ones_is_named(monkeypatch, rng, tmp_path):
    monkeypatch.setattr(reader, "_BLOCK_BYTES", 2000)
    monkeypatch.setattr(reader, "_BATCH_BYTES", 10_000)
    monkeypatch.setattr(inputs, "KEEP_BYTES", 0)
    frame = rows(rng).assign(x=[*rng.integers(0, 2, N_ROWS - 1), "unknown"])
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    with pytest.raises(gr.DataError, match=r"'x' holds numbers.*na='unknown'"):
        gr.ols("y ~ x", path)


CODES = {
    "words": ["250", "250.0", "401.0", "V10", "E12"],
    "pairs": ["250", "250.0", "250.00", "401.0", "401.9"],
    "versions": ["1.0", "1.1", "1.10", "2.0"],
    "commas": ["1,2", "3,0", "1,2,3", "none", "all"],
}


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("kind", CODES)
def test_codes_keep_a_final_zero(in_blocks, rng, tmp_path, kind, is_sorted):
    frame, codes, path = rows(rng), CODES[kind], tmp_path / "rows.csv"
    frame["id"] = np.array(codes)[frame.id % len(codes)]
    frame = frame.sort_values("id", ascending=False) if is_sorted else frame
    how = {"sep": ";", "decimal": ","} if kind == "commas" else {}
    frame.to_csv(path, index=False, **how)
    source, expected = gr.csv(path, **how), gr.ols("y ~ x + C(id)", frame)
    fits = [expected, assert_as_with_dummies(source, frame), gr.ols("y ~ x + C(id)", source)]
    for fit in fits:
        np.testing.assert_allclose(fit.predict(source), expected.fitted, atol=1e-9)
    if not how:
        assert fits[-1].names == expected.names
        assert gr.Accumulator("y ~ x + C(id)").update(path).fit().names == expected.names
    # New rows with one of the codes alone look like numbers.
    for code in codes:
        (own := frame[frame.id == code]).to_csv(path, index=False, **how)
        np.testing.assert_allclose(expected.predict(source), expected.predict(own), atol=1e-9)


def test_a_comparison_with_one_of_two_codes(rng, tmp_path):
    frame, path = rows(rng), tmp_path / "rows.csv"
    frame["id"] = np.array(CODES["words"])[frame.id % 5]
    frame.to_csv(path, index=False)
    for code in "250", "250.0", "401.0":
        expected = np.polyfit(frame.id == code, frame.y, 1)[::-1]
        for source in frame, path:
            np.testing.assert_allclose(gr.ols(f"y ~ I(id == '{code}')", source).coef, expected)


def test_chunks_that_pandas_wrote_with_and_without_gaps(in_blocks, rng, tmp_path):
    frame, path = rows(rng), tmp_path / "rows.csv"
    frame.assign(id=[f"{x}.0" if at % 500 < 99 else x for at, x in enumerate(frame.id)]).to_csv(
        path
    )
    assert_as_with_dummies(path, frame)
    assert gr.ols("y ~ C(id)", path).names == gr.ols("y ~ C(id)", frame).names


@pytest.mark.parametrize("spelled", ["2024-01-01T10:00:00.{:09}", "2024-01-01 10:00:00.{:09}Z"])
def test_times_that_differ_in_nanoseconds(rng, tmp_path, spelled):
    frame = rows(rng, 25)
    frame[:600].assign(id=frame.id.map(spelled.format)).to_csv(tmp_path / "a.csv", index=False)
    times = pd.Timestamp("2024-01-01 10:00") + pd.to_timedelta(frame.id, "ns")
    frame.assign(id=times)[600:].to_parquet(tmp_path / "b.parquet", index=False)
    assert_as_with_dummies(tmp_path, frame)


def test_two_codes_alone_in_a_file_are_not_taken_for_one(rng, tmp_path):
    frame, path = rows(rng), tmp_path / "new.csv"
    frame["id"] = np.array(CODES["words"])[frame.id % 5]
    (new := frame[frame.id.str.startswith("250")]).to_csv(path, index=False)
    for formula in "y ~ C(id)", "y ~ x | id":
        with pytest.raises(gr.DataError, match="two levels"):
            gr.ols(formula, frame).predict(path)
    fit = gr.ols("y ~ C(id)", frame[frame.id != "250.0"])
    np.testing.assert_allclose(fit.predict(path), new.y[new.id == "250"].mean())


@pytest.mark.parametrize("order", [("250", "250.0"), ("250.0", "250")])
def test_two_codes_beside_words_in_two_files(rng, tmp_path, order):
    parts = [rows(rng), rows(rng)]
    for number, (part, code) in enumerate(zip(parts, order, strict=True)):
        part["id"] = np.array([code, "V10", "E12"])[part.id % 3]
        part.to_csv(tmp_path / f"{number}.csv", index=False)
    frame = pd.concat(parts, ignore_index=True)
    assert_as_with_dummies(tmp_path, frame)
    means = frame.groupby("id").y.transform("mean")
    for fit in gr.ols("y ~ id", tmp_path), gr.ols("y ~ C(id)", tmp_path):
        np.testing.assert_allclose(fit.predict(tmp_path), means)
    total = pickle.loads(pickle.dumps(gr.Accumulator("y ~ C(id)").update(tmp_path / "0.csv")))
    with pytest.raises(gr.DataError, match="other rows show that it is text"):
        total.update(tmp_path / "1.csv")
