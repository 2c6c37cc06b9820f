"""Follows the paths of all rows and of every fold together, in fewer passes than penalties.

A Hessian costs as much as p / 2 gradients. So each model keeps one over several penalties, and
corrects its steps with exact gradients. A penalty starts from an extrapolation of the last few,
before those have converged, and one pass advances them all. Whatever does not converge quickly in
this way is handed to Newton's method.
"""

from functools import cached_property

import numpy as np

from gpureg.backend.place import Array
from gpureg.data.tables.table import InMemory
from gpureg.search.penalised.active_set import newton_steps, secant_updates, violation
from gpureg.search.penalised.newton import TOLERANCE, Expansion, Minimum, minimise
from gpureg.search.penalised.objective import Penalty, Weights
from gpureg.search.penalised.paths import Paths, extrapolation
from gpureg.search.penalised.tall import TallRows

# How closely a step solves its quadratic model, as a share of the error that it corrects.
_ACCURACY = 1e-3
# A fold's model is seen only through its error on other rows, which needs fewer digits.
_FOLD_TOLERANCE = 1e-9
# A step is trusted to shrink the error no further than this without a look at the result.
_BEST_RATE = 0.02
# At these rates a model gets a Hessian of its own, and is handed over.
_SLOW, _STALLED = 0.3, 0.8
# A fold that has been slow so often under fresh shared Hessians no longer takes them.
_MOST_STRIKES = 3
_MOST_GRADIENTS = 14
_MOST_OPEN = 6
# Each pass starts up to so many penalties, and more where it has to read files or run a graph.
_STRIDE, _STREAMED_STRIDE = 3, 5
# The open penalties share their Hessians, so beyond a few they may span only this share of a
# typical working residual.
_FEW_OPEN, _REACH = 4, 0.1


class TallSolver:
    def __init__(self, rows: TallRows) -> None:
        self.rows, self.l1_ratio = rows, rows.l1_ratio
        self.nobs, self.spreads = rows.nobs, rows.spreads

    def minimum(
        self, model: int, penalty: Penalty, starts: list[Array], scale: float | None
    ) -> Minimum:
        def expand(point: Array) -> Expansion:
            return self.rows.expansions([model], point[None, :])[0]

        starts = [np.where(np.isinf(penalty.l1), 0.0, start) for start in starts]
        return minimise(expand, penalty, starts, TOLERANCE, scale)

    @cached_property
    def null(self) -> Minimum:
        """The fit of the unpenalised columns alone."""
        start = np.zeros(len(self.rows.units))
        start[0] = self.rows.loss.start if self.rows.intercept else 0.0
        return self.minimum(0, self.rows.weights[0].infinite(), [start], None)

    @property
    def largest_pull(self) -> float:
        return float(self.rows.weights[0].pulls(self.null.expansion.gradient).max(initial=0.0))

    def paths(self, penalties: Array) -> Paths:
        tracker, rows = _Tracker(self, penalties), self.rows
        with rows.design.progress.stage(len(penalties), " penalties") as stage:
            while (before := tracker.n_finished) < len(penalties):
                tracker.advance()
                stage.advance(tracker.n_finished - before)
        curve = rows.curve(tracker.targets[1:]) if rows.folds else None
        unbounded = tracker.is_unbounded
        is_unbounded = self.null.is_unbounded or bool(unbounded[0])
        return Paths(rows.coefficients(tracker.targets[0]), curve, is_unbounded, any(unbounded[1:]))


