"""A block as the struct `Rows` of rows.cuh. A raw kernel checks nothing, so this does."""

import struct
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.card.tracing import MOST_CONSTANTS
from gpureg.backend.kernels.rowwise import row_vectors
from gpureg.backend.kernels.sizes import MOST_ROWS
from gpureg.backend.place import Array, Place, place_of

_ONES, _RESPONSE, _MARK = 1, 2, 3
# As in the enum `Kind`, by the dtype's kind and size.
_KINDS = {"f8": 4, "i8": 5, "f4": 6, "i4": 7, "i2": 8, "i1": 9, "u1": 10, "b1": 10}
_COLUMN = struct.Struct("Qii")
_HEAD = struct.Struct(f"5Qq6i{MOST_CONSTANTS}d")
_ABSENT = _COLUMN.pack(0, 0, 0)


class Sorted(NamedTuple):
    """The rows in the order of their codes, and where each group starts among them."""

    order: Array
    starts: Array = None


def address(array: Array | None) -> int:
    if array is None:
        return 0
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def is_readable(array: Array) -> bool:
    """Say whether a kernel can read an array where it lies."""
    return array.dtype.str[1:] in _KINDS and abs(array.strides[0]) < 2**31


def stored_kind(block: Block) -> str:
    """Return the macro KIND for a block's dense pieces."""
    kinds = {piece.dtype.char if is_readable(piece) else "d" for piece in block.dense} or {"d"}
    return "FLOAT64" if kinds == {"d"} else "FLOAT32" if kinds == {"f"} else "MIXED"


class Packer:
    """Packs one launch's arguments, and keeps the arrays that it had to convert.

    They may be freed once the launch is queued, since memory is reused in the stream's order.
    """

    def __init__(self, place: Place) -> None:
        self._place, self._kept = place, list[Array]()

    def _check_place(self, array: Array) -> None:
        if place_of(array) != self._place:
            raise ValueError("A kernel was given an array that is not on its device.")

    def plain(self, array: Array | None, dtype: Any, size: int) -> int:
        """Return the address of `size` consecutive values of `dtype`."""
        if array is None:
            return 0
        if array.size != size:
            raise ValueError(f"A kernel expects {size} values, and was given {array.size}.")
        self._check_place(array)
        self._kept.append(self._place.xp.ascontiguousarray(array, dtype=dtype))
        return address(self._kept[-1])

    def columns(self, piece: Array | None) -> bytes:
        """Describe each column of a matrix, or a vector."""
        if piece is None:
            return _ABSENT
        self._check_place(piece)
        if not is_readable(piece):
            piece = piece.astype(np.float64, order="F")
            self._kept.append(piece)
        first, (down, *across) = address(piece), piece.strides
        kind = _KINDS[piece.dtype.str[1:]]
        starts = [first + j * across[0] for j in range(piece.shape[1])] if across else [first]
        return b"".join([_COLUMN.pack(start, down, kind) for start in starts])

    def design(self, block: Block, *, marked: bool = False) -> bytes:
        """Describe the columns of Z, and after them the marks."""
        made = [_COLUMN.pack(0, 0, kind) for kind in (_ONES, _RESPONSE, _MARK)]
        pieces = map(self.columns, block.dense)
        return b"".join([made[0] * block.layout.intercept, *pieces, made[1], made[2] * marked])

    def rows(
        self, block: Block, columns: bytes, padded: int, *, centre: Array = None,
        row_centre: Array = None, matrix: Array = None, constants: tuple[float, ...] = (),
        codes: Array = None, n_groups: int = 1, order: Array = None, span: int = 0, run: int = 1,
    ) -> Any:  # fmt: skip
        block.check_lengths(codes, block.frequencies, block.trials)
        if max(block.n_rows, block.n_stored, n_groups) > MOST_ROWS:
            raise ValueError(f"A kernel takes up to {MOST_ROWS} rows and groups at a time.")
        if len(columns) > padded * _COLUMN.size:
            raise ValueError(f"A kernel for {padded} columns was given more.")
        if codes is not None and (codes.dtype.kind == "f" or not is_readable(codes)):
            # A kernel takes a code's bits for an integer's, and `columns` would make floats.
            self._kept.append(codes := codes.astype(np.int64))
        width, double = block.layout.n_dense, np.float64
        by_row = any(
            piece.shape[1] > 4 and abs(piece.strides[0]) > abs(piece.strides[1])
            for piece in block.dense
        )
        head = _HEAD.pack(
            self.plain(block.pick, np.int64, block.n_rows),
            self.plain(order, np.int32, block.n_rows),
            self.plain(centre, double, width),
            self.plain(row_centre, double, width),
            self.plain(matrix, double, 0 if matrix is None else width * matrix.shape[1]),
            *(block.start, block.n_rows, width, n_groups, span, run, by_row),
            *constants,
            *[0.0] * (MOST_CONSTANTS - len(constants)),
        )
        vectors = map(self.columns, (*row_vectors(block), codes))
        packed = b"".join([*vectors, head, columns.ljust(padded * _COLUMN.size, b"\0")])
        return np.frombuffer(packed, dtype=f"V{len(packed)}")
