"""Data frames and mappings: their types, their gaps and their indexes."""

import datetime
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_close, b, x, y, z

import gpureg as gr

GROUPS = ["p", "q", "r", "p", "q", "r", "p", "q"]
KINDS = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "arrow": pa.table,
    "dict": dict,
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def with_gap(values, gap=None):
    return [*np.asarray(values).tolist()[:7], gap]


@pytest.mark.parametrize(
    ("column", "clean"),
    [
        (pl.Series(with_gap(z)), z),
        (pl.Series(with_gap(z, np.nan)), z),
        (pl.Series(with_gap(z.astype(int))), z),
        (pd.Series(with_gap(z), dtype="Int64"), z),
        (pd.Series(with_gap(z), dtype="Float32"), z),
        (pd.Series(with_gap(z), dtype="double[pyarrow]"), z),
        (pd.Series(with_gap(z, pd.NA), dtype=object), z),
        (pd.Series(with_gap(b > 0), dtype="boolean"), b),
        (pl.Series(with_gap(b > 0)), b),
        (pd.Series([*map(Decimal, z[:7]), None]), z),
        (pd.Series([Decimal(3), *z[1:7], np.nan]), z),
        (pl.Series([*map(Decimal, z[:7]), None]), z),
        (np.ma.array(z.astype(int), mask=x == 7), z),
        (pd.Series(with_gap(GROUPS), dtype="string"), GROUPS),
        (pd.Series(with_gap(GROUPS, np.nan), dtype=object), GROUPS),
        (pd.Series(with_gap(GROUPS), dtype=pd.ArrowDtype(pa.string())), GROUPS),
        (pl.Series(with_gap(GROUPS)), GROUPS),
        (pd.Series(with_gap(GROUPS), dtype="category"), GROUPS),
        (pl.Series(with_gap(GROUPS), dtype=pl.Categorical), GROUPS),
        (pa.chunked_array([GROUPS[:3], with_gap(GROUPS)[3:]]), GROUPS),
        (with_gap(GROUPS), GROUPS),
    ],
)
def test_every_way_to_be_missing(column, clean):
    fit = gr.ols("y ~ v", {"y": y, "v": column})
    expected = gr.ols("y ~ v", {"y": y[:7], "v": np.asarray(clean)[:7]})
    assert (fit.names, fit.n_dropped) == (expected.names, 1)
    assert_close(fit.coef, expected.coef, 1e-12)
    assert_close(fit.residuals, [*expected.residuals, np.nan], 0, 1e-12)
    with pytest.raises(gr.DataError, match=r"Column 'v' has a missing value .* row 7"):
        gr.ols("y ~ v", {"y": y, "v": column}, missing="raise")


@every_kind
@pytest.mark.parametrize(
    "make",
    [
        lambda d: datetime.date(2024, 1, 1) + datetime.timedelta(d),
        lambda d: datetime.datetime(2024, 1, 1, 5) + datetime.timedelta(d),
        datetime.timedelta,
    ],
)
def test_dates_and_times_are_days(make, kind):
    fit = gr.ols("y ~ when", kind({"y": y, "when": [make(day) for day in range(8)]}))
    assert_close(fit.coef[1], 2, 1e-11)
    assert_close(fit.predict({"when": [make(10)]}), [21], 1e-11)
    assert "in days" in str(fit)
    with pytest.raises(gr.DataError, match="held dates"):
        fit.predict({"when": [10]})


@pytest.mark.parametrize("options", [{}, {"weights": "w"}])
def test_levels_without_used_rows_are_dropped_first(options):
    groups = pd.Categorical(["a", *GROUPS], ["unused", "a", "r", "q", "p"])
    fit = gr.ols(
        "y ~ g",
        pd.DataFrame({"y": [5 if options else np.nan, *y], "g": groups, "w": [0] + [1] * 8}),
        **options,
    )
    assert fit.names == ["Intercept", "g[T.q]", "g[T.p]"]
    assert (fit.nobs, fit.n_dropped) == (8, 0 if options else 1)
    assert np.isnan(fit.fitted).tolist() == [True] + [False] * 8


def test_declared_level_order_is_kept():
    for column in (
        pl.Series(GROUPS, dtype=pl.Enum(["r", "q", "p"])),
        pd.Series(pd.Categorical(GROUPS, list("rqp"))),
    ):
        assert gr.ols("y ~ g", {"y": y, "g": column}).names[1:] == ["g[T.q]", "g[T.p]"]
    assert (
        gr.ols("y ~ g", {"y": y, "g": pd.cut(pd.Series(x), [-1, 3, 10])}).names[1] == "g[T.(3, 10]]"
    )


@every_kind
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f"id{i}" for i in range(8)], "8 different values, such as 'id0'"),
        ([*"1231231", "n/a"], "also the text 'n/a'"),
        (["1,5", "2,5"] * 4, "decimal="),
        (["$5", "$7"] * 4, r"ambiguous, such as '\$5'"),
        ([f"0{d}/02/2024" for d in (1, 2, 3, 4)] * 2, "looks like dates"),
    ],
)
def test_text_that_was_not_meant_as_a_factor(values, message, kind):
    with pytest.raises(gr.DataError, match=f"Column 'v' .*{message}"):
        gr.ols("y ~ v", kind({"y": y, "v": values}))


