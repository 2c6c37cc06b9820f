"""Formulas, data frames and files."""

import numpy as np
import pandas as pd
from harness import Entry, linear_data, optional

import gpureg as gr


def mixed_table(n_rows, n_levels):
    rng = np.random.default_rng(0)
    X, y = linear_data(n_rows, 8)
    group, kind = rng.integers(0, n_levels, n_rows), rng.integers(0, 4, n_rows)
    table = pd.DataFrame(X, columns=[f"x{j}" for j in range(8)])
    table["g"] = pd.Categorical.from_codes(group, [f"g{i:04}" for i in range(n_levels)])
    table["kind"] = np.array(["east", "north", "south", "west"])[kind]
    return table.assign(y=y + rng.normal(size=n_levels)[group] + kind * X[:, 0] / 4)


def errors_of(fit, names):
    return fit.se[[fit.names.index(name) for name in names]]


def factors(bench):
    shown = [f"x{j}" for j in range(1, 8)]
    formula = f"y ~ x0 * kind + {' + '.join(shown)} + g"
    for n_levels in (50, 2000):
        table = mixed_table(max(bench.rows(2 * 10**6), 20 * n_levels), n_levels)
        bench.compare(
            f"{len(table):,} rows, {n_levels} levels: {formula}",
            factor_entries(bench, formula, table, shown),
        )


def factor_entries(bench, formula, table, shown):
    yield Entry(
        "gpureg, pandas", lambda: errors_of(gr.ols(formula, table, device=bench.device), shown)
    )
    if polars := optional("polars"):
        other = polars.from_pandas(table)
        yield Entry(
            "gpureg, polars", lambda: errors_of(gr.ols(formula, other, device=bench.device), shown)
        )
    if glum := optional("glum"):

        def with_glum():
            model = glum.GeneralizedLinearRegressor(
                formula=formula, alpha=0, drop_first=True, robust=False
            )
            model.fit(table, store_covariance_matrix=True)
            return model.coef_table().loc[shown, "se"].to_numpy()

        yield Entry("glum", with_glum, 1e-3)


def frames(bench):
    for n_rows, width in [(2 * 10**6, 10), (300_000, 100)]:
        X, y = linear_data(bench.rows(n_rows), width)
        bench.compare(f"{len(y):,} x {width}, all numeric", frame_entries(bench, X, y))


def frame_entries(bench, X, y):
    def fit(*arguments):
        return lambda: gr.ols(*arguments, device=bench.device).se

    yield Entry("gpureg, array", fit(X, y))
    table = pd.DataFrame(X, columns=[f"x{j}" for j in range(X.shape[1])])
    yield Entry("gpureg, pandas as X", fit(table, y))
    columns = {name: np.array(column) for name, column in table.assign(y=y).items()}
    yield Entry("gpureg, pandas and y ~ .", fit("y ~ .", pd.DataFrame(columns)))
    yield Entry("gpureg, dict", fit("y ~ .", columns))
    yield Entry("gpureg, PyArrow", fit("y ~ .", optional("pyarrow").table(columns)))
    if polars := optional("polars"):
        yield Entry("gpureg, polars", fit("y ~ .", polars.DataFrame(columns)))


def small_formula(bench):
    table, formula = mixed_table(200, 3), "y ~ x0 * kind + np.log(x1 + 9) + x2"
    entries = [Entry("gpureg", lambda: np.sort(gr.ols(formula, table).pvalues))]
    if smf := optional("statsmodels.formula.api"):
        entries.append(Entry("statsmodels", lambda: np.sort(smf.ols(formula, table).fit().pvalues)))
    bench.compare(f"200 rows: {formula}", entries)


SUITES = {"factors": factors, "frames": frames, "small-formula": small_formula}
