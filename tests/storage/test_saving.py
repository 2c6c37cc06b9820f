"""Saved, pickled and copied results."""

import copy
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, on_backend, x, y

import gpureg as gr
from gpureg.storage import archive

FORMULA = (
    "log(body_mass_g) ~ species * poly(bill_length_mm, 2) + C(year, Sum) + ns(bill_depth_mm, "
    "3) + scale(flipper_length_mm)"
)
SAVED = Path(__file__).with_name("saved")


@pytest.fixture
def penguins():
    return gr.datasets.penguins()


def through_a_file(fit, path):
    fit.save(path)
    return gr.load(path)


@pytest.mark.parametrize(
    "options",
    [{}, {"cov": "HC3", "weights": "year"}, {"cluster": "flipper_length_mm", "offset": "year"}],
)
def test_a_restored_fit_gives_the_same_answers(options, penguins, xp, tmp_path):
    fit = gr.ols(FORMULA, on_backend(penguins, xp), **options)
    restored = [
        through_a_file(fit, tmp_path / "fit"),
        pickle.loads(pickle.dumps(fit)),
        copy.copy(fit),
        copy.deepcopy(fit),
    ]
    for other in restored:
        assert str(other) == str(fit)
        assert type(other.coef) is np.ndarray
        assert_close(other.conf_int(), xp.host(fit.conf_int()), 1e-11)
        assert_close(other.anova(3), fit.anova(3), 1e-9)
        assert_close(other.test("species").pvalue, fit.test("species").pvalue, 1e-9)
        assert_close(
            other.predict_interval(penguins).to_pandas(),
            fit.predict_interval(penguins).to_pandas(),
            1e-10,
        )
        for needs_rows in (
            lambda fit: fit.residuals,
            gr.LinearFit.influence,
            gr.LinearFit.plot,
            lambda fit: fit.with_cov("HC0"),
        ):
            with pytest.raises(gr.DataError, match="no rows"):
                needs_rows(other)


def test_the_size_does_not_depend_on_the_rows(rng, tmp_path):
    fit = gr.ols(
        rng.normal(size=(50_000, 3)), rng.normal(size=50_000), cluster=np.arange(50_000) // 2
    )
    assert_close(
        through_a_file(fit, tmp_path / "fit").predict([1, 2, 3]), fit.predict([1, 2, 3]), 0
    )
    assert max((tmp_path / "fit").stat().st_size, len(pickle.dumps(fit))) < 6000


def test_aliased_and_exact_fits(tmp_path):
    with pytest.warns(gr.FitWarning):
        fit = gr.ols(np.column_stack([x, 2 * x]), 1 + x)
    assert str(through_a_file(fit, tmp_path / "fit")) == str(fit)


SMALL = "body_mass_g ~ flipper_length_mm + species"
INSTRUMENTED = "flipper_length_mm ~ bill_length_mm + bill_depth_mm"
KINDS = {
    "ols": lambda data: gr.ols(FORMULA, data, cov="HC3"),
    "glm": lambda data: gr.logit("sex ~ body_mass_g + species", data),
    "penalised": lambda data: gr.lasso(SMALL, data, cv="year"),
    "pcr": lambda data: gr.pcr(SMALL, data, cv="year"),
    "select": lambda data: gr.select(SMALL + " + year", data),
    "groups": lambda data: gr.ols_by(SMALL, data, by="sex"),
    "responses": lambda data: gr.ols_many("year + " + SMALL, data),
    "accumulator": lambda data: gr.Accumulator(SMALL).update(data),
    "absorbed": lambda data: gr.ols(SMALL + " | sex:year + island[bill_depth_mm]", data, cov="HC1"),
    "absorbed-glm": lambda data: gr.logit("sex ~ body_mass_g | species", data, cluster="year"),
    "iv": lambda data: gr.iv(f"body_mass_g ~ species | {INSTRUMENTED}", data),
    "absorbed-iv": lambda data: gr.iv(f"body_mass_g ~ sex | species | {INSTRUMENTED}", data),
    "cr2": lambda data: gr.ols(SMALL, data, cov="CR2", cluster="year"),
    "gamma": lambda data: gr.glm(SMALL + " + offset(log(year))", data, family="gamma", link="log"),
    "negative-binomial": lambda data: gr.glm(SMALL, data, family="negative_binomial"),
    "multinomial": lambda data: gr.multinomial("island ~ body_mass_g + sex", data),
    "penalised-glm": lambda data: gr.lasso(
        "sex ~ body_mass_g + species", data, family="binomial", penalty=0.01
    ),
    "select-glm": lambda data: gr.select("sex ~ body_mass_g + species", data, family="binomial"),
    "pls": lambda data: gr.pls(SMALL, data, cv="year"),
    "rolling": lambda data: gr.ols_rolling("body_mass_g ~ bill_depth_mm", data[:30], window=10),
    "bootstrap": lambda data: gr.ols(SMALL, data).bootstrap(20),
}


