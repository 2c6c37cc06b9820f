"""The kernel interface against plain NumPy on the whole matrix."""

import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.backend.kernels.block import Block, Coded, Layout, side_by_side
from gpureg.backend.kernels.compiled import series, simd, tiled
from gpureg.backend.kernels.marks import row_marks
from gpureg.backend.kernels.on_numba import NUMBA
from gpureg.backend.kernels.portable import PORTABLE, assemble
from gpureg.backend.kernels.rowwise import Outputs, Reweighting
from gpureg.backend.place import HOST, to_host

STORAGE = {
    "C": lambda X: (X,),
    "F": lambda X: (np.asfortranarray(X),),
    "float32": lambda X: (X.astype(np.float32),),
    "view": lambda X: (np.repeat(np.repeat(X, 2, 0), 2, 1)[::-2, ::2],),
    "columns": lambda X: tuple(
        (9 * column).astype(["f8", "f4", "i8"][j % 3])[:, None] for j, column in enumerate(X.T)
    ),
}


def random_block(rng, n_rows, width, storage, intercept, levels):
    """Return a block on the host, with weights and an offset if it has no intercept."""
    dense, stops = STORAGE[storage](rng.normal(3, 1, (n_rows, width))), 1 + np.cumsum(levels)
    parts = tuple(
        slice(int(stop - size), int(stop)) for size, stop in zip(levels, stops, strict=True)
    )
    coded = tuple(
        Coded(rng.integers(0, size + 1, n_rows, np.int32), rng.random(n_rows) if i % 2 else None)
        for i, size in enumerate(levels)
    )
    beside = (
        () if intercept else (rng.random(n_rows) * (rng.random(n_rows) < 0.9), rng.random(n_rows))
    )
    layout = Layout(intercept + width + sum(levels), intercept, parts)
    return Block(HOST, layout, n_rows, dense, coded, rng.normal(size=n_rows), *beside, start=77)


def whole_matrix(block):
    ones = np.ones((block.n_rows, int(block.layout.intercept)))
    Z = np.column_stack([ones, *block.dense_pieces(), block.target()])
    for part, (codes, values) in zip(block.layout.coded, block.coded, strict=True):
        dummies = (codes[:, None] == np.arange(part.stop - part.start)) * 1.0
        dummies *= 1 if values is None else values[:, None]
        Z = np.column_stack([Z[:, : part.start], dummies, Z[:, part.start :]])
    return Z


def decaying(row):
    weights = row.weighted(row.place.xp.exp(-(row.products[-1] ** 2)))
    return Outputs(weights, row.response - row.products[0], (weights,), (row.products[0],))


def by_leverage(row):
    return Outputs(1 / (1 + row.spread) + row.products[0] ** 2, row.response, (row.spread,))