def test_text_where_numbers_are_needed():
    data = {"y": y, "g": GROUPS, "mixed": [*z[:7], "oops"]}
    assert gr.ols("y ~ C(v)", {"y": y, "v": [*"1231231", "n/a"]}).rank == 4
    for formula, message in [
        ("g ~ y", "'g' must hold numbers"),
        ("y ~ log(g)", "'g' must hold"),
        ("y ~ mixed", "'oops'"),
    ]:
        with pytest.raises(gr.DataError, match=message):
            gr.ols(formula, data)


def test_levels_at_prediction():
    numeric = gr.ols("y ~ C(k)", {"y": y, "k": (x % 3).astype(int)})
    text = gr.ols("y ~ k", {"y": y, "k": (x % 3).astype(int).astype(str)})
    for fit in numeric, text:
        for new in [2, 0], [2.0, 0.0], ["2", "0"]:
            assert_close(fit.predict({"k": new}), fit.fitted[[2, 0]], 1e-13)
        assert np.isnan(fit.predict({"k": [None]})).all()
        with pytest.raises(gr.DataError, match=r"k\)? has the level 7"):
            fit.predict({"k": [1, 7]})


@every_kind
def test_new_rows_are_matched_by_name(kind):
    table = pd.DataFrame({"x": x, "z": z, "g": GROUPS})
    new = kind({"unused": list("abcdefgh"), "g": GROUPS, "z": z, "x": x})
    named = gr.ols(np.column_stack([x, z]), y, names=["x", "z"])
    for fit in gr.ols("y ~ x + z + g", table.assign(y=y)), gr.ols(table, y), named:
        assert_close(fit.predict(new), fit.fitted, 1e-13)
        assert_close(fit.predict({"x": 1, "z": 1, "g": "q"}), fit.fitted[1:2], 1e-13)
        assert_close(fit.predict(table.iloc[1]), fit.fitted[1:2], 1e-13)
        with pytest.raises(gr.DataError, match="new has no column 'z'"):
            fit.predict(kind({"x": x, "g": GROUPS}))


def test_new_rows_without_names_on_one_side():
    table = pd.DataFrame({"b": x, "a": z})
    for fit, new in (gr.ols(table, y), table.to_numpy()), (gr.ols(table.to_numpy(), y), table):
        assert_close(fit.predict(new), fit.fitted, 1e-13)
    with pytest.raises(gr.DataError, match="names too"):
        gr.ols("y ~ b + a", table.assign(y=y)).predict(table.to_numpy())


@every_kind
def test_a_frame_as_x(kind):
    fit = gr.ols(kind({"x": x, "g": GROUPS, "w": z}), y, weights="w")
    expected = gr.ols("y ~ x + g", {"y": y, "x": x, "g": GROUPS}, weights=z)
    assert fit.names == expected.names
    assert_close(fit.se, expected.se, 1e-13)
    with pytest.raises(gr.DataError, match="Column 'x' has a missing"):
        gr.ols(kind({"x": with_gap(x)}), y)


def test_indexes_must_agree():
    table = pd.DataFrame({"x": x, "y": y}, index=list("abcdefgh"))
    shuffled = table.y[::-1]
    for call in (
        lambda: gr.ols(table[["x"]], shuffled),
        lambda: gr.ols(table.x, shuffled),
        lambda: gr.ols(x, table.y, weights=shuffled),
        lambda: gr.ols("y ~ x", table, offset=shuffled),
        lambda: gr.ols("y ~ x", table).with_cov(cluster=shuffled),
        lambda: gr.ols("y ~ x", {"x": table.x, "y": shuffled}),
    ):
        with pytest.raises(gr.DataError, match="different indexes"):
            call()
    fit = gr.ols(table[["x"]], table[["y"]])
    assert fit.influence().to_pandas().index.equals(table.index)
    assert fit.predict_interval(table[2:]).to_pandas().index.equals(table.index[2:])


@pytest.mark.parametrize(
    ("first", "second", "options", "message"),
    [
        ("y ~ x", {"y": y, "x": x[:5]}, {}, "'x' has 5 rows"),
        ("y ~ x", pd.DataFrame({"y": [], "x": []}), {}, "no rows"),
        ("y ~ x", {"y": y, "x": x}, {"weights": "w"}, "weights='w'"),
        ("y ~ x", {"y": y, "x": x + 1j}, {}, "complex"),
        (
            "y ~ x",
            pd.DataFrame(np.eye(3), columns=list("yxx")),
            {},
            "more than one column named 'x'",
        ),
        ("y ~ x", x, {}, "must be a data frame"),
        ("y ~ x", pa.table({"y": [1], "x": [[1]]}), {}, "holds list"),
        ("y ~ x", {"y": y, "x": x}, {"intercept": False}, r"0 \+"),
        (pd.DataFrame({"x": x}), y[:5], {}, "y has 5 rows"),
        (pd.Series(y), pd.DataFrame({"x": x, "z": z}), {}, r"\(X, y\)"),
        ("y ~ g", {"y": y * np.nan, "g": GROUPS}, {}, "no rows to fit"),
        ("y ~ I(1 / x)", {"y": y, "x": with_gap(z, np.inf)}, {}, "infinite"),
    ],
)
def test_bad_tables(first, second, options, message):
    with pytest.raises((gr.DataError, gr.FormulaError), match=message):
        gr.ols(first, second, **options)


