"""The fitted values, residuals and predictions of many fits at once."""

from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import UNIT_ROUNDOFF, Array, Place, namespace, place_of, row_dots, to_host
from gpureg.data.design.design import Design
from gpureg.data.tables.containers import is_lazy
from gpureg.data.tables.screening import rows_of
from gpureg.errors import warn
from gpureg.linalg.panels import plain_rows
from gpureg.linalg.solve import Solution
from gpureg.linalg.verdicts import centred_coef, picked


class Lines(NamedTuple):
    """Each fit's function: the response's `centre`, plus the design less its own times `coef`.

    For each column that is aliased in some fit, `dependence` has the combination of columns that
    was zero in each fit's rows, and `slack` how nearly. `exact` is 1 or 0.
    """

    centre: Array
    coef: Array
    exact: Array
    dependence: Array
    slack: Array

    @classmethod
    def of(cls, solution: Solution, nobs: Array, aliased: Array) -> "Lines":
        """`aliased` has the numbers of the columns that are so in some fit of the batch."""
        place, factor, (count, size) = place_of(solution.coef), solution.factor, solution.coef.shape
        xp, counts = place.xp, place.asarray(nobs)
        dependence = place.zeros((count, size, len(aliased)))
        if solution.dependence is not None:
            own = solution.dependence
            dependence = dependence + xp.take(own, place.put(aliased), axis=own.ndim - 1)
        # One row may be some way further from the dependency than the typical one.
        per_row = 10 / (factor.scale[:, 0] if factor.intercept else xp.sqrt(counts))
        slack = per_row[:, None] * (solution.noise[:, None, :-1] @ xp.abs(dependence))[:, 0, :]
        rank = xp.sum(place.float64(~solution.aliased), axis=-1)
        coef = xp.where((counts > rank)[:, None], centred_coef(solution), xp.nan)
        exact = place.float64(solution.exact)
        return cls(factor.centre, coef, exact, dependence / factor.scale[:, :-1, None], slack)

    @classmethod
    def merged(cls, sources: Array, parts: list["Lines"]) -> "Lines":
        return cls(*(picked(sources, *arrays) for arrays in zip(*parts, strict=True)))

    def moved(self, place: Place) -> "Lines":
        return Lines(*map(place.put, self))

    def allowance(self, roundoff: tuple[float, ...]) -> tuple[Array, Array]:
        """Return how far a new row may be from each dependency: for its centred values, and in all.

        New rows bring rounding of their own, in proportion to their size.
        """
        place = place_of(self.coef)
        xp, stored = place.xp, place.asarray(roundoff[:-1])
        sizes = xp.abs(self.dependence)
        fixed = (
            self.slack + 4 * ((stored * xp.abs(self.centre[:, :-1]))[:, None, :] @ sizes)[:, 0, :]
        )
        return 4 * (stored[:, None] + 1e6 * UNIT_ROUNDOFF) * sizes, fixed

    def at(self, rows: Array, roundoff: tuple[float, ...]) -> tuple[Array, Array]:
        """Return each fit's value at a row of its own, and whether that breaks a dependency."""
        xp, centred = place_of(rows).xp, rows - self.centre[:, :-1]
        noise, slack = self.allowance(roundoff)
        allowed = (xp.abs(centred)[:, None, :] @ noise)[:, 0, :] + slack
        broken = xp.abs((centred[:, None, :] @ self.dependence)[:, 0, :]) > allowed
        return row_dots(centred, self.coef) + self.centre[:, -1], xp.any(broken, axis=1)


def of_own_fits(design: Design, lines: Lines, what: str) -> Array:
    """Return "fitted", "residuals" or "predictions", each row under the fit that its code names."""
    place, lines = design.place, lines.moved(design.place)
    xp, (noise, slack) = place.xp, lines.allowance(design.columns.roundoff)

    def work(block: Block) -> tuple[tuple[Array], Any]:
        def own(values: Array) -> Array:
            return xp.take(values, block.groups[-1], axis=0)

        centre = own(lines.centre)
        rows = plain_rows(block) - centre
        product, n_broken = row_dots(rows[:, :-1], own(lines.coef)), place.zeros(())
        if what == "residuals":
            # In an exact fit, what remains is rounding noise.
            noiseless = own(lines.exact) * place.float64(block.row_weights() > 0)
            return ((rows[:, -1] - product) * (1 - noiseless),), n_broken
        for j in range(lines.slack.shape[1] if what == "predictions" else 0):
            allowed = row_dots(xp.abs(rows[:, :-1]), own(noise[..., j])) + own(slack[:, j])
            broken = xp.abs(row_dots(rows[:, :-1], own(lines.dependence[..., j]))) > allowed
            n_broken = n_broken + xp.sum(place.float64(broken & ~xp.isnan(product)))
            product = xp.where(broken, xp.nan, product)
        product = product + centre[:, -1]
        return (
            product if block.offset is None else product + place.float64(block.offset),
        ), n_broken

    job = Pass(work, row_cells=lines.centre.shape[1])
    (values,), n_broken = design.map_rows(job, 1, guarded=what != "predictions")
    warn_of_broken(0 if n_broken is None else int(float(n_broken)))
    return values


