"""The coefficients of all classes as one vector, for which `WaldFit` makes the inference."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np

from gpureg.backend.decompose import invert_upper
from gpureg.backend.kernels.block import Layout
from gpureg.backend.place import HOST, UNIT_ROUNDOFF, Array
from gpureg.data.design.design import Design
from gpureg.data.encoding.encoding import Columns, Term
from gpureg.errors import DataError, warn
from gpureg.inference import hypotheses
from gpureg.inference.coefficients import Covariance, CovarianceChoice
from gpureg.inference.prediction import Predictor, whitening
from gpureg.inference.residuals import FittedRows
from gpureg.inference.restrictions import restrictions
from gpureg.inference.sandwich import estimate_covariance
from gpureg.likelihood.multinomial import expanded
from gpureg.likelihood.multinomial.sums import Model
from gpureg.linalg.factor import Factor
from gpureg.linalg.solve import Solution
from gpureg.models.result import EstimationSample, on_device
from gpureg.models.wald import WaldFit

# A combination is determined if less than this share of it lies in unbounded directions.
_DETERMINED = 1e-7


class Estimates(NamedTuple):
    """A fit in the whitened columns of its `design`, by class, with zeros for aliased ones.

    `upper` is the Cholesky factor of the information, and `unbounded` is as in `Optimum`.
    """

    design: Solution
    codes: Array
    coef: Array
    upper: Array
    unbounded: Array

    @property
    def n_odds(self) -> int:
        """The number of classes that have coefficients."""
        return len(self.codes) - 1

    def model(self, design: Design, weight: float = 1.0) -> Model:
        return Model(design, self.codes, self.design.factor.centre, whitening(self.design), weight)

    def solution(self) -> Solution:
        """Return the solution of a design with all the columns for each class in turn."""
        own, unit, size = self.design, np.eye(self.n_odds), len(self.coef)
        factor, inverse = own.factor, invert_upper(self.upper)
        scale, roots = np.tile(factor.scale[:-1], self.n_odds), np.kron(unit, own.root)
        r = np.eye(size + 1)
        r[:-1, :-1] = self.upper @ np.kron(unit, factor.r[:-1, :-1])
        return Solution(
            Factor(r, np.append(scale, 1.0), np.zeros(size + 1), intercept=False),
            (UNIT_ROUNDOFF,) * (size + 1),
            np.kron(unit, own.inverse) @ inverse,
            roots @ inverse,
            np.zeros(size),
            np.ones(()),
            roots @ self.coef / scale,
            None if own.dependence is None else np.kron(unit, own.dependence),
        )

    def are_unbounded(self, matrix: Array) -> Array:
        """Say which rows' combinations of the coefficients have no finite estimate."""
        own = self.design
        rows = matrix.reshape(len(matrix), self.n_odds, -1) / own.factor.scale[:-1] @ own.root
        rows = rows.reshape(matrix.shape)
        along = np.linalg.norm(rows @ self.unbounded, axis=1)
        return along > _DETERMINED * np.linalg.norm(rows, axis=1)


def joint_columns(columns: Columns, classes: tuple[Any, ...]) -> Columns:
    """Name each coefficient "class:column". A term or a column alone stands for every class's."""
    width = len(columns.names)
    names = tuple(f"{label}:{name}" for label in classes[1:] for name in columns.names)
    groups = {name: range(j, j + 1) for j, name in enumerate(columns.names)}
    groups |= {term.name: term.columns for term in columns.terms}
    starts = range(0, len(names), width)
    terms = tuple(
        Term(name, cast(range, [start + j for start in starts for j in own]), frozenset())
        for name, own in groups.items()
    )
    roundoff = (UNIT_ROUNDOFF,) * (len(names) + 1)
    return Columns(names, Layout(len(names), intercept=False), roundoff, columns.response, terms)


