"""Passes that read the fitted rows again, and notice if they are no longer the same."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass, add
from gpureg.backend.kernels.rowwise import Outputs, Reweighting, Row, Totals
from gpureg.backend.place import UNIT_ROUNDOFF, Array, dot, namespace, row_dots, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.fingerprint import Probe, changed
from gpureg.inference.prediction import Predictor, for_rows, whitening
from gpureg.linalg.cholesky import squared_condition
from gpureg.linalg.solve import Solution


class Rows(NamedTuple):
    """Rows under a fit. For a generalised model, residuals and weights are the working ones.

    `linear` is the linear predictor. `whitened` is the design in coordinates where X'WX is the
    identity, if that was asked for. `own_spread` is its rows' squared norms, if they were asked
    for instead. Within a row function there is no `block`.
    """

    linear: Array
    residuals: Array
    weights: Array | None
    deviance: Array = None
    block: Any = None
    whitened: Array = None
    other_spread: Callable[[Block], Array] | None = None
    own_spread: Array = None

    def weighted(self, values: Array) -> Array:
        return values if self.weights is None else values * self.weights

    def standardised(self, values: Array) -> Array:
        """Return `values`, a vector or a matrix, times the roots of the weights."""
        if self.weights is None:
            return values
        roots = namespace(self.weights).sqrt(self.weights)
        return values * (roots if values.ndim == 1 else roots[:, None])

    @property
    def frequencies(self) -> Array | None:
        """How often each row counts, which `weights` and `deviance` include."""
        counts = None if self.block is None else self.block.frequencies
        return None if counts is None else self.block.place.float64(counts)

    def per_copy(self, values: Array) -> Array:
        """Return `values`, which include the frequencies, without them."""
        if (counts := self.frequencies) is None or values is None:
            return values
        return values / namespace(counts).where(counts > 0, counts, 1.0)

    def single(self) -> "Rows":
        """Return one copy of each row. Its `frequencies` still say how many there are."""
        weights, deviance = map(self.per_copy, (self.weights, self.deviance))
        return self._replace(weights=weights, deviance=deviance)

    def repeated(self, matrix: Array, most: int) -> Array:
        """Return the `used` rows of `matrix`, each as often as it counts, up to `most` times."""
        if (counts := self.frequencies) is None:
            return self.used(matrix)
        place = self.block.place
        repeats = np.minimum(to_host(counts), most) * (to_host(self.block.weights) > 0)
        positions = np.repeat(np.arange(len(repeats)), repeats.astype(np.int64))
        return place.xp.take(matrix, place.put(positions), axis=0)

    @property
    def spread(self) -> Array:
        """Each row's leverage for a weight of 1."""
        own = row_dots(self.whitened, self.whitened) if self.own_spread is None else self.own_spread
        return own if self.other_spread is None else own + self.other_spread(self.block)

    def leverage(self) -> Array:
        return self.weighted(self.spread)

    def used(self, values: Array) -> Array:
        """Return `values` without the rows of weight 0."""
        if self.block.weights is None:
            return values
        return values[self.block.place.float64(self.block.weights) > 0]


