"""Time glum or celer on the problem that penalised.py wrote: the path, and those of its folds."""

import multiprocessing
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits


def with_glum(X, y):
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(
        family=FAMILY, alpha=list(PENALTIES), alpha_search=True, l1_ratio=1, gradient_tol=TOLERANCE
    ).fit(X, y)
    return np.column_stack([model.intercept_path_, model.coef_path_])


def with_celer(X, y):
    from celer import celer_path

    means = X.mean(axis=0)
    centred = np.asfortranarray(X - means)
    slopes = celer_path(centred, y - y.mean(), "lasso", alphas=PENALTIES, tol=TOLERANCE)[1].T
    return np.column_stack([y.mean() - slopes @ means, slopes])


def task(fold):
    with threadpool_limits(1):
        if fold < 0:
            return FIT(X, Y)
        coef = FIT(np.asfortranarray(X[fold != FOLDS]), Y[fold != FOLDS])
        return (X[fold == FOLDS] @ coef[:, 1:].T + coef[:, 0]).sum()


def timed():
    start = time.perf_counter()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        coef = pool.map(task, range(-1, N_FOLDS), chunksize=1)[0]
    return time.perf_counter() - start, coef


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    FOLDER, FAMILY, TOLERANCE = Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])
    FIT = {"glum": with_glum, "celer": with_celer}[sys.argv[4]]
    Y, PENALTIES, FOLDS = (np.fromfile(FOLDER / name) for name in ("y", "lam", "fold"))
    N_FOLDS = int(np.fromfile(FOLDER / "shape")[2])
    X = np.fromfile(FOLDER / "X").reshape(-1, len(Y)).T
    with threadpool_limits(1):
        FIT(X[:200, :5].copy("F"), Y[:200])
    seconds, found = timed()
    np.ascontiguousarray(found).tofile(FOLDER / "coef")
    print(min(seconds, timed()[0]) if seconds < 3 else seconds)
