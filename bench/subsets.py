"""Best subsets, beside R's lmSubsets package."""

import shutil
import subprocess
import tempfile

import numpy as np
from harness import disagreement, median_time, shared_problems

import gpureg as gr

# R times the call itself, as `median_time` does, and then prints the answer.
_PEER = """
library(lmSubsets)
arguments <- commandArgs(TRUE); p <- as.integer(arguments[2])
d <- matrix(readBin(arguments[1], "double", 1e7), ncol = p + 1, byrow = TRUE)
X <- d[, 1:p]; y <- d[, p + 1]; ones <- cbind(1, X)
run <- switch(arguments[3], lmSelect = function() lmSelect(X, y),
  lmSelect_fit = function() lmSelect_fit(ones, y), lmSubsets = function() lmSubsets(X, y))
times <- c()
while (sum(times) < 0.5) {
  start <- Sys.time(); found <- run(); times <- c(times, as.numeric(Sys.time() - start, "secs"))
}
rss <- na.omit(found$submodel$RSS)
if (is.null(rss)) rss <- sum(lm.fit(ones[, unlist(found$subset)], y)$residuals^2)
cat(median(times), format(rss, digits = 15))
"""
_DESIGNS = {"lmsubsets": "independent", "ar1": "AR(0.9), weak signal"}


def make_subset(width, design):
    found = shared_problems().make_subset(width, design=design)
    return found["X"], found["y"]


def in_r(function, X, y):
    """Return R's time and its models' RSS, or None if it lacks the package."""
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        np.column_stack([X, y]).tofile(f"{folder}/rows")
        command = ["Rscript", "-e", _PEER, f"{folder}/rows", str(X.shape[1]), function]
        run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        return None
    seconds, *rss = map(float, run.stdout.split())
    return seconds, np.array(rss)


def compare(bench, title, run, peers, X, y):
    """Print what `Bench.compare` does, with times that leave out R's start-up."""
    print(f"\n{title}\n  {'':34}{'ms':>10}{'ratio':>8}{'difference':>12}")
    ours, answer = median_time(run, bench.synchronise, budget=0.5)
    print(f"  {'gpureg':34}{ours * 1e3:10.1f}{1:8.2f}", flush=True)
    for function in () if bench.only_gpureg else peers:
        if found := in_r(function, X, y):
            gap = disagreement(found[1], answer)
            bench.agreed &= bool(gap <= 1e-9)
            note = f"{gap:12.0e}" + ("" if gap <= 1e-9 else "  DISAGREES")
            print(f"  {function:34}{found[0] * 1e3:10.1f}{found[0] / ours:8.2f}{note}", flush=True)


def best_model(bench):
    cells = [("lmsubsets", width) for width in (36, 48, 60, 100, 200)]
    for design, width in cells + [("ar1", width) for width in (36, 48, 60)]:
        X, y = make_subset(width if bench.scale >= 1 else width // 4, design)
        # lmSelect_fit is lmSelect without its model frame.
        peers = ["lmSelect"] if design == "ar1" else ["lmSelect", "lmSelect_fit"]
        peers = peers if width <= 100 else []
        title = f"1,000 x {X.shape[1]}, {_DESIGNS[design]}: the best model by BIC"
        compare(bench, title, lambda X=X, y=y: gr.select(X, y).fit.rss, peers, X, y)


def every_size(bench):
    for design in _DESIGNS:
        for width in 36, 42, 48:
            X, y = make_subset(width if bench.scale >= 1 else width // 4, design)
            title = f"1,000 x {X.shape[1]}, {_DESIGNS[design]}: the best model of every size"

            def run(X=X, y=y):
                return gr.select(X, y).path["rss"].to_numpy()[1:]

            compare(bench, title, run, ["lmSubsets"], X, y)


SUITES = {"best-model": best_model, "every-size": every_size}
