"""The self-check: each kernel variant is tried on small integers before it sees a user's data.

Without a row function the answers are exact, and NumPy gives them from the plain matrix.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpureg.backend import cuda_blas
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.card import launches, rolling
from gpureg.backend.kernels.card.launches import Job, Launcher
from gpureg.backend.kernels.marks import row_marks
from gpureg.backend.kernels.rowwise import Outputs, Row, Totals
from gpureg.backend.kernels.windows import Series, Trust, Wanted, empty_figures
from gpureg.backend.place import HOST, Array, to_host
from gpureg.backend.selfcheck import compare

_MIXED = ("f8", "i4", "f4", "i8", "i2", "i1", "u1")
# For exp and log, whose last digits differ between a card and the host.
_TOLERANCE = 1e-11


class _Case(NamedTuple):
    """A block for the kernel, and on the host what it stands for: `rows` is Z - `centre`."""

    launch: Launcher
    job: Job
    block: Block
    centre: Array
    rows: Array
    weights: Array
    marks: Array
    row: Row
    outputs: Outputs | None


def narrowed(launch: Launcher) -> Launcher:
    """Two thread blocks and short runs put a few hundred rows through every loop of a kernel."""
    return replace(launch, most_blocks=2, run=2)


def _stored(values: Array, kind: str, storage: str, launch: Launcher) -> tuple[Array, ...]:
    """Return the pieces of a matrix: by row, by column, or as a view that runs backwards."""
    dtypes = _MIXED if kind == "MIXED" else ("f4" if kind == "FLOAT32" else "f8",)
    pieces = []
    for part, dtype in zip(np.array_split(values, len(dtypes), axis=1), dtypes, strict=True):
        if storage == "view":
            spaced = np.repeat(part[::-1], 2, axis=1).astype(dtype)
            pieces.append(launch.place.put(spaced)[::-1, ::2])
        elif storage == "C":
            pieces.append(launch.place.put(part.astype(dtype, "C")))
        else:
            pieces.append(launch.place.put(part.T.astype(dtype, "C")).T)
    return tuple(pieces)


def _cases(launch: Launcher, job: Job, like: Block) -> Iterator[_Case]:
    """Yield blocks with the layout of `like`, and with its vectors if a row function sees them."""
    rng, variant, layout, place = np.random.default_rng(0), job.variant, like.layout, launch.place
    sweep = variant.tile_rows * variant.teams
    for storage, n_stored in (("C", 5 * sweep + 3), ("F", sweep + 5), ("view", 3)):
        values = rng.integers(0, 8, (n_stored, layout.n_dense - 1 - layout.intercept))
        pick = np.flatnonzero(np.arange(n_stored) % 7 != 1) if storage == "F" else None
        n_rows = n_stored if pick is None else len(pick)
        vectors: dict[str, Array] = {
            "response": rng.integers(0, 2, n_rows).astype({"C": "f8", "F": "?"}.get(storage, "i8")),
            "weights": (rng.integers(0, 3, n_rows) ** 2).astype("f4" if storage == "F" else "f8"),
            "offset": rng.integers(-1, 2, n_rows).astype("f8" if storage == "F" else "i4"),
        }
        if job.traced:
            vectors["frequencies"], vectors["trials"] = rng.integers(1, 4, (2, n_rows))
            vectors = {name: v for name, v in vectors.items() if getattr(like, name) is not None}
        elif storage == "view":
            vectors = {}
        host = Block(HOST, layout, n_rows, (values,), pick=pick, n_stored=n_stored, **vectors)
        host = host._replace(start=2**32 - 5)
        ones = np.ones((n_rows, int(layout.intercept)))
        z = np.column_stack([ones, *host.dense_pieces(), host.target()])
        centre, own_centre = rng.integers(0, 4, (2, layout.n_dense)).astype(float)
        centre[: layout.intercept] = own_centre[: layout.intercept] = 0.0
        own, row, outputs, weights = job, Row(host), None, host.row_weights()
        if (reweighting := job.reweighting) is not None:
            matrix = rng.integers(-2, 3, (layout.n_dense, reweighting.width)) / 128
            matrix[-1] = 0.0
            for tried in _candidates(host, own_centre, matrix):
                host, own_centre, matrix = tried
                row = Row(host, (z - own_centre) @ matrix, reweighting.n_whitened)
                outputs = reweighting.function(row)
                if all(
                    np.isfinite(v).all() for v in (*outputs[:2], *outputs.sums) if v is not None
                ):
                    break
            assert outputs is not None
            weights = np.ones(n_rows) if outputs.weights is None else outputs.weights * 1.0
            z[:, -1] = 0.0 if outputs.response is None else outputs.response
            given = {"centre": place.put(own_centre), "matrix": place.put(matrix)}
            own = job._replace(reweighting=reweighting._replace(**given))
        block = host.moved(place)._replace(dense=_stored(values, variant.kind, storage, launch))
        shared = z - centre, weights, row_marks(host), row, outputs
        yield _Case(narrowed(launch), own, block, place.put(centre), *shared)


def _candidates(block: Block, centre: Array, matrix: Array) -> Iterator[tuple[Block, Array, Array]]:
    """Yield inputs for a row function, which may need a positive response or products of one sign.

    Outputs that are not finite would be left out of the comparison.
    """
    yield block, centre, matrix
    bare = block._replace(offset=None if block.offset is None else 0 * block.offset)
    small, below = (np.abs(matrix) + 1 / 128) / 128, -np.sign(centre)
    small[-1] = 0.0
    yield bare, below, small
    yield bare, below, -small
    if block.response is not None:
        yield bare._replace(response=block.response + 1.0), below, small


def _compare_outputs(found: Array, expected: Array, tolerance: float) -> None:
    """A row function's terms are near 1, and keep that size's rounding where they cancel."""
    compare(np.append(to_host(found), 1.0), np.append(expected, 1.0), tolerance)


def _compare_totals(found: Totals | None, case: _Case) -> None:
    if found is not None and case.outputs is not None:
        expected = Totals.of(case.outputs, HOST, len(case.weights)).values
        values = (*case.outputs.sums, *case.outputs.maxima)
        for one, wanted, each in zip(to_host(found.values), expected, values, strict=True):
            size = np.abs(each * 1.0).sum() + 1
            compare(np.array([one, size]), np.array([wanted, size]), _TOLERANCE)


def _codes(case: _Case, n_groups: int) -> tuple[Array, Array]:
    """Return codes, and each group's members. One group is large, and one empty."""
    codes = np.random.default_rng(1).integers(1, 2 * n_groups, len(case.weights), dtype=np.int32)
    codes[codes > n_groups] = 1
    return case.launch.place.put(codes), codes == np.arange(n_groups)[:, None]


