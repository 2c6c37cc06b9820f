"""Folds for cross-validation, and passes that keep a result for each."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.portable import split_rows
from gpureg.backend.place import Array, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.grouping import grouped
from gpureg.data.design.index_pairs import as_partition, counts_of, is_pairs, is_splitter, pairs_of
from gpureg.data.design.reshaping import with_blocks
from gpureg.data.tables.containers import has_rows
from gpureg.errors import DataError, check_count

# Random folds repeat after about this many rows.
_PERIOD = 65_521


class Split(NamedTuple):
    """`codes` gives the fold of each of a block's rows, beside them.

    Where the folds overlap or leave rows out, the codes are instead positions along the last axis
    of `counts`, which says how often each fold trains on a row, and how often it tests on it.
    """

    n_folds: int
    codes: Callable[[Block], Array]
    counts: Array | None = None

    @property
    def is_partition(self) -> bool:
        """Whether each row is held out by one fold, and all others train on it."""
        return self.counts is None

    def uses(self, block: Block, codes: Array, fold: int, *, held_out: bool = False) -> Array:
        """Return how often a fold trains on each of the rows with these codes, or tests on it."""
        place = block.place
        if self.counts is None:
            return place.float64(codes == fold if held_out else codes != fold)
        return place.float64(place.xp.take(self.counts[fold, int(held_out), :], codes))

    def training_uses(self, block: Block, folds: Array) -> Array:
        """Return a row of `uses` for each of some folds. The fold -1 trains on every row once."""
        xp, codes = block.place.xp, self.codes(block)
        if self.counts is None:
            return block.place.float64(xp.astype(codes, folds.dtype) != folds[:, None])
        counts = xp.take(xp.take(self.counts[:, 0, :], codes, axis=1), folds % self.n_folds, axis=0)
        return xp.where(folds[:, None] < 0, 1.0, block.place.float64(counts))

    def part(self, block: Block, codes: Array, fold: int, *, held_out: bool = False) -> Block:
        """Return the rows that a fold trains on, or tests on."""
        uses = self.uses(block, codes, fold, held_out=held_out)
        (rows,) = block.place.xp.nonzero(uses)
        if not self.is_partition:
            block = block._replace(weights=block.row_weights() * uses)
        return block.take(rows)

    def training(self, design: Design, fold: int) -> Design:
        """Return the design in which only the fold's training rows have weight."""
        return self._weighted(design, fold, held_out=False)

    def held_out(self, design: Design, fold: int) -> Design:
        """Return the design in which only the fold's test rows have weight."""
        return self._weighted(design, fold, held_out=True)

    def _weighted(self, design: Design, fold: int, *, held_out: bool) -> Design:
        def change(block: Block) -> Block:
            uses = self.uses(block, self.codes(block), fold, held_out=held_out)
            return block._replace(weights=block.row_weights() * uses)

        return with_blocks(design, change)

    def parts(self, block: Block, *, held_out: bool = True) -> Iterator[Block]:
        """Yield the rows that each fold tests on, or trains on."""
        codes = self.codes(block)
        if held_out and self.is_partition:
            return iter(split_rows(block, codes, self.n_folds))
        return (self.part(block, codes, fold, held_out=held_out) for fold in range(self.n_folds))

    def weights_by_fold(self, codes: Array, weights: Array) -> Iterator[tuple[int, Array, Array]]:
        """For rows on the host, yield each fold's number and its training and test weights.

        A fold that lacks either kind of row is left out.
        """
        counts = None if self.counts is None else to_host(self.counts)
        for fold in range(self.n_folds):
            uses = (codes != fold, codes == fold) if counts is None else counts[fold][:, codes]
            training, test = uses[0] * weights, uses[1] * weights
            if training.any() and test.any():
                yield fold, training, test

    def each(self, job: Pass, *, held_out: bool = True) -> Pass:
        """Return the pass that gives a list of `job`'s results, one for each of `parts`."""
        return job._replace(
            work=lambda block: list(map(job.work, self.parts(block, held_out=held_out))),
            combine=lambda first, second: list(map(job.combine, first, second)),
            result_cells=job.result_cells * self.n_folds,
        )


