"""interaction(), against a column of the cells' names."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import on_backend
from numpy.testing import assert_allclose

import gpureg as gr


@pytest.fixture
def rows(rng):
    d = pd.DataFrame({"g": rng.choice(["b", "a"], 120), "k": rng.choice([10, 2, 0.5], 120)})
    d = d.assign(x=rng.normal(size=120), y=rng.normal(size=120), flag=rng.random(120) < 0.5)
    d.loc[3, "k"] = np.nan
    return d[(d.g != "b") | (d.k != 2)].reset_index(drop=True)


def test_cells_have_the_names_and_the_order_of_r(rows, xp):
    cells = ["a.0.5", "b.0.5", "a.2", "a.10", "b.10"]
    named = [f"{g}.{k:g}" if k == k else None for g, k in zip(rows.g, rows.k, strict=True)]
    known = gr.ols("y ~ x * cell", rows.assign(cell=pd.Categorical(named, cells)))
    fit = gr.ols("y ~ x * interaction(g, k)", on_backend(rows, xp))
    assert fit.names == [name.replace("cell", "interaction(g, k)") for name in known.names]
    assert_allclose(xp.host(fit.coef), known.coef, 1e-9)
    assert_allclose(fit.means("interaction(g, k)"), known.means("cell"), 1e-9)
    loaded = pickle.loads(pickle.dumps(fit))
    assert_allclose(loaded.predict(rows), known.fitted, 1e-9)
    assert np.isnan(loaded.predict({"x": [0], "g": ["b"], "k": [2]}, unseen="nan")).all()


@pytest.mark.parametrize(
    "right",
    [
        "interaction(factor(k), flag, sep='/', drop=TRUE)",
        "0 + interaction(g, x > 0, cut(x, c(-9, 0.5, 9)))",
        "relevel(interaction(g, k), 'a.2')",
    ],
)
def test_files_and_partitions_give_the_cells_of_a_frame(rows, right, tmp_path):
    rows.to_csv(tmp_path / "rows.csv", index=False)
    known = gr.ols(f"y ~ {right}", rows)
    for data in tmp_path / "rows.csv", dd.from_pandas(rows, 3):
        fit = gr.ols(f"y ~ {right}", data)
        assert fit.names == known.names
        assert_allclose(fit.predict(rows), known.fitted, 1e-9)


def test_marginal_effects_are_those_of_the_crossed_factors(rows):
    cells, crossed = (gr.ols(f"y ~ {r}", rows) for r in ("interaction(g, flag)", "g * flag"))
    assert_allclose(cells.marginal_effects(), crossed.marginal_effects(), 1e-9)


def test_two_cells_of_one_name_are_refused():
    data = {"a": ["1", "1.1"] * 4, "b": ["1.1", "1"] * 4, "y": range(8)}
    with pytest.raises(gr.DataError, match="another sep"):
        gr.ols("y ~ interaction(a, b)", data)
