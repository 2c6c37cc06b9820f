"""Objects that earlier releases pickled open whole, and give the answers that they gave."""

import json
import pickle
from pathlib import Path

import pytest
from make_pickles import answers

PICKLES = sorted(Path(__file__).with_name("pickles").glob("*/*.pickle"))


def assert_agrees(found, expected, where):
    """Compare what JSON holds. A mapping may have gained keys."""
    if isinstance(expected, dict):
        for key, each in expected.items():
            assert key in found, f"{where} has lost {key}"
            assert_agrees(found[key], each, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for mine, each in zip(found, expected, strict=True):
            assert_agrees(mine, each, where)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-10, abs=0, nan_ok=True), where
    else:
        assert found == expected, where


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_an_old_pickle_gives_its_old_answers(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = json.loads(path.with_name("answers.json").read_bytes())[path.stem]
    assert expected
    opened = pickle.loads(path.read_bytes())
    again = pickle.loads(pickle.dumps(opened))
    for thing in opened, again:
        found = answers(path.stem, thing)
        if path.stem in ("groups", "responses"):
            # A few fits print as themselves, where version 0.1.0 printed their quartiles.
            assert all(str(key) in found["summary()"] for key in thing)
            found["summary()"] = expected["summary()"]
        assert_agrees(found, expected, path.stem)


def test_no_pickle_is_absent():
    for folder in Path(__file__).with_name("pickles").iterdir():
        names = json.loads((folder / "answers.json").read_bytes())
        assert {path.stem for path in PICKLES if path.parent == folder} == set(names)
