"""Whether the likelihood has a maximum, decided from the design and the rows' signs alone.

Let s be a row's sign: 1 or -1 if its fit improves without end in that direction, and otherwise 0.
The rows are separated if some direction d has s x'd >= 0 in all rows, x'd = 0 where s is 0, and
s x'd > 0 in some (Albert and Anderson, 1984). Weights, offsets and the size of counts have no part.

Newton's method is run on a loss of each row's margin t = s x'b, whose slope is -g, with
g = r - t and r = sqrt(t^2 + 1). A row without a sign has the loss (x'b)^2 / 2. Far out this loss is
like -log t, so each step doubles the margins of all separated rows, while the others settle.
Its weights fall off as a power, and stay within float64 where the likelihood's own do not.

Either answer comes with a proof. If a step moves no margin up by its r, the step's residuals are
positive weights under which the signed rows sum to 0, so there is no such d (Stiemke's lemma).
Otherwise d is exhibited, and the same proof shows that no further row is separated.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, namespace, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.reshaping import with_blocks
from gpureg.inference.prediction import for_rows
from gpureg.likelihood.families.base import Evaluation, Family, Response
from gpureg.likelihood.links import Logit
from gpureg.likelihood.steps import next_centre, not_converged, recentred, solved, step_of
from gpureg.linalg.moments import first_pass
from gpureg.linalg.solve import Solution

_MOST_STEPS = 400
_MOST_HALVINGS = 60
# Moves of a margin, as shares of its r. A separated row's tends to 1, and any other's to 0.
_PROOF, _RUNNING, _RESTING = 0.9, 0.5, 0.25
# The direction that is found moves separated rows by over twice this, and others by next to 0.
SEPARATED = 0.125


class Separation(NamedTuple):
    """`direction`, for the design less `centre`, improves the separated rows and moves no other.

    `whole` factors all rows, and `rest` those that are not separated, if there are any.
    """

    centre: Array
    direction: Array
    whole: Solution
    rest: Solution | None


class _Rows(NamedTuple):
    """A block at some coefficients. `used` is 1 for a row with weight, and otherwise 0.

    `moves` has what each of some further vectors of coefficients adds to the linear predictor.
    """

    used: Array
    sign: Array
    linear: Array
    moves: tuple[Array, ...]

    @property
    def radius(self) -> Array:
        margin = self.sign * self.linear
        return namespace(margin).sqrt(margin * margin + 1)

    @property
    def descent(self) -> Array:
        """The slope g, written so that it cannot cancel."""
        margin, radius = self.sign * self.linear, self.radius
        return namespace(margin).where(margin > 0, 1 / (radius + margin), radius - margin)

    @property
    def weights(self) -> Array:
        return self.used * self.descent / self.radius

    @property
    def target(self) -> Array:
        """The working residual."""
        return namespace(self.sign).where(self.sign == 0, -self.linear, self.sign * self.radius)

    @property
    def loss(self) -> Array:
        xp, descent = namespace(self.sign), self.descent
        signed = xp.log(descent) - self.sign * self.linear * descent
        return self.used * xp.where(self.sign == 0, self.linear * self.linear, signed) / 2

    def share(self, number: int) -> Array:
        """Return the change of each margin under one of the moves, as a share of its r."""
        return self.sign * self.moves[number] / self.radius


@dataclass(frozen=True)
class _Margins(Family):
    """The loss of the margins as a likelihood, for the signs of the family `of`."""

    of: Family

    canonical = "logit"

    def evaluate(self, y: Array, linear: Array) -> Evaluation:
        rows = _Rows(1.0, self.separation_sign(y), linear, ())
        return Evaluation(rows.target, rows.target, rows.weights, 2 * rows.loss)

    def separation_sign(self, y: Array) -> Array:
        return self.of.separation_sign(y)


def of_margins(response: Response) -> Response:
    """Return a response that is separated just where this one is, but keeps its weights."""
    return replace(response, family=_Margins(Logit(), response.family))


class _Search(NamedTuple):
    """Coefficients for the design less `centre`."""

    design: Design
    response: Response
    centre: Array
    coef: Array

    def reader(self, *others: Array) -> Callable[[Block], _Rows]:
        place, kernels, response = self.design.place, self.design.kernels, self.response
        centre = place.put(self.centre)
        matrix = for_rows(namespace(self.coef).stack([self.coef, *others], axis=1), place)

        def read(block: Block) -> _Rows:
            used = place.float64(block.row_weights() > 0)
            product = kernels.times(block, centre, matrix) * used[:, None]
            linear, *moves = (product[:, j] for j in range(matrix.shape[1]))
            return _Rows(
                used,
                response.family.separation_sign(response.values(block)) * used,
                linear,
                (*moves,),
            )

        return read

    def sums(self, terms: Callable[[_Rows], list[Array]], *others: Array) -> list[float]:
        read, place = self.reader(*others), self.design.place

        def work(block: Block) -> Array:
            return place.xp.stack([place.xp.sum(place.float64(t)) for t in terms(read(block))])

        return to_host(self.design.reduce(Pass(work, row_cells=4, streaming=True))).tolist()

    def working_fit(self, without: Array = None) -> tuple[Solution, Array]:
        """Return the fit that is the next step, and its weighted means.

        The rows that run along the step `without` are left out.
        """
        read, xp = self.reader(*([] if without is None else [without])), self.design.place.xp

        def change(block: Block) -> Block:
            rows = read(block)
            weights = rows.weights
            if rows.moves:
                weights = xp.where(rows.share(0) > _RUNNING, 0.0, weights)
            return block._replace(response=rows.target, weights=weights, offset=None)

        working, centre = with_blocks(self.design, change), self.centre
        if without is not None:
            # About a centre that a far row has pulled away, the others could pass for constant.
            centre = next_centre(*first_pass(working, centre=0 * centre))
        working, moments = first_pass(working, centre=centre)
        return solved(working, moments).solution, next_centre(working, moments)


def find_separation(design: Design, response: Response, centre: Array) -> Separation | None:
    """Return how the rows are separated, or None if the likelihood has a maximum.

    `centre` is a rough one, with 0 for the response.
    """
    coef = place_of(centre).zeros(centre.shape[0] - 1)
    search, whole = _Search(design, response, centre, coef), None
    for _ in range(_MOST_STEPS):
        solution, means = search.working_fit()
        whole = whole or solution
        search = search._replace(centre=means, coef=recentred(search.coef, search.centre, means))
        step = step_of(solution, means)
        n_fast, n_undecided, n_resting, change = search.sums(_survey, step)
        if not n_fast and solution.rank >= whole.rank:
            return None
        if not n_resting and not n_undecided:
            return Separation(means, step, whole, None)
        if not n_undecided:
            rest = search.working_fit(without=step)[0]
            direction = open_part(step, rest, whole, means)
            is_short = rest.rank < whole.rank
            n_unproved, n_wrong = search.sums(_faults, step, step_of(rest, means), direction)
            if not n_unproved and not (is_short and n_wrong):
                return Separation(means, direction, whole, rest) if is_short else None
        for _ in range(_MOST_HALVINGS):
            if change < 0:
                break
            step = step / 2
            change = search.sums(lambda rows: [_change(rows)], step)[0]
        else:
            break
        search = search._replace(coef=search.coef + step)
    raise not_converged()


def _change(rows: _Rows) -> Array:
    return rows._replace(linear=rows.linear + rows.moves[0]).loss - rows.loss


def _survey(rows: _Rows) -> list[Array]:
    """Flag the rows that spoil the proof of a maximum, that are undecided, and that rest."""
    share = rows.share(0)
    resting = namespace(share).abs(share) < _RESTING
    return [
        ~(share < _PROOF),
        ~(resting | (share > _RUNNING)),
        resting & (rows.used > 0),
        _change(rows),
    ]


def _faults(rows: _Rows) -> list[Array]:
    """Flag what speaks against the claim that just the rows that run along the step are separated.

    The moves are that step, the step of the other rows alone, and the direction.
    """
    xp, running = namespace(rows.sign), rows.share(0) > _RUNNING
    gains, stays = rows.share(2) > 2 * SEPARATED, xp.abs(rows.moves[2]) < SEPARATED / 100
    return [~running & ~(rows.share(1) < _PROOF), (running & ~gains) | (~running & ~stays)]


def _lost(values: Array, rest: Solution, whole: Solution) -> Array:
    """Return the entries, along the last axis, of the columns that only `rest` has aliased."""
    xp = namespace(values)
    return xp.take(values, xp.nonzero(rest.aliased & ~whole.aliased)[0], axis=values.ndim - 1)


def open_part(coef: Array, rest: Solution, whole: Solution, centre: Array) -> Array:
    """Return the direction in the `null_space` that agrees with `coef` in the aliased columns."""
    return null_space(rest, whole, centre) @ _lost(coef, rest, whole)


def null_space(rest: Solution, whole: Solution, centre: Array) -> Array:
    """Return the directions that some rows leave open and all rows do not, about `centre`.

    There is a column for each design column that only `rest` has aliased, with a 1 at that one.
    """
    scale = rest.factor.scale[:-1]
    if rest.dependence is None:
        return place_of(scale).zeros((scale.shape[0], 0))
    null = _lost(rest.dependence * scale, rest, whole) / scale[:, None]
    return recentred(null, rest.factor.centre, centre)
