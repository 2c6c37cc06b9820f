"""Folds for cross-validation, and passes that keep a result for each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.portable import split_rows
from gpureg.backend.place import Array
from gpureg.data.design.design import Design
from gpureg.data.design.grouping import grouped
from gpureg.data.tables.containers import has_rows
from gpureg.errors import DataError, check_count

# Random folds repeat after about this many rows.
_PERIOD = 65_521


class Split(NamedTuple):
    """`codes` gives the fold of each of a block's rows, beside them."""

    n_folds: int
    codes: Callable[[Block], Array]

    def each(self, job: Pass) -> Pass:
        """Return the pass that gives a list of `job`'s results, one for each fold."""
        return job._replace(
            work=lambda block: [
                job.work(part) for part in split_rows(block, self.codes(block), self.n_folds)
            ],
            combine=lambda first, second: list(map(job.combine, first, second)),
            result_cells=job.result_cells * self.n_folds,
        )


class FoldChoice(NamedTuple):
    """The `cv` and `seed` options: so many random folds, or labels as in `RowOptions.groups`."""

    n_folds: int = 0
    seed: int = 0
    groups: tuple[tuple[str, Any], ...] = ()

    def apply(self, design: Design) -> tuple[Design, Split]:
        if self.groups:
            # A design that was opened again for these labels has them before any others.
            design, levels = grouped(design)
            return design, Split(len(levels[0]), lambda block: block.groups[0])
        # Each run of `count` rows has every fold once, in a random order. So folds are of equal
        # size, and a row's fold depends on its number alone, however the rows are chunked.
        count = min(self.n_folds, design.n_rows or self.n_folds)
        runs = -(-min(design.n_rows or _PERIOD, _PERIOD) // count)
        pattern = np.random.default_rng(self.seed).random((runs, count)).argsort(axis=1).ravel()
        size, xp = len(pattern), design.place.xp
        pattern = design.place.put(pattern.astype(np.int8 if count < 128 else np.int32))

        def codes(block: Block) -> Array:
            first = block.start % size
            stop = first + (block.n_rows if block.pick is None else block.n_stored)
            every = (pattern if stop <= size else xp.tile(pattern, (-(-stop // size),)))[first:stop]
            return every if block.pick is None else xp.take(every, block.pick)

        return design, Split(count, codes)


def is_one_out(cv: Any) -> bool:
    return isinstance(cv, str) and cv == "loo"


def choose_folds(cv: Any, seed: int) -> FoldChoice:
    if hasattr(cv, "get_n_splits") or (isinstance(cv, list) and cv and isinstance(cv[0], tuple)):
        raise DataError(
            "cv is a number of folds or a label for each row, not a splitter or its splits."
        )
    if is_one_out(cv):
        raise DataError('cv="loo" is for ridge and cross_validate. Here, pass the number of rows.')
    if has_rows(cv) or isinstance(cv, str):
        return FoldChoice(groups=(("cv", cv),))
    return FoldChoice(
        check_count("cv, unless it has a label for each row,", cv, 2), check_count("seed", seed, 0)
    )
