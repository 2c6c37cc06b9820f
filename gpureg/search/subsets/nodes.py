"""The state of the best-subset search, in arrays that Python and Numba both take.

A node has fixed terms and free ones, and stands for the models between the fixed terms and all of
them. It branches on one free term, which one child fixes and the other drops. It has two symmetric
tables over its free columns, with the response at index 0:

- `products`, the cross-products given the fixed columns, with their RSS in the corner;
- `inverse`, the inverse of those, with the coefficients of the largest model on its edge and minus
  that model's RSS in the corner.

Fixing a column is a step of elimination on the first, and dropping it the same step on the second
(Furnival and Wilson, 1974). Those steps lose digits if the free columns are nearly dependent. The
children of such a node are factored afresh by reflections, until branching has parted the columns.

A model matters only if its RSS is below the ceiling for its degrees of freedom. Each node narrows
the range of df in which that may happen, and is done when the range is empty.
"""

from typing import NamedTuple

from gpureg.backend.place import Array

# What a node does with a term.
DROPPED, FREE, FIXED = range(3)
# The entries of a node's state. Its tables have WIDTH columns, or it is yet to be factored.
LOW, HIGH, WIDTH, RANK, FIXED_DF, N_FIXED, N_FREE, STABLE, PRODUCTS, INVERSE = range(10)
N_ENTRIES, UNFACTORED = 10, -1
# A model displaces the record only by this share, so that rounding does not decide between twins.
MARGIN = 1e-12


class Problem(NamedTuple):
    """`columns` has a row for each column, and the response last. A column is aliased below its
    squared norm in `floors`. Term t has the columns from `starts[t]` to `starts[t + 1]`, and needs
    the terms in its row of `needs`, up to the first -1.

    The criterion is max(RSS, least_rss) * scales[df] + shifts[df]. If `by_size`, each df has a
    record of its own instead, which if `pruned` must also beat those of fewer df.
    """

    columns: Array
    floors: Array
    starts: Array
    needs: Array
    scales: Array
    shifts: Array
    least_rss: float
    max_terms: int
    widest: int
    by_size: bool
    pruned: bool


class Records(NamedTuple):
    """For each df: the least RSS found, which terms give it, and the RSS that is of use."""

    rss: Array
    terms: Array
    ceilings: Array


class Stack(NamedTuple):
    """The nodes that wait. `roles` and the first two entries of `nodes` define them.

    The rest is scratch. `owners` has the term of each column of a node's tables, `errors` bounds
    the rounding of an RSS from its `products`, and `fresh` and `vectors` serve one node at a time.
    """

    roles: Array
    nodes: Array
    owners: Array
    errors: Array
    tables: Array
    fresh: Array
    vectors: Array


# The rows of `vectors`. The last has an entry for each term.
SIGNED, ROOTS, RISES, SORTED, TROUBLED, BY_TERM = range(6)
N_VECTORS = 6
