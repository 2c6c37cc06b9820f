"""Penalised logistic and Poisson paths, the wide lasso and a sparse logistic path.

Peers run in processes of their own, which time themselves warm, with their folds on two forks.
GPUREG_RSCRIPT names an R with glmnet, and GPUREG_PEER_PYTHON a Python with glum and celer.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from harness import median_time, shared_problems
from scipy import sparse, special

import gpureg as gr
from gpureg.backend.place import to_host

_HERE = Path(__file__).resolve().parent
_RSCRIPT = [os.environ.get("GPUREG_RSCRIPT", "Rscript"), _HERE / "penalised_peers.R"]
_PYTHON = [os.environ.get("GPUREG_PEER_PYTHON", sys.executable), _HERE / "penalised_peers.py"]
# Each peer's command, and its default tolerance beside one that comes near our objective.
_PEERS = {
    "glmnet": (_RSCRIPT, ("1e-7", "1e-11")),
    "glum": (_PYTHON, ("1e-4", "1e-6")),
    "celer": (_PYTHON, ("1e-4", "1e-8")),
}


def make_path(*arguments, **options):
    data = shared_problems().make_path(*arguments, **options)
    if "X" not in data:
        data["X"] = sparse.csc_array((data["data"], data["indices"], data["indptr"]), arguments[:2])
    return data


def standardised(data):
    """Return the sparse problem that the default scaling, ours or glmnet's, makes of `data`."""
    X, y = data["X"], data["y"]
    spreads = np.sqrt(X.power(2).mean(axis=0) - X.mean(axis=0) ** 2)
    values = X.data / np.repeat(spreads, np.diff(X.indptr))
    X = sparse.csc_array((values, X.indices, X.indptr), X.shape)
    largest = np.abs(X.T @ (y - y.mean())).max() / len(y)
    return data | {"X": X, "data": values, "lam": data["lam"] * largest / data["lam"][0]}


def objectives(data, coef):
    linear, y = data["X"] @ coef[:, 1:].T + coef[:, 0], data["y"][:, None]
    if data["family"] == "binomial":
        losses = np.logaddexp(0, linear) - y * linear
    elif data["family"] == "poisson":
        losses = special.kl_div(y, np.exp(linear))
    else:
        losses = (y - linear) ** 2 / 2
    return losses.mean(axis=0) + data["lam"] * np.abs(coef[:, 1:]).sum(axis=1)


def write(data, folder, n_folds):
    """Write each array as float64, a matrix by column."""
    X = data["X"]
    parts = {"y": data["y"], "lam": data["lam"], "fold": data["fold"], "shape": (*X.shape, n_folds)}
    parts |= {k: data[k] for k in ("data", "indices", "indptr")} if "data" in data else {"X": X.T}
    for name, values in parts.items():
        np.asarray(values, dtype=float).tofile(folder / name)


def compare(bench, title, data, peers, n_folds=5):
    warnings.simplefilter("ignore")
    X, y = (data["X"], data["y"]) if "data" in data else map(bench.put, (data["X"], data["y"]))
    options = {"family": data["family"], "penalty": data["lam"], "standardize": False}
    options["cv"] = data["fold"] if n_folds else None
    # The first call on a machine compiles the kernels.
    gr.lasso(X, y, **options)
    ours, fit = median_time(lambda: gr.lasso(X, y, **options), bench.synchronise)
    least = objectives(data, to_host(fit.coef_path))
    print(f"\n{title}\n  {'':34}{'ms':>10}{'ratio':>8}{'objective above ours':>22}")
    print(f"  {'gpureg':34}{ours * 1e3:10.1f}{1:8.2f}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write(data, Path(folder), n_folds)
        for peer in () if bench.only_gpureg else peers:
            command, tolerances = _PEERS[peer]
            for tolerance in tolerances if shutil.which(command[0]) else ():
                arguments = [*command, folder, data["family"], tolerance, peer]
                run = subprocess.run(arguments, capture_output=True, text=True)
                if run.returncode:
                    print(f"  {peer} did not run: {run.stderr.strip().splitlines()[-1]}")
                    break
                seconds, coef = float(run.stdout.split()[-1]), np.fromfile(Path(folder) / "coef")
                gaps = objectives(data, coef.reshape(len(least), -1)) / least - 1
                agrees = -1e-12 < gaps.min() <= gaps.max() < 0.05
                bench.agreed &= bool(agrees)
                print(
                    f"  {f'{peer}, tolerance {tolerance}':34}{seconds * 1e3:10.1f}"
                    f"{seconds / ours:8.2f}{gaps.max():22.0e}{'' if agrees else '  DISAGREES'}",
                    flush=True,
                )


def paths(bench):
    n_rows, folded = bench.rows(30_000), "over 100 penalties and five folds"
    for family in ("binomial", "poisson"):
        data = make_path(n_rows, 100, family)
        compare(bench, f"{n_rows:,} x 100, {family} lasso {folded}", data, ["glmnet", "glum"])
    width = bench.rows(20_000)
    compare(bench, f"200 x {width:,}, lasso {folded}", make_path(200, width, "gaussian"), ["celer"])
    n_rows, width = bench.rows(20_000), bench.rows(50_000)
    data = make_path(n_rows, width, density=1e-3)
    title = f"{n_rows:,} x {width:,} at 0.1% density, logistic lasso"
    compare(bench, f"{title} over 100 penalties", data, ["glmnet"], n_folds=0)
    compare(bench, f"{title} {folded}", data, ["glmnet"])
    compare(bench, f"{title}, standardised", standardised(data), ["glmnet"], n_folds=0)


SUITES = {"penalised": paths}
