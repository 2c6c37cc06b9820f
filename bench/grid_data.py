"""The grid's data, as each interface holds it. Only what an interface needs is imported."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple

OTHERS = ("y", "other", "g")
INTERFACES = ("arrays", "pandas", "polars", "CSV", "Parquet", "Dask", "estimator", "command")


class Arrays(NamedTuple):
    """`other` is what a feature needs besides: its outcome, a second effect or an instrument."""

    X: object
    y: object
    other: object
    g: object

    def columns(self):
        predictors = {f"x{j}": column for j, column in enumerate(self.X.T, 1)}
        return predictors | dict(zip(OTHERS, self[1:], strict=True))


class Interface(NamedTuple):
    """`data` is what gpureg gets, and `forms` make from it what the peers need."""

    data: object
    forms: dict[str, Callable]


def predictors(table):
    return [name for name in table.columns if name not in OTHERS]


def as_arrays(table):
    """Take the arrays from a pandas or polars frame."""
    return Arrays(table[predictors(table)].to_numpy(), *(table[name].to_numpy() for name in OTHERS))


def as_frame(library, arrays):
    return import_module(library).DataFrame(arrays.columns())


def write(arrays, folder):
    import_module("numpy").savez(folder / "data.npz", **arrays._asdict())
    table = as_frame("polars", arrays)
    table.write_csv(folder / "data.csv")
    table.write_parquet(folder / "data.parquet")


def through_polars(read):
    return {"polars": read, "frame": read, "arrays": lambda: as_arrays(read())}


def _through_pandas(read):
    return {
        "polars": lambda: import_module("polars").from_pandas(read()),
        "frame": read,
        "arrays": lambda: as_arrays(read()),
    }


def _lazy_arrays(lazy):
    X = lazy[predictors(lazy)].to_dask_array(lengths=True)
    return Arrays(X, lazy["y"].to_dask_array(lengths=X.chunks[0]), None, None)


def open_interface(name, folder):
    """Return one interface to the data that `write` has put in a folder."""
    if name in ("CSV", "Parquet", "command"):
        suffix = "parquet" if name == "Parquet" else "csv"
        path = folder / f"data.{suffix}"
        return Interface(
            path, through_polars(lambda: getattr(import_module("polars"), f"read_{suffix}")(path))
        )
    arrays = Arrays(**import_module("numpy").load(folder / "data.npz"))
    saving = {"path": lambda: folder / "peer.pickle"}
    if name == "polars":
        table = as_frame("polars", arrays)
        return Interface(table, through_polars(lambda: table))
    if name == "pandas":
        table = as_frame("pandas", arrays)
        return Interface(table, _through_pandas(lambda: table) | saving)
    if name == "Dask":
        lazy = import_module("dask.dataframe").from_pandas(as_frame("pandas", arrays), 4).persist()
        return Interface(
            lazy, _through_pandas(lazy.compute) | {"dask": partial(_lazy_arrays, lazy)}
        )
    frames = {
        "polars": partial(as_frame, "polars", arrays),
        "frame": partial(as_frame, "pandas", arrays),
    }
    return Interface(arrays, {"arrays": lambda: arrays} | frames | saving)