def check_gram(launch: Launcher, job: Job, like: Block, *, marked: bool, grouped: bool) -> None:
    single = ("REAL", "float") in job.variant.macros
    tolerance = _TOLERANCE if job.traced else 0.0
    for case in _cases(launch, job, like):
        whitened = case.row.whitened
        rows = (case.rows if whitened is None else whitened) * np.sqrt(case.weights)[:, None]
        width, groups, members = rows.shape[1], None, np.ones(len(rows), dtype=bool)
        if grouped:
            codes, members = _codes(case, 5)
            groups = codes, 5, launches.sort_codes(case.launch, codes, 5)
        found, totals = launches.gram(
            case.launch, case.job, case.block, case.centre, marked=marked, groups=groups
        )
        own = rows * members[..., None]
        _compare_outputs(found[..., :width, :width], own.mT @ own, tolerance)
        if marked:
            _compare_outputs(found[..., -1, :-1], case.marks @ own, 1e-4 if single else _TOLERANCE)
        _compare_totals(totals, case)


def check_group_sums(launch: Launcher, job: Job, like: Block, *, is_sorted: bool) -> None:
    # So many groups take two passes of the sort.
    n_groups = 1030 if is_sorted else 5
    for case in _cases(launch, job, like):
        codes, members = _codes(case, n_groups)
        by_code = launches.sort_codes(case.launch, codes, n_groups) if is_sorted else None
        found, totals = launches.group_sums(
            case.launch, case.job, case.block, case.centre, codes, n_groups, by_code
        )
        expected = members @ (case.rows * case.weights[:, None])
        _compare_outputs(found, expected, _TOLERANCE if job.traced else 0.0)
        _compare_totals(totals, case)


def check_times(launch: Launcher, job: Job, like: Block) -> None:
    matrix = np.random.default_rng(1).integers(-3, 4, (like.layout.n_dense, 5)) * 1.0
    for case in _cases(launch, job, like):
        found = launches.times(case.launch, job, case.block, case.centre, launch.place.put(matrix))
        compare(found, case.rows @ matrix)


