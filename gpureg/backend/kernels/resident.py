"""Host rows that stay on a GPU from one pass to the next, for as long as the call lasts."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from gpureg.backend import cuda
from gpureg.backend.kernels.block import Block
from gpureg.backend.place import Array, Place

# Rows are kept if they leave this share of the device's free memory.
_LEFT_FREE = 0.25
_LEAST_FREE_BYTES = 64 << 20
_UPLOAD_BYTES = 16 << 20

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


class Uploaded:
    """Reads blocks from the host or, once `keep` has sent all the rows to `place`, from there."""

    def __init__(self, read: Callable[[slice], Block], n_rows: int, place: Place) -> None:
        self._read, self._n_rows, self._place = read, n_rows, place

    def read(self, rows: slice) -> Block:
        whole = getattr(_calls, "uploads", {}).get(self)
        if whole is None:
            return self._read(rows)
        return whole.sliced(rows)._replace(start=whole.start + rows.start)

    def keep(self) -> bool:
        """Upload the rows if they fit, and say whether they are on the device."""
        uploads = getattr(_calls, "uploads", None)
        if uploads is None or not self._n_rows:
            return False
        if self not in uploads:
            uploads[self] = self._upload()
        return uploads[self] is not None

    def _upload(self) -> Block | None:
        place, n_rows, first = self._place, self._n_rows, self._read(slice(0, 2))
        row_bytes, free = sum(each[:1].nbytes for each in first.arrays()), cuda.free_bytes()
        if n_rows * row_bytes > free - min(max(_LEFT_FREE * free, _LEAST_FREE_BYTES), free / 2):
            return None

        def room_for(like: Array) -> Array:
            order = "F" if abs(like.strides[0]) < abs(like.strides[-1]) else "C"
            dtype = like.dtype.newbyteorder("=")
            return place.xp.empty((n_rows, *like.shape[1:]), dtype=dtype, order=order)

        whole = first.with_arrays(room_for)._replace(place=place, n_rows=n_rows)
        step = max(_UPLOAD_BYTES // max(row_bytes, 1), 1)
        for start in range(0, n_rows, step):
            rows = slice(start, min(start + step, n_rows))
            for target, part in zip(whole.arrays(), self._read(rows).arrays(), strict=True):
                target[rows] = place.put(part)
        return whole
