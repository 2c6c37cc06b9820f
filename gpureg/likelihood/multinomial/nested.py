"""Multinomial models on some directions of one whitened design."""

import math
from typing import NamedTuple

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.design.design import Design
from gpureg.inference.prediction import whitening
from gpureg.likelihood.multinomial.optimum import Optimum, conditioned, maximise
from gpureg.likelihood.multinomial.sums import Model
from gpureg.linalg.condition import kept_conditions
from gpureg.linalg.solve import Solution


class Nested(NamedTuple):
    """`solution` whitens the design, on the host. `totals` are the weights of the classes."""

    design: Design
    solution: Solution
    codes: Array
    totals: Array

    @property
    def kept(self) -> Array:
        return ~self.solution.aliased

    def maximise(self, directions: Array) -> Optimum:
        """Fit the model that orthonormal `directions` span, starting from the classes' shares."""
        basis = whitening(self.solution)
        centre = np.append(self.solution.factor.centre[:-1], 0.0)
        model = Model(self.design, self.codes, centre, basis @ directions, self.totals.sum())
        start = np.zeros(model.size)
        if self.design.columns.intercept:
            log_odds = np.log(self.totals[1:] / self.totals[0])
            start = np.outer(log_odds, directions[0] / basis[0, 0]).ravel()
        if model.size:
            model = conditioned(model, kept_conditions(self.solution)[0])
        return maximise(model, start)

    def null_deviance(self) -> float:
        intercept, weight = self.design.columns.intercept, float(self.totals.sum())
        if self.design.stated.has_offset:
            return self.maximise(np.eye(len(self.kept), int(intercept))).deviance
        if not intercept:
            return 2 * weight * math.log(len(self.codes))
        return -2 * float(self.totals @ np.log(self.totals / weight))
