"""Tables that have rows only once they are run: polars, DuckDB, and Arrow datasets and readers."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa

from gpureg.data.tables.containers import library_of
from gpureg.errors import DataError

# Steps of a plan, as each library prints them, that promise no order of rows or that sort them.
_RANDOM = r"\.(shuffle|sample\w*)\("
# An expression's distinct values as the rows, unless they are then sorted or made into one value.
_DISTINCT = (
    r"^\s*SELECT .*\.(unique|value_counts|mode)\(\)"
    r"(?!\.(sort|implode|len|count|first|last|min|max|sum|mean)\(|\]\))"
)
_UNORDERED = {
    "polars": (
        rf"^\s*(AGGREGATE|UNIQUE)(?!\[maintain_order: true)|(?<!ASOF )JOIN:|{_DISTINCT}|{_RANDOM}"
    ),
    # DuckDB may break a sort's ties differently each time.
    "duckdb": (
        r"(JOIN|Join|GROUP_BY|Group By|_PRODUCT|s Product|WINDOW|Window|SAMPLE|Sample"
        r"|ORDER_BY|Order By|TOP_N|Top N)\b|\b(random|\w*uuid\w*)\("
    ),
}
_SORT = "SORT BY"

# A reader gives its rows once, and they are needed for as long as it may be used.
_read: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


@contextmanager
def reading(query: Any) -> Iterator[None]:
    """Turn a failure of the user's query, whichever library raises it, into a `DataError`."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"Cannot read the {type(query).__name__}: {error}") from error


def query_names(query: Any) -> list[str]:
    with reading(query):
        return query.collect_schema().names() if library_of(query) == "polars" else query.columns


def selected(query: Any, positions: Sequence[int]) -> Any:
    """Return the query of some columns. They go by position, so no name is read as a pattern."""
    if library_of(query) == "duckdb":
        return query.project(", ".join(f"#{at + 1}" for at in positions))
    import polars as pl

    return query.select(pl.nth(positions))


def unordered_steps(query: Any, *, trust_sorts: bool = True) -> str:
    """Return a query's plan from the last step that leaves the order of its rows open, if any."""
    if (library := library_of(query)) not in _UNORDERED:
        return ""
    with reading(query):
        plan = query.explain(optimized=False) if library == "polars" else query.explain()
    # A plan is printed from its last step back. A sort's ties keep what disorder came before it.
    found = re.search(f"{_SORT}|{_UNORDERED[library]}", plan, re.MULTILINE)
    if not found or (trust_sorts and not re.search(_UNORDERED[library], plan, re.MULTILINE)):
        return ""
    return "".join(plan[found.start() :].split())


def run_in_one_order(queries: Sequence[Any]) -> bool:
    """Say whether `run` gives the rows of all these queries in one order."""
    if all(library_of(query) == "polars" for query in queries):
        plans = (unordered_steps(query, trust_sorts=False) for query in queries)
        is_random = any(re.search(_RANDOM, plan) for plan in plans)
        steps = set(map(unordered_steps, queries))
        return not is_random and len(steps) == 1 and (steps == {""} or _run_once(queries))
    # DuckDB runs each by itself.
    return not any(unordered_steps(query, trust_sorts=False) for query in queries)


def _run_once(queries: Sequence[Any]) -> bool:
    """Say whether polars caches the unordered step that the queries share.

    Depending on its version, it runs that again for each if it comes after a call into Python.
    """
    import polars as pl

    if not hasattr(pl, "explain_all"):
        return False
    with reading(queries[0]):
        plans = re.split(r"^ {0,2}PLAN \d+:", pl.explain_all(queries), flags=re.MULTILINE)[1:]
    steps = rf"(?P<cache>^\s*CACHE\b)|{_UNORDERED['polars']}"
    firsts = [re.search(steps, plan, re.MULTILINE) for plan in plans]
    return len(firsts) == len(queries) and all(first and first["cache"] for first in firsts)


def run(queries: Sequence[Any]) -> list[Any]:
    """Return a frame in memory for each query."""
    frames = {}
    if lazy := [query for query in queries if library_of(query) == "polars"]:
        import polars as pl

        with reading(lazy[0]):
            frames = dict(zip(map(id, lazy), pl.collect_all(lazy), strict=True))
    return [frames[id(query)] if id(query) in frames else _as_arrow(query) for query in queries]


def _as_arrow(query: Any) -> Any:
    with reading(query):
        if library_of(query) == "duckdb":
            return _with_enums_ordered(pa.table(query))
        if hasattr(type(query), "to_batches"):
            return query.to_table()
        if query not in _read:
            _read[query] = query.read_all()
        return _read[query]


def _with_enums_ordered(table: Any) -> Any:
    """DuckDB makes a dictionary only of an ENUM, and does not mark its order as declared."""
    for at, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type):
            kind = pa.dictionary(field.type.index_type, field.type.value_type, ordered=True)
            table = table.set_column(at, field.name, table.column(at).cast(kind))
    return table
