"""Penalised likelihoods of wide or sparse designs, whose rows are gathered on the host.

Each training set follows its own path, in a thread.
"""

import threading
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import Array, to_host
from gpureg.backend.threads import in_order
from gpureg.data.design.design import Design
from gpureg.data.design.matrix import is_sparse_design, sparse_predictors
from gpureg.data.design.splits import Split, check_folds
from gpureg.data.encoding.encoding import check_width
from gpureg.search.crossvalidation import curve_over
from gpureg.search.penalised import compiled
from gpureg.search.penalised.column_path import ColumnPath, HostRows
from gpureg.search.penalised.columns import MOST_HESSIAN
from gpureg.search.penalised.newton import TOLERANCE
from gpureg.search.penalised.objective import Loss, Shrinkage
from gpureg.search.penalised.paths import Paths

# A fold's model is seen only through its error on other rows, which needs fewer digits.
_FOLD_TOLERANCE = 1e-10
_THREADED_CELLS = 20_000
_FEWEST_TO_SHARE = 30


def is_nearly_square(design: Design) -> bool:
    """With under two rows to a column, a path ends near a perfect fit, where the Hessian changes
    too fast for `tracking.py` to keep it. The rows then take no more memory than Hessians do.
    """
    width = design.columns.layout.n_columns
    return design.n_rows is not None and design.n_rows <= 2 * width and width <= MOST_HESSIAN


def gather(design: Design, loss: Loss, split: Split | None) -> tuple[HostRows, Array, int]:
    """Return the rows, the codes of their folds, and the number of observations."""
    layout, kernels, is_sparse = design.columns.layout, design.kernels, is_sparse_design(design)

    def work(block: Block) -> list[tuple[Any, ...]]:
        if is_sparse:
            predictors = sparse_predictors(block)
        else:
            whole = to_host(make_tile(block._replace(weights=None), None).expanded())
            predictors = whole[:, int(layout.intercept) : -1]
        zeros = block.place.zeros(block.n_rows)
        offset = zeros if block.offset is None else block.place.float64(block.offset)
        vectors = loss.responses(block), offset, block.row_weights()
        codes = split.codes(block) if split else zeros
        return [
            (predictors, *map(to_host, (*vectors, codes)), int(kernels.weight_totals(block)[0]))
        ]

    if not is_sparse and (design.n_rows or 0) > layout.n_columns:
        check_width(layout.n_columns)
    job = Pass(work, row_cells=0 if is_sparse else layout.n_columns, streaming=is_sparse)
    parts, *vectors, counts = zip(*design.reduce(job), strict=True)
    predictors = sparse.vstack(parts, format="csr").tocsc() if is_sparse else np.concatenate(parts)
    y, offset, weights, codes = map(np.concatenate, vectors)
    return HostRows(predictors, y, offset, weights), codes, sum(counts)


class WideSolver:
    def __init__(
        self, design: Design, split: Split | None, loss: Loss, shrinkage: Shrinkage,
        penalties: Array | None = None,
    ) -> None:  # fmt: skip
        self.progress, self.loss, self.shrinkage = design.progress, loss, shrinkage
        self.rows, codes, self.nobs = gather(design, loss, split)
        self.folds = list(split.weights_by_fold(codes, self.rows.weights)) if split else []
        if split:
            check_folds(split, len(self.folds))
        compiled.for_wide(self.rows.predictors, len(self.folds), penalties)
        self.whole = ColumnPath(self.rows.weighted(self.rows.weights), loss, shrinkage, TOLERANCE)
        self.spreads = self.whole.spreads

    @property
    def largest_pull(self) -> float:
        return self.whole.largest_pull

    def paths(self, penalties: Array) -> Paths:
        coef = np.empty((len(penalties), len(self.spreads) + self.shrinkage.intercept))

        def of_all_rows(part: slice, stop: threading.Event) -> tuple[Any, bool]:
            descent = self.whole.copy()
            for row, own in zip(coef[part], descent.path(penalties[part], stop), strict=False):
                row[:] = own
            return None, descent.is_unbounded

        def of_fold(training: Array, test: Array, stop: threading.Event) -> tuple[Any, bool]:
            descent = ColumnPath(
                self.rows.weighted(training), self.loss, self.shrinkage, _FOLD_TOLERANCE
            )
            rows = self.rows.weighted(test)
            errors = [self._deviance(rows, own) for own in descent.path(penalties, stop)]
            return errors, descent.is_unbounded

        is_large, parts = self.rows.predictors.size > _THREADED_CELLS, [slice(None)]
        if is_large and not self.folds and len(penalties) >= _FEWEST_TO_SHARE:
            # Two threads share a lone path by turns, since nothing tells where it will be slow.
            parts = [slice(0, None, 2), slice(1, None, 2)]
        tasks = [partial(of_all_rows, part) for part in parts]
        tasks += [partial(of_fold, training, test) for _, training, test in self.folds]
        found = []
        with (
            self.progress.stage(len(tasks), " fits") as stage,
            in_order(lambda task, stop: task(stop), tasks, 1, threaded=is_large) as results,
        ):
            for result in results:
                found.append(result)
                stage.advance(1)
        errors, flags = zip(*found, strict=True)
        weights, first = np.array([test.sum() for _, _, test in self.folds]), len(parts)
        curve = curve_over(np.array(errors[first:]), weights) if self.folds else None
        return Paths(coef, curve, any(flags[:first]), any(flags[first:]))

    def _deviance(self, rows: HostRows, coef: Array) -> float:
        first = int(self.shrinkage.intercept)
        linear = rows.predictors @ coef[first:] + (rows.offset + first * coef[0])
        deviance = float(self.loss.expand(rows.y, linear).deviance @ rows.weights)
        return np.inf if np.isnan(deviance) else deviance