@dataclass(frozen=True, eq=False, repr=False)
class JointFit(WaldFit):
    """Its sample has the joint columns and the fitted design, and its arrays are on the host."""

    _found: Estimates

    @classmethod
    def of(
        cls, sample: EstimationSample, classes: tuple[Any, ...], found: Estimates, nobs: int,
        covariance: Covariance,
    ) -> Self:  # fmt: skip
        columns = joint_columns(sample.columns, classes)
        sample = sample._replace(columns=columns, encoding=None, home=HOST)
        return cls(sample, found.solution(), nobs, covariance, found)

    @property
    def _sigma(self) -> Array:
        return np.ones(())

    @property
    def _df_tests(self) -> float:
        return self._covariance.least_df or math.inf

    @cached_property
    def is_separated(self) -> Array:
        if not self._found.unbounded.size:
            return np.zeros(len(self.names), dtype=bool)
        return self._found.are_unbounded(np.eye(len(self.names)))

    @cached_property
    def _estimates(self) -> Any:
        found = super()._estimates
        blank = np.where(self.is_separated, np.nan, 1.0)
        return found._replace(se=found.se * blank, t=found.t * blank)

    @cached_property
    def _vcov(self) -> Array:
        blank = np.where(self.is_separated, np.nan, 1.0)
        return super()._vcov * blank * blank[:, None]

    def _rows(self) -> FittedRows:
        """Return the rows before they are expanded, which serve only to be given labels."""
        sample, size = self._sample, len(self.names)
        nothing = Predictor(np.zeros(size + 1), np.zeros(size), 0.0)
        counts = self.nobs, self.df_resid, sample.n_kept
        return FittedRows(sample.rows(), self._solution, nothing, 1.0, *counts)

    def _labelled(self, groups: tuple[tuple[str, Any], ...]) -> tuple[FittedRows, Model]:
        rows = super()._rows_with(groups)
        rows.check()
        return rows, self._found.model(rows.design)

    def _rows_with(self, groups: tuple[tuple[str, Any], ...]) -> FittedRows:
        rows, model = self._labelled(groups)
        design = expanded.pearson_design(model, self._found.coef)
        return replace(rows, design=design, n_kept=rows.n_kept * len(model.codes))

    @on_device
    def _under(self, choice: CovarianceChoice, *, reopen: bool) -> Self:
        if choice.name in ("classical", "CR2", "CR3"):
            return super()._under(choice, reopen=reopen)
        rows, model = self._labelled(choice.groups if reopen else ())
        if choice.name in ("HC2", "HC3"):
            covariance = self._by_leverage(model, choice.name)
        else:
            scores = expanded.scores_design(model, self._found.coef)
            covariance = estimate_covariance(replace(rows, design=scores), choice)
        for note in covariance.notes:
            warn(note)
        return self._with(covariance)

    def _by_leverage(self, model: Model, name: str) -> Covariance:
        power, matrix = 0.5 if name == "HC2" else 1.0, whitening(self._solution)
        middle, unknown = expanded.leverage_middle(model, self._found.coef, matrix, power)
        note = (
            f"{name} is undefined for a row of leverage 1, which alone determines some "
            "coefficient. The errors that depend on it are NaN. HC1 has no such gap."
        )
        notes = () if unknown is None else (note,)
        return Covariance(name, f"{name} robust standard errors", middle, unknown, notes=notes)

    def test_of(self, hypothesis: Any, values: Any) -> hypotheses.Test:
        columns = self._sample.columns
        if isinstance(hypothesis, str | list | tuple):
            for name in {term.name for term in columns.terms}.intersection(columns.names):
                if name in str(hypothesis):
                    raise DataError(
                        f"{name} is both an interaction and a class's coefficient. Pass a matrix."
                    )
        matrix, values = restrictions(hypothesis, values, columns, self._solution.aliased)
        if self._found.are_unbounded(matrix).any():
            raise DataError(
                "The hypothesis is about coefficients with no finite estimate, so Wald's test is "
                "undefined. anova() tests terms by their likelihood."
            )
        return self._wald(*hypotheses.restricted(self._solution, matrix, values))

    def nested_test(self, larger: Array, smaller: Array) -> hypotheses.Test:
        """Make Wald's test of what whitened `larger` columns add to `smaller` ones among them."""
        found, unit = self._found, np.eye(self._found.n_odds)
        within = np.linalg.qr(found.upper @ np.kron(unit, larger))[0]
        others = within.T @ found.upper @ np.kron(unit, smaller)
        directions = within @ np.linalg.qr(others, mode="complete")[0][:, others.shape[1] :]
        if np.abs(directions.T @ found.upper @ found.unbounded).max(initial=0) > _DETERMINED:
            return hypotheses.Test.of(math.nan, directions.shape[1], self._df_tests)
        return self._wald(found.upper @ found.coef @ directions, directions)
