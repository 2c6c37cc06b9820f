"""Every feature through every interface, each beside the fastest peer that is installed.

A peer's time includes getting the data into the form that it needs, by the fastest way at hand.
"""

import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import dask
import dask.dataframe as dd
import grid_peers
import numpy as np
import polars as pl
import pyarrow.csv
from grid_peers import PEERS, PENALTY, Arrays, as_arrays, pickled
from harness import SLOW_SECONDS, disagreement, linear_data, median_time, unchecked

import gpureg as gr
from gpureg import sklearn as estimators
from gpureg.storage.files import replacing

SHAPES = {"small": (730, 7), "large": (600_000, 23)}
_SECONDS_PER_CELL = 0.25
# A peer that is this much slower than another on its own form of data cannot win on any other.
_HOPELESS = 4


class Interface(NamedTuple):
    """`data` is what gpureg gets, and `forms` make from it what the peers need."""

    data: object
    forms: dict[str, Callable]

    def arguments(self, response="y"):
        if isinstance(self.data, Arrays):
            return self.data.X, getattr(self.data, response)
        others = " - ".join(name for name in grid_peers.OTHERS if name != response)
        return f"{response} ~ . - {others}", self.data

    @property
    def new(self):
        return self.data.X if isinstance(self.data, Arrays) else self.data

    @property
    def by(self):
        return self.data.g if isinstance(self.data, Arrays) else "g"


def slopes(fit):
    """Ask for the p-values too, which several peers do not give."""
    _ = fit.pvalues
    return fit.coef[..., 1:]


def chosen_slopes(selection, width):
    found = dict(zip(selection.names, selection.coef.tolist(), strict=True))
    return [found.get(f"x{j}", 0.0) for j in range(1, width + 1)]


def with_functions(given, width, path):
    """Return the task for each feature, through gpureg's own functions."""
    data, fit = given.arguments(), gr.ols(*given.arguments())
    tasks = {
        "fit": lambda: slopes(gr.ols(*data)),
        "HC3 errors": lambda: gr.ols(*data, cov="HC3").se[1:],
        "influence": lambda: np.asarray(gr.ols(*data).influence().cooks_distance),
        "prediction": lambda: np.asarray(fit.predict(given.new)),
        "intervals": lambda: np.asarray(fit.predict_interval(given.new, "prediction").lower),
        "selection": lambda: chosen_slopes(gr.select(*data), width),
        "lasso": lambda: gr.lasso(*data, penalty=PENALTY, standardize=False).coef[1:],
        "ten-fold lasso": lambda: gr.lasso(*data, standardize=False).coef[1:],
        "logistic": lambda: slopes(gr.logit(*given.arguments("won"))),
        "groups": lambda: slopes(gr.ols_by(*data, by=given.by)),
    }
    if "path" in given.forms:
        tasks["save and load"] = lambda: fit.save(path) or gr.load(path).coef[1:]
    return tasks


def with_estimators(given, width, path):
    X, y, won, _ = given.data
    model = estimators.LinearRegression().fit(X, y)
    return {
        "fit": lambda: estimators.LinearRegression().fit(X, y).coef_,
        "HC3 errors": lambda: estimators.LinearRegression(cov="HC3").fit(X, y).result_.se[1:],
        "prediction": lambda: model.predict(X),
        "selection": lambda: chosen_slopes(estimators.SubsetSelector().fit(X, y).result_, width),
        "lasso": lambda: estimators.Lasso(PENALTY).fit(X, y).coef_,
        "logistic": lambda: estimators.LogisticRegression().fit(X, won).coef_,
        "save and load": lambda: pickled(model, path).coef_,
    }