class InputRows(NamedTuple):
    """A row for each of the input's, with NaN for those left out. They are lazy for Dask."""

    design: Array
    target: Array
    offset: Array
    weights: Array

    @classmethod
    def of(cls, design: Design, *, guarded: bool) -> "InputRows":
        size = design.columns.layout.n_columns

        def work(block: Block) -> tuple[list[Array], int]:
            place, rows = block.place, plain_rows(block)
            offset = place.zeros(block.n_rows) if block.offset is None else block.offset
            columns = [rows[:, j] for j in range(size + 1)]
            return [*columns, place.float64(offset), block.row_weights()], 0

        vectors, _ = design.map_rows(Pass(work, row_cells=size + 1), size + 3, guarded=guarded)
        if is_lazy(vectors[0]) and np.isnan(vectors[0].shape[0]):
            lengths = vectors[0].copy().compute_chunk_sizes().chunks
            vectors = tuple(v.map_blocks(_same, chunks=lengths, meta=v._meta) for v in vectors)
        with design.home.active():
            matrix = namespace(vectors[0]).stack(vectors[:size], axis=1)
        return cls(matrix.rechunk({1: -1}) if is_lazy(matrix) else matrix, *vectors[size:])

    @property
    def place(self) -> Place:
        """Where an array must be to meet these."""
        return place_of(self.design._meta if is_lazy(self.design) else self.design)


def _same(values: Array) -> Array:
    return values


def of_all_fits(
    rows: InputRows, lines: Lines, roundoff: tuple[float, ...], what: str, responses: Array = None
) -> Array:
    """Return "fitted", "residuals" or "predictions", with a column for each fit."""
    with rows.place.active():
        xp, lines = namespace(rows.design), lines.moved(rows.place)
        if is_lazy(responses) and place_of(responses._meta) == rows.place:
            xp = namespace(responses)
        elif is_lazy(responses):
            responses = rows.place.put(responses.compute())
        elif responses is not None:
            responses = rows.place.put(rows_of(responses, slice(0, responses.shape[0])))
        # The fits' centres are close, so the first serves for all.
        centred, shifts = (
            rows.design - lines.centre[0, :-1],
            lines.centre[0, :-1] - lines.centre[:, :-1],
        )
        product = centred @ lines.coef.mT + row_dots(shifts, lines.coef)
        if what == "residuals":
            noiseless = xp.where(rows.weights[:, None] > 0, lines.exact, 0.0)
            targets = responses - rows.offset[:, None] - lines.centre[:, -1]
            return xp.subtract(targets, product) * (1 - noiseless)
        if what == "predictions" and lines.slack.shape[1]:
            (noise, slack), was_known = lines.allowance(roundoff), ~xp.isnan(product)
            for j in range(lines.slack.shape[1]):
                dependence = lines.dependence[..., j]
                gaps = centred @ dependence.mT + row_dots(shifts, dependence)
                allowed = xp.abs(centred) @ noise[..., j].mT + slack[:, j]
                allowed = allowed + row_dots(abs(shifts), noise[..., j])
                product = xp.where(xp.abs(gaps) > allowed, np.nan, product)
            if not is_lazy(product):
                broken = xp.any(was_known & xp.isnan(product), axis=1)
                warn_of_broken(int(to_host(broken).sum()))
        product = product + lines.centre[:, -1] + rows.offset[:, None]
        return product if responses is None else xp.where(xp.isnan(responses), np.nan, product)


def warn_of_broken(count: int) -> None:
    if count:
        warn(
            f"{count:,} new row(s) break a dependency among the predictors that held in the rows "
            "of a fit, which therefore cannot predict them. They are NaN."
        )
