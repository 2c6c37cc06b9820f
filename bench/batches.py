"""Thousands of regressions in one call."""

import numpy as np
from harness import Entry, linear_data, optional

import gpureg as gr


def responses(bench):
    X, _ = linear_data(5000, 20)
    rng, count = np.random.default_rng(1), bench.rows(20_000)
    Y = X @ rng.normal(size=(20, count)) + rng.standard_normal((5000, count))
    data = bench.put(X), bench.put(Y)

    def ours():
        batch = gr.ols_many(*data)
        return batch.pvalues, batch.coef[:, 1:]

    entries = [Entry("gpureg", lambda: ours()[1])]
    if linear := optional("sklearn.linear_model"):
        entries.append(
            Entry("scikit-learn (no inference)", lambda: linear.LinearRegression().fit(X, Y).coef_)
        )
    bench.compare(f"5,000 x 20, {count:,} responses", entries)


def groups(bench):
    X, y = linear_data(bench.rows(4 * 10**6), 5)
    names = [f"x{j}" for j in range(5)]
    labels = np.random.default_rng(1).integers(0, len(y) // 200, len(y))
    columns = {
        "y": y,
        "g": labels,
        **{name: np.array(column) for name, column in zip(names, X.T, strict=True)},
    }
    on_device = {name: bench.put(column) for name, column in columns.items()}

    def ours(data):
        batch = gr.ols_by("y ~ .", data, by="g")
        return batch.pvalues, batch.coef[:, 1:]

    entries = [Entry("gpureg", lambda: ours(on_device)[1])]
    if plds := optional("polars_ds"):
        table = optional("polars").DataFrame(columns)
        report = plds.lin_reg_report(*names, target="y", add_bias=True).alias("report")

        def theirs():
            found = table.group_by("g").agg(report).sort("g")["report"].explode().struct["beta"]
            return found.to_numpy().reshape(-1, 6)[:, :-1]

        entries += [Entry("gpureg, polars", lambda: ours(table)[1]), Entry("polars-ds", theirs)]
    bench.compare(f"{len(y) // 200:,} unsorted groups of about 200 x 5", entries)


SUITES = {"responses": responses, "groups": groups}