class _Tracker:
    """For each model and penalty, the last `points` whose `gradients` are known, and the `targets`
    of the steps from them. Those are evaluated next, or are the solutions once they are `done`.
    """

    def __init__(self, solver: TallSolver, penalties: Array) -> None:
        self.solver, self.rows, self.penalties = solver, solver.rows, penalties
        rows, null = solver.rows, solver.null
        n_models, size = len(rows.weights), len(rows.units)
        self.weights = Weights(*map(np.array, zip(*rows.weights, strict=True)))
        self.scale, shape = null.expansion.typical_score, (n_models, len(penalties))
        self.points, self.gradients, self.targets = np.zeros((3, *shape, size))
        self.done, self.counts = np.zeros(shape, bool), np.zeros(shape, int)
        self.errors, self.is_unbounded = np.zeros(shape), np.zeros(n_models, bool)
        self.tolerances = np.append(TOLERANCE, np.full(n_models - 1, _FOLD_TOLERANCE)) * self.scale
        self.stride = _STRIDE if isinstance(rows.design.chunks, InMemory) else _STREAMED_STRIDE
        # The gradients that fresh Hessians might have saved, and the passes since they were fresh.
        self.wasted, self.age, self.strikes = 0, 0, np.zeros(n_models, int)
        first, penalty = null, self._penalty(0, 0)
        if violation(null.expansion.gradient, *penalty, null.point) > self.tolerances[0]:
            first = solver.minimum(0, penalty, [null.point], self.scale)
        self.hessians = (
            rows.shared_hessians(first.point) if rows.folds else np.zeros((1, size, size))
        )
        self.targets[:, 0], self.n_open = np.where(self.weights.is_absent, 0.0, first.point), 1
        self._accept(0, 0, first)

    @property
    def n_finished(self) -> int:
        return int(np.append(self.done.all(axis=0), False).argmin())

    def _penalty(self, models: Array, places: Array) -> Penalty:
        l1, l2, is_absent, positive = self.weights
        own = Weights(l1[models], l2[models], is_absent[models], positive[0])
        return own.at(self.penalties[places, None], self.solver.l1_ratio)

    def advance(self) -> None:
        known = self.n_open if self.counts[:, self.n_open - 1].all() else 0
        limit = min(self.n_finished + _MOST_OPEN * self.stride, len(self.penalties))
        for _ in range(min(self.stride if known > 2 else 1, limit - known) if known else 0):
            if not self._has_room():
                break
            self._open(known)
        models, places = np.nonzero(~self.done[:, : self.n_open])
        at = models, places
        points, counts, earlier = self.targets[at], self.counts[at], self.errors[at]
        gradients = self.rows.gradients(models, points)
        self._learn(models, places, points, gradients)
        targets, errors = self._steps(models, places, points, gradients)
        self.points[at], self.gradients[at], self.targets[at] = points, gradients, targets
        self.errors[at], self.counts[at] = errors, counts + 1

        rates = np.where(counts > 0, errors / earlier, 0.0)
        # Where the loss is flat, a small error in the conditions can hide a long way to go.
        lengths = np.abs(targets - points).max(axis=1) * self.solver.null.expansion.curvature / 10
        shares = np.where(counts > 0, np.clip(2 * rates, _BEST_RATE, 1.0), 1.0)
        done = np.maximum(errors, lengths) * shares <= self.tolerances[models]
        self.done[at] = done
        is_lost = ~np.isfinite(errors + lengths) | (rates > _STALLED) | (counts >= _MOST_GRADIENTS)
        is_lost = (is_lost & ~done) | (self.penalties[places] == 0)
        for model, place in zip(models[is_lost], places[is_lost], strict=True):
            self._rescue(model, place)
        is_slow = ~done & ~is_lost & (rates > _SLOW)
        self.wasted += int(np.count_nonzero(~done & (counts >= 2 + (models == 0))))
        self._refresh(np.unique(models[is_slow]))

    def _has_room(self) -> bool:
        oldest, path = self.n_finished, self.targets[0]
        span = np.linalg.norm(path[self.n_open - 1] - path[oldest])
        is_near = span * self.solver.null.expansion.curvature < _REACH * self.scale
        return bool(is_near) or self.n_open - oldest < _FEW_OPEN

    def _open(self, known: int) -> None:
        """Start the next penalty from the last of the `known` ones, which all have gradients."""
        place, models = self.n_open, np.arange(len(self.points))
        factors = extrapolation(self.penalties[:known], self.penalties[place], self.solver.l1_ratio)
        recent = slice(known - len(factors), known)
        points, gradients = factors @ self.points[:, recent], factors @ self.gradients[:, recent]
        # A coefficient that must be positive goes back to 0, and takes the gradient with it.
        below = np.where(self.weights.positive, np.minimum(points, 0.0), 0.0)
        if below.any():
            points, gradients = (
                points - below,
                gradients + (self.hessians @ below[..., None])[..., 0],
            )
        places = np.full(len(models), place)
        self.targets[:, place] = self._steps(models, places, points, gradients)[0]
        self.n_open += 1

    def _steps(
        self, models: Array, places: Array, points: Array, gradients: Array
    ) -> tuple[Array, Array]:
        targets, penalty = points.copy(), self._penalty(models, places)
        models = np.ascontiguousarray(models)
        return targets, newton_steps(self.hessians, models, gradients, *penalty, targets, _ACCURACY)

    def _learn(self, models: Array, places: Array, points: Array, gradients: Array) -> None:
        """Correct the Hessians along each model's last step, or along its path."""
        before = models, np.where(self.counts[models, places] > 0, places, places - 1)
        steps, changes = points - self.points[before], self.gradients[before] - gradients
        sizes = np.abs(changes).max(axis=1)
        usable = (before[1] >= 0) & (self.counts[before] > 0) & (sizes > 1e-9 * self.scale)
        secant_updates(self.hessians, models[usable], steps[usable], changes[usable])

    def _refresh(self, slow: Array) -> None:
        """Form new Hessians once the old ones have cost as many gradients as new ones would."""
        latest = np.maximum((self.counts > 0).sum(axis=1) - 1, 0)
        self.age, is_apart = self.age + 1, self.strikes >= _MOST_STRIKES
        is_stale = self.age > 2 and not is_apart[slow].all()
        if (is_stale or self.wasted > len(self.rows.units) / 2) and not self.done.all():
            self.wasted = self.age = 0
            if not is_apart[1:].all():
                shared = self.rows.shared_hessians(self.targets[0, latest[0]])
                if np.isfinite(shared).all():
                    self.hessians[~is_apart] = shared[~is_apart]
                slow = np.flatnonzero(is_apart)
            else:
                slow = np.arange(len(latest))
        if len(slow):
            self.strikes[slow] += slow > 0
            each = self.rows.expansions(slow, self.points[slow, latest[slow]])
            for model, expansion in zip(slow, each, strict=True):
                if np.isfinite(expansion.value):
                    self.hessians[model] = expansion.hessian

    def _rescue(self, model: int, place: int) -> None:
        solved = np.flatnonzero(self.done[model, :place])[-1:]
        starts = [*self.targets[model, solved], self.targets[0, 0], self.solver.null.point]
        found = self.solver.minimum(model, self._penalty(model, place), starts, self.scale)
        self._accept(model, place, found)

    def _accept(self, model: int, place: int, found: Minimum) -> None:
        self.points[model, place] = self.targets[model, place] = found.point
        self.gradients[model, place] = found.expansion.gradient
        self.hessians[model] = found.expansion.hessian
        self.done[model, place], self.counts[model, place] = True, 1
        self.is_unbounded[model] |= found.is_unbounded
