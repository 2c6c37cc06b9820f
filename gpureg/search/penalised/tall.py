"""The passes of a penalised likelihood over rows that outnumber the columns.

Each pass serves many models at once. Model 0 of a fold list is fitted to all rows, and the others
to the training rows of a fold. They all share the centre and the units of the whole design.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpureg.backend.kernels import jit
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass, downloaded
from gpureg.backend.kernels.portable import Gram, assemble
from gpureg.backend.place import HOST, Array, to_host
from gpureg.data.design.splits import Split
from gpureg.search.condensed import Condensed, SufficientStatistics, all_but_each
from gpureg.search.crossvalidation import Curve, curve_over
from gpureg.search.penalised import compiled
from gpureg.search.penalised.newton import Expansion
from gpureg.search.penalised.objective import Loss, Shrinkage, Weights

# A model's path takes about as long as so many plain fits.
_PASSES = 300


class TallRows:
    def __init__(
        self, stats: SufficientStatistics, split: Split | None, loss: Loss, shrinkage: Shrinkage
    ) -> None:
        design, whole, intercept = stats.design, stats.whole, shrinkage.intercept
        layout = design.columns.layout
        cells = whole.nobs * layout.n_dense
        is_large = design.place is HOST and cells >= jit.SMALLEST_JOB
        work = cells * _PASSES * (1 + len(stats.folds))
        self.is_compiled = is_large and bool(
            jit.for_cells(compiled.__name__, "passes", cells=work, by_dask=design.by_dask)
        )
        if self.is_compiled:
            from gpureg.backend.kernels.on_numba import NUMBA

            design = design._replace(kernels=NUMBA)
        self.design, self.loss, self.intercept = design, loss, intercept
        self.l1_ratio, self.nobs = shrinkage.l1_ratio, whole.nobs
        self.passes = _Work(design.kernels, loss, split)
        self.folds = stats.folds
        self.numbers = np.array([-1, *(fold.number for fold in stats.folds)], np.int32)
        self.spreads, means = whole.deviations, whole.means[:-1]
        units = self.spreads if intercept else np.hypot(self.spreads, means)
        units = np.where(whole.is_present(intercept), units, 1.0)
        self.units = np.append(1.0, units) if intercept else units
        self.centre = (
            np.concatenate([[0.0], means, [0.0]]) if intercept else np.zeros(len(units) + 1)
        )
        for part in layout.coded:
            self.centre[part] = 0.0
        self._centre = design.place.put(self.centre)

        def described(data: Condensed) -> tuple[float, Weights]:
            return data.weight, shrinkage.weights(
                data.deviations, data.is_present(intercept), units
            )

        each = [described(whole), *(described(fold.training()) for fold in stats.folds)]
        self.totals, self.weights = np.array([own[0] for own in each]), [own[1] for own in each]

    def coefficients(self, points: Array) -> Array:
        """Return the coefficients of some points in the data's units."""
        coef = points / self.units
        if self.intercept:
            coef[..., 0] -= coef @ self.centre[:-1]
        return coef

    def _matrix(self, points: Array) -> Array:
        matrix = np.zeros((len(self.units) + 1, len(points)))
        matrix[:-1] = (points / self.units).T
        return self.design.place.put(matrix)

    def gradients(self, models: Array, points: Array) -> Array:
        """Return the gradient at each row of `points`, for the model that `models` gives it."""
        passes, centre, matrix = self.passes, self._centre, self._matrix(points)
        distinct, which = np.unique(models, return_inverse=True)
        folds, layout = self.design.place.put(self.numbers[distinct]), self.design.columns.layout
        if self.is_compiled and self.loss.mean and not layout.coded:
            job = Pass(
                lambda block: passes.fused_scores(block, centre, matrix, folds, which),
                row_cells=1 if len(distinct) < 32 else len(distinct),
                streaming=True,
            )
        else:
            chosen = self.design.place.put(which)
            job = Pass(
                lambda block: passes.scores(block, centre, matrix, folds, chosen),
                row_cells=2 * len(points),
                streaming=True,
            )
        sums = to_host(self.design.reduce(job))
        return np.ascontiguousarray(sums[:, :-1] / self.units / self.totals[models, None])

    def expansions(self, models: Sequence[int], points: Array) -> list[Expansion]:
        passes, centre, matrix = self.passes, self._centre, self._matrix(points)
        folds = self.design.place.put(self.numbers[list(models)])
        layout = self.design.columns.layout
        job = Pass(
            lambda block: passes.expansions(block, centre, matrix, folds),
            row_cells=2 * len(points),
            result_cells=len(points) * layout.gram_cells,
            streaming=True,
        )
        found = []
        for model, (gram, sums) in zip(models, self._on_host(job), strict=True):
            whole, total = assemble(gram, layout), self.totals[model]
            gradient, hessian = whole[-1, :-1] / self.units / total, self._scaled(whole) / total
            value, curvature = sums / total
            found.append(Expansion.of_hessian(value / 2, gradient, curvature, hessian))
        return found

    def shared_hessians(self, point: Array) -> Array:
        """Return every model's Hessian at one point. For a partition, all cost as much as one."""
        passes, centre, matrix = self.passes, self._centre, self._matrix(point[None, :])
        layout, split = self.design.columns.layout, passes.split
        if split is None or not split.is_partition:
            models = range(len(self.numbers))
            each = self.expansions(models, np.tile(point, (len(models), 1)))
            return np.array([own.hessian for own in each])
        job = Pass(
            lambda block: passes.fold_grams(block, centre, matrix),
            result_cells=split.n_folds * layout.gram_cells,
            streaming=True,
        )
        grams = self._on_host(job)
        parts = [self._scaled(assemble(grams[fold.number], layout)) for fold in self.folds]
        return np.array([sum(parts), *all_but_each(parts, np.add)]) / self.totals[:, None, None]

    def _on_host(self, job: Pass) -> Any:
        found = self.design.reduce(job)
        return found if self.design.place is HOST else downloaded(found)

    def _scaled(self, gram: Array) -> Array:
        return gram[:-1, :-1] / self.units / self.units[:, None]

    def curve(self, paths: Array) -> Curve:
        """Return the held-out deviance of the folds' paths, which have shape (folds, k, p)."""
        passes, centre = self.passes, self._centre
        pairs = zip(self.folds, paths, strict=True)
        matrices = {fold.number: self._matrix(path) for fold, path in pairs}
        job = Pass(
            lambda block: passes.held_out(block, centre, matrices),
            row_cells=paths.shape[1],
            streaming=True,
        )
        weights = np.array([fold.weight for fold in self.folds])
        errors = to_host(self.design.reduce(job)) / weights[:, None]
        return curve_over(np.where(np.isnan(errors), np.inf, errors), weights)


