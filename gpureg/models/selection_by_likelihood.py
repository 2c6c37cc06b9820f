"""The generalised models that a selection compares: their fits, and their cross-validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, to_host
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.progress import Progress
from gpureg.data.design.reshaping import with_terms
from gpureg.data.design.splits import FoldChoice, tested_weights
from gpureg.errors import DataError, listed
from gpureg.inference.prediction import for_rows, whitening
from gpureg.likelihood.families.base import Family, Response, Totals
from gpureg.likelihood.fitting import read_response, search_from
from gpureg.likelihood.steps import recentred
from gpureg.likelihood.working import Point, deviance_at
from gpureg.linalg.moments import check_size, rough_centre, working_place
from gpureg.models.selection_path import searched
from gpureg.search.condensed import SufficientStatistics, condense
from gpureg.search.crossvalidation import Curve, curve_over
from gpureg.search.subsets.candidates import Candidates, Constraints, Model
from gpureg.search.subsets.refitted import Maximum, Refitted
from gpureg.search.subsets.terms import Search, tiebreak_of


@dataclass(frozen=True)
class Likelihood:
    """The rows, with their response read and their columns condensed."""

    stats: SufficientStatistics
    response: Response
    totals: Totals
    event: Any

    @classmethod
    def of(cls, opened: Opened, family: Family, event: Any) -> Self:
        check_size(opened.provisional.columns.layout.n_columns, n_folds=1)
        design, response, totals, _ = read_response(opened, family, event)
        return cls(condense(design, None), response, totals, event)

    @property
    def _quiet(self) -> Design:
        """The design without a bar for each of the search's many passes."""
        return self.stats.design._replace(progress=Progress(False))

    def space(self, constraints: Constraints) -> Refitted:
        candidates = Candidates(self.stats.whole, constraints)
        return Refitted(candidates, self._maximum, self.response.family.n_nuisance)

    def _means(self, columns: Any) -> Array:
        """Return the centre that a `Maximum` of these columns has its constant at."""
        means = self.stats.whole.means[:-1][columns]
        has_ones = self.stats.design.columns.intercept
        return np.concatenate([[0.0], means, [0.0]]) if has_ones else np.zeros(len(means) + 1)

    def _maximum(self, terms: tuple[int, ...], start: tuple[float, Array] | None) -> Maximum:
        every, first = self.stats.design.columns.terms, int(self.stats.design.columns.intercept)
        if not terms and not first:
            return self._of_no_columns()
        design = with_terms(self._quiet, terms)._replace(fingerprint=None)
        means = self._means([j - first for term in terms for j in every[term].columns])
        point = None
        if start is not None:
            place, centre = working_place(design), to_host(rough_centre(design))
            coef = recentred(np.append(*start)[1 - first :], means, centre)
            point = Point(place.put(centre), place.put(coef))
        try:
            optimum, response, saturated = search_from(
                design, self.response, self.totals, point, goal="deviance"
            )
        except DataError as error:
            if start is not None:
                return self._maximum(terms, None)
            names = listed([every[term].name for term in terms]) or "no terms"
            raise DataError(f"For the model of {names}: {error}") from error
        coef = recentred(to_host(optimum.point.coef), to_host(optimum.point.centre), means)
        root = to_host(whitening(optimum.solution))
        strengths = np.nan_to_num(coef**2 / np.vecdot(root, root), posinf=0.0)
        loglik = response.family.loglik(saturated, optimum.deviance, response.size)
        constant = float(coef[0]) if first else 0.0
        return Maximum(optimum.deviance, loglik, constant, coef[first:], strengths[first:])

    def _of_no_columns(self) -> Maximum:
        """Where the offset alone gives no likelihood as it stands, it counts as the worst."""
        design, family = self._quiet, self.response.family
        place, size = working_place(design), design.columns.layout.n_columns
        point = Point(place.zeros(size + 1), place.zeros(size))
        deviance = deviance_at(design, self.response, point)
        if family.name == "negative_binomial" or not math.isfinite(deviance):
            return Maximum(math.inf, -math.inf, 0.0, np.zeros(0), np.zeros(0))
        loglik = family.loglik(self.totals.loglik, deviance, self.response.size)
        return Maximum(deviance, loglik, 0.0, np.zeros(0), np.zeros(0))

    def cross_validated(
        self, search: Search, space: Refitted, folds: FoldChoice, path: Sequence[Model]
    ) -> Curve:
        """Repeat the search in each fold, and return the held-out deviance for a unit of weight."""
        design, split = folds.apply(self._quiet)
        tested = tested_weights(design, split)
        tiebreak, sizes = tiebreak_of(self.stats), np.array([model.df for model in path])
        response, deviances = self._for_testing(space, path), []
        with self.stats.design.progress.stage(len(tested), " folds") as stage:
            for fold in tested:
                own = self.of(
                    Opened(split.training(design, fold)), self.response.family, self.event
                )
                own_space = own.space(space.constraints)
                models = searched(search, own_space, design.progress, every_size=True)
                coef = own_space.coefficients(models, tiebreak)[search.positions(models, sizes)]
                deviances.append(own._deviances(split.held_out(design, fold), response, coef))
                stage.advance(1)
        weights = np.array([*tested.values()])
        return curve_over(np.array(deviances) / weights[:, None], weights)

    def _for_testing(self, space: Refitted, path: Sequence[Model]) -> Response:
        """Deviances compare only under one theta, so all take that of the path's best by BIC."""
        if not getattr(self.response.family, "estimates_theta", False):
            return self.response
        best = min(path, key=lambda model: space.scores("bic", model.df, model.loss))
        design = with_terms(self._quiet, best.terms)
        return search_from(design, self.response, self.totals, goal="deviance")[1]

    def _deviances(self, design: Design, response: Response, models: Array) -> Array:
        """Return the deviance in `design` of each row of a constant and slopes."""
        place, kernels, xp = design.place, design.kernels, design.place.xp
        centre, coef = rough_centre(design), models[:, not design.columns.intercept :].T
        matrix = for_rows(recentred(coef, self._means(slice(None)), to_host(centre)), place)

        def work(block: Block) -> Array:
            weights, linear = block.row_weights(), kernels.times(block, centre, matrix)
            if block.offset is not None:
                linear = linear + place.float64(block.offset)[:, None]
            y = xp.broadcast_to(response.values(block)[:, None], linear.shape)
            found = response.family.evaluate(y, linear).deviance
            return weights @ xp.where(weights[:, None] > 0, found, 0.0)

        totals = to_host(design.reduce(Pass(work, row_cells=8 * len(models))))
        # A prediction outside the family's range is as bad as can be.
        return np.where(np.isnan(totals), np.inf, totals)
