"""A fixed, patternless number for each row, by which a sum over the rows depends on their order."""

import numpy as np

from gpureg.backend.block import Block
from gpureg.backend.place import HOST, Array

# Modulo 2^32, n (SQUARE n + LINEAR) takes each value once, since SQUARE is even and LINEAR odd.
SQUARE, LINEAR = 0x6A09E666, 0x9E3779B1


def _on_host(counts: Array) -> Array:
    mixed = counts * np.uint32(SQUARE)
    mixed += np.uint32(LINEAR)
    mixed *= counts
    marks = mixed.view(np.int32).astype(np.float64)
    marks *= 2.0**-31
    return marks


_FIRST = _on_host(np.arange(1, 4097, dtype=np.uint32))
_FIRST.flags.writeable = False


def row_marks(block: Block) -> Array:
    """Return a number between -1 and 1 for each row, which depends on its place in the input."""
    if block.place is not HOST:
        counts = block.row_numbers() + 1
        mixed = (counts * (counts * SQUARE + LINEAR) + 2**31) & (2**32 - 1)
        return block.place.float64(mixed) * 2.0**-31 - 1.0
    start, stop = block.start, block.start + block.n_rows
    if block.pick is None and stop <= len(_FIRST):
        return _FIRST[start:stop]
    counts = (
        np.arange(block.n_rows, dtype=np.uint32)
        if block.pick is None
        else block.pick.astype(np.uint32)
    )
    counts += np.uint32((start + 1) % 2**32)
    return _on_host(counts)
