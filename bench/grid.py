"""Every feature through every interface, each beside the fastest peer that is installed.

A peer's time includes getting the data into the form that it needs, by the fastest way at hand.
"""

import pickle
import subprocess
import sys
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import dask
import grid_first
import grid_peers
import numpy as np
import polars as pl
import pyarrow.csv
from grid_data import INTERFACES, Arrays, open_interface, write
from grid_peers import PEERS
from grid_tasks import process, tasks
from harness import SLOW_SECONDS, disagreement, linear_data, median_time, unchecked

from gpureg.storage.files import replacing

SHAPES = {"small": (730, 7), "large": (600_000, 23)}
_SECONDS_PER_ROUND = 0.1
# The machine's speed drifts, so rivals within this factor take turns. Each keeps its best round.
_CLOSE, _ROUNDS = 2, 3
# A peer that is this much slower than another on its own form of data cannot win on any other.
_HOPELESS = 4
# What the column `other` holds, where that is not a binary outcome.
_OTHER = {
    "absorbed effects": "level",
    "instruments": "instrument",
    "Poisson": "count",
    "negative binomial": "count",
    "multinomial": "class",
}


class Problem(NamedTuple):
    """The data in a `folder`, and by interface what is `given` and gpureg's `tasks`."""

    folder: Path
    width: int
    given: dict
    tasks: dict


