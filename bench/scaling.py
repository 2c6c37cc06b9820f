"""How time and working memory grow with ten times the rows."""

import os
import tempfile
import warnings
from pathlib import Path

import grid
from grid_data import Arrays, as_frame
from grid_tasks import with_functions
from harness import median_time, peak_bytes

ROWS, WIDTH = 2_000_000, 11
# Bytes in each row's part of the answer, which is not working memory.
_OUTPUTS = {"influence": 40, "prediction": 8, "intervals": 32}


def scaling(bench):
    warnings.simplefilter("ignore")
    arrays = grid.make_arrays(bench.rows(ROWS), WIDTH)
    arrays = arrays._replace(g=arrays.g % 1000)
    table, n_rows = as_frame("polars", arrays), len(arrays.y)
    print(f"\n{n_rows:,} x {WIDTH}, and ten times the rows")
    print(f"  {'':28}{'ms':>10}{'ms':>10}{'ratio':>8}{'MB':>8}{'MB':>8}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table.write_csv(folder / "0.csv")
        table.write_parquet(folder / "0.parquet")
        for number in range(1, 10):
            for suffix in ("csv", "parquet"):
                os.link(folder / f"0.{suffix}", folder / f"{number}.{suffix}")
        sources = {
            "arrays": lambda: (arrays, Arrays(*(each.repeat(10, axis=0) for each in arrays))),
            "Parquet": lambda: (f"{folder}/0.parquet", f"{folder}/*.parquet"),
            "CSV": lambda: (f"{folder}/0.csv", f"{folder}/*.csv"),
        }
        for key in (key for key in sources if bench.wants(key, sources)):
            both = [with_functions(data, WIDTH, None) for data in sources[key]()]
            for feature in (each for each in both[0] if bench.wants(each, both[0])):
                # The other features read a CSV file just as they read Parquet.
                if key != "CSV" or feature == "fit":
                    row(
                        f"{feature:17}{key:11}",
                        [tasks[feature] for tasks in both],
                        _OUTPUTS.get(feature, 0) * n_rows,
                    )


def row(label, runs, output):
    few, many = (median_time(run, lambda: None, 0.25)[0] * 1e3 for run in runs)
    memory = [
        (peak_bytes(run, False) - output * k) / 1e6 for run, k in zip(runs, (1, 10), strict=True)
    ]
    print(
        f"  {label}{few:10.0f}{many:10.0f}{many / few:8.1f}{memory[0]:8.0f}{memory[1]:8.0f}",
        flush=True,
    )


SUITES = {"scaling": scaling}
