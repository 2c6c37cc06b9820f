"""The options about rows that every fitter shares."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gpureg.errors import check_choice


class RowOptions(NamedTuple):
    weights: Any = None
    offset: Any = None
    intercept: bool = True
    names: Sequence[str] | None = None
    missing: str | None = None
    device: str | None = None
    progress: bool | None = None

    def check(self) -> None:
        if self.intercept is not True:
            check_choice("intercept", self.intercept, (True, False))
        if self.missing is not None:
            check_choice("missing", self.missing, ("drop", "raise"))