def assert_same_products(kernels, block, place, rng):
    """Check each method, on the whole block and on some and none of its rows."""
    size, put = block.layout.n_columns + 1, place.put
    centre = rng.normal(size=size) * (np.arange(size) >= block.layout.intercept)
    for part in block.layout.coded:
        centre[part] = 0
    matrix = rng.normal(size=(size, size)) / (3 * size)
    matrix[-1] = 0

    def same(found, expected):
        assert_close(to_host(found), expected, 0, 1e-12 * max(np.abs(expected).max(initial=0), 1))

    picks = (np.flatnonzero(rng.random(block.n_rows) < share) for share in (0, 0.7))
    for host in (block, *map(block.take, picks)):
        own, Z, w = host.moved(place), whole_matrix(host) - centre, host.row_weights()
        codes, layout = rng.integers(0, 4, host.n_rows, np.int32), host.layout
        members, marked = codes == np.arange(4)[:, None], (row_marks(host) * w**0.5) @ Z
        gram = kernels.gram(own, put(centre), marked=True)
        same(assemble(gram, layout), Z.T * w @ Z)
        same(side_by_side(layout, *gram.marks), marked)
        same(kernels.mark_sums(own, put(centre)), marked)
        for count in (1, 2, 5, size):
            factors = np.triu(rng.normal(size=(size, size)))[:, -count:]
            same(kernels.times(own, put(centre), put(factors)), Z @ factors)
        for count in (1, 3):
            vectors = rng.normal(size=(host.n_rows, count))
            same(kernels.transposed_times(own, put(centre), put(vectors)), Z.T @ vectors)
        if size < 150:
            groups = kernels.grams_by(own, put(centre), put(codes), 4)
            grams = np.stack([Z.T * (w * each) @ Z for each in members])
            logs = members @ np.log(np.where(w > 0, w, 1))
            tallies = members.sum(axis=1), (members & (w > 0)).sum(axis=1), logs
            for found, expected in zip(groups, (grams, *tallies, marked), strict=True):
                same(found, expected)
            folds = kernels.grams_by_fold(own, put(centre), put(codes), 3)
            for (found, (nobs, _)), *expected in zip(folds, grams, tallies[1], strict=False):
                same(assemble(found, layout), expected[0])
                assert int(nobs) == expected[1]

        reweighting, product = Reweighting(decaying, put(centre), put(matrix[:, :2])), Z @ matrix
        weights = w * np.exp(-(product[:, 1] ** 2))
        working = np.column_stack([Z[:, :-1], host.response - product[:, 0] - centre[-1]])
        gram = kernels.gram(own, put(centre), reweighting)
        same(assemble(gram, layout), working.T * weights @ working)
        assert_close(
            gram.totals.on_host(), [weights.sum(), product[:, 0].max(initial=-np.inf)], 1e-12
        )
        same(
            kernels.sums_by(own, put(centre), put(codes), 4, reweighting)[0],
            members * weights @ working,
        )

        whitened, spread = product[:, :-1], (product[:, :-1] ** 2).sum(axis=1)
        reweighting = Reweighting(by_leverage, put(centre), put(matrix), size - 1)
        found, totals = kernels.whitened_gram(own, reweighting)
        same(found, whitened.T * (1 / (1 + spread) + product[:, -1] ** 2) @ whitened)
        same(totals.values, [spread.sum()])
        same(kernels.reweighted(own, reweighting).weights, 1 / (1 + spread) + product[:, -1] ** 2)

        for length in (1, 6, 200):
            sums = [Z[i : i + length].sum(axis=0) for i in range(len(Z) - length + 1)]
            same(kernels.moving_sums(put(Z.copy()), length), np.reshape(sums, (-1, size)))


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize(
    ("n_rows", "width"), [(1, 1), (7, 2), (129, 11), (700, 33), (3100, 80), (515, 150)]
)
@pytest.mark.parametrize("intercept", [True, False])
def test_numba_kernels(n_rows, width, storage, intercept, fused_kernels, rng):
    assert_same_products(NUMBA, random_block(rng, n_rows, width, storage, intercept, ()), HOST, rng)


@pytest.mark.parametrize("levels", [(), (12,), (3, 40, 9)])
@pytest.mark.parametrize("intercept", [True, False])
def test_coded_columns_and_the_portable_kernels(levels, intercept, xp, rng):
    block = random_block(rng, 900, 5, "C", intercept, levels)
    with xp.place.active():
        assert_same_products(NUMBA if xp.name == "numba" else PORTABLE, block, xp.place, rng)


@pytest.mark.parametrize(("n_rows", "width"), [(3, 1), (3301, 6), (777, 30)])
@pytest.mark.parametrize("intercept", [True, False])
def test_numba_kernels_on_plain_dummies(n_rows, width, intercept, fused_kernels, rng):
    block = random_block(rng, n_rows, width, "C", intercept, (2, 17, 5))
    plain = tuple(Coded(codes) for codes, _ in block.coded)
    assert_same_products(NUMBA, block._replace(coded=plain, weights=rng.random(n_rows)), HOST, rng)