def check_map_rows(launch: Launcher, job: Job, like: Block) -> None:
    put = launch.place.put
    for case in _cases(launch, job, like):
        spread = None if case.row.whitened is None else put(case.row.spread)
        given = (spread, *map(put, case.row.products))
        vectors, totals = launches.map_rows(case.launch, job, case.block, given, keep=True)
        _compare_outputs(vectors[0], case.weights, _TOLERANCE)
        _compare_outputs(vectors[1], case.rows[:, -1] + float(case.centre[-1]), _TOLERANCE)
        _compare_totals(totals, case)


def check_factors(launch: Launcher) -> None:
    launch, matrices = narrowed(launch), np.random.default_rng(0).integers(-4, 5, (3, 50, 35)) * 1.0
    upper = np.triu(matrices[:, :35], 1) + 4 * np.eye(35)
    compare(launches.cholesky_each(launch, launch.place.put(upper.mT @ upper)), upper)
    found = launches.qr_each(launch, launch.place.put(matrices))
    compare(found, np.linalg.qr(matrices, mode="r"), _TOLERANCE)


def check_sort(launch: Launcher) -> None:
    """A wrong order would send the other kernels to wrong addresses, so this is checked first."""
    for n_groups in (5, 1030):
        codes = np.random.default_rng(0).integers(0, n_groups + 1, 600, dtype=np.int32)
        order, starts = launches.sort_codes(narrowed(launch), launch.place.put(codes), n_groups)
        compare(order, np.argsort(codes, kind="stable"))
        compare(starts, np.searchsorted(np.sort(codes), np.arange(n_groups + 1)))


def check_windows(launch: Launcher, size: int, intercept: bool) -> None:
    """Most windows are empty, so that a few take the threads through their loop a second time."""
    launch, rng, put = narrowed(launch), np.random.default_rng(0), launch.place.put
    values = rng.normal(size=(400, size))
    values[:, :intercept] = 1.0
    filled, (first, stop) = [0, 1, 255, 256], np.zeros((2, 258), dtype=np.int32)
    first[filled], stop[filled] = (0, 3, 70, 150), (140, 300, 399, 400)
    for stored, weights, wanted in (
        (put(values), rng.uniform(0.5, 2, len(values)), Wanted(coef=True, se=True, sums=True)),
        (put(values.T.copy()).T, None, Wanted(se=True)),
    ):
        own = None if weights is None else put(weights)
        series = Series(stored[:, intercept:-1], stored[:, -1], own, intercept)
        found = empty_figures(series, len(first), wanted)
        rolling.fit_windows(launch, series, first, stop, Trust(1e9, 1e20), found)
        compare(found.doubtful, np.zeros(len(first)))
        fits = [_window_fit(values, weights, slice(first[i], stop[i]), intercept) for i in filled]
        for figure, expected in zip(found[:3], zip(*fits, strict=True), strict=True):
            if figure is not None:
                figure = to_host(figure)
                compare(figure[filled], np.array(expected), 1e-10)
                compare(np.isnan(figure).all(axis=1), 1.0 * (stop == first))


def _window_fit(values: Array, weights: Array, rows: slice, intercept: bool) -> tuple[Array, ...]:
    """Return one window's `coef`, `se` and `sums`, as `Figures` has them."""
    x, y = values[rows, :-1], values[rows, -1]
    weights = np.ones(len(y)) if weights is None else weights[rows]
    inverse = np.linalg.inv(x.T * weights @ x)
    coef = inverse @ (weights * y @ x)
    fitted, mean = x @ coef, intercept * np.average(y, weights=weights)
    explained, rss = weights @ (fitted - mean) ** 2, weights @ (y - fitted) ** 2
    rse = np.sqrt(rss / (len(y) - len(coef)))
    return coef, rse * np.sqrt(inverse.diagonal()), [rse, explained, rss, y[-1] - fitted[-1]]


def check_symmetric(launch: Launcher) -> None:
    matrix = np.random.default_rng(0).integers(-4, 5, (2100, 9)) * 1.0
    for rows in (matrix, matrix[:7]):
        compare(cuda_blas.symmetric_product(launch.place.put(rows), 4), rows.T @ rows)
