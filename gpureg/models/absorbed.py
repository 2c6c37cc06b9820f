"""What every fit with absorbed effects has, whether it is linear, generalised or instrumented."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from gpureg.absorb import counting, prediction
from gpureg.absorb.estimates import estimates_of
from gpureg.absorb.expansion import trailing_signs, with_dummies
from gpureg.absorb.linear import Projection
from gpureg.absorb.opening import OPTION, Model, given_effects
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.levels import of_rows
from gpureg.backend.place import Array, to_host
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.reshaping import with_terms
from gpureg.data.tables.containers import has_rows
from gpureg.errors import DataError, listed
from gpureg.inference.coefficients import CLUSTERED, Covariance, CovarianceChoice
from gpureg.inference.residuals import FittedRows
from gpureg.inference.sandwich import estimate_covariance, trailing_covariance
from gpureg.linalg.solve import Solution
from gpureg.models.absorbed_records import Absorbed, NewRows, label_of
from gpureg.models.result import on_device
from gpureg.models.wald import WaldFit
from gpureg.report import numbers
from gpureg.storage.archive import Record

if TYPE_CHECKING:
    import pandas as pd


def absorbed_of(
    model: Model, projection: Projection, solution: Solution, n_separated: int = 0
) -> Absorbed:
    """`projection` has the fit's own columns. `n_separated` rows were separated by a regressor."""
    panel, names, warnings = projection.panel, projection.raw.columns.names, []
    for levels, (n_levels, n_rows) in zip(panel.levels, panel.n_separated, strict=True):
        if n_rows:
            warnings.append(
                f"Separation: {numbers.count(n_rows, 'row')} left out, since "
                f"{numbers.count(n_levels, 'level')} of {levels.name} had the same extreme "
                "response in every row, and so no finite effect."
            )
    n_parameters = counting.n_parameters(panel)
    return Absorbed(
        {label_of(levels): levels.size for levels in panel.levels},
        n_parameters,
        panel.n_singletons,
        panel.n_singletons + n_separated + sum(n_rows for _, n_rows in panel.n_separated),
        tuple(names[j] for j in projection.within.explained if j < len(names)),
        tuple(warnings),
        _new_rows(model, panel.design),
        partial(estimates_of, projection, solution),
        projection,
    )


def _new_rows(model: Model, design: Design) -> NewRows:
    """New rows need no instruments."""
    regressors = range(sum(model.counts[:2])) if model.regressors is None else model.regressors
    terms = list(dict.fromkeys([*regressors, *(number for own in model.slopes for number in own)]))
    if terms != list(range(len(design.columns.terms))):
        design = with_terms(design._replace(fingerprint=None), terms)
    columns = replace(design.columns, chosen_from=None)
    slopes = tuple(
        tuple(columns.terms[terms.index(number)].columns[0] for number in own)
        for own in model.slopes
    )
    return NewRows(columns, design.encoding, slopes)


def refusal(what: str, remedy: str) -> DataError:
    return DataError(f"{what} is not available with absorbed effects. {remedy}")


_AS_DUMMIES = "Write the effects as factors, such as C(a), before the bar."