def test_only_the_used_columns_are_read():
    table = pa.table({"y": y, "x": x, "nested": [[1]] * 8, "gaps": [None] * 8})
    assert gr.ols("y ~ x", table).nobs == 8


@pytest.mark.parametrize("order", "CF")
def test_columns_of_one_allocation_in_any_order(order, rng):
    values = np.asarray(rng.normal(size=(12_000, 7)), order=order)
    table = pd.DataFrame(values, columns=list("abcdefy"), copy=False)
    expected = gr.ols(values[:, [0, 1, 2, 5, 4, 3]], values[:, 6])
    assert_close(gr.ols("y ~ a + b + c + f + e + d", table).coef, expected.coef, 1e-10)


def test_a_large_factor_is_never_written_out(rng):
    n = 400_000
    data = {"y": rng.normal(size=n), "x": rng.normal(size=n), "g": rng.integers(0, 500, n)}
    gr.ols("y ~ x + C(g)", {name: values[:5000] for name, values in data.items()})
    tracemalloc.start()
    gr.ols("y ~ x + C(g)", data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < n * 500 * 8 / 25


@pytest.mark.parametrize("mark", ["NULL", "#N/A", ".", "-"])
def test_a_dummy_with_a_stray_mark_is_not_a_factor(mark):
    with pytest.raises(gr.DataError, match="also the text"):
        gr.ols("y ~ v", {"y": y, "v": [*"0101011", mark]})


@pytest.mark.parametrize(
    "make",
    [lambda k: 10**19 + k, lambda k: Decimal(10**17 + k), lambda k: pd.Period("2024-01") + k],
)
def test_labels_never_pass_through_floats(make):
    labels = [make(k) for k in (0, 1, 2, 3) * 2]
    assert "4 clusters" in str(gr.ols(z, y, cluster=pd.Series(labels)))


def test_arrays_of_a_device_beside_a_host_frame(xp):
    table = pd.DataFrame({"x": x, "g": GROUPS})
    fit = gr.ols(table, xp(y), weights=xp(z), offset=xp(b), cluster=xp(x // 2))
    assert_close(fit.se, gr.ols(table, y, weights=z, offset=b, cluster=x // 2).se, 1e-12)


def test_indexes_are_checked_later_and_across_frames():
    table = pd.DataFrame({"x": x, "y": y, "z": z})
    with pytest.raises(gr.DataError, match="different indexes"):
        gr.ols(x, table.y).with_cov(cluster=table.z[::-1])
    with pytest.raises(gr.DataError, match="different indexes"):
        gr.ols("y ~ x", [table[:4], table[4:]], weights=table.z[::-1])


def test_a_frame_under_other_names():
    table = pd.DataFrame({"x": x, "g": GROUPS})
    fit = gr.ols(table, y, names=["dose", "arm"])
    for new in table, {"dose": x, "arm": GROUPS}, pa.RecordBatch.from_pandas(table):
        assert_close(fit.predict(new), fit.fitted, 1e-13)
    assert gr.ols("y ~ 1", {"y": y}).predict(pl.LazyFrame({"x": x})).shape == (8,)


@pytest.mark.parametrize("twin", ["NORTH", "north.", "north ", "\uff4eorth"])
def test_levels_that_differ_only_in_their_typing(twin):
    data = {"y": y, "g": ["north", "south", twin, "south"] * 2}
    with pytest.warns(gr.FitWarning, match="count as different levels"):
        assert gr.ols("y ~ g", data).rank == 3
    assert gr.ols("y ~ C(g)", data).rank == 3


def test_measurements_that_are_held_as_text(rng):
    table = pd.DataFrame({"y": rng.normal(size=120), "code": np.arange(120) % 12})
    assert gr.ols("y ~ code", table.astype({"code": str})).rank == 12
    with pytest.warns(gr.FitWarning, match="numbers as text"):
        gr.ols("y ~ power", table.assign(power=(table.code * 7 + 46).astype(str)))


def test_record_batches_and_wrapped_frames():
    import narwhals as nw
    import pyarrow as pa

    table = pd.DataFrame({"a": x, "b": z, "y": y})
    batch = pa.RecordBatch.from_pandas(table)
    fit = gr.ols(batch.select(["a", "b"]), batch.select(["y"]))
    assert fit.names == ["Intercept", "a", "b"]
    assert_close(fit.coef, gr.ols("y ~ .", table).coef, 1e-13)
    with pytest.raises(gr.DataError, match="indexes"):
        gr.ols(table[["a"]], nw.from_native(table[["b"]].sort_values("b")))
    with pytest.raises(gr.DataError, match="one column"):
        gr.ols(x, table[["y", "y"]])
