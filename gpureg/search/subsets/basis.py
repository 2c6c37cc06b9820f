"""A least-squares fit that columns enter and leave by reflections of its rows."""

from collections.abc import Iterable
from copy import copy

import numpy as np

from gpureg.backend.place import Array
from gpureg.linalg.rank import MOST_GROWTH, allowed_squares


class Basis:
    """The rows are rotated so that the `members` span the first `len(members)` of them.

    `inverse` is that of the members' columns in those rows. `aliased` columns were added, but are
    combinations of the members. `rows` is used in place, and must be in C order.
    """

    def __init__(self, rows: Array, noise: Array) -> None:
        self.rows, self.noise = np.ascontiguousarray(rows), noise
        self.members: list[int] = []
        self.aliased: list[int] = []
        self.inverse = np.zeros((0, 0))

    def copy(self) -> "Basis":
        other = copy(self)
        other.rows = self.rows.copy()
        other.members, other.aliased = self.members[:], self.aliased[:]
        return other

    def held(self) -> set[int]:
        return {*self.members, *self.aliased}

    @property
    def rss(self) -> float:
        """The residual sum of squares."""
        rest = self.rows[len(self.members) :, -1]
        return float(rest @ rest)

    def coefficients(self) -> Array:
        return self.inverse @ self.rows[: len(self.members), -1]

    def dependence(self) -> Array:
        """Return, for each aliased column, the combination of all columns that is zero."""
        result = np.zeros((len(self.noise), len(self.aliased)))
        result[self.members] = -self.inverse @ self.rows[: len(self.members), self.aliased]
        result[self.aliased, range(len(self.aliased))] = 1
        return result

    def _carried(self, columns: Array) -> Array:
        """Return the noise that each member brings to its best fit of each of these columns."""
        coefficients = self.inverse @ self.rows[: len(self.members), columns]
        return coefficients * self.noise[self.members, None]

    def _is_aliased(self, column: int, square: float) -> bool:
        """A bound on `_allowed` nearly always settles it, in half the time."""
        columns = np.array([column])
        carried = self._carried(columns)[:, 0]
        bound = MOST_GROWTH**2 * (self.noise[column] ** 2 + carried @ carried)
        return square <= bound and square <= self._allowed(columns)[0]

    def _allowed(self, columns: Array) -> Array:
        """Return the squared residual norms below which the rank rule aliases these columns."""
        own, carried = self.noise[columns], self._carried(columns)
        return allowed_squares(
            own + np.abs(carried).sum(axis=0), own**2 + np.vecdot(carried.T, carried.T)
        )

    def add(self, columns: Iterable[int]) -> None:
        held = self.held()
        for column in (column for column in columns if column not in held):
            size = len(self.members)
            rest = self.rows[size:, column]
            if self._is_aliased(column, rest @ rest):
                self.aliased.append(column)
                continue
            _reflect(self.rows[size:], _towards(rest, 0))
            inverse = np.zeros((size + 1, size + 1))
            inverse[:size, :size] = self.inverse
            above, pivot = self.rows[:size, column], self.rows[size, column]
            inverse[:, size] = np.append(-self.inverse @ above, 1) / pivot
            self.inverse = inverse
            self.members.append(column)

    def drop(self, columns: Iterable[int]) -> None:
        leaving = set(columns)
        for column in leaving.intersection(self.members):
            position = self.members.index(column)
            mirror = _towards(self.inverse[position], -1)
            _reflect(self.rows[: len(self.members)], mirror)
            others = np.delete(self.inverse, position, axis=0)
            self.inverse = (others - np.outer(2 * others @ mirror, mirror))[:, :-1]
            del self.members[position]
        aliased, self.aliased = self.aliased, []
        self.add(column for column in aliased if column not in leaving)

    def single_gains(self) -> tuple[Array, Array]:
        """Return, for adding each column by itself, the degrees of freedom and the fall in RSS."""
        rest = self.rows[len(self.members) :]
        squares = np.einsum("ij,ij->j", rest, rest)[:-1]
        floors = np.maximum(self.noise, 1e6 * self.noise[self.members].max(initial=0)) ** 2
        doubtful = np.setdiff1d(np.flatnonzero(squares <= floors), self.members)
        independent = np.ones(len(squares), dtype=bool)
        independent[self.members] = False
        if len(doubtful):
            independent[doubtful] = squares[doubtful] > self._allowed(doubtful)
        gains = (rest[:, -1] @ rest)[:-1] ** 2 / squares
        return independent.astype(int), np.where(independent, gains, 0.0)

    def gain(self, columns: range) -> tuple[int, float]:
        """Return the degrees of freedom that adding columns brings, and the fall in RSS."""
        rest = self.rows[len(self.members) :, [*columns, -1]]
        trial = Basis(rest, np.sqrt(self._allowed(np.array(columns, dtype=int))))
        trial.add(range(len(columns)))
        return len(trial.members), self.rss - trial.rss

    def single_losses(self) -> dict[int, float]:
        """Return the rise in RSS from dropping each member, were no column aliased."""
        rises = self.coefficients() ** 2 / np.vecdot(self.inverse, self.inverse)
        return dict(zip(self.members, rises.tolist(), strict=True))

    def loss(self, columns: range) -> tuple[int, float]:
        """Return the degrees of freedom that dropping columns takes, and the rise in RSS."""
        if self.aliased:
            trial = self.copy()
            trial.drop(columns)
            return len(self.members) - len(trial.members), trial.rss - self.rss
        own = self.inverse[[self.members.index(column) for column in columns]]
        along = self.rows[: len(self.members), -1] @ np.linalg.qr(own.T)[0]
        return len(columns), float(along @ along)


def _towards(vector: Array, axis: int) -> Array:
    """Return the unit normal of the mirror that sends `vector` onto an axis."""
    mirror = vector / np.linalg.norm(vector)
    mirror[axis] += np.copysign(1.0, mirror[axis])
    return mirror / np.linalg.norm(mirror)


def _reflect(rows: Array, mirror: Array) -> None:
    from scipy.linalg import blas

    # BLAS updates the transpose in place, where NumPy would make two copies.
    blas.dger(-2.0, mirror @ rows, mirror, a=rows.T, overwrite_a=True)