def process(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def with_commands(given, _width, path):
    (formula, source), binary = given.arguments(), given.arguments("won")[0]
    gr.ols(formula, source).save(path)
    predict = ["predict", path, source, "--output", path.with_name("out.csv")]
    commands = {
        "fit": ["fit", source, formula],
        "HC3 errors": ["fit", source, formula, "--cov", "HC3"],
        "prediction": predict,
        "intervals": [*predict, "--interval", "prediction"],
        "selection": ["select", source, formula],
        "lasso": ["fit", source, formula, "--model", "lasso", "--penalty", PENALTY],
        "ten-fold lasso": ["fit", source, formula, "--model", "lasso"],
        "logistic": ["fit", source, binary, "--model", "logit"],
        "groups": ["fit", source, formula, "--by", "g"],
    }
    return {name: partial(process, "-m", "gpureg", *each) for name, each in commands.items()}


def make_arrays(n_rows, width):
    X, y = linear_data(n_rows, width, seed=width)
    rng = np.random.default_rng(0)
    # A third of the columns have no effect, which gives the searches something to find.
    X[:, ::3] = rng.permutation(X[:, ::3])
    won = (rng.logistic(size=n_rows) < (y - y.mean()) / 2).astype(np.int64)
    return Arrays(X.round(6), y.round(6), won, rng.integers(0, max(n_rows // 500, 5), n_rows))


def as_polars(arrays):
    columns = {f"x{j}": column for j, column in enumerate(arrays.X.T, 1)}
    return pl.DataFrame(columns | dict(zip(grid_peers.OTHERS, arrays[1:], strict=True)))


def interfaces(arrays, folder):
    def through_polars(read):
        return {"polars": read, "arrays": lambda: as_arrays(read())}

    polars, csv, parquet = as_polars(arrays), folder / "data.csv", folder / "data.parquet"
    pandas = polars.to_pandas()
    polars.write_csv(csv)
    polars.write_parquet(parquet)
    (lazy,) = dask.persist(dd.from_pandas(pandas, npartitions=4))

    def lazy_arrays():
        X = lazy[grid_peers.predictors(lazy)].to_dask_array(lengths=True)
        return Arrays(X, lazy["y"].to_dask_array(lengths=X.chunks[0]), None, None)

    def through_pandas(read):
        return {"polars": lambda: pl.from_pandas(read()), "arrays": lambda: as_arrays(read())}

    saving = {"path": lambda: folder / "peer.pickle"}
    plain = Interface(
        arrays, {"arrays": lambda: arrays, "polars": partial(as_polars, arrays)} | saving
    )
    return {
        "arrays": (plain, with_functions),
        "pandas": (Interface(pandas, through_pandas(lambda: pandas) | saving), with_functions),
        "polars": (Interface(polars, through_polars(lambda: polars)), with_functions),
        "CSV": (Interface(csv, through_polars(lambda: pl.read_csv(csv))), with_functions),
        "Parquet": (
            Interface(parquet, through_polars(lambda: pl.read_parquet(parquet))),
            with_functions,
        ),
        "Dask": (
            Interface(lazy, through_pandas(lazy.compute) | {"dask": lazy_arrays}),
            with_functions,
        ),
        "estimator": (plain, with_estimators),
        "command": (Interface(csv, through_polars(lambda: pl.read_csv(csv))), with_commands),
    }


def timed(run):
    return median_time(run, lambda: None, _SECONDS_PER_CELL)


def contenders(feature, native):
    """Return the installed peers, with their prepared models and their times on their own forms."""
    found = {}
    for name, peer in PEERS[feature].items():
        try:
            model = [peer.prepare(native["arrays"])] if peer.prepare else []
            found[name] = peer, model, timed(partial(peer.run, *model, native[peer.form]))[0]
        except ImportError:
            continue
    return found


def peer_tasks(feature, found, interface, given, folder):
    fastest = min(seconds for *_, seconds in found.values())
    for name, (peer, model, seconds) in found.items():
        # In a new process, a slow peer may still win by its imports.
        slack = 1.0 if interface == "command" else 0.0
        if peer.form not in given.forms or seconds > _HOPELESS * fastest + slack:
            continue
        if seconds > SLOW_SECONDS:
            yield name, seconds, 0
        elif interface == "command":
            saved = folder / "peer.pickle"
            saved.write_bytes(pickle.dumps(model and model[0]))
            files = given.data, saved, folder / "out.csv"
            yield name, partial(process, grid_peers.__file__, feature, name, *files), 0
        else:

            def run(peer=peer, model=model):
                return peer.run(*model, given.forms[peer.form]())

            yield name, run, peer.tolerance


def grid(bench, size):
    warnings.simplefilter("ignore")
    n_rows, width = SHAPES[size]
    arrays = make_arrays(bench.rows(n_rows), width)
    print(
        f"\n{len(arrays.y):,} x {width}\n  {'':28}{'ms':>10}  {'fastest peer':14}{'ms':>10}   ratio"
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        every = interfaces(arrays, folder)
        tasks = {
            key: make(given, width, folder / f"{key}.gpureg")
            for key, (given, make) in every.items()
            if bench.wants(key, every)
        }
        native = {
            form: make() for key in ("Dask", "arrays") for form, make in every[key][0].forms.items()
        }
        for feature in (each for each in PEERS if bench.wants(each, PEERS)):
            found = {} if bench.only_gpureg else contenders(feature, native)
            for key in (key for key in tasks if feature in tasks[key]):
                rivals = peer_tasks(feature, found, key, every[key][0], folder) if found else ()
                cell(bench, (size, feature, key), tasks[key][feature], rivals)


def cell(bench, key, ours, rivals):
    seconds, answer = timed(ours)
    line, times = f"  {key[1]:17}{key[2]:11}{seconds * 1e3:10.2f}", {}
    for name, run, tolerance in rivals:
        # A very slow peer is not run again, and so gets its data for free.
        times[name], theirs = timed(run) if callable(run) else (run, None)
        if (
            answer is not None
            and theirs is not None
            and not (gap := disagreement(theirs, answer)) <= tolerance
        ):
            bench.agreed = False
            print(f"  {name} DISAGREES by {gap:.0e}")
    if times:
        name = min(times, key=times.get)
        bench.ratios[key] = times[name] / seconds
        line += f"  {name:14}{times[name] * 1e3:10.2f}{bench.ratios[key]:8.2f}"
    print(line, flush=True)


def floors(bench):
    """Time what gpureg must do anyway in the cells where a peer is ahead."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lazy = interfaces(make_arrays(*SHAPES["small"]), folder)["Dask"][0].data
        n_rows, width = SHAPES["large"]
        as_polars(make_arrays(bench.rows(n_rows), width)).write_csv(path := folder / "large.csv")

        def replace_file():
            with replacing(folder / "model") as file:
                file.write(bytes(4000))

        tasks = {
            "importing SciPy and PyArrow": partial(
                process, "-c", "import scipy.linalg, scipy.special, pyarrow.csv"
            ),
            "importing polars-ds": partial(process, "-c", "import polars_ds"),
            "one Dask graph on the small frame": lambda: dask.compute(lazy.to_delayed()),
            "replacing a file safely": replace_file,
            "the large CSV, by Arrow": lambda: pyarrow.csv.read_csv(path),
            "the large CSV, by polars": lambda: pl.read_csv(path),
        }
        bench.compare("Floors", [unchecked(*each) for each in tasks.items()])


SUITES = {f"grid-{size}": partial(grid, size=size) for size in SHAPES} | {"floors": floors}
