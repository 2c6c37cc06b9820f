"""Generalised models with absorbed effects, and their result."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NoReturn, Self

import numpy as np

from gpureg.absorb.estimates import Estimates, estimates_of
from gpureg.absorb.generalised import fit_absorbed
from gpureg.absorb.linear import Projection
from gpureg.absorb.opening import Model
from gpureg.absorb.probe import lost_digits
from gpureg.backend.place import Array, place_of, to_host
from gpureg.errors import check_choice, listed, warn
from gpureg.inference.coefficients import CovarianceChoice
from gpureg.likelihood.families.base import Family
from gpureg.linalg.solve import Solution
from gpureg.models.absorbed import Absorbing, absorbed_of, refusal
from gpureg.models.generalised import GeneralisedFit
from gpureg.models.parameters import Unseen, documented
from gpureg.report import numbers
from gpureg.storage.archive import Record, items


def absorbed_glm(
    model: Model, family: Family, event: Any, choice: CovarianceChoice, *, firth: bool
) -> "AbsorbedGeneralisedFit":
    if firth:
        raise refusal("Firth's correction", "Write the effects as factors before the bar.")
    with model.opened.active():
        projection, fitted, columns, n_separated = fit_absorbed(model, family, event)
        fit = AbsorbedGeneralisedFit._of(fitted, model.options, firth=False)
        absorbed = absorbed_of(model, projection, fit._solution, n_separated)
        absorbed = replace(
            absorbed, find_estimates=partial(_checked_estimates, projection, fit._solution)
        )
        names = tuple(fit.names[j] for j in _with_partners(columns, fit._solution))
        if n_separated:
            cause = (
                f"{listed(names)}, for which there is no finite estimate"
                if names
                else "a combination of the effects"
            )
            rows = numbers.count(n_separated, "row")
            warning = f"Separation: {rows} left out, being predicted perfectly by {cause}."
            absorbed = replace(absorbed, warnings=(*absorbed.warnings, warning))
        if partners := [name for name in names if name not in fit.aliased]:
            withheld = place_of(fit._solution.coef).put(np.isin(fit.names, partners))
            fit = replace(fit, _solution=fit._solution._replace(withheld=withheld))
        return replace(fit, _absorbed=absorbed, _separated=names)._finished(fitted, choice)


def _checked_estimates(projection: Projection, solution: Solution) -> Estimates:
    """Working weights often span many powers of ten, so this check waits until it matters."""
    for message in lost_digits(projection.solver):
        warn(message)
    return estimates_of(projection, solution)


def _with_partners(columns: tuple[int, ...], solution: Solution) -> list[int]:
    """Add the columns that the separating ones are combinations of, in the rows that remain."""
    if not columns or solution.dependence is None:
        return list(columns)
    parts = np.abs(to_host(solution.dependence)[:, columns])
    return np.flatnonzero(parts.max(axis=1) > 1e-8).tolist()


@dataclass(frozen=True, eq=False, repr=False)
class AbsorbedGeneralisedFit(Absorbing, GeneralisedFit, kind="absorbed glm"):
    """A generalised fit with absorbed effects. `coef` has no intercept.

    Rows that are predicted perfectly are left out, with a warning that names the cause. The null
    model has one intercept, and no effects. `anova` makes Wald tests.
    """

    _separated: tuple[str, ...] = field(default=(), kw_only=True)

    _statistics = (*GeneralisedFit._statistics, "absorbed", "n_singletons")  # type: ignore[assignment]

    @property
    def _can_refit(self) -> bool:
        return False

    @property
    def _separating(self) -> tuple[str, ...]:
        return self._separated

    @property
    def separated(self) -> list[str]:
        """The columns that predicted rows perfectly. Those rows are left out, so they are NaN."""
        return [*self._separated, *super().separated]

    @property
    def df_null(self) -> int:
        """The degrees of freedom of `null_deviance`, `nobs - 1`."""
        return self.nobs - 1

    def _averaged_rows(self) -> NoReturn:
        raise refusal(
            "An effect on the scale of the response",
            "It depends on the effects, whose errors are not known. Use the coefficients.",
        )

    def _warnings(self) -> list[str]:
        return (
            self._aliased_notes()
            if self._separated and self._unbounded is None
            else super()._warnings()
        )

    @documented
    def predict(
        self, new: Any, scale: Literal["response", "link"] = "response", *, offset: Any = None,
        absorb: Any = None, unseen: Unseen = "raise",
    ) -> Array:  # fmt: skip
        """Predict the probability or the mean of new rows, with their effects.

        Parameters
        ----------
        {new}
        scale : {"response", "link"}, default "response"
            "link" gives the linear predictor instead.
        {new_offset, new_absorb, unseen}

        Returns
        -------
        array, shape (m,)
            NaN for a row that has a missing value, or that the fitted rows do not determine.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.glm([0, 1, 0, 1], [1, 2, 3, 6], family="poisson", absorb=list("aabb"))
        >>> fit.predict([2], absorb=[["b"]]).round(3)
        array([12.])
        """
        check_choice("scale", scale, ("response", "link"))
        finish = self._response.family.link.mean if scale == "response" else lambda linear: linear
        return self._linear_predictor(new, offset, absorb, unseen, finish)

    def _record(self) -> Record:
        return super()._record() | {"separating": list(self._separated)}

    @classmethod
    def _read(cls, record: Record) -> Self:
        return replace(super()._read(record), _separated=items(record, "separating", str))
