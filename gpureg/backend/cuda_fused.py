"""The launches of `kernels.cu`, which stand in for the portable functions of `products`."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend import cuda
from gpureg.backend.block import Block, Layout
from gpureg.backend.place import Array, Place

SOURCE = Path(__file__).with_name("kernels.cu")
# Beyond this a thread's sums no longer fit its registers, and cuBLAS is at its best anyway.
WIDEST = 128
# The product with a wider matrix is bound by arithmetic, and goes to cuBLAS.
MOST_OUTPUTS = 16


class Variant(NamedTuple):
    """The sizes that `bench/gpu.py` sweeps. A tile must fit 48 KB of shared memory."""

    threads: int = 256
    tile_bytes: int = 24 << 10
    blocks_per_multiprocessor: int = 4


variant = Variant()


def takes(place: Place, layout: Layout) -> bool:
    return place.is_cupy and cuda.tuned() and not layout.coded and layout.n_dense <= WIDEST


def macros(width: int, *, single: bool = False) -> dict[str, Any]:
    rows = variant.tile_bytes // ((4 if single else 8) * (width + -width % 4)) // 16 * 16
    real = "float" if single else "double"
    return {
        "WIDTH": width,
        "ROWS": min(max(rows, 16), 512),
        "THREADS": variant.threads,
        "REAL": real,
    }


def gram(block: Block, centre: Array | None, *, single: bool = False) -> Array:
    place, xp, width = block.place, block.place.xp, block.layout.n_dense
    sizes, across = macros(width, single=single), -(-width // 4)
    lanes = max(variant.threads // (across * (across + 1) // 2), 1)
    roots = None if block.weights is None else xp.sqrt(place.float64(block.weights))
    parts = place.zeros((_grid(block, sizes) * lanes, (4 * across) ** 2))
    _launch("gram", sizes, block, centre, roots, parts)
    total = xp.reshape(place.full(parts.shape[0], 1.0) @ parts, (4 * across, -1))[:width, :width]
    return xp.triu(total) + xp.triu(total, k=1).mT


def times(block: Block, centre: Array | None, matrix: Array) -> Array:
    out = block.place.xp.empty((matrix.shape[1], block.n_rows), dtype=np.float64)
    _launch(
        "rows_times",
        macros(block.layout.n_dense),
        block,
        centre,
        matrix,
        np.int32(matrix.shape[1]),
        out,
    )
    return out.mT


def _grid(block: Block, sizes: dict[str, Any]) -> int:
    most = variant.blocks_per_multiprocessor * cuda.multiprocessors(block.place.device)
    return max(min(most, -(-block.n_rows // sizes["ROWS"])), 1)


def _launch(
    name: str,
    sizes: dict[str, Any],
    block: Block,
    centre: Array | None,
    third: Array | None,
    *rest: Any,
) -> None:
    """A raw kernel checks nothing, so every argument gets its exact type and layout here."""
    place, xp = block.place, block.place.xp
    pieces = [
        piece if piece.dtype.char in "df" else place.float64(piece)
        for piece in (*block.dense, block.target()[:, None])
    ]
    columns = [(0, 0, 0)] * block.layout.intercept + [
        (cuda.address(piece) + j * piece.strides[1], piece.strides[0], piece.itemsize)
        for piece in pieces
        for j in range(piece.shape[1])
    ]
    by_row = any(
        piece.shape[1] > 1 and abs(piece.strides[0]) > abs(piece.strides[1]) for piece in pieces
    )

    def pointer(array: Array | None, dtype: Any) -> Any:
        return np.uint64(0) if array is None else xp.ascontiguousarray(array, dtype=dtype)

    arguments = (
        place.put(np.array(columns, dtype=np.int64)),
        pointer(place.zeros(len(columns)) if centre is None else centre, np.float64),
        pointer(third, np.float64),
        pointer(block.pick, np.int64),
        np.int64(block.n_rows),
        np.int32(by_row),
        *rest,
    )
    # The pieces may be freed once the launch is queued: the pool reuses memory in stream order.
    cuda.raw_kernel(SOURCE, name, tuple(sizes.items()))(
        (_grid(block, sizes),), (variant.threads,), arguments
    )
