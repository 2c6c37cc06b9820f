"""Maximum likelihood with absorbed effects.

Each step reads the rows once. The columns less the effects are carried over from the last step, so
only a small change is solved for, and roughly: the errors of one step are removed by the next.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpureg.absorb.solver import TOLERANCE, Solver
from gpureg.absorb.within import (
    Demeaned,
    Spread,
    Within,
    demeaned,
    dense_design,
    is_plain,
    level_sums,
    padded,
    spread_pass,
)
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.levels import by_level, of_rows
from gpureg.backend.kernels.passes import downloaded
from gpureg.backend.place import Array, namespace, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.selecting import rewritten
from gpureg.errors import DataError
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.separation import of_margins
from gpureg.linalg.climb import factorise

_MOST_STEPS = 200
_MOST_HALVINGS = 40
# A search that takes more steps than this is tested for separation, as is one that stalls.
_USUAL_STEPS, _MOST_STALLS = 30, 12
# No step takes a linear predictor the wrong way by more than this plus its own size.
_REACH = 10.0
# After a step that moves no linear predictor by more than this, the next would be its square.
_CONVERGED = 2e-5
# But a floor under the rows' weights makes the moves shrink only by a factor, down to this.
_CRAWLED = 1e-10
# The shares of its residual that the solver may leave: at most, at least, and in the first step.
_ROUGH, _FINE, _FIRST = 1e-2, 1e-3, 1e-5
# A step shows separation if it moves rows towards their responses, and others by only this share.
# If the regressors make the step, the share is smaller, or one far value would pass for separation.
_UNMOVED, _UNMOVED_BY_COLUMNS = 1e-6, 1e-9


class Point(NamedTuple):
    """The linear predictor is offset + X~ `coef` + the effects of `within`'s last column."""

    within: Within
    coef: Array

    def parts(self, block: Block, rows: slice) -> tuple[Array, Array]:
        """Return the tile, and the offset with the effects."""
        tile = self.within.tile(block._replace(response=None), rows)
        offset = 0.0 if block.offset is None else block.place.float64(block.offset)
        return tile, offset - tile[:, len(self.coef)]

    def design(self, raw: Design, roundoff: tuple[float, ...] | None) -> Design:
        """Return the design of X~, whose offset has the effects."""
        size = len(self.coef)

        def rewrite(block: Block, rows: slice) -> Block:
            tile, offset = self.parts(block, rows)
            return block._replace(dense=(tile[:, :size],) * bool(size), coded=(), offset=offset)

        return dense_design(raw, rewrite, roundoff)


class Reading(NamedTuple):
    """The working problem at a point. The vectors have every row, and `gram` is on the host."""

    sums: Array
    gram: Array
    # Perhaps less a constant, and how far rounding may move it.
    deviance: float
    rounding: float
    weights: Array
    linear: Array
    residuals: list[Array]


class Maximum(NamedTuple):
    """`separated` flags, on the host, rows whose fit improves for ever. Then the rest is void."""

    point: Point
    solver: Solver
    roundoff: tuple[float, ...] | None
    steps: int
    separated: Array | None = None