@dataclass(frozen=True)
class FittedRows:
    """The rows of a least-squares fit, whose errors have the scale `sigma`."""

    design: Design
    solution: Solution
    predictor: Predictor
    sigma: float
    nobs: int
    df_resid: int
    n_kept: int
    # What absorbed effects add to the leverage of each row of a block, for a weight of 1.
    other_spread: Callable[[Block], Array] | None = field(default=None, kw_only=True)
    spread_only: bool = field(default=False, kw_only=True)

    def whitened(self) -> "FittedRows":
        """Return the rows with `whitened` blocks."""
        return replace(self, predictor=self.predictor.with_errors(whitening(self.solution)))

    def leveraged(self) -> "FittedRows":
        """Return the rows with blocks that have their `leverage`, but need not be `whitened`."""
        return replace(self.whitened(), spread_only=bool(self.solution.factor.n_columns))

    def observed(self) -> "FittedRows":
        """Return the rows whose weights are the observed information, as Newton's steps need."""
        return self

    @property
    def full_leverage(self) -> float:
        """The leverage from which a row counts as fitting itself exactly."""
        # A condition number under 1e4 adds too little to be worth finding exactly.
        squared = squared_condition(self.solution.factor.r, self.solution.inverse, 1e8)
        return 1 - min(1e-9 + 100 * UNIT_ROUNDOFF * squared**0.5, 1e-3)

    def deletion(self) -> Callable[..., tuple[Array, ...]] | None:
        """Return how a model other than least squares standardises its residuals."""
        return None

    @property
    def is_linear(self) -> bool:
        return self.deletion() is None

    def unit_variances(self, part: Rows) -> Array:
        """Return a generalised model's variance function at each row's mean."""
        raise NotImplementedError

    def map_rows(
        self, work: Callable[[Rows], tuple[Array, ...]], n_outputs: int
    ) -> tuple[Array, ...]:
        """Return the vectors that `work` makes from each block."""
        vectors, total = self.design.map_rows(self._job(work, add), n_outputs, guarded=True)
        self._check(*total)
        return vectors

    def reduce(
        self, work: Callable[[Rows], Any], combine: Callable[[Any, Any], Any] = add, **sizes: Any
    ) -> Any:
        """Combine the results of `work` on each block. `sizes` are those of a `Pass`."""
        job = self._job(work, lambda a, b: (combine(a[0], b[0]), add(a[1], b[1])))
        sizes["row_cells"] = max(job.row_cells, sizes.get("row_cells", 0))
        result, total = self.design.reduce(job._replace(**sizes))
        self._check(*total)
        return result

    def reduce_weighted(
        self,
        weigh: Callable[[Rows, Row], Outputs],
        product: Callable[[Block, Reweighting], tuple[Array, Totals]],
        result_cells: int,
    ) -> tuple[Array, list[float]]:
        """Sum a kernel's `product` under the weights of a row function, in one read of the rows.

        Also return the function's own sums.
        """
        under_fit, is_marked = self._under_fit(), self._probe is not None

        def function(row: Row) -> Outputs:
            rows = under_fit(row)
            weights, _, sums, _ = weigh(rows, row)
            marked = (row.marks * rows.standardised(rows.residuals),) if is_marked else ()
            return Outputs(weights, row.response, (*sums, *marked))

        reweighting = self._reweighting(function)
        job = Pass(
            lambda block: (*product(block, reweighting), block.n_rows),
            row_cells=0,
            result_cells=result_cells,
            streaming=True,
            reweighting=reweighting,
        )
        result, totals, n_rows = self.design.reduce(job)
        sums = totals.on_host()
        self._check(sums.pop() if self._probe else 0.0, n_rows)
        return result, sums

    def check(self) -> None:
        """Raise if the rows have changed since the fit."""
        self.design.check_unchanged()

    def _reweighting(self, function: Any) -> Reweighting:
        place, predictor = self.design.place, self.predictor
        matrix = for_rows(predictor.matrix(), place)
        return Reweighting(function, place.put(predictor.centre), matrix, matrix.shape[1] - 1)

    def _job(self, work: Callable[[Rows], Any], combine: Callable[[Any, Any], Any]) -> Pass:
        """Give `work` blocks under the fit, and pair its results with what `_check` needs."""
        kernels, under_fit = self.design.kernels, self._under_fit()
        is_marked, other = self._probe is not None, self.other_spread
        _, centre, matrix, n_whitened = products = self._reweighting(None)
        has_columns, spread_only = bool(self.solution.factor.n_columns), self.spread_only

        def checked(block: Block) -> tuple[Any, Any]:
            if spread_only:
                row = kernels.spread_row(block, products)
                known = {"own_spread": row.spread}
            else:
                row = Row(block, kernels.times(block, centre, matrix), n_whitened)
                known = {
                    "whitened": row.whitened
                    if has_columns
                    else block.place.zeros((block.n_rows, 0))
                }
            rows = under_fit(row)._replace(block=block, other_spread=other, **known)
            marked = dot(row.marks, rows.standardised(rows.residuals)) if is_marked else 0.0
            return work(rows), (marked, block.n_rows)

        return Pass(checked, combine, row_cells=n_whitened + 1, streaming=True)

    def _under_fit(self) -> Callable[[Row], Rows]:
        """Return the row function that finishes the fit from a row's product with `coef`."""
        exact, constant = bool(self.solution.exact), self.predictor.constant

        def under_fit(row: Row) -> Rows:
            # Both terms are centred, so that a large mean costs the residuals no digits.
            residuals = (row.target() - constant) - row.products[0]
            if exact:
                # What remains is rounding noise, except in rows that had no weight in the fit.
                residuals *= 0.0 if row.weights is None else row.place.float64(row.weights == 0)
            return Rows(row.plus_offset(row.products[0] + constant), residuals, row.weights)

        return under_fit

    @cached_property
    def _probe(self) -> Probe | None:
        """That of the residuals. The passes have those anyway, which spares one for the check."""
        known, predictor = self.design.fingerprint, self.predictor
        if known is None or bool(self.solution.exact):
            return None
        combination = np.concatenate([-to_host(predictor.coef), [1.0]])
        intercept = self.design.columns.intercept
        return known.probe(to_host(predictor.centre), combination, intercept=intercept)

    def _check(self, marked_sum: Array, n_rows: int) -> None:
        if n_rows != self.n_kept:
            raise changed()
        if self._probe is None:
            self.check()
        else:
            self._probe.check(float(marked_sum))