@pytest.mark.parametrize("kernels", [NUMBA, PORTABLE], ids=["numba", "portable"])
@pytest.mark.parametrize(("width", "n_groups"), [(1, 3), (6, 40), (6, 30_000), (22, 700)])
def test_groups_of_any_number_and_size(width, n_groups, kernels, rng):
    block = random_block(rng, 21_000, width, "C", True, ())
    codes = (n_groups * rng.random(block.n_rows) ** 3).astype(np.int32)
    centre, Z = np.zeros(width + 2), whole_matrix(block)
    expected = np.zeros((n_groups, width + 2, width + 2))
    np.add.at(expected, codes, Z[:, :, None] * Z[:, None, :])
    found = kernels.grams_by(block, centre, codes, n_groups)
    assert_close(found.grams, expected, 1e-11, 1e-10)
    assert np.array_equal(found.n_rows, np.bincount(codes, minlength=n_groups))


@pytest.mark.parametrize("period", [1, 2, 8, 128])
def test_a_level_has_no_long_running_sum_in_any_pattern(period, fused_kernels):
    n_rows = 1 << 19
    codes = (np.arange(n_rows) % period == period - 1).astype(np.int32)
    dense, layout = (np.full((n_rows, 1), 0.1),), Layout(4, True, (slice(2, 4),))
    block = Block(HOST, layout, n_rows, dense, (Coded(codes),), np.zeros(n_rows))
    sums = NUMBA.gram(block, np.zeros(5)).cross[0][:2, 1]
    assert_close(sums, 0.1 * np.bincount(codes), 1e-13)


def test_a_kernel_is_not_given_arrays_of_other_lengths(fused_kernels):
    block = Block.of_matrix(np.ones((90, 3)))
    picked = block.take(np.array([1, 89]))._replace(dense=(np.ones((50, 2)),))
    for wrong in (block._replace(n_rows=91), block._replace(weights=np.ones(9)), picked):
        with pytest.raises(gr.DataError, match="same length"):
            NUMBA.gram(wrong, None)


@pytest.mark.parametrize("order", "CF")
def test_thin_products_centre_before_they_sum(order, rng):
    """A compiler that is free to reorder could take the centre away last, and lose the digits."""
    small, centre = rng.integers(-9, 9, (5000, 40)) / 8, np.append(np.full(40, 2.0**45), 0)
    block = Block(HOST, Layout(40, False), 5000, (np.asarray(small + 2.0**45, order=order),))
    right, left = rng.normal(size=(41, 1)), rng.normal(size=(5000, 1))
    assert_close(tiled.times(block, centre, right), small @ right[:-1], 0, 1e-12)
    assert_close(tiled.transposed_times(block, centre, left).T[:-1], small.T @ left, 0, 1e-11)


@pytest.mark.parametrize("size", [1, 1e-200, 1e200])
def test_weight_totals(size, rng):
    weights = size * rng.uniform(size=1000) * (rng.random(1000) > 0.3)
    count, total = series.weight_totals(weights)
    assert count == np.count_nonzero(weights)
    assert_close(total, np.log(weights[weights > 0]).sum(), 1e-13)


@pytest.mark.skipif(simd.LANES != 8, reason="only a processor with AVX-512 can run the others too")
@pytest.mark.parametrize(("features", "lanes"), [("+avx,+avx2,+fma", 4), ("+sse2", 2)])
def test_kernels_for_narrower_vectors(features, lanes, tmp_path):
    code = (
        "import sys, pytest; from gpureg.backend.kernels.compiled import simd; "
        f"assert simd.LANES == {lanes}; "
        f"sys.exit(pytest.main([{__file__!r}, '-qk', 'numba_kernels', '-p', 'no:cacheprovider']))"
    )
    settings = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_CACHE_DIR": str(tmp_path),
        "GPUREG_REQUIRE_CUPY": "",
    }
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)
