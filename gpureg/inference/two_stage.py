"""Two-stage least squares, as the plain fit of a design that is made from the first stages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpureg.backend.decompose import cholesky, invert_upper
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import UNIT_ROUNDOFF, Array, row_dots, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.reshaping import column_numbers
from gpureg.data.design.selecting import of_terms, rewritten, selection
from gpureg.data.encoding.encoding import Columns
from gpureg.inference.prediction import Predictor, whitening
from gpureg.linalg.climb import SMALL_TOLERANCE, TOLERANCE, Estimate, is_small, least_squares
from gpureg.linalg.moments import Moments, first_pass
from gpureg.linalg.solve import Solution


class Stages(NamedTuple):
    """`whole` has the exogenous columns, then the endogenous ones and then the instruments.

    The first stages' fitted values are `constants` + (Z - `centre`) `fitted`, and their residuals
    (Z - `centre`) `residuals` + `shifts`. `regressors` describes the first two kinds of column.
    """

    whole: Design
    regressors: Design
    n_exogenous: int
    centre: Array
    fitted: Array
    constants: Array
    residuals: Array
    shifts: Array

    @classmethod
    def of(
        cls, whole: Design, regressors: Sequence[int], outside: Sequence[int], n_exogenous: int,
        first: Sequence[Predictor], exact: list[bool],
    ) -> "Stages":  # fmt: skip
        size, given = len(whole.columns.names) + 1, column_numbers(whole.columns, outside)
        centre, fitted = np.zeros(size), np.zeros((size, len(first)))
        centre[given], constants = to_host(first[0].centre)[:-1], np.zeros(len(first))
        for at, stage in enumerate(first):
            fitted[given, at] = coef = to_host(stage.coef)
            constants[at] = stage.constant + (centre[given] - to_host(stage.centre)[:-1]) @ coef
        own = slice(n_exogenous, n_exogenous + len(first))
        residuals = -fitted
        residuals[own] = np.eye(len(first))
        # A column that is held as codes is never centred.
        is_dense = np.ones(size)
        for part in whole.columns.layout.coded:
            is_dense[part] = 0.0
        centre[own] = constants * is_dense[own]
        shifts = centre[own] - constants
        # What an exact first stage leaves is only rounding.
        residuals[:, exact], shifts[exact] = 0.0, 0.0
        described = of_terms(whole, regressors)
        return cls(whole, described, n_exogenous, centre, fitted, constants, residuals, shifts)

    def design(
        self, coef: Array | None = None, *, with_residuals: bool = False, own: bool = False
    ) -> Design:
        """Return the design with the first stages' fitted values for the endogenous columns.

        Their residuals times `coef` join its offset, so that its own residuals are the model's. Or
        else they follow `with_residuals`, as further columns. It may keep its `own` columns then.
        """
        whole, count = self.whole, len(self.constants)
        place, kernels, old = whole.place, whole.kernels, self.regressors.columns
        layout, cut = selection(whole.columns.layout, list(range(self.n_exogenous)))
        matrix, added = self.fitted, self.constants
        if own:
            matrix, added = matrix + self.residuals, added + self.shifts
        if with_residuals or coef is not None:
            mixture = np.eye(count) if coef is None else coef[:, None]
            matrix = np.hstack([matrix, self.residuals @ mixture])
            added = np.append(added, self.shifts @ mixture)
        width = count * (1 + with_residuals)
        centre, matrix, added = map(place.put, (self.centre, matrix, added))

        def rewrite(block: Block, _: slice) -> Block:
            made = kernels.times(block._replace(response=None), centre, matrix)
            made += added
            offset = block.offset
            if coef is not None:
                offset = (
                    made[:, count] if offset is None else made[:, count] + place.float64(offset)
                )
            block = cut(block)
            return block._replace(dense=(*block.dense, made[:, :width]), offset=offset)

        layout = replace(layout, n_columns=self.n_exogenous + width)
        # A fitted value carries the rounding of the column that it stands for.
        roundoff = (*old.roundoff[:-1], *(UNIT_ROUNDOFF,) * (width - count), old.roundoff[-1])
        columns = replace(old, layout=layout)
        if with_residuals:
            columns = Columns((*old.names, *("",) * count), layout, roundoff, old.response)
        return rewritten(whole, columns, rewrite, matrix.shape[1])._replace(
            encoding=self.regressors.encoding
        )

    def of_residuals(self, coef: Array) -> Design:
        """Return the design of all instruments, whose response is the residual under `coef`."""
        whole, size = self.whole, len(coef)
        place, kernels, total = whole.place, whole.kernels, len(whole.columns.names)
        kept = [*range(self.n_exogenous), *range(size, total)]
        layout, cut = selection(whole.columns.layout, kept)
        vector, centre = np.zeros((total + 1, 1)), self.centre.copy()
        vector[:size, 0], vector[-1] = -coef, 1.0
        centre[-1] = centre[:size] @ coef
        vector, centre = place.put(vector), place.put(centre)

        def rewrite(block: Block, _: slice) -> Block:
            return cut(block)._replace(
                response=kernels.times(block, centre, vector)[:, 0], offset=None
            )

        roundoff = (*(whole.columns.roundoff[j] for j in kept), UNIT_ROUNDOFF)
        return rewritten(whole, Columns(("",) * len(kept), layout, roundoff), rewrite, 1)

    def extra_spreads(self, solution: Solution) -> Array:
        """Return v' (F' W F)^-1 f for every row, with f its fitted regressors and v the rest."""
        design, count = self.design(with_residuals=True), len(self.constants)
        place, kernels, own = design.place, design.kernels, to_host(whitening(solution))
        centre = place.put(np.pad(to_host(solution.factor.centre)[:-1], (0, count + 1)))
        fitted = place.put(np.pad(own, ((0, count + 1), (0, 0))))
        rest = place.put(np.pad(own[self.n_exogenous :], ((len(own), 1), (0, 0))))

        def work(block: Block) -> tuple[tuple[Array], None]:
            return (
                row_dots(*(kernels.times(block, centre, each) for each in (fitted, rest))),
            ), None

        return place.put(to_host(design.map_rows(Pass(work, row_cells=2 * len(own)), 1)[0][0]))

    def resampled(self, grams: Array, whole: Solution) -> Array:
        """Return the coefficients from cross-products of a fit's whitened columns and residuals.

        That fit is of the whole design, after any dummies. A draw that is not identified is NaN.
        """
        factor, size = whole.factor.on_host(), len(self.regressors.columns.names)
        columns = np.pad(to_host(whole.coordinates(whole.factor.r)), ((0, 1), (0, 0)))
        columns[-1, -1] = 1 / factor.scale[-1]
        grams, start = columns.T @ grams @ columns, factor.n_columns - len(self.whole.columns.names)
        regressors = slice(start + size)
        outside = np.r_[: start + self.n_exogenous, start + size : factor.n_columns]
        crossed = grams[:, outside]
        projected = (
            crossed.mT @ np.linalg.pinv(crossed[:, :, outside], 1e-12, hermitian=True) @ crossed
        )
        inverse = np.linalg.pinv(own := projected[:, regressors, regressors], 1e-12, hermitian=True)
        coef = (inverse @ projected[:, regressors, -1:])[:, start:, 0]
        coef *= factor.scale[-1] / factor.scale[start : start + size]
        if factor.intercept:
            coef[:, 0] += factor.centre[-1] - coef @ factor.centre[:size]
        return np.where(
            np.diagonal(inverse @ own, axis1=1, axis2=2)[:, start:] > 1 - 1e-6, coef, np.nan
        )


def second_stage(stages: Stages, moments: Moments) -> tuple[Design, Moments, Estimate]:
    """Fit with the residuals that the coefficients leave. `moments` are the whole design's.

    Those give the coefficients without a pass. If the fit shows them to lack digits, it is redone.
    """
    gram, own = to_host(moments.gram), slice(stages.n_exogenous, None)
    coef, centre = _from_products(stages, gram), _centre(stages, gram, to_host(moments.centre))
    norms = np.sqrt(np.abs(np.diagonal(stages.residuals.T @ gram @ stages.residuals)))
    for _ in range(2):
        design, found = first_pass(stages.design(coef), centre=centre)
        estimate = least_squares(design, found)
        solution, before = estimate.solution, coef
        coef, left = to_host(solution.coef)[own], solution.residual * solution.factor.scale[-1]
        tolerance = SMALL_TOLERANCE if is_small(design, found) else TOLERANCE
        if np.abs(coef - before) @ norms <= tolerance / 10 * float(left):
            break
    return design, found, estimate


def _from_products(stages: Stages, gram: Array) -> Array:
    """Return the endogenous columns' coefficients, or zeros if the cross-products are singular."""
    size = stages.n_exogenous
    columns = np.hstack([np.eye(len(gram), size), stages.fitted])
    crossed = columns.T @ gram
    if (r := cholesky(crossed @ columns)) is None:
        return np.zeros(len(stages.constants))
    inverse = invert_upper(r)
    coef = inverse[size:] @ (crossed[:, -1] @ inverse)
    return np.where(np.isfinite(coef), coef, 0.0)


def _centre(stages: Stages, gram: Array, centre: Array) -> Array:
    """Return a centre for the second stage's design, given the whole design's."""
    fitted = 0 * stages.constants
    if stages.whole.columns.intercept:
        fitted = stages.constants + (centre - stages.centre + gram[0] / gram[0, 0]) @ stages.fitted
    return np.concatenate([centre[: stages.n_exogenous], fitted, centre[-1:]])