@pytest.mark.parametrize("kind", KINDS)
def test_format_version_1(kind, penguins):
    old, new = gr.load(SAVED / f"v1-{kind}.gpureg"), KINDS[kind](penguins)
    if kind == "accumulator":
        old, new = old.update(penguins[:50]).fit(), new.update(penguins[:50]).fit()
    assert str(old) == str(new)
    assert_close(old.coef, new.coef, 1e-8)
    if hasattr(new, "se"):
        assert_close(old.se, new.se, 1e-8)
    if hasattr(new, "predict"):
        penguins = penguins[:30] if kind == "rolling" else penguins
        # These files do not have the name of the column of groups.
        given = {"by": "sex"} if kind == "groups" else {}
        assert_close(old.predict(penguins, **given), new.predict(penguins), 1e-10)


def test_small_and_large_files_are_packed_alike(tmp_path, monkeypatch, rng):
    record = {"arrays": [rng.normal(size=shape) for shape in [(), (0, 3), (5,), (2, 3, 4)]]}
    record["arrays"].append(record["arrays"][-1].T)
    for name, limit in ("small", 1 << 20), ("large", 0):
        monkeypatch.setattr(archive, "_SMALL_BYTES", limit)
        archive.write(tmp_path / name, record)
        with archive.reading(tmp_path / name) as found, np.load(tmp_path / name) as by_numpy:
            for i, expected in enumerate(record["arrays"]):
                np.testing.assert_array_equal(found["arrays"][i], expected, strict=True)
                np.testing.assert_array_equal(by_numpy[str(i)], expected, strict=True)
    assert (tmp_path / "small").read_bytes() == (tmp_path / "large").read_bytes()


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "fit"
    path.write_text("old")

    def full_disk(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        gr.ols(x, y).save(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def rewritten(tmp_path, change_header=None, change_array=bytes, compression=zipfile.ZIP_STORED):
    with (
        zipfile.ZipFile(SAVED / "v1-ols.gpureg") as source,
        zipfile.ZipFile(tmp_path / "changed", "w", compression) as target,
    ):
        header = json.loads(source.read("model.json"))
        if change_header:
            change_header(header)
        target.writestr("model.json", json.dumps(header))
        for name in source.namelist()[1:]:
            target.writestr(name, change_array(source.read(name)))
    return tmp_path / "changed"


def test_a_newer_version_says_so(tmp_path):
    with pytest.raises(gr.DataError, match=r"version 2, .* Upgrade"):
        gr.load(rewritten(tmp_path, lambda header: header.update(version=2)))


def test_a_saved_formula_is_checked_again(tmp_path):
    def run_code(header):
        header["design"]["formula"]["factors"][1]["text"] = f"open({str(tmp_path / 'ran')!r}, 'w')"

    with pytest.raises(gr.DataError, match="not a function"):
        gr.load(rewritten(tmp_path, run_code))
    assert not (tmp_path / "ran").exists()


def test_declared_sizes_are_checked_first(tmp_path):
    def enormous(data):
        return data.replace(b"(16,), }" + b" " * 12, b"(16000000000000,), }")

    with pytest.raises(gr.DataError, match="declares a size"):
        gr.load(rewritten(tmp_path, change_array=enormous))
    with pytest.raises(gr.DataError, match="compressed"):
        gr.load(rewritten(tmp_path, compression=zipfile.ZIP_DEFLATED))


@pytest.mark.parametrize(
    "kind", ["ols", "absorbed-iv", "multinomial", "pls", "rolling", "bootstrap"]
)
def test_damage_anywhere_is_reported(kind, tmp_path, rng):
    path = SAVED / f"v1-{kind}.gpureg"
    whole, expected = path.read_bytes(), str(gr.load(path))
    for at in rng.integers(0, len(whole), 150 if kind == "ols" else 30):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :]:
            (tmp_path / "fit").write_bytes(damaged)
            try:
                outcome = str(gr.load(tmp_path / "fit"))
            except gr.DataError as error:
                outcome = expected if "damaged" in str(error) else error
            assert outcome == expected
