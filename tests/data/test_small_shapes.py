"""Less usual ways to hold one column."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close

import gpureg as gr


def test_a_column_as_rows_of_one_value(rng):
    x, y = rng.normal(size=(2, 20))
    for column in x[:, None], x[:, None].tolist():
        assert_close(gr.ols("y ~ x", {"x": column, "y": y}).coef, np.polyfit(x, y, 1)[::-1], 1e-12)
    with pytest.raises(gr.DataError, match="x"):
        gr.ols("y ~ x", {"x": np.c_[x, x].tolist(), "y": y})


@pytest.mark.parametrize("typed_first", [False, True])
def test_text_that_looks_like_numbers_in_one_file(typed_first, tmp_path, rng):
    frame = pd.DataFrame(
        {"g": ["1", "2"] * 10 + ["a", "b", "1", "2"] * 5, "y": rng.normal(size=40)}
    )
    frame[:20].to_csv(tmp_path / f"{int(typed_first)}.csv", index=False)
    frame[20:].to_parquet(tmp_path / f"{int(not typed_first)}.parquet", index=False)
    means = frame.groupby("g").y.mean().to_numpy()
    assert_close(gr.ols("y ~ 0 + g", tmp_path).coef, means, 1e-12)
