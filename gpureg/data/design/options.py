"""The options about rows that every fitter shares."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from gpureg.data.encoding.encoding import INTERCEPT
from gpureg.errors import DataError, FormulaError, check_choice

Missing = Literal["drop", "raise"]


class RowOptions(NamedTuple):
    weights: Any = None
    offset: Any = None
    intercept: bool = True
    names: Any = None
    missing: Any = None
    device: str | None = None
    progress: bool | None = None
    # Labels for clusters, folds or groups: for each, the option's name and its value.
    groups: tuple[tuple[str, Any], ...] = ()
    # Whether the response may hold labels, which blocks then give as codes.
    labelled: bool = False
    # A `GrowingEncoding`, to use in place of learning from these rows alone.
    learner: Any = None
    frequencies: Any = None
    # The sum of a formula's offset() terms, which adds to `offset`.
    written_offset: str = ""
    # The formula as the user gave it, if only a part of it is passed on.
    formula: str | None = None
    # For new rows: what a level that the fit never saw gives.
    unseen: str = "raise"
    # Columns that the fitter reads apart from the design, and that a dot leaves out.
    apart: tuple[str, ...] = ()

    def check(self) -> None:
        if self.intercept is not True:
            check_choice("intercept", self.intercept, (True, False))
        if self.missing is not None:
            check_choice("missing", self.missing, ("drop", "raise"))
        if self.progress is not None:
            check_choice("progress", self.progress, (None, True, False))

    def check_for_formula(self) -> None:
        self.check()
        if not self.intercept or self.names is not None:
            raise FormulaError(
                "intercept= and names= are for (X, y). In a formula, write 0 + for no intercept."
            )

    def check_for_array(self, response: Any) -> None:
        if not (self.has_vectors or isinstance(response, str)):
            return
        for key, value in self.beside(response).items():
            if isinstance(value, str):
                name, label = key.lstrip("\0"), "new" if response is None else "X"
                raise DataError(f"{name}={value!r} names a column, but {label} is a plain array.")

    @property
    def has_vectors(self) -> bool:
        """Whether anything stands beside the predictors and the response."""
        if self.weights is None and self.offset is None and self.frequencies is None:
            return bool(self.groups or self.written_offset)
        return True

    def group_keys(self) -> list[str]:
        """Return a table key for each of `groups`, which shows as the option's name."""
        return ["\0" * (i + 1) + name for i, (name, _) in enumerate(self.groups)]

    def beside(self, response: Any) -> dict[str, Any]:
        """Return all that may have an entry for each row, under keys that show as their names."""
        groups = zip(self.group_keys(), (value for _, value in self.groups), strict=True)
        vectors = {"weights": self.weights, "offset": self.offset, "frequencies": self.frequencies}
        return {"y": response} | vectors | dict(groups)

    def with_beside(self, beside: Mapping[str, Any]) -> tuple[Any, "RowOptions"]:
        """Undo `beside`: return the response, and the options with these values."""
        response, weights, offset, frequencies, *values = beside.values()
        groups = tuple(zip((name for name, _ in self.groups), values, strict=True))
        return response, self._replace(
            weights=weights, offset=offset, frequencies=frequencies, groups=groups
        )

    def given_names(self, width: int) -> tuple[str, ...]:
        """Return `names`, which must name `width` columns."""
        given = tuple(map(str, [self.names] if isinstance(self.names, str | int) else self.names))
        if len(given) != width:
            raise DataError(f"names has {len(given)} entries, but X has {width} columns.")
        seen = {INTERCEPT} if self.intercept else set()
        for name in given:
            if name in seen:
                hint = " Pass intercept=False if X has its own." if name == INTERCEPT else ""
                raise DataError(f"names has {name!r} twice, and names must differ.{hint}")
            seen.add(name)
        return given