@dataclass
class Search:
    """`kept` are the columns that are not aliased, and `solver` is that of the last step."""

    raw: Design
    response: Response
    spread: Spread
    solver: Solver
    signs: Array
    has_all_rows: bool
    kept: Array
    roundoff: tuple[float, ...] | None = None
    steps: int = 0
    is_tested: bool = False

    def read(self, point: Point, *, starts: Array = None, expected: bool = False) -> Reading:
        """`starts` has a typical response for each level of the largest effect."""
        response, dummies, kernels = self.response, point.within.dummies, self.raw.kernels
        family, place, size = response.family, dummies.place, len(point.coef)
        xp, coef, first = place.xp, place.put(point.coef), dummies.terms[0]
        evaluate, has_all_rows = family.evaluate if expected else family.for_step, self.has_all_rows
        mean = 0.0 if starts is None else family.link.mean(np.float64(response.typical_linear))

        def work(block: Block, rows: slice) -> tuple[Array, Array, tuple[Array, ...]]:
            (tile, linear), y = point.parts(block, rows), response.values(block)
            linear = own = linear + tile[:, :size] @ coef
            if starts is not None and starts.shape[0]:
                linear = xp.log((xp.maximum(y, 0.0) + of_rows(starts, first.codes[rows])) / 2)
            elif starts is not None:
                linear = family.start(y, float(mean))
            _, residuals, weights, deviance = evaluate(y, linear)
            if starts is not None:
                residuals = residuals + (linear - own)
            if block.weights is not None:
                weights, deviance = (place.float64(block.weights) * v for v in (weights, deviance))
            tile[:, size] = residuals
            if not has_all_rows:
                unused = first.codes[rows] == first.size - 1
                for vector in (weights, deviance, linear, tile):
                    _clear(vector, unused)
            gram = kernels.matrix_gram(tile[:, : size + 1], weights)
            totals = gram, xp.sum(deviance), xp.sum(xp.abs(deviance))
            return tile, weights, (totals, [weights], [linear], [residuals])

        sums, (totals, weights, linear, residuals) = level_sums(self.raw, dummies, work)
        gram, deviance, terms = downloaded(totals)
        rounding = 1e-10 * float(terms) + 1e-13 * self.spread.weight
        vectors = xp.concat(weights), xp.concat(linear), residuals
        return Reading(sums, gram, float(deviance), rounding, *vectors)

    def step(self, point: Point, at: Reading, tolerance: float) -> tuple[Point, Array, Array]:
        """Return the same point with new columns X~, and the steps of `coef` and the effects."""
        within, size = point.within, len(point.coef)
        dummies, place = within.dummies, within.dummies.place
        self.solver, self.steps = Solver.of(dummies, at.weights, self.solver), self.steps + 1
        norms = np.sqrt(np.diagonal(at.gram))
        change = self.solver.solve(at.sums, padded(norms, dummies), tolerance)
        explained = to_host(at.sums.mT @ change)[: size + 1, : size + 1]
        gram, kept, coef = at.gram - (explained + explained.T) / 2, self.kept, point.coef
        own, step = gram[np.ix_(kept, kept)], np.zeros(size)
        if is_plain(own, norms[kept]) and (self.steps > 1 or self._is_above_noise()):
            scaled = own / norms[kept] / norms[kept, None]
            step[kept] = np.linalg.solve(scaled, gram[kept, -1] / norms[kept]) / norms[kept]
            table = within.table + change
        else:
            found = self._exact(within, change, at)
            solution = factorise(found.design, found.moments, "auto").solution
            table, step = found.within.table, to_host(solution.coef)
            change = table - within.table
            change[:, size] = table[:, size]
            within = replace(within, explained=tuple(j for j in found.within.explained if j < size))
            self.roundoff = found.design.columns.roundoff
            self.kept = np.flatnonzero(~to_host(solution.aliased))
            if solution.dependence is not None:
                scale = to_host(solution.factor.scale)[:-1]
                coef = coef - to_host(solution.dependence) @ (coef * scale) / scale
        # The effects take over what the columns have lost, so that no linear predictor moves.
        table[:, size] = within.table[:, size] + change[:, :size] @ place.put(point.coef)
        return Point(replace(within, table=table), coef), step, change[:, size]

    def _is_above_noise(self) -> bool:
        """Say whether the columns are so far above their rounding that it cannot alias any."""
        noise = self.spread.noise(self.raw.columns.roundoff)
        return bool((noise < 1e-4 * self.spread.norms)[:-1].all())

    def _exact(self, within: Within, change: Array, at: Reading) -> Demeaned:
        """Solve the working problem as a linear model is, which also judges the columns' rank."""
        place, size = within.dummies.place, self.raw.columns.layout.n_columns
        weights, residuals = at.weights, place.xp.concat(at.residuals)

        def rewrite(block: Block, rows: slice) -> Block:
            return block._replace(
                weights=weights[rows], response=residuals[rows], offset=None, frequencies=None
            )

        working = rewritten(self.raw, self.raw.columns, rewrite, 0)
        table, centre = within.table + change, place.xp.concat([within.centre[:-1], place.zeros(1)])
        table[:, size] = change[:, size]
        start = replace(within, centre=centre, table=table)
        return demeaned(working, self.solver, spread_pass(working)[1], start)

    def starts(self, point: Point) -> Array:
        """For a log link, return the mean response in each level of the largest effect."""
        dummies, response = point.within.dummies, self.response
        place, family = dummies.place, response.family
        if family.link.name != "log" or family.bounds[1] < math.inf:
            return place.zeros(0)
        alone = dummies.only(dummies.order[:1])
        alone = replace(alone, effects=(alone.effects[0]._replace(slopes=()),))
        width = dummies.kernels.width(1)

        def work(block: Block, _: slice) -> tuple[Array, Array | None, None]:
            tile = place.zeros((width, block.n_rows)).mT
            tile[:, 0] = place.xp.maximum(response.values(block), 0.0)
            return tile, block.weights, None

        sums = level_sums(self.raw, alone, work, width)[0]
        return by_level(alone.level_inverses(self.solver.weights)[0], sums)[:, 0]

    def origin(self, constant: float) -> Point:
        """Return the point whose linear predictor is the offset and a constant."""
        dummies, place, size = self.solver.dummies, self.raw.place, len(self.spread.centre) - 1
        table = place.zeros((dummies.size, dummies.kernels.width(size + 1)))
        centre = place.put(np.append(self.spread.centre[:-1], constant))
        return Point(Within(dummies, centre, table), np.zeros(size))

    def maximise(self, point: Point, *, is_start: bool) -> Maximum:
        # Far from the maximum, a row's observed information may be next to nothing.
        at = self.read(point, starts=self.starts(point) if is_start else None, expected=is_start)
        best, tolerance, n_stalls = math.inf if is_start else at.deviance, _FIRST, 0
        # The moves of the latest steps, as long as each was taken as it is.
        moves: list[float] = []
        for n_steps in range(_MOST_STEPS):
            base, step, effects = self.step(point, at, tolerance)
            before = at.linear
            del at
            share = 1.0 if self.response.family.is_concave else _stretch(moves)
            point, at, share, move = self._descend(base, step, effects, best, before, share)
            last = moves[-1] if moves else 0.0
            moves = [*moves[-1:], move] if share == 1 else []
            if not is_start:
                if tolerance < _ROUGH and self._has_converged(moves):
                    return self._finished(point, at)
                separated = self._separated(at.linear - before, move, step)
                n_stalls += at.deviance + at.rounding >= best and (
                    share < 1 or _runs_on(move, last)
                )
                if separated is None and (n_stalls or n_steps >= _USUAL_STEPS):
                    separated = self._tested()
                if separated is not None:
                    return Maximum(point, self.solver, self.roundoff, self.steps, separated)
                if n_stalls > _MOST_STALLS and self.is_tested:
                    # Along some direction, float64 cannot tell where the least deviance is.
                    return self._finished(point, at, takes_step=False)
            best, is_start, tolerance = at.deviance, False, min(max(move, _FINE), _ROUGH)
        raise DataError(
            f"The fit did not converge in {_MOST_STEPS} steps. Some fitted means may be at the end "
            "of their range: try the family's default link."
        )

    def _has_converged(self, moves: list[float]) -> bool:
        if not moves or moves[-1] > _CONVERGED:
            return False
        is_noise = len(moves) > 1 and moves[-1] >= moves[-2]
        return self.response.family.is_concave or moves[-1] <= _CRAWLED or is_noise

    def _tested(self) -> Array | None:
        """Return the rows that are separated, as found once under weights that cannot vanish."""
        if self.is_tested or not self.response.family.may_separate or self.response.family.has_edge:
            return None
        self.is_tested, solver = True, replace(self.solver, better=None)
        other = replace(self, response=of_margins(self.response), solver=solver, steps=0)
        other.kept = np.arange(len(self.spread.centre) - 1)
        return other.maximise(other.origin(0.0), is_start=False).separated

    def _descend(
        self, base: Point, step: Array, effects: Array, best: float, before: Array, share: float
    ) -> tuple[Point, Reading, float, float]:
        """Return the next point, the share of the step that leads to it, and its longest move."""
        size, table = len(step), base.within.table
        start = table[:, size] + 0.0
        for _ in range(_MOST_HALVINGS):
            table[:, size] = start + share * effects
            point = base._replace(coef=base.coef + share * step)
            at = self.read(point)
            move = self._move(before, at.linear)
            excess = self._excess(before, at.linear) if move > _REACH and best < math.inf else 0.0
            if at.deviance - at.rounding <= best and np.isfinite(at.gram).all() and excess <= 1:
                return point, at, share, move
            share /= 2 * excess if 1 < excess < math.inf else 2
        raise DataError(
            "No step improves the fit while it keeps every mean in its range. If the maximum is at "
            "the edge of that range, write the effects as factors, such as C(a), before the bar. "
            "Or try the family's default link."
        )

    def _move(self, before: Array, after: Array) -> float:
        """Return how far a step moved the linear predictor, as a share of it if it has units."""
        family, xp, moves = self.response.family, self.raw.place.xp, after - before
        if not family.link.has_units:
            return float(xp.maximum(xp.max(moves), -xp.min(moves)))
        sizes = xp.abs(moves)
        scale = xp.abs(after) if family.bounds[0] == 0 else xp.max(xp.abs(after))
        return float(xp.max(xp.where(sizes > 0, sizes / scale, 0.0)))

    def _excess(self, before: Array, after: Array) -> float:
        """Return the longest move that could take a row far past its best, over what is allowed."""
        if self.response.family.link.has_units:
            return 0.0
        xp, moves = self.raw.place.xp, after - before
        away = xp.where(xp.astype(self.signs, xp.float64) * moves > 0, 0.0, xp.abs(moves))
        return float(xp.max(away / (_REACH + xp.abs(before))))

    def _separated(self, moves: Array, move: float, step: Array) -> Array | None:
        """Return the rows that a step shows to be separated, if it does."""
        if move < _ROUGH or self.response.family.link.has_units:
            return None
        xp, spread = self.raw.place.xp, self.spread
        reach = np.abs(step) @ spread.norms[:-1] * (moves.shape[0] / spread.weight) ** 0.5
        share = _UNMOVED_BY_COLUMNS if reach > _ROUGH * move else _UNMOVED
        # The rows nearest to the start are enough to refute separation, nearly always.
        for rows in (slice(0, min(4096, moves.shape[0])), slice(None)):
            towards = xp.astype(self.signs[rows], xp.float64) * moves[rows]
            if float(xp.max(xp.abs(moves[rows]) - towards)) > share * move:
                return None
        return to_host(towards > 1e-3 * move)

    def _finished(self, point: Point, at: Reading, *, takes_step: bool = True) -> Maximum:
        """Make the columns exactly orthogonal to the effects, under the expected information."""
        if not self.response.family.is_canonical:
            at = self.read(point, expected=True)
        base, step, effects = self.step(point, at, TOLERANCE)
        if takes_step:
            base.within.table[:, len(step)] += effects
            base = base._replace(coef=base.coef + step)
        return Maximum(base, self.solver, self.roundoff, self.steps)


def _runs_on(move: float, last: float) -> bool:
    """Say whether a step is long, and not one of those that close in on a maximum.

    On many rows, those too may gain less than the deviance's rounding. But they shrink quickly.
    """
    return move >= max(_ROUGH, last / 2)


def _stretch(moves: list[float]) -> float:
    """Return the multiple of a step that stands for all later ones, if they shrink slowly."""
    if len(moves) < 2 or not moves[-2] / 2 < moves[-1] < min(moves[-2], _ROUGH):
        return 1.0
    return min(moves[-2] / (moves[-2] - moves[-1]), 100.0)


def _clear(values: Array, flags: Array) -> None:
    """Put zeros in the flagged rows. On a device, a mask as an index would wait for it."""
    if type(values) is np.ndarray:
        values[flags] = 0.0
    else:
        flags = flags if values.ndim == 1 else flags[:, None]
        values[...] = namespace(values).where(flags, 0.0, values)
