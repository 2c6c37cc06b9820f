"""The Numba kernels against the portable functions that they replace."""

import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_close

from gpureg.backend import fused, products
from gpureg.backend.block import Block, Layout
from gpureg.backend.place import HOST

STORAGE = {
    "C": lambda X: (X,),
    "F": lambda X: (np.asfortranarray(X),),
    "float32": lambda X: (X.astype(np.float32),),
    "view": lambda X: (np.repeat(np.repeat(X, 2, 0), 2, 1)[::-2, ::2],),
    "columns": lambda X: tuple(
        (9 * column).astype(["f8", "f4", "i8"][j % 3])[:, None] for j, column in enumerate(X.T)
    ),
}


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize(("n_rows", "width"), [(1, 1), (7, 2), (129, 11), (700, 33), (515, 150)])
def test_kernels_match_the_portable_functions(n_rows, width, storage, rng):
    dense = STORAGE[storage](rng.normal(3, 1, size=(n_rows, width)))
    for intercept, weights in [(True, None), (False, rng.uniform(size=n_rows))]:
        size = width + intercept + 1
        block = Block(
            HOST, Layout(size - 1, intercept), n_rows, dense, (), rng.normal(size=n_rows), weights
        )
        centre = rng.normal(size=size) * (np.arange(size) >= intercept)
        matrix = np.triu(rng.normal(size=(size, size)))
        picks = (np.flatnonzero(rng.random(n_rows) < share) for share in (0, 0.7))
        for each in (block, *map(block.take, picks)):
            assert_close(fused.gram(each, centre), products.gram(each, centre).dense, 1e-12, 1e-10)
            for part in (matrix, matrix[:, -1:], matrix[:, -2:]):
                assert_close(
                    fused.times(each, centre, part), products.times(each, centre, part), 0, 1e-11
                )
            vectors = rng.normal(size=(each.n_rows, 3))
            found, expected = (k.transposed_times(each, centre, vectors) for k in (fused, products))
            assert_close(found, expected, 0, 1e-10)


@pytest.mark.parametrize("order", "CF")
def test_thin_products_centre_before_they_sum(order, rng):
    """A compiler that is free to reorder could take the centre away last, and lose the digits."""
    small, centre = rng.integers(-9, 9, (5000, 40)) / 8, np.append(np.full(40, 2.0**45), 0)
    block = Block(HOST, Layout(40, False), 5000, (np.asarray(small + 2.0**45, order=order),))
    right, left = rng.normal(size=(41, 1)), rng.normal(size=(5000, 1))
    assert_close(fused.times(block, centre, right), small @ right[:-1], 0, 1e-12)
    assert_close(fused.transposed_times(block, centre, left)[:-1], small.T @ left, 0, 1e-11)


@pytest.mark.parametrize("size", [1, 1e-200, 1e200])
def test_weight_totals(size, rng):
    weights = size * rng.uniform(size=1000) * (rng.random(1000) > 0.3)
    count, total = fused.weight_totals(weights)
    assert count == np.count_nonzero(weights)
    assert_close(total, np.log(weights[weights > 0]).sum(), 1e-13)


@pytest.mark.skipif(fused.LANES != 8, reason="only a processor with AVX-512 can run the others too")
@pytest.mark.parametrize(("features", "lanes"), [("+avx,+avx2,+fma", 4), ("+sse2", 2)])
def test_kernels_for_narrower_vectors(features, lanes, tmp_path):
    code = (
        "import sys, pytest; from gpureg.backend import fused; "
        f"assert fused.LANES == {lanes}; "
        f"sys.exit(pytest.main([{__file__!r}, '-q', '-k', 'portable', '-p', 'no:cacheprovider']))"
    )
    settings = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)
