"""A fixed, patternless number for each row, by which a sum over the rows depends on their order.

It is the product of two scrambled numbers, one for the row's page and one for its place there, so
that on the host a block's marks take a single multiplication.
"""

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.place import HOST, Array, namespace

# Modulo 2^32, n (SQUARE n + LINEAR) takes each value once, since SQUARE is even and LINEAR odd.
SQUARE, LINEAR = 0x6A09E666, 0x9E3779B1
PAGE_ROWS = 4096


def scrambled(count: Array) -> Array:
    """Return a whole number from -2^31 to 2^31 for an integer, or for each of an array of int64."""
    return ((count * (count * SQUARE + LINEAR) + 2**31) & (2**32 - 1)) - 2**31


PAGE = scrambled(np.arange(1, PAGE_ROWS + 1)) * 2.0**-31
PAGE.flags.writeable = False


def row_marks(block: Block) -> Array:
    """Return a number between -1.5 and 1.5 for each row, by its place in the input."""
    place, start, pick = block.place, block.start, block.pick
    if place is not HOST:
        numbers = block.row_numbers()
        pages = place.float64(scrambled(numbers // PAGE_ROWS)) * 2.0**-32 + 1
        return namespace(pages).take(place.put(PAGE), numbers % PAGE_ROWS) * pages
    stop = start + (block.n_rows if pick is None else block.n_stored)
    marks = PAGE[start:stop] if stop <= PAGE_ROWS else _over_pages(start, stop)
    return marks if pick is None else marks[pick]


def _over_pages(start: int, stop: int) -> Array:
    pages = range(start // PAGE_ROWS, -(-stop // PAGE_ROWS))
    factors = np.array([scrambled(page) * 2.0**-32 + 1 for page in pages])
    return (factors[:, None] * PAGE).ravel()[start % PAGE_ROWS :][: stop - start]
