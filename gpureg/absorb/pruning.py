"""The rows that effects fit exactly, and that so say nothing of the other coefficients."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpureg.backend.kernels.levels import LevelKernels
from gpureg.backend.place import Array


class Pruned(NamedTuple):
    """`n_separated` has, for each effect, the levels and rows with only extreme responses."""

    used: Array | None
    n_singletons: int
    n_separated: list[tuple[int, int]]


def pruned(
    codes: Sequence[Array],
    sizes: Sequence[int],
    used: Array | None,
    frequencies: Array | None,
    signs: Array | None,
    kernels: LevelKernels,
) -> tuple[Pruned, list[Array]]:
    """Remove such rows until none is left. Also return the observations that each level keeps.

    A row's sign says in which direction its fit improves without end. All is on the host.
    """
    n_singletons, n_separated = 0, [(0, 0)] * len(codes)

    def totals(values: Array | None) -> list[Array]:
        if used is not None:
            values = used if values is None else np.where(used, values, 0.0)
        return [kernels.totals(own, size, values) for own, size in zip(codes, sizes, strict=True)]

    def remove(rows: Array) -> None:
        used[rows] = False  # type: ignore[index]
        for own, count in zip(codes, counts, strict=True):
            np.subtract.at(count, own[rows], 1.0 if frequencies is None else frequencies[rows])

    counts, is_own = totals(frequencies), False
    while True:
        has_singletons = any((count == 1).any() for count in counts)
        ends = []
        if signs is not None and not has_singletons:
            sums = totals(signs if frequencies is None else signs * frequencies)
            ends = [(n > 0) & (np.abs(each) == n) for each, n in zip(sums, counts, strict=True)]
        if not has_singletons and not any(map(np.any, ends)):
            return Pruned(used, n_singletons, n_separated), counts
        if not is_own:
            used, is_own = np.ones(len(codes[0]), bool) if used is None else used.copy(), True
        for e, flags in enumerate(ends):
            remove(rows := np.flatnonzero(flags[codes[e]] & used))
            n_levels, n_rows = n_separated[e]
            n_rows += len(rows) if frequencies is None else int(frequencies[rows].sum())
            n_separated[e] = n_levels + len(np.unique(codes[e][rows])), n_rows
        if not has_singletons:
            continue
        # The sum of a level's row numbers is its row once only one is left. So a long chain of
        # singletons is followed without reading all the rows for each link.
        numbers = totals(np.arange(len(codes[0]), dtype=np.float64))
        found = [own[count == 1] for own, count in zip(numbers, counts, strict=True)]
        while len(rows := np.unique(np.concatenate(found)).astype(np.intp)):
            n_singletons += len(rows)
            remove(rows)
            found = []
            for own, count, sums in zip(codes, counts, numbers, strict=True):
                np.subtract.at(sums, levels := own[rows], rows)
                found.append(sums[levels[count[levels] == 1]])