class FoldChoice(NamedTuple):
    """The `cv` and `seed` options: so many random folds, labels as in `RowOptions.groups`, or a
    `splitter`, which may be the list of its splits. `split` is set once the folds are known.
    """

    n_folds: int = 0
    seed: int = 0
    groups: tuple[tuple[str, Any], ...] = ()
    splitter: Any = None
    split: Split | None = None

    def settled(self, design: Design) -> tuple[Design, "FoldChoice"]:
        """Return the design, and a choice that always gives it the same folds."""
        design, split = self.apply(design)
        return design, self._replace(split=split)

    def apply(self, design: Design) -> tuple[Design, Split]:
        if self.split:
            return design, self.split
        if self.splitter is not None:
            return _from_splitter(design, self.splitter)
        if self.groups:
            # A design that was opened again for these labels has them before any others.
            design, levels = grouped(design)
            return design, Split(len(levels[0]), lambda block: block.groups[0])
        # Each run of `count` rows has every fold once, in a random order. So folds are of equal
        # size, and a row's fold depends on its number alone, however the rows are chunked.
        count = min(self.n_folds, design.n_rows or self.n_folds)
        runs = -(-min(design.n_rows or _PERIOD, _PERIOD) // count)
        pattern = np.random.default_rng(self.seed).random((runs, count)).argsort(axis=1).ravel()
        return design, _repeating(design, pattern, count)


def _repeating(design: Design, pattern: Array, count: int) -> Split:
    """Return the folds that `pattern` gives the first rows, and the later ones again."""
    size, xp = len(pattern), design.place.xp
    pattern = design.place.put(pattern.astype(np.int8 if count < 128 else np.int32))

    def codes(block: Block) -> Array:
        first = block.start % size
        stop = first + (block.n_rows if block.pick is None else block.n_stored)
        every = (pattern if stop <= size else xp.tile(pattern, (-(-stop // size),)))[first:stop]
        return every if block.pick is None else xp.take(every, block.pick)

    return Split(count, codes)


def _from_splitter(design: Design, splitter: Any) -> tuple[Design, Split]:
    """Indices count the rows of the input, those with missing values among them."""

    def responses(block: Block) -> list[tuple[Array, Array]]:
        return [(to_host(block.row_numbers()), to_host(block.response))]

    design, parts = design.counted(Pass(responses, streaming=True))
    y = np.full(design.n_rows or 0, np.nan)
    for numbers, values in parts:
        y[numbers] = values
    # A stratified splitter needs a class even for the rows that will be dropped.
    is_known = np.isfinite(y)
    y[~is_known] = y[is_known.argmax()] if is_known.any() else 0.0
    counts = counts_of(pairs_of(splitter, y), len(y))
    if (labels := as_partition(counts)) is not None:
        return design, _repeating(design, labels, len(counts))
    return design, Split(len(counts), Block.row_numbers, design.place.put(counts))


def check_folds(split: Split, n_with_rows: int) -> None:
    if split.is_partition and n_with_rows < 2:
        raise DataError("Cross-validation needs at least two folds that have rows.")
    if not n_with_rows:
        raise DataError("No split in cv has both training rows and test rows that can be used.")


def tested_weights(design: Design, split: Split) -> dict[int, float]:
    """Return the weight of the test rows of each fold that can be used, or raise if too few can."""
    weighing = Pass(lambda block: block.place.xp.sum(block.row_weights()), streaming=True)
    tested = design.reduce(split.each(weighing))
    trained = tested if split.is_partition else design.reduce(split.each(weighing, held_out=False))
    pairs = enumerate(zip(map(float, tested), map(float, trained), strict=True))
    weights = {fold: test for fold, (test, training) in pairs if test and training}
    check_folds(split, len(weights))
    return weights


def is_one_out(cv: Any) -> bool:
    return isinstance(cv, str) and cv == "loo"


def choose_folds(cv: Any, seed: int) -> FoldChoice:
    if isinstance(cv, Iterator):
        cv = list(cv)
    if is_splitter(cv) or is_pairs(cv):
        return FoldChoice(splitter=cv)
    if is_one_out(cv):
        raise DataError('cv="loo" is for ridge and cross_validate. Here, pass the number of rows.')
    if has_rows(cv) or isinstance(cv, str):
        return FoldChoice(groups=(("cv", cv),))
    return FoldChoice(
        check_count("cv, unless it has a label for each row,", cv, 2), check_count("seed", seed, 0)
    )
