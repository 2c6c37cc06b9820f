"""The multinomial logit with standard errors, beside peers that give only the coefficients."""

import sys
import warnings
from pathlib import Path

import numpy as np
from harness import Entry, optional

import gpureg as gr

sys.path.append(str(Path(__file__).resolve().parents[2] / "shared"))


def multinomial(bench):
    from problems import make_multinomial

    warnings.simplefilter("ignore")
    for n_rows, width, classes in [(200_000, 20, 5), (10**6, 5, 3), (50_000, 40, 8)]:
        problem = make_multinomial(bench.rows(n_rows), width, classes)
        title = f"{len(problem['y']):,} x {width}, multinomial in {classes} classes"
        bench.compare(title, entries(bench, problem["X"], problem["y"]))


def entries(bench, X, y):
    on_device = bench.put(X), bench.put(y)

    def ours():
        fit = gr.multinomial(*on_device)
        return fit.se, fit.coef[1:]

    def against_the_first(model):
        coef = model.fit(X, y).coef_
        return (coef[1:] - coef[0]).T

    yield Entry("gpureg", lambda: ours()[1])
    for module, label, solvers in [
        ("sklearn", "scikit-learn", ["newton-cholesky", "lbfgs"]),
        ("sklearnex", "intelex", ["lbfgs"]),
    ]:
        if linear := optional(f"{module}.linear_model"):
            for solver in solvers:
                inverse_penalty = 1e30 if module == "sklearnex" else np.inf
                model = linear.LogisticRegression(
                    C=inverse_penalty, solver=solver, tol=1e-8, max_iter=1000
                )
                yield Entry(f"{label} {solver}", lambda model=model: against_the_first(model), 1e-4)


SUITES = {"multinomial": multinomial}
