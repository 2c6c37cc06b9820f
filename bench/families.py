"""The families on an insurance-like table, and logistic regression on a hundred columns."""

import warnings

import numpy as np
import pandas as pd
from harness import Entry, optional, shared_problems, unchecked
from likelihood import logistic_entries
from scipy import sparse

import gpureg as gr

_FACTORS = ("f1", "f2", "f3")
_OPTIONS = {
    "gamma": {"family": "gamma", "link": "log"},
    "tweedie": {"family": "tweedie", "power": 1.5},
    "probit": {"link": "probit"},
    "negbin": {"family": "negative_binomial"},
}
_POWERS = {"gamma": 2, "tweedie": 1.5}


def families(bench):
    warnings.simplefilter("ignore")
    for name in _OPTIONS:
        made = shared_problems().make_glm(bench.rows(300_000), name, seed=3)
        bench.compare(
            f"{len(made['y']):,} rows, 10 numbers and 77 dummies, {name}", _entries(bench, made)
        )


def _entries(bench, made):
    """Each answer is the slopes of the numbers."""
    name, y, width = made["family"], made["y"], made["X"].shape[1]
    numbers = {f"x{j}": column for j, column in enumerate(made["X"].T)}
    table = pd.DataFrame(numbers | {f: pd.Categorical(made[f]) for f in _FACTORS})
    formula, data = "y ~ " + " + ".join(table), table.assign(y=y)

    def ours():
        fit = gr.glm(formula, data, device=bench.device, **_OPTIONS[name])
        return fit.se, fit.coef[1 : width + 1]

    yield Entry("gpureg", lambda: ours()[1])
    if bench.only_gpureg:
        return
    dummies = pd.get_dummies(table, drop_first=True, dtype=float).to_numpy()
    if name in _POWERS and (linear := optional("sklearn.linear_model")):
        model = linear.TweedieRegressor(
            power=_POWERS[name], alpha=0, link="log", solver="newton-cholesky", tol=1e-8
        )
        for label, X in (("dense", dummies), ("sparse", sparse.csr_matrix(dummies))):
            run = lambda X=X: model.fit(X, y).coef_[:width]  # noqa: E731
            yield Entry(f"scikit-learn, {label}, no errors", run, 1e-4)
    if name in _POWERS and (glum := optional("glum")):
        other = glum.GeneralizedLinearRegressor(
            family=glum.TweedieDistribution(_POWERS[name]),
            link="log",
            alpha=0,
            drop_first=True,
            gradient_tol=1e-8,
            robust=False,
        )
        yield Entry(
            "glum", lambda: other.fit(table, y, store_covariance_matrix=True).coef_[:width], 1e-4
        )
    if name == "negbin" and (rusty := optional("rustystats")):
        terms = {each: {"type": "categorical" if each in _FACTORS else "linear"} for each in table}
        columns = numbers | {f: made[f].astype(str) for f in _FACTORS} | {"y": y}
        frame = optional("polars").DataFrame(columns)

        def theirs():
            fit = rusty.glm_dict("y", terms, frame, family="negbinomial", theta="estimate").fit()
            return fit.bse(), fit.params[1 : width + 1]

        yield Entry("rustystats", lambda: theirs()[1], 1e-4)
    if name == "probit" and (models := optional("statsmodels.api")):
        design = np.column_stack([np.ones(len(y)), dummies])
        yield Entry(
            "statsmodels", lambda: models.Probit(y, design).fit(disp=0).params[1 : width + 1], 1e-4
        )


def factors(bench):
    """Each ratio is the cost of the factors, or of the robust errors."""
    made = shared_problems().make_glm(bench.rows(300_000), "negbin", seed=3)
    numbers = {f"x{j}": column for j, column in enumerate(made["X"].T)}
    data = pd.DataFrame(numbers | {f: pd.Categorical(made[f]) for f in _FACTORS} | {"y": made["y"]})
    plain, coded = ("y ~ " + " + ".join([*numbers, *more]) for more in ((), _FACTORS))

    def entry(name, fitter, formula, **options):
        return unchecked(
            f"gpureg, {name}", lambda: fitter(formula, data, device=bench.device, **options).se
        )

    title = f"{len(data):,} rows, 10 numbers"
    for label, fitter, options in [
        ("Poisson", gr.glm, {"family": "poisson"}),
        ("least squares with HC1", gr.ols, {"cov": "HC1"}),
    ]:
        each = [("without factors", plain), ("with 77 dummies", coded)]
        bench.compare(f"{title}, {label}", [entry(n, fitter, f, **options) for n, f in each])
    bench.compare(
        f"{title} and 77 dummies, least squares",
        [entry(cov, gr.ols, coded, cov=cov) for cov in ("classical", "HC1")],
    )


def wide_logistic(bench):
    warnings.simplefilter("ignore")
    for label, rho, shift in [("centred", 0, 0), ("shifted", 0, 2), ("AR(0.5)", 0.5, 0)]:
        rng = np.random.default_rng(3)
        X = np.ascontiguousarray(shared_problems().ar1(rng, bench.rows(300_000), 100, rho))
        y = 1.0 * (rng.logistic(size=len(X)) < X @ rng.normal(0, 0.15, 100))
        X += np.linspace(0, shift, 100)
        bench.compare(f"{len(y):,} x 100, logistic, {label} columns", logistic_entries(bench, X, y))


SUITES = {"families": families, "dummies": factors, "wide-logistic": wide_logistic}
