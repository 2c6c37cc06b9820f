"""The result of ridge, the lasso and the elastic net."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from gpureg.backend.place import Array
from gpureg.errors import DataError, check_choice
from gpureg.likelihood.families.base import Family
from gpureg.likelihood.families.names import FAMILIES, family_of
from gpureg.models import records
from gpureg.models.parameters import Unseen, documented
from gpureg.models.path_fit import PathFit
from gpureg.models.penalising import is_least_squares
from gpureg.models.penalties import position_of
from gpureg.report import numbers
from gpureg.report.summary import Summary
from gpureg.storage.archive import Record, array, field

# What a file of the first format, which lacks these fields, stands for.
_BEFORE_FAMILIES: Record = {
    "family": "gaussian", "link": None, "power": None, "theta": None, "event": None,
    "positive": False,
}  # fmt: skip


@dataclass(frozen=True, eq=False, repr=False)
class PenalisedFit(PathFit, kind="penalised"):
    """The result of `ridge`, `lasso` and `elastic_net`: a model for each of k penalties.

    Attributes
    ----------
    nobs : int
        The number of rows that were used.
    l1_ratio : float
        The lasso's share of the penalty: 0 for ridge and 1 for the lasso.
    event : label or None
        For a response of two labels, the one whose probability is modelled.
    positive : bool
        Whether the slopes were kept from being negative.
    """

    _penalties: Array
    l1_ratio: float
    _family: Family
    event: Any
    positive: bool
    # For scikit-learn's duality gap. It is not saved.
    _residual_sums: tuple[Array, float] | None = None

    _statistics = (
        "family", "link", "event", "nobs", "n_dropped", "l1_ratio", "positive", "penalty",
        "penalty_min", "penalty_1se",
    )  # fmt: skip

    @property
    def family(self) -> str:
        """The name of the family, which is "gaussian" for squared errors."""
        return self._family.name

    @property
    def link(self) -> str:
        """The name of the link."""
        return self._family.link.name

    @property
    def penalties(self) -> Array:
        """The penalty of each row of `coef_path`, descending, shape (k,)."""
        return self._sample.deliver(self._penalties)

    @property
    def penalty(self) -> float:
        """The penalty of the chosen model."""
        return float(self._penalties[self._chosen])

    @property
    def penalty_min(self) -> float | None:
        """The penalty with the least cross-validated error, or None without folds."""
        return float(self._penalties[self._curve.choice("min")]) if self._curve else None

    @property
    def penalty_1se(self) -> float | None:
        """The largest penalty within a standard error of the least error, or None."""
        return float(self._penalties[self._curve.choice("1se")]) if self._curve else None

    @documented
    def predict(
        self, new: Any, scale: Literal["response", "link"] = "response", *,
        penalty: float | None = None, offset: Any = None, unseen: Unseen = "raise",
    ) -> Array:  # fmt: skip
        """Predict the mean response of new rows, or the probability of the event.

        Parameters
        ----------
        {new}
        scale : {"response", "link"}, default "response"
            "link" gives the linear predictor X b + offset instead.
        penalty : float, optional
            One of `penalties`, whose model is to predict. By default it is the chosen one.
        {new_offset, unseen}

        Returns
        -------
        array, shape (m,)
            NaN where a row has a missing value.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.ridge([0, 1, 2, 3], [1, 3, 5, 7], penalty=[1, 0], cv=None)
        >>> fit.predict([4]).round(3), fit.predict([4], penalty=1).round(3)
        (array([9.]), array([6.5]))
        """
        check_choice("scale", scale, ("response", "link"))
        position = self._chosen if penalty is None else position_of(penalty, self._penalties)
        is_linear = scale == "link" or self.link == "identity"
        mean = None if is_linear else self._family.link.mean
        return self._predicted(position, new, offset, unseen, mean)

    def summary(self) -> Summary:
        """Return the coefficients that are not 0, the penalty and the cross-validated error."""
        mixed = f"Elastic-net (l1_ratio {self.l1_ratio:g})"
        kind = {0.0: "Ridge", 1.0: "Lasso"}.get(self.l1_ratio, mixed)
        among = f", of {len(self._penalties):,} tried" if self._curve else ""
        facts = [("Penalty", numbers.number(self.penalty) + among)]
        if self.positive:
            facts.append(("Constraint", "no negative slope"))
        if is_least_squares(self._family):
            return self._summary(f"{kind} regression", facts)
        facts.insert(0, ("Family", f"{self.family}, with the {self.link} link"))
        if self.event is not None:
            facts.insert(1, ("Event", str(self.event)))
        return self._summary(f"{kind} regression", facts, "deviance")

    def plot(self) -> Any:
        """Return a figure of the coefficient paths and of the cross-validation curve."""
        measure = "Mean squared error" if is_least_squares(self._family) else "Mean deviance"
        return self._plot(self._penalties, "Penalty", logarithmic=True, measure=measure)

    def _record(self) -> Record:
        names = ("l1_ratio", "family", "link", "event", "positive")
        own = {name: getattr(self, name) for name in names} | {"penalties": self._penalties}
        shape = {name: getattr(self._family, name, None) for name in ("power", "theta")}
        shape["power"] = shape["power"] if self.family == "tweedie" else None
        record = super()._record() | own | shape
        if not is_least_squares(self._family):
            # A release that knows no families then refuses the file, and cannot misread it.
            record["link_path"] = record.pop("path")
        return record

    @classmethod
    def _read(cls, record: Record) -> Self:
        record = _BEFORE_FAMILIES | {"path": record.get("link_path")} | record
        penalties = array(record, "penalties", len(array(record, "path", None, None)))
        if field(record, "family", str) not in FAMILIES:
            raise DataError("its family is not known.")
        return cls._read_path(
            record,
            _penalties=penalties,
            l1_ratio=field(record, "l1_ratio", float),
            _family=family_of(*(record[name] for name in ("family", "link", "power", "theta"))),
            event=field(record, "event", *records.LEVEL_TYPES, records.NONE),
            positive=field(record, "positive", bool),
        )
