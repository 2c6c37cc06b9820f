"""What a design's columns are called, and how they group into terms."""

from dataclasses import dataclass
from functools import cached_property

from gpureg.backend.kernels.block import Layout
from gpureg.data.tables.table import MOST_COLUMNS
from gpureg.errors import DataError

INTERCEPT = "Intercept"


@dataclass(frozen=True)
class Term:
    """Columns that enter and leave a model together, and the factors that they are made of."""

    name: str
    columns: range
    factors: frozenset[str]

    def is_within(self, other: "Term") -> bool:
        """Say whether `other` is an interaction that contains this term."""
        return self.factors < other.factors


@dataclass(frozen=True)
class Columns:
    """`roundoff` is the rounding error of each column of Z as it was stored, the response last."""

    names: tuple[str, ...]
    layout: Layout
    roundoff: tuple[float, ...]
    response: str = "y"
    grouping: tuple[Term, ...] | None = None
    # Whether the names are the user's, and not x1, x2 and so on.
    named: bool = True
    # After a selection: how many predictor columns there were, and which these are.
    chosen_from: tuple[int, tuple[int, ...]] | None = None

    @property
    def intercept(self) -> bool:
        return self.layout.intercept

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """The terms, without the intercept. Each column is one unless `grouping` says otherwise."""
        if self.grouping is not None:
            return self.grouping
        numbered = list(enumerate(self.names))[self.intercept :]
        return tuple(Term(name, range(j, j + 1), frozenset([name])) for j, name in numbered)


def check_width(n_columns: int, *, at_least: bool = False) -> None:
    if n_columns > MOST_COLUMNS:
        raise DataError(
            f"The design has {'at least ' * at_least}{n_columns:,} columns and the limit is "
            f"{MOST_COLUMNS:,}. With more columns than rows, use ridge, lasso or forward selection."
        )
