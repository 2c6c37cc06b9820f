"""The cross-validated error of one least-squares or generalised model."""

from functools import cache
from typing import Any

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.reshaping import with_blocks
from gpureg.data.design.splits import FoldChoice, Split, tested_weights
from gpureg.inference.prediction import for_rows, linear_predictor
from gpureg.inference.residuals import FittedRows, Rows
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.newton import maximise
from gpureg.likelihood.stages import Optimum
from gpureg.likelihood.working import Point
from gpureg.search.condensed import condense
from gpureg.search.crossvalidation import Curve, cross_validate, curve_of, curve_over
from gpureg.search.subsets.terms import tiebreak_of
from gpureg.search.undetermined import Tiebreak


def least_squares_errors(design: Design, folds: FoldChoice) -> Curve:
    stats = condense(design, folds)
    tiebreak, intercept = tiebreak_of(stats), design.columns.intercept
    return cross_validate(
        stats, lambda training, _: tiebreak.least_squares(training, intercept)[None, :]
    )


def one_out_errors(rows: FittedRows) -> Curve:
    """Without row i, its residual is e / (1 - h). That is undefined where h is 1."""
    full = rows.full_leverage

    def work(part: Rows) -> Array:
        xp, hat, weights = part.block.place.xp, part.leverage(), part.block.row_weights()
        if part.block.frequencies is not None:
            # One copy of the row is left out, and the others stay.
            hat = hat / xp.maximum(part.block.place.float64(part.block.frequencies), 1.0)
        squares = (part.residuals / xp.where(hat < full, 1 - hat, xp.nan)) ** 2
        return xp.stack([weights @ squares, weights @ (squares * squares), xp.sum(weights)])

    total, squares, weight = to_host(rows.whitened().reduce(work))[:, None]
    return curve_of(total, squares, weight, rows.nobs)


def likelihood_errors(
    design: Design, folds: FoldChoice, response: Response, start: Point, *, firth: bool,
    n_copies: int = 0,
) -> Curve:  # fmt: skip
    """Refit without each fold. Return the squared error, the deviance and the share
    misclassified. With `n_copies`, the sum of the frequencies, each fold is one copy of its row.
    """
    design, split = folds.apply(design)
    present = tested_weights(design, split)
    place, kernels, family = design.place, design.kernels, response.family
    xp = place.xp

    @cache
    def tiebreak() -> Tiebreak:
        return tiebreak_of(condense(design, None))

    def losses(fold: int) -> Any:
        training = (_without_a_copy if n_copies else Split.training)(split, design, fold)
        optimum = maximise(training, response, start, firth=firth)
        coef = optimum.point.coef
        if optimum.solution.dependence is not None:
            coef = _determined(optimum, tiebreak())
        centre, matrix = place.put(optimum.point.centre), for_rows(coef[:, None], place)

        def work(block: Block) -> Array:
            weights = block.row_weights()
            linear = linear_predictor(block, kernels.times(block, centre, matrix), 0.0)
            y = xp.where(weights > 0, response.values(block), 1.0)
            found = family.evaluate(y, xp.where(weights > 0, linear, family.link.linear(0.5)))
            each = (found.residual**2, found.deviance, place.float64(xp.abs(found.residual) > 0.5))
            return xp.stack([*(weights @ loss for loss in each), xp.sum(weights)])

        return to_host(split.held_out(design, fold).reduce(Pass(work, streaming=True)))

    with design.progress.stage(len(present), " folds") as stage:
        sums = []
        for fold in present:
            sums.append(losses(fold))
            stage.advance(1)
    found = np.array(sums)
    errors, weights = found[:, :-1] / found[:, -1:], found[:, -1]
    if n_copies:
        return curve_of(weights @ errors, weights @ errors**2, weights.sum(), n_copies)
    return curve_over(errors, weights)


def _without_a_copy(split: Split, design: Design, fold: int) -> Design:
    def change(block: Block) -> Block:
        counts = block.place.float64(block.frequencies)
        left = block.place.xp.maximum(
            counts - split.uses(block, split.codes(block), fold, held_out=True), 0.0
        )
        weights = block.row_weights() * left / block.place.xp.maximum(counts, 1.0)
        return block._replace(weights=weights, frequencies=left)

    return with_blocks(design, change)


def _determined(optimum: Optimum, tiebreak: Tiebreak) -> Array:
    """Return the coefficients about the point's centre that `tiebreak` takes among the optima."""
    solution, factor = optimum.solution, optimum.solution.factor.on_host()
    coef, first = to_host(optimum.point.coef), int(factor.intercept)
    free = to_host(solution.dependence)[:, to_host(solution.aliased)] / factor.scale[:-1, None]
    free[0] += (to_host(optimum.point.centre) - factor.centre)[:-1] @ free
    return coef + free @ tiebreak.change(coef[first:], free[first:])
