"""Whatever text or file they are given, the parsers and the loader raise only gpureg's errors."""

import json
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import gpureg as gr

pytestmark = pytest.mark.filterwarnings("ignore")
WORDS = [
    "x", "z", "g", "y", ".", "0", "1", "2", "2.5", "1e999", "+", "+", "-", ":", "*", "/", "**",
    "^", "%in%", "~", "(", ")", "(", ")", ",", "=", "==", "<", "`", "'", "\"", "[", "]", "{", "}",
    "|", "\\", "#", "\u0000", "\n", "I(", "C(", "log(", "poly(", "bs(", "ns(", "cr(", "scale(",
    "Q(", "df=", "knots=", "raw=", "ref=", "levels=", "contr.sum", "True", "None", "'a'", "[1,2]",
    "g[T.b]", "cut(",
]  # fmt: skip


def texts(seed):
    rng = np.random.default_rng(seed)
    for _ in range(1500):
        text = rng.choice(["", " "]).join(rng.choice(WORDS, rng.integers(1, 8)))
        yield text + ")" * max(text.count("(") - text.count(")"), 0)


@pytest.mark.parametrize("seed", range(3))
def test_formulas_and_restrictions(seed, rng):
    data = {
        "y": rng.normal(size=30),
        "x": rng.uniform(size=30),
        "z": rng.normal(size=30),
        "g": list("abc") * 10,
    }
    fit, accepted = gr.ols("y ~ x + z + g", data), 0
    for text in texts(seed):
        for call in lambda text: gr.ols(f"y ~ {text}", data), fit.test:
            with suppress(gr.DataError, gr.FormulaError):
                accepted += bool(call(text))
    assert accepted > 20


def places(value):
    for key in (
        value.keys()
        if isinstance(value, dict)
        else range(len(value))
        if isinstance(value, list)
        else ()
    ):
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("saved").iterdir()), ids=lambda path: path.stem
)
def test_headers_with_one_wrong_value(path, tmp_path, rng):
    wrong, refused = [None, -1, 10**30, 0.5, "x", [], [[]], {}, True, {"$array": "0.npy"}], 0
    with zipfile.ZipFile(path) as source:
        entries = {name: source.read(name) for name in source.namelist()}
    for _ in range(200):
        header = json.loads(entries["model.json"])
        spots = list(places(header))
        parent, key = spots[rng.integers(len(spots))]
        parent[key] = wrong[rng.integers(len(wrong))]
        with zipfile.ZipFile(tmp_path / "model", "w") as target:
            for name, content in (entries | {"model.json": json.dumps(header)}).items():
                target.writestr(name, content)
        try:
            model = gr.load(tmp_path / "model")
            str(model.fit() if isinstance(model, gr.Accumulator) else model)
        except gr.DataError:
            refused += 1
    assert refused > 100
