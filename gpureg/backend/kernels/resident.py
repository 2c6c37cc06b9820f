"""Host rows that stay on a GPU from one pass to the next, for as long as the call lasts."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from gpureg.backend import cuda
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.sizes import device_work_bytes
from gpureg.backend.place import Array, Place

# Rows are kept if they leave this share of the device's free memory, and room for the work.
_LEFT_FREE = 0.25
_UPLOAD_BYTES = 16 << 20
_LEEWAY = 1.1

_calls = threading.local()


@contextmanager
def keeping_uploads() -> Iterator[None]:
    """Mark out a call. A result keeps its design, which must not keep the device's memory."""
    if hasattr(_calls, "uploads"):
        yield
        return
    _calls.uploads = WeakKeyDictionary()
    try:
        yield
    finally:
        del _calls.uploads


class Whole:
    """Stands for all the rows of an input, whose chunks may be made afresh for each pass.

    `n_rows` may be an estimate. Chunks that lie well beyond it are not kept.
    """

    def __init__(self, n_rows: int) -> None:
        self.n_rows = n_rows


class Uploaded:
    """Reads a chunk's blocks from the host or, once `keep` has sent it to `place`, from there.

    `rows` are the chunk's within the `whole`.
    """

    def __init__(
        self, read: Callable[[slice], Block], rows: range, whole: Whole, place: Place
    ) -> None:
        self._read, self._rows, self._whole, self._place = read, rows, whole, place

    def read(self, rows: slice) -> Block:
        chunks = getattr(_calls, "uploads", {}).get(self._whole) or {}
        if (kept := chunks.get(self._rows)) is None:
            return self._read(rows)
        return kept.sliced(rows)._replace(start=kept.start + rows.start)

    def keep(self) -> bool:
        """Upload the rows if the whole input fits, and say whether they are on the device."""
        uploads = getattr(_calls, "uploads", None)
        if uploads is None or not self._rows:
            return False
        if self._whole not in uploads:
            uploads[self._whole] = {} if self._has_room() else None
        if (chunks := uploads[self._whole]) is None:
            return False
        if self._rows not in chunks:
            if sum(map(len, (*chunks, self._rows))) > _LEEWAY * self._whole.n_rows:
                return False
            chunks[self._rows] = self._upload()
        return True

    def _has_room(self) -> bool:
        first, free = self._read(slice(0, 2)), cuda.free_bytes()
        work = max(_LEFT_FREE * free, device_work_bytes(first.layout))
        return self._whole.n_rows * _row_bytes(first) <= free - work

    def _upload(self) -> Block:
        place, n_rows, first = self._place, len(self._rows), self._read(slice(0, 2))

        def room_for(like: Array) -> Array:
            order = "F" if abs(like.strides[0]) < abs(like.strides[-1]) else "C"
            dtype = "d" if like.dtype.char == "g" else like.dtype.newbyteorder("=")
            return place.xp.empty((n_rows, *like.shape[1:]), dtype=dtype, order=order)

        kept = first.with_arrays(room_for)._replace(place=place, n_rows=n_rows)
        step = max(_UPLOAD_BYTES // max(_row_bytes(first), 1), 1)
        for start in range(0, n_rows, step):
            rows = slice(start, min(start + step, n_rows))
            for target, part in zip(kept.arrays(), self._read(rows).arrays(), strict=True):
                target[rows] = place.put(part)
        return kept


def _row_bytes(block: Block) -> int:
    return sum(each[:1].nbytes for each in block.arrays())