class _Work:
    """What the passes do to a block. It holds no design, so it can be sent to Dask's workers."""

    def __init__(self, kernels: Any, loss: Loss, split: Split | None) -> None:
        self.kernels, self.loss, self.split = kernels, loss, split

    def _linear(self, block: Block, centre: Array, matrix: Array) -> Array:
        product = self.kernels.times(block, centre, matrix)
        if block.offset is None:
            return product
        return product + block.place.float64(block.offset)[:, None]

    def _uses(self, block: Block, folds: Array) -> Array:
        if self.split is None:
            return block.place.full((folds.shape[0], block.n_rows), 1.0)
        return self.split.training_uses(block, folds)

    def scores(
        self, block: Block, centre: Array, matrix: Array, folds: Array, which: Array
    ) -> Array:
        xp = block.place.xp
        weights = self._uses(block, folds) * block.row_weights()
        weights = xp.take(weights, which, axis=0)
        scores = self.loss.score(self.loss.responses(block), self._linear(block, centre, matrix).mT)
        scores = xp.where(weights > 0, scores * weights, 0.0)
        return self.kernels.transposed_times(block, centre, scores.mT).mT

    def fused_scores(
        self, block: Block, centre: Array, matrix: Array, folds: Array, which: Array
    ) -> Array:
        from gpureg.search.penalised.scores import score_sums

        block = block._replace(response=self.loss.responses(block))
        uses = self._uses(block, folds)
        return score_sums(block, centre, matrix, uses, which, self.loss.mean)

    def _working(self, block: Block, linear: Array, weights: Array) -> tuple[Block, Array]:
        """Return the block of a Newton step, and its sums of the deviance and the curvature."""
        xp, is_used = block.place.xp, weights > 0
        deviance, score, curvature = self.loss.expand(self.loss.responses(block), linear)
        own = xp.where(is_used, weights * curvature, 0.0)
        response = xp.where(own > 0, score / curvature, 0.0)
        sums = xp.stack([xp.sum(xp.where(is_used, weights * deviance, 0.0)), xp.sum(own)])
        return block._replace(weights=own, response=response, offset=None), sums

    def expansions(
        self, block: Block, centre: Array, matrix: Array, folds: Array
    ) -> tuple[tuple[Gram, Array], ...]:
        linear, found = self._linear(block, centre, matrix), []
        weights = self._uses(block, folds) * block.row_weights()
        for number in range(folds.shape[0]):
            working, sums = self._working(block, linear[:, number], weights[number, :])
            found.append((self.kernels.gram(working, centre), sums))
        return tuple(found)

    def fold_grams(self, block: Block, centre: Array, matrix: Array) -> tuple[Gram, ...]:
        assert self.split is not None
        linear = self._linear(block, centre, matrix)[:, 0]
        working = self._working(block, linear, block.row_weights())[0]
        return tuple(self.kernels.gram(part, centre) for part in self.split.parts(working))

    def held_out(self, block: Block, centre: Array, matrices: dict[int, Array]) -> Array:
        assert self.split is not None
        xp, sums = block.place.xp, []
        for number, part in enumerate(self.split.parts(block)):
            if number in matrices:
                linear, weights = self._linear(part, centre, matrices[number]), part.row_weights()
                deviance = self.loss.expand(self.loss.responses(part), linear.mT).deviance
                if part.weights is not None:
                    deviance = xp.where(weights > 0, deviance, 0.0)
                sums.append(deviance @ weights)
        return xp.stack(sums)
