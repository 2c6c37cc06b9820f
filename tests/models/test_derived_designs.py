"""A design that is derived from a settled one keeps its change, whatever the rows came from."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_close

from gpureg.data.design.inputs import open_design
from gpureg.data.design.options import RowOptions
from gpureg.data.design.reshaping import with_blocks
from gpureg.linalg.climb import least_squares
from gpureg.linalg.moments import first_pass

FORMULA = "y ~ x + g"


def written(frame, path):
    frame.to_csv(path, index=False) if path.suffix == ".csv" else frame.to_parquet(path)
    return path


def matrix(frame):
    return np.c_[frame.x, frame.g == "b"]


INPUTS = {
    "arrays": lambda frame, folder: (matrix(frame), frame.y.to_numpy()),
    "dask arrays": lambda frame, folder: (da.from_array(matrix(frame), (50, 2)), frame.y.values),
    "pandas": lambda frame, folder: (FORMULA, frame),
    "polars": lambda frame, folder: (FORMULA, pl.from_pandas(frame)),
    "lazy polars": lambda frame, folder: (FORMULA, pl.from_pandas(frame).lazy()),
    "arrow": lambda frame, folder: (FORMULA, pa.Table.from_pandas(frame)),
    "frames": lambda frame, folder: (FORMULA, [frame[:70], frame[70:]]),
    "dask frame": lambda frame, folder: (FORMULA, dd.from_pandas(frame, npartitions=3)),
    "csv": lambda frame, folder: (FORMULA, written(frame, folder / "rows.csv")),
    "parquet": lambda frame, folder: (FORMULA, written(frame, folder / "rows.parquet")),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_ten_times_the_response_gives_ten_times_the_slope(kind, tmp_path, rng):
    frame = pd.DataFrame({"x": rng.normal(size=200), "g": rng.choice(["a", "b"], 200)})
    frame["y"] = 2 * frame.x + rng.normal(size=200)
    frame.loc[[3, 150], "x"] = frame.loc[[90], "y"] = np.nan
    # This level has no complete row, which only a reading of every column can show.
    frame.loc[90, "g"] = "c"
    complete = frame.dropna()
    expected = np.linalg.lstsq(np.c_[np.ones(197), matrix(complete)], complete.y, rcond=None)[0]

    opened = open_design(*INPUTS[kind](frame, tmp_path), RowOptions(missing="drop"))
    with opened.active():
        design = with_blocks(opened.settled(), lambda b: b._replace(response=10 * b.response))
        estimate = least_squares(*first_pass(design), "auto")
    assert_close(estimate.solution.coef, 10 * expected, 1e-10)