def make_arrays(n_rows, width, other="binary"):
    X, y = linear_data(n_rows, width, seed=width)
    rng = np.random.default_rng(0)
    # A third of the columns have no effect, which gives the searches something to find.
    X[:, ::3] = rng.permutation(X[:, ::3])
    signal = (y - y.mean()) / 2
    column = {
        "binary": lambda: (rng.logistic(size=n_rows) < signal).astype(np.int64),
        "count": lambda: rng.poisson(np.exp(signal / 3) * rng.gamma(3, 1 / 3, n_rows)),
        "class": lambda: np.argmax(
            np.outer(signal, [0, 0.5, -0.5]) + rng.gumbel(size=(n_rows, 3)), 1
        ),
        "level": lambda: rng.integers(0, n_rows // 20, n_rows),
        "instrument": lambda: (X[:, -1] + rng.standard_normal(n_rows)).round(6),
    }[other]()
    return Arrays(X.round(6), y.round(6), column, rng.integers(0, max(n_rows // 500, 5), n_rows))


def problem(bench, size, other, folder):
    n_rows, width = SHAPES[size]
    write(make_arrays(bench.rows(n_rows), width, other), folder)
    given = {name: open_interface(name, folder) for name in INTERFACES}
    wanted = [name for name in INTERFACES if bench.wants(name, INTERFACES)]
    return Problem(folder, width, given, {n: tasks(n, given[n], width, folder) for n in wanted})


def timed(run):
    return median_time(run, lambda: None, _SECONDS_PER_ROUND)


def contenders(feature, made):
    """Return the installed peers, with their prepared models and their times on their own forms."""
    forms, found = made.given["Dask"].forms | made.given["arrays"].forms, {}
    for name, peer in PEERS[feature].items():
        try:
            model = [peer.prepare(forms["arrays"]())] if peer.prepare else []
            found[name] = peer, model, timed(partial(peer.run, *model, forms[peer.form]()))[0]
        except ImportError:
            continue
    return found


def peer_tasks(feature, found, interface, made):
    fastest, given = min(seconds for *_, seconds in found.values()), made.given[interface]
    for name, (peer, model, seconds) in found.items():
        # In a new process, a slow peer may still win by its imports.
        slack = 1.0 if interface == "command" else 0.0
        if peer.form not in given.forms or seconds > _HOPELESS * fastest + slack:
            continue
        if seconds > SLOW_SECONDS:
            yield name, seconds, 0
        elif interface == "command":
            saved = made.folder / "peer.pickle"
            saved.write_bytes(pickle.dumps(model and model[0]))
            files = given.data, saved, made.folder / "out.csv"
            yield name, partial(process, grid_peers.__file__, feature, name, *files), 0
        else:

            def run(peer=peer, model=model):
                return peer.run(*model, given.forms[peer.form]())

            yield name, run, peer.tolerance


def warm_calls(bench, ours, rivals):
    """Return gpureg's time and each peer's, and check their answers."""
    seconds, answer = timed(ours)
    times, runs = {}, {}
    for name, run, tolerance in rivals:
        runs[name] = run
        # A very slow peer is not run again, and so gets its data for free.
        times[name], theirs = timed(run) if callable(run) else (run, None)
        if (
            answer is not None
            and theirs is not None
            and not (gap := disagreement(theirs, answer)) <= tolerance
        ):
            bench.agreed = False
            print(f"  {name} DISAGREES by {gap:.0e}")
    for _ in range(_ROUNDS - 1):
        if close := [name for name, each in times.items() if each < _CLOSE * seconds]:
            seconds = min(seconds, timed(ours)[0])
            times |= {name: min(times[name], timed(runs[name])[0]) for name in close}
    return seconds, times


def first_calls(feature, found, made):
    """Return the function that times an interface's first call, by gpureg and by a peer.

    That peer is the one whose first call on arrays is the fastest.
    """

    @cache
    def first(interface, name):
        if name in found and found[name][2] > SLOW_SECONDS:
            return found[name][2]
        arguments = made.folder, made.width, interface, feature, name
        command = [sys.executable, grid_first.__file__, *map(str, arguments)]
        return float(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1])

    names = [name for name in found if found[name][0].form in made.given["arrays"].forms]
    best = sorted(names, key=partial(first, "arrays"))[:1]
    return lambda each: (first(each, "gpureg"), {name: first(each, name) for name in best})


def compared(ratios, key, seconds, times):
    """Record the fastest peer's time over gpureg's, and return the columns to print."""
    if not times:
        return f"{seconds * 1e3:10.2f}"
    name = min(times, key=times.get)
    ratios[key] = times[name] / seconds
    return f"{seconds * 1e3:10.2f}  {name:14}{times[name] * 1e3:10.2f}{ratios[key]:8.2f}"


def row(bench, size, feature, made):
    found = {} if bench.only_gpureg else contenders(feature, made)
    first = bench.first and first_calls(feature, found, made)
    for interface in (name for name in made.tasks if feature in made.tasks[name]):
        key = size, feature, interface
        rivals = peer_tasks(feature, found, interface, made) if found else ()
        line = compared(
            bench.ratios, key, *warm_calls(bench, made.tasks[interface][feature], rivals)
        )
        if interface in bench.first:
            line += compared(bench.first_ratios, key, *first(interface))
        print(f"  {feature:19}{interface:10}{line}", flush=True)


def grid(bench, size):
    warnings.simplefilter("ignore")
    (n_rows, width), peer = SHAPES[size], f"  {'fastest peer':14}{'ms':>10}   ratio"
    print(f"\n{bench.rows(n_rows):,} x {width}\n{'warm':>41}{peer}", end="")
    print(f"{'first':>10}{peer}" * bool(bench.first))
    held = None
    with tempfile.TemporaryDirectory() as folder:
        for feature in (each for each in PEERS if bench.wants(each, PEERS)):
            if (other := _OTHER.get(feature, "binary")) != held:
                held, made = other, problem(bench, size, other, Path(folder))
            row(bench, size, feature, made)


def floors(bench):
    """Time what gpureg must do anyway in the cells where a peer is ahead."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lazy = problem(bench, "small", "binary", folder).given["Dask"].data
        path = problem(bench, "large", "binary", folder).given["CSV"].data

        def replace_file():
            with replacing(folder / "model") as file:
                file.write(bytes(4000))

        floors = {
            "importing SciPy and PyArrow": partial(
                process, "-c", "import scipy.linalg, scipy.special, pyarrow.csv"
            ),
            "importing polars-ds": partial(process, "-c", "import polars_ds"),
            "one Dask graph on the small frame": lambda: dask.compute(lazy.to_delayed()),
            "replacing a file safely": replace_file,
            "the large CSV, by Arrow": lambda: pyarrow.csv.read_csv(path),
            "the large CSV, by polars": lambda: pl.read_csv(path),
        }
        bench.compare("Floors", [unchecked(*each) for each in floors.items()])


SUITES = {f"grid-{size}": partial(grid, size=size) for size in SHAPES} | {"floors": floors}
