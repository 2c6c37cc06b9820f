"""Rolling and expanding fits, and batches on shapes that nothing was tuned to."""

import numpy as np
from harness import Entry, linear_data, optional, shared_problems

import gpureg as gr


def _series(bench, n_rows, width, window, *, with_statsmodels=False):
    made = shared_problems().make_series(bench.rows(n_rows), width, seed=3)
    X, y, names = made["X"], made["y"], [f"x{j}" for j in range(width)]
    data, least = (bench.put(X), bench.put(y)), window or 50
    # The first windows are left out, on which the libraries' conventions differ.
    later = slice(2 * least, None)

    def ours(*wanted):
        fits = gr.ols_rolling(*data, window=window, min_rows=least)
        return [getattr(fits, name) for name in (*wanted, "coef")][-1][later, 1:]

    entries = [
        Entry("gpureg, with errors", lambda: ours("se")),
        Entry("gpureg, coefficients", ours),
    ]
    if polars := optional("polars"):
        table = polars.DataFrame({"y": y, **dict(zip(names, X.T, strict=True))})
    if plds := optional("polars_ds"):
        if window:
            fits = plds.rolling_lin_reg(*names, target="y", window_size=window, add_bias=True)
        else:
            fits = plds.recursive_lin_reg(*names, target="y", start_with=least, add_bias=True)

        def by_polars_ds():
            found = table.select(fits).to_series().struct["coeffs"][later]
            return found.explode().to_numpy().reshape(-1, width + 1)[:, :-1]

        entries.append(Entry("polars-ds (no errors)", by_polars_ds))
    if optional("polars_ols"):
        options = {"window_size": window or len(y), "min_periods": least, "add_intercept": True}
        slopes = polars.col("y").least_squares.rolling_ols(*names, mode="coefficients", **options)

        def by_polars_ols():
            return table.select(slopes).to_series().struct.unnest()[later, :-1].to_numpy()

        entries.append(Entry("polars-ols (no errors)", by_polars_ols))
    if with_statsmodels and (module := optional("statsmodels.regression.rolling")):

        def by_statsmodels():
            found = module.RollingOLS(y, np.column_stack([np.ones(len(y)), X]), window).fit()
            return (found.bse, found.params[later, 1:])[1]

        entries.append(Entry("statsmodels", by_statsmodels))
    bench.compare(
        f"{len(y):,} x {width}, " + (f"window {window}" if window else "expanding"), entries
    )


def rolling(bench):
    _series(bench, 500_000, 5, 250)
    _series(bench, 500_000, 5, None)
    _series(bench, 50_000, 30, 250, with_statsmodels=True)


def window_lengths(bench):
    made = shared_problems().make_series(bench.rows(500_000), seed=3)
    data = bench.put(made["X"]), bench.put(made["y"])

    def of_length(window):
        return lambda: (gr.ols_rolling(*data, window=window, min_rows=20).se, None)[1]

    entries = [
        Entry(f"gpureg, window {w:,}", of_length(w)) for w in (25, 250, 2500, 25_000, 250_000)
    ]
    bench.compare(f"{len(made['y']):,} x 5 with errors, by the window's length", entries)


def other_batches(bench):
    rng, count = np.random.default_rng(2), bench.rows(15_000)
    X, _ = linear_data(4000, 25)
    Y = rng.standard_normal((4000, count))
    Y += X @ (rng.normal(size=(25, count)) / 5)
    data = bench.put(X), bench.put(Y)

    def responses():
        fits = gr.ols_many(*data)
        return (fits.pvalues, fits.coef[:, 1:])[1]

    entries = [Entry("gpureg", responses)]
    if linear := optional("sklearn.linear_model"):
        entries.append(
            Entry("scikit-learn (no inference)", lambda: linear.LinearRegression().fit(X, Y).coef_)
        )
    bench.compare(f"4,000 x 25, {count:,} responses, with p-values", entries)
    if not (polars := optional("polars")):
        return
    (rows, y), names = linear_data(bench.rows(3 * 10**6), 6), [f"x{j}" for j in range(6)]
    n_groups = len(y) * 6 // 1000
    labels = rng.integers(0, n_groups, len(y))
    table = polars.DataFrame({"y": y, "g": labels, **dict(zip(names, rows.T, strict=True))})

    def groups():
        fits = gr.ols_by("y ~ .", table, by="g", device=bench.device)
        return (fits.pvalues, fits.coef[:, 1:])[1]

    entries = [Entry("gpureg", groups)]
    if plds := optional("polars_ds"):
        report = plds.lin_reg_report(*names, target="y", add_bias=True).alias("report")

        def theirs():
            found = table.group_by("g").agg(report).sort("g")["report"].explode().struct["beta"]
            return found.to_numpy().reshape(-1, 7)[:, :-1]

        entries.append(Entry("polars-ds", theirs))
    bench.compare(f"{len(y):,} x 6 in {n_groups:,} unsorted groups, with p-values", entries)


SUITES = {"rolling": rolling, "window-lengths": window_lengths, "other-batches": other_batches}
