"""The Numba kernel for overlapping windows, by the scheme that `kernels/windows.py` describes.

Running sums are vectors along the rows of the cross-products. Finished windows are then turned so
that each has a lane, and are factored and solved together.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from numba import types

from gpureg.backend.kernels.compiled.compiler import kernel
from gpureg.backend.kernels.compiled.simd import LANES
from gpureg.backend.kernels.compiled.vectors import (
    aligned,
    load,
    load_strided,
    root,
    spread,
    store,
    with_sign,
)
from gpureg.backend.kernels.windows import LEAST_SQUARE, TILE_ROWS, Figures, Series, Trust
from gpureg.backend.place import Array
from gpureg.backend.threads import in_order, thread_limit

# Fewer cells of cross-products than these do not repay a thread.
_TASK_CELLS = 1 << 19
_NO_FIGURES = np.empty((0, 0))
_step = kernel(_nrt=False)


def fit_windows(series: Series, first: Array, stop: Array, trust: Trust, out: Figures) -> None:
    """Fill in `out`. A window's figures do not depend on how the threads share the windows."""
    count, size = len(first), series.size
    weights = np.empty(0) if series.weights is None else series.weights
    rows = [np.require(each, requirements="A") for each in (*series[:2], weights)]
    n_tasks = max(min(thread_limit(), count * size**2 // _TASK_CELLS), 1)

    def work(ends: tuple[int, int], _: object) -> None:
        part = slice(*ends)
        own = (_NO_FIGURES if each is None else each[part] for each in out[:3])
        _fit(*rows, series.intercept, first[part], stop[part], *trust, *own, out.doubtful[part])

    tasks = list(pairwise(count * task // n_tasks for task in range(n_tasks + 1)))
    with in_order(work, tasks, 1, threaded=n_tasks > 1) as results:
        list(results)


@_step
def _pivot(first: int, stop: int) -> int:
    differing = (first - 1) ^ (stop - 1)
    for shift in (1, 2, 4, 8, 16):
        differing |= differing >> shift
    return (stop - 1) & ~(differing >> 1) if first else 0


@_step
def _read(x: Array, y: Array, row: int, anchor: Array, out: Array, at: int) -> None:
    """Write a row of Z less the anchor, but for its ones."""
    skipped = len(anchor) - 1 - x.shape[1]
    for j in range(np.uint64(x.shape[1])):
        own = j + np.uint64(skipped)
        out[np.uint64(at) + own] = x[np.uint64(row), j] - anchor[own]
    out[np.uint64(at + len(anchor) - 1)] = y[np.uint64(row)] - anchor[len(anchor) - 1]


@_step
def _scan(
    x: Array, y: Array, weights: Array, start: int, step: int, count: int, anchor: Array,
    cells: Array, rows: Array, sums: Array,
) -> None:  # fmt: skip
    """Write the running sums of `count` rows' cross-products into `sums`, after its zeros."""
    width, length = len(rows) // TILE_ROWS, len(cells) * LANES
    for t in range(count):
        _read(x, y, start + step * t, anchor, rows, t * width)
    for cell in range(len(cells)):
        left, right, at = cells[cell, 0], cells[cell, 1], cell * LANES
        total = spread(0.0)
        for t in range(count):
            factor = rows[np.uint64(t * width + left)]
            if len(weights):
                factor *= weights[np.uint64(start + step * t)]
            total = total + spread(factor) * load(rows, t * width + right)
            store(sums, (t + 1) * length + at, total)


@_step
def _add_tile(totals: Array, source: int, target: int, lost: Array, sums: Array) -> None:
    """Add a whole tile's sum to a total, by Kahan's compensated summation."""
    for at in range(0, len(lost), LANES):
        before = load(totals, source + at)
        term = load(sums, TILE_ROWS * len(lost) + at) - load(lost, at)
        after = before + term
        store(lost, at, (after - before) - term)
        store(totals, target + at, after)


@_step
def _column(j: int) -> int:
    """Return where a column of a packed upper triangle starts."""
    return j * (j + 1) // 2 * LANES


@_step
def _factor(grams: Array, starts: Array, anchors: Array, r: Array, checks: Array) -> None:
    """Factor a window in each lane. `r` gets the reciprocals of the diagonal in its place.

    A further column solves R'z = e for LINPACK's estimate of the condition. `checks` gets that,
    the squared offsets and the pivots.
    """
    size, length = len(starts), len(grams) // LANES
    condition, offsets, probe = spread(0.0), spread(0.0), _column(size)
    for i in range(size):
        own, source, down = _column(i), starts[i], i * LANES
        squares = load_strided(grams, source + i, length)
        pivot, carried = squares, spread(0.0)
        for at in range(0, down, LANES):
            value = load(r, own + at)
            pivot, carried = pivot - value * value, carried - value * load(r, probe + at)
        scale = spread(1.0) / root(pivot)
        carried = (carried + with_sign(root(squares), carried)) * scale
        condition = condition + carried * carried
        offsets = offsets + load(anchors, down) * load(anchors, down) / squares
        store(r, own + down, scale)
        store(r, probe + down, carried)
        store(checks, 2 * LANES + down, pivot)
        j = i + 1
        while j + 4 <= size:
            # Four columns at once keep the multipliers busy.
            p, q, s, t = _column(j), _column(j + 1), _column(j + 2), _column(j + 3)
            a = load_strided(grams, source + j, length)
            b = load_strided(grams, source + j + 1, length)
            c = load_strided(grams, source + j + 2, length)
            d = load_strided(grams, source + j + 3, length)
            for at in range(0, down, LANES):
                value = load(r, own + at)
                a, b = a - value * load(r, p + at), b - value * load(r, q + at)
                c, d = c - value * load(r, s + at), d - value * load(r, t + at)
            store(r, p + down, a * scale)
            store(r, q + down, b * scale)
            store(r, s + down, c * scale)
            store(r, t + down, d * scale)
            j += 4
        for other in range(j, size):
            p, a = _column(other), load_strided(grams, source + other, length)
            for at in range(0, down, LANES):
                a = a - load(r, own + at) * load(r, p + at)
            store(r, p + down, a * scale)
    store(checks, 0, condition)
    store(checks, LANES, condition * (spread(1.0) + offsets * load(checks, 2 * LANES)))


@_step
def _substitute(r: Array, count: int, values: Array) -> None:
    """Multiply the first `count` of `values` by the inverse of R."""
    for j in range(count - 1, -1, -1):
        own = _column(j)
        value = load(values, j * LANES) * load(r, own + j * LANES)
        store(values, j * LANES, value)
        for at in range(0, j * LANES, LANES):
            store(values, at, load(values, at) - value * load(r, own + at))


@_step
def _uncentre(anchors: Array, count: int, values: Array, constant: Any) -> None:
    total = load(values, 0) + constant
    for at in range(LANES, count * LANES, LANES):
        total = total - load(anchors, at) * load(values, at)
    store(values, 0, total)


@_step
def _errors(r: Array, count: int, anchors: Array, variance: Array, rows: Array, out: Array) -> None:
    """Write the standard errors, from the squares of the rows of R's inverse, four at a time."""
    scale = root(load(variance, 0))
    for i in range(0, count, 4):
        totals = spread(0.0), spread(0.0), spread(0.0), spread(0.0)
        for j in range(i, count):
            a, b = spread(1.0 * (j == i)), spread(1.0 * (j == i + 1))
            c, d = spread(1.0 * (j == i + 2)), spread(1.0 * (j == i + 3))
            if j and not i:
                # The intercept is the first coefficient less the others times their anchors.
                a = a - load(anchors, j * LANES)
            cell, at = _column(j) + i * LANES, 0
            while at < 4 * LANES * (j - i):
                value = load(r, cell)
                a, b = a - value * load(rows, at), b - value * load(rows, at + LANES)
                c, d = (
                    c - value * load(rows, at + 2 * LANES),
                    d - value * load(rows, at + 3 * LANES),
                )
                cell, at = cell + LANES, at + 4 * LANES
            value = load(r, cell)
            found = a, b, c, d = a * value, b * value, c * value, d * value
            for k in range(4):
                store(rows, at + k * LANES, found[k])
            totals = totals[0] + a * a, totals[1] + b * b, totals[2] + c * c, totals[3] + d * d
        for k in range(4):
            store(out, (i + k) * LANES, root(totals[k]) * scale)


@_step
def _deliver(values: Array, numbers: Array, count: int, out: Array) -> None:
    for lane in range(np.uint64(count)):
        row = np.uint64(numbers[lane])
        for j in range(np.uint64(out.shape[1])):
            out[row, j] = values[j * np.uint64(LANES) + lane]


@_step
def _fill(values: Array, count: int, value: float) -> None:
    for at in range(0, count, LANES):
        store(values, at, spread(value))


@_step
def _blank(out: Array, row: int) -> None:
    for j in range(out.shape[1]):
        out[row, j] = np.nan


_MATRIX, _VECTOR = (types.Array(types.float64, axes, "A", readonly=True) for axes in (2, 1))
_ENDS, _OUT = types.int32[::1], types.float64[:, ::1]
_SIGNATURE: Any = types.void(
    _MATRIX, _VECTOR, _VECTOR, types.boolean, _ENDS, _ENDS, types.float64, types.float64,
    _OUT, _OUT, _OUT, types.boolean[::1],
)  # fmt: skip


@kernel(_SIGNATURE)
def _fit(
    x: Array, y: Array, weights: Array, intercept: bool, firsts: Array, stops: Array,
    most_condition: float, most_offset: float, coef: Array, se: Array, sums: Array, doubtful: Array,
) -> None:  # fmt: skip
    size = x.shape[1] + intercept + 1
    width, n_coef = size + -size % LANES, size - 1
    # Row i of the cross-products is held from the vector that has its diagonal.
    cells, starts, length = np.empty((size * width, 2), np.int64), np.empty(size, np.int64), 0
    for i in range(size):
        for column in range(i - i % LANES, width, LANES):
            cells[length // LANES, 0], cells[length // LANES, 1] = i, column
            starts[i], length = length - column, length + LANES
    cells, longest, reach = cells[: length // LANES], 0, 0
    for number in range(len(firsts)):
        longest = max(longest, stops[number] - firsts[number])
        if firsts[number]:
            reach = max(reach, stops[number] - firsts[number])
    height = min(longest, TILE_ROWS)

    rows, anchor, last = aligned(TILE_ROWS * width), np.zeros(size), np.ones(size)
    for t in range(TILE_ROWS if intercept else 0):
        rows[t * width] = 1.0
    backward, forward = aligned((height + 1) * length), aligned((height + 1) * length)
    behind, ahead = aligned((reach // TILE_ROWS + 1) * length), aligned(length)
    lost, grams, r = aligned(length), aligned(LANES * length), aligned(_column(size + 1))
    anchors, checks = aligned(size * LANES), aligned((size + 2) * LANES)
    solution, scratch = aligned(n_coef * LANES), aligned(4 * n_coef * LANES)
    errors, variance = aligned((n_coef + 3) * LANES), aligned(LANES)
    numbers = np.zeros(LANES, np.int64)

    pivot, tile_behind, tile_ahead, filled = -1, -1, 0, 0
    for number in range(len(firsts)):
        first, stop = firsts[number], stops[number]
        if stop <= first:
            _blank(coef, number)
            _blank(se, number)
            _blank(sums, number)
        else:
            if _pivot(first, stop) != pivot:
                pivot, tile_behind, tile_ahead = _pivot(first, stop), -1, 0
                for j in range(x.shape[1] if intercept else 0):
                    anchor[j + 1] = x[pivot, j]
                anchor[n_coef] = y[pivot] if intercept else 0.0
                _fill(lost, length, 0.0)
                for tile in range((pivot - first) // TILE_ROWS):
                    start = pivot - 1 - tile * TILE_ROWS
                    _scan(x, y, weights, start, -1, TILE_ROWS, anchor, cells, rows, backward)
                    _add_tile(behind, tile * length, (tile + 1) * length, lost, backward)
                _fill(lost, length, 0.0)
                _fill(ahead, length, 0.0)
                count = min(height, len(y) - pivot)
                _scan(x, y, weights, pivot, 1, count, anchor, cells, rows, forward)
            n_behind = (pivot - first) % TILE_ROWS
            if (pivot - first) // TILE_ROWS != tile_behind:
                tile_behind = (pivot - first) // TILE_ROWS
                start = pivot - 1 - tile_behind * TILE_ROWS
                _scan(x, y, weights, start, -1, n_behind, anchor, cells, rows, backward)
            while stop - pivot > (tile_ahead + 1) * TILE_ROWS:
                _add_tile(ahead, 0, 0, lost, forward)
                tile_ahead += 1
                start = pivot + tile_ahead * TILE_ROWS
                count = min(height, len(y) - start)
                _scan(x, y, weights, start, 1, count, anchor, cells, rows, forward)
            n_ahead = stop - pivot - tile_ahead * TILE_ROWS
            p, q, s = n_behind * length, n_ahead * length, tile_behind * length
            for at in range(0, length, LANES):
                total = load(backward, p + at) + load(forward, q + at)
                store(grams, filled * length + at, total + (load(behind, s + at) + load(ahead, at)))
            for j in range(np.uint64(size)):
                anchors[j * np.uint64(LANES) + np.uint64(filled)] = anchor[j]
            numbers[filled] = number
            filled += 1
        if filled < (LANES if number + 1 < len(firsts) else 1):
            continue

        _factor(grams, starts, anchors, r, checks)
        for lane in range(filled):
            own = numbers[lane]
            sound = checks[lane] <= most_condition and checks[LANES + lane] <= most_offset
            for j in range(np.uint64(size)):
                sound &= (
                    checks[(j + np.uint64(2)) * np.uint64(LANES) + np.uint64(lane)] > LEAST_SQUARE
                )
            doubtful[own] = not sound
            variance[lane] = checks[(size + 1) * LANES + lane] / (stops[own] - firsts[own] - n_coef)
        if len(coef) or len(sums):
            for at in range(0, n_coef * LANES, LANES):
                store(solution, at, load(r, _column(n_coef) + at))
            _substitute(r, n_coef, solution)
        for lane in range(filled if len(sums) else 0):
            own, explained = numbers[lane], 0.0
            _read(x, y, stops[own] - 1, anchors[lane::LANES], last, 0)
            residual = last[n_coef]
            for j in range(n_coef):
                residual -= last[j] * solution[j * LANES + lane]
                explained += r[_column(n_coef) + j * LANES + lane] ** 2 if j >= intercept else 0.0
            sums[own, 0], sums[own, 1] = np.sqrt(variance[lane]), explained
            sums[own, 2], sums[own, 3] = checks[(size + 1) * LANES + lane], residual
        if len(coef):
            _uncentre(anchors, n_coef, solution, load(anchors, n_coef * LANES))
            _deliver(solution, numbers, filled, coef)
        if len(se):
            _errors(r, n_coef, anchors, variance, scratch, errors)
            _deliver(errors, numbers, filled, se)
        filled = 0