@dataclass(frozen=True, eq=False, repr=False)
class Absorbing(WaldFit):
    """The design is that of the regressors less the effects, which are in its offset."""

    _absorbed: Absorbed = dataclasses.field(default=None, kw_only=True)  # type: ignore[assignment]

    @property
    def absorbed(self) -> dict[str, int]:
        """The number of levels of each absorbed effect, among the rows that were fitted."""
        return dict(self._absorbed.sizes)

    @property
    def n_singletons(self) -> int:
        """The number of rows that were removed, repeatedly, because they alone fix a level."""
        return self._absorbed.n_singletons

    @property
    def df_resid(self) -> int:
        """`nobs`, less `rank` and the effects' levels and slopes that are not redundant.

        The redundant ones are counted exactly for the first two effects, and as one for each other.
        """
        return self.nobs - self.rank - self._absorbed.n_parameters

    @on_device
    def fixed_effects(self) -> dict[str, "pd.Series"]:
        """Return the estimate for each level of each absorbed effect.

        The first effect includes the intercept, and each other one is 0 at its first level. If the
        levels fall into parts that no row connects, that holds within each part, and effects from
        different parts cannot be compared.

        Returns
        -------
        dict of str to pandas.Series
            The effects by their levels. Those of "d[t]" are under "d", and its slopes under "d[t]".

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.ols([0, 1, 0, 1, 2], [1, 3.2, 6, 7.9, 10], absorb={"firm": list("aabbb")})
        >>> fit.fixed_effects()["firm"].round(2).to_dict()
        {'a': 1.08, 'b': 5.93}
        """
        import pandas as pd

        estimates, found = self._absorbed.estimates, dict[str, "pd.Series"]()
        in_units = estimates.in_raw_units(to_host(self._solution.coef))
        for levels, values in zip(estimates.levels, in_units, strict=True):
            index = pd.MultiIndex(levels.labels, levels.cells, names=levels.columns)
            index = index.get_level_values(0).rename(levels.name) if index.nlevels == 1 else index
            names = [levels.name, *(f"{levels.name}[{slope}]" for slope in levels.slopes)]
            found |= {
                name: pd.Series(own, index, name=name)
                for name, own in zip(names, values, strict=True)
            }
        return found

    @on_device
    def _linear_predictor(
        self, new: Any, offset: Any, absorb: Any, unseen: str, finish: Callable[[Array], Array]
    ) -> Array:
        opened, coef = self._new_design(new, offset, absorb, unseen), to_host(self._solution.coef)
        estimates, slopes = self._absorbed.estimates, self._absorbed.new_rows.slopes
        return prediction.predict(opened, estimates, coef, slopes, unseen, finish)

    def _new_design(self, new: Any, offset: Any, absorb: Any, unseen: str) -> Opened:
        estimates, (columns, encoding, _) = self._absorbed.estimates, self._absorbed.new_rows
        fitted = [name for levels in estimates.levels for name in levels.columns]
        # With one effect, a list of texts is its labels, even if none repeats.
        if fitted == [None] and isinstance(absorb, list) and not any(map(has_rows, absorb)):
            absorb = [absorb]
        given = [factor for effect in given_effects(absorb) for factor in effect.factors]
        if len(given) not in (len(fitted), fitted.count(None)):
            raise DataError(
                f"The model absorbs {listed(list(self.absorbed))}, so new rows need their labels. "
                f"Pass absorb=, with {fitted.count(None) or len(fitted)} set(s) of labels."
            )
        if len(given) < len(fitted):
            arrays = iter(given)
            given = [next(arrays) if name is None else name for name in fitted]
        sample = self._sample._replace(columns=columns, encoding=encoding)
        return sample.new_design(
            new, offset, unseen=unseen, groups=tuple((OPTION, each) for each in given)
        )

    def predict_interval(self, *arguments: Any, **options: Any) -> NoReturn:
        """Raise, since an interval would need the errors of the absorbed effects.

        Parameters
        ----------
        *arguments, **options
            Not used.
        """
        raise refusal("An interval for a prediction", _AS_DUMMIES)

    def _predictions_at(self, reference: Any) -> NoReturn:
        raise refusal("An adjusted mean", f"Use pairwise() or estimate(). Or: {_AS_DUMMIES}")

    def _held_out_errors(self, rows: FittedRows, folds: Any) -> NoReturn:
        raise refusal("Cross-validation", _AS_DUMMIES)

    @property
    def _projection(self) -> Projection:
        self._sample.rows()
        assert self._absorbed.projection is not None
        return self._absorbed.projection

    @property
    def _absorbed_inputs(self) -> set[str]:
        return self._absorbed.inputs

    def _input_rows(self) -> Design:
        self._rows().check()
        return self._projection.raw

    @cached_property
    def _effect_spreads(self) -> Callable[[Block], Array]:
        from gpureg.absorb.leverage import effect_spreads

        return by_row_number(self._sample.place.put(effect_spreads(self._projection.solver)))

    def _with_leverage(self, rows: FittedRows) -> FittedRows:
        return replace(rows, other_spread=self._effect_spreads)

    def _nested(self, rows: FittedRows, n_ways: int) -> list[bool]:
        return counting.nested_in(self._projection.panel, rows.design, n_ways)

    def _clustered_df(self, rows: FittedRows, n_ways: int) -> int:
        """Return `df_resid` for the small-sample factor, where a nested effect counts as one."""
        if not any(nested := self._nested(rows, n_ways)):
            return self.df_resid
        return self.nobs - self.rank - counting.n_parameters(self._projection.panel, nested)

    def _covariance_of(self, rows: FittedRows, choice: CovarianceChoice) -> Covariance:
        if choice.name not in CLUSTERED:
            return super()._covariance_of(rows, choice)
        if choice.name == "cluster":
            df_resid = self._clustered_df(rows, len(choice.groups))
            return estimate_covariance(replace(rows, df_resid=df_resid), choice)
        larger = self._with_dummies(rows, choice.name)
        if larger is rows or not rows.sigma:
            return estimate_covariance(rows, choice)
        return trailing_covariance(larger, choice, trailing_signs(rows, larger), self._solution)

    def _with_dummies(self, rows: FittedRows, what: str) -> FittedRows:
        # Under weights, CR2 differs even for the effects that are nested.
        if what == "CR2" and self._projection.solver.weights is not None:
            return with_dummies(rows, self._projection, [False] * len(self.absorbed), what)
        return with_dummies(rows, self._projection, self._nested(rows, 1), what)

    def _cr2_rows(self, directions: Array) -> tuple[FittedRows, Array]:
        larger = self._with_dummies(rows := self._cluster_rows(), "CR2")
        signed = to_host(directions) * trailing_signs(rows, larger)[:, None]
        return larger, np.pad(signed, [(len(larger.design.columns.names) - len(signed), 0), (0, 0)])

    def _wild_rows(self) -> FittedRows:
        larger = self._with_dummies(rows := self._cluster_rows(), "The wild test")
        return replace(larger, df_resid=self._clustered_df(rows, 1))

    def _bootstrap_rows(self) -> FittedRows:
        rows = self._cluster_rows()
        return with_dummies(rows, self._projection, self._unmoved(rows), "The bootstrap")

    def _unmoved(self, rows: FittedRows) -> list[bool]:
        """Flag the effects that every resample projects out just as the fit does."""
        is_kept = self._covariance.n_ways and rows.is_linear
        return self._nested(rows, 1) if is_kept else [False] * len(self.absorbed)

    def _resampled(self, draws: int, seed: int, *, by_cluster: bool) -> tuple[Array, int]:
        from gpureg.absorb.refitting import FEW_DUMMIES, refits

        rows = self._cluster_rows()
        pairs = zip(self._projection.panel.codes, self._unmoved(rows), strict=True)
        if sum(own.n_dummies for own, is_unmoved in pairs if not is_unmoved) <= FEW_DUMMIES:
            return super()._resampled(draws, seed, by_cluster=by_cluster)
        return refits(rows, self._projection, draws, seed, by_cluster=by_cluster)

    def _about(self) -> list[str]:
        sizes = (f"{name} ({numbers.count(size, 'level')})" for name, size in self.absorbed.items())
        return [*super()._about(), f"Absorbed effects: {', '.join(sizes)}"]

    def _row_notes(self, nobs: int) -> list[str]:
        notes = super()._row_notes(nobs + self._absorbed.n_removed)
        if self.n_singletons:
            notes.append(
                f"{numbers.count(self.n_singletons, 'singleton')} removed, each alone in a level."
            )
        return notes

    def _aliased_notes(self) -> list[str]:
        explained, notes = self._absorbed.explained, list(self._absorbed.warnings)
        effects, told = listed(list(self.absorbed)), {*explained, *self._separating}
        if alone := [name for name in explained if name not in self._separating]:
            notes.append(f"No estimate for {listed(alone)}: explained by the effects of {effects}.")
        if others := [name for name in self.aliased if name not in told]:
            involved = compress(self.names, to_host(self._solution.involved))
            partners = listed([name for name in involved if name not in self.aliased])
            notes.append(
                f"No estimate for {listed(others)}: aliased, that is a linear combination of "
                f"{partners} and the effects of {effects}."
            )
        return notes

    @property
    def _separating(self) -> tuple[str, ...]:
        return ()

    @on_device
    def _record(self) -> Record:
        return super()._record() | {"absorbed": self._absorbed.record()}

    @classmethod
    def _read(cls, record: Record) -> Self:
        fit = super()._read(record)
        fit = replace(fit, _absorbed=Absorbed.read(record["absorbed"], len(fit.names)))
        if fit.df_resid < 0 or fit._sample.columns.intercept:
            raise ValueError("its effects do not fit its rows.")
        return fit


def by_row_number(values: Array) -> Callable[[Block], Array]:
    """Return what gives a block its own entries of a vector that has one for each input row."""
    return lambda block: of_rows(values, block.row_numbers())
