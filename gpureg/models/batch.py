"""The result of many least-squares fits."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from gpureg.backend import tails
from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.data.tables.frames import as_column
from gpureg.errors import DataError, listed
from gpureg.inference import coefficients, multiplicity
from gpureg.inference.coefficients import residual_error
from gpureg.inference.goodness import variance_ratios, variation
from gpureg.linalg.climb import Estimate
from gpureg.linalg.factor import Factor
from gpureg.linalg.moments import check_enough_rows
from gpureg.linalg.responses import Projections
from gpureg.linalg.solve import Solution, for_responses, solve
from gpureg.models import records
from gpureg.models.linear import LinearFit
from gpureg.models.result import EstimationSample, Result, on_device
from gpureg.report import numbers
from gpureg.report.summary import Summary
from gpureg.storage.archive import Record, array, field, items

if TYPE_CHECKING:
    import pandas as pd


class Counts(NamedTuple):
    """For each fit, on the host. `position` is its place in the batch of own factors, or -1."""

    n_rows: Array
    n_kept: Array
    nobs: Array
    log_weights: Array
    by_qr: Array
    position: Array


class Shared(NamedTuple):
    """The design's solution, how it was found, and every response's projection on it."""

    solution: Solution
    solver: str
    projections: Projections


class _Tests(NamedTuple):
    t: Array
    p: Array


class _Ratios(NamedTuple):
    rsquared: Array
    rsquared_adj: Array
    fvalue: Array


class _Figures(NamedTuple):
    coef: Array
    se: Array
    df_resid: Array
    rank: Array
    rse: Array
    explained: Array
    unexplained: Array


@dataclass(frozen=True, eq=False, repr=False)
class FitBatch(Result, kind="batch"):
    """Many least-squares fits, from `ols_many` or `ols_by`, with classical errors.

    Arrays have a leading axis over the r `keys`. `batch[key]` is one of the fits as a `LinearFit`,
    which takes no labels for clusters or folds. `len(batch)` is r, and iteration gives the keys.
    """

    _keys: tuple[Any, ...]
    _counts: Counts
    _own: Factor | None
    _shared: Shared | None = None
    _design_of: Callable[[int], Design] | None = None

    @property
    def keys(self) -> list[Any]:
        """The responses' positions or names, or the sorted group labels."""
        return list(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    @cached_property
    def _numbers(self) -> dict[Any, int]:
        return {key: number for number, key in enumerate(self._keys)}

    def _number(self, key: Any) -> int:
        if getattr(key, "shape", None) == () and not isinstance(key, np.generic):
            # An entry of an array on a device is itself an array.
            key = to_host(key)[()]
        if isinstance(key, date | np.datetime64):
            # Dates are kept as the text that labels them.
            labels: Any = as_column([key], "key", as_labels=True)
            key = labels.levels[0]
        if not isinstance(key, Hashable) or key not in self._numbers:
            known = listed([repr(each) for each in self._keys[:100]], 5)
            raise KeyError(f"There is no fit for {key!r}. The keys begin {known}.")
        return self._numbers[key]

    @on_device
    def __getitem__(self, key: Any) -> LinearFit:
        """Return one fit, with all that a `LinearFit` has."""
        number, columns = self._number(key), self._sample.columns
        counts = Counts(*(each[number].item() for each in self._counts))
        if counts.position >= 0 and self._own:
            every = self._own.r, self._own.scale, self._own.centre
            r, scale, centre = (each[int(counts.position), ...] for each in every)
            factor = Factor(r, scale, centre, columns.intercept)
            estimate = Estimate(self._solved(factor), "qr" if counts.by_qr else "cholesky")
        elif self._shared:
            own = (each[number, ...] for each in self._shared.projections)
            estimate = Estimate(for_responses(self._shared.solution, *own), self._shared.solver)
        check_enough_rows(int(counts.nobs), estimate.solution.rank)
        design = self._design_of(number) if self._design_of else None
        columns = replace(columns, response=str(key)) if self._shared else columns
        sample = self._sample._replace(
            columns=columns,
            design=design,
            n_rows=int(counts.n_rows),
            n_dropped=int(counts.n_rows - counts.n_kept),
            n_kept=int(counts.n_kept),
        )
        return LinearFit._of(sample, estimate, int(counts.nobs), counts.log_weights)

    def _solved(self, factor: Factor) -> Solution:
        """Solve one of the fits that have their own factors, or all of them."""
        encoding = self._sample.encoding
        solution = solve(factor, self._sample.columns.roundoff)
        if solution.dependence is None or not (encoding and encoding.levels):
            return solution
        # Without its baseline level, a fit's dummies would be contrasts with another level.
        of_dummies = solution.dependence * place_of(factor.r).asarray(encoding.is_dummy)
        return solution._replace(withheld=solution._replace(dependence=of_dummies).involved)

    @cached_property
    @on_device
    def _figures(self) -> _Figures:
        counts, own, parts = self._counts, self._counts.position >= 0, []
        if self._shared:
            parts.append(
                _figures_of(
                    for_responses(self._shared.solution, *self._shared.projections), counts.nobs
                )
            )
        if self._own:
            parts.append(_figures_of(self._solved(self._own), counts.nobs[own]))
        if len(parts) == 1:
            return parts[0]
        place = place_of(parts[0].coef)
        sources = place.put(
            np.where(own, len(self) + counts.position, np.arange(len(self))).astype(np.int64)
        )
        return _Figures(
            *(
                place.xp.take(place.xp.concat(pair), sources, axis=0)
                for pair in zip(*parts, strict=True)
            )
        )

    @cached_property
    @on_device
    def _tests(self) -> _Tests:
        t = coefficients.t_statistics(self._figures.coef, self._figures.se)
        return _Tests(t, tails.t_two_sided(t, self._figures.df_resid[:, None]))

    @cached_property
    @on_device
    def _ratios(self) -> _Ratios:
        figures = self._figures
        df_model = figures.rank - float(self._sample.columns.intercept)
        return _Ratios(
            *variance_ratios(figures.explained, figures.unexplained, df_model, figures.df_resid)
        )

    @property
    def coef(self) -> Array:
        """The coefficients, with shape (r, k). `table` gives the reason for any NaN."""
        return self._sample.deliver(self._figures.coef)

    @property
    def se(self) -> Array:
        """The standard errors of `coef`, with shape (r, k)."""
        return self._sample.deliver(self._figures.se)

    @property
    def tvalues(self) -> Array:
        """`coef / se`, with shape (r, k)."""
        return self._sample.deliver(self._tests.t)

    @property
    def pvalues(self) -> Array:
        """Two-sided p-values, with shape (r, k). `table` also has them adjusted across the fits."""
        return self._sample.deliver(self._tests.p)

    @property
    @on_device
    def log10_pvalues(self) -> Array:
        """The base-10 logarithms of `pvalues`, which stay finite where those underflow."""
        return self._sample.deliver(
            tails.log10_t_two_sided(self._tests.t, self._figures.df_resid[:, None])
        )

    @property
    def rsquared(self) -> Array:
        """Each fit's R-squared, with shape (r,). It is uncentred if there is no intercept."""
        return self._sample.deliver(self._ratios.rsquared)

    @property
    def rsquared_adj(self) -> Array:
        """Each fit's adjusted R-squared, with shape (r,)."""
        return self._sample.deliver(self._ratios.rsquared_adj)

    @property
    def rse(self) -> Array:
        """Each fit's residual standard error, with shape (r,)."""
        return self._sample.deliver(self._figures.rse)

    @property
    def fvalue(self) -> Array:
        """Each fit's F statistic for all coefficients but the intercept, with shape (r,)."""
        return self._sample.deliver(self._ratios.fvalue)

    @property
    @on_device
    def f_pvalue(self) -> Array:
        """The p-values of `fvalue`, with shape (r,)."""
        figures = self._figures
        df_model = figures.rank - float(self._sample.columns.intercept)
        return self._sample.deliver(tails.f_upper(self._ratios.fvalue, df_model, figures.df_resid))

    @property
    def nobs(self) -> Array:
        """The number of rows in each fit, as float64 with shape (r,)."""
        return self._sample.deliver(self._counts.nobs)

    def _reasons(self) -> Array:
        """Say, for each fit, why some of its figures are NaN."""
        figures, xp = self._figures, place_of(self._figures.coef).xp
        with self._sample.active():
            deficient = xp.any(xp.isnan(figures.coef), axis=1)
            flags = to_host(xp.stack([xp.isnan(figures.df_resid), deficient, figures.rse == 0]))
        return np.select(list(flags), ["too few rows", "rank deficient", "exact fit"], "")

    def _warnings(self) -> list[str]:
        reasons = self._reasons()
        return [
            f"{reason.capitalize()} in {(reasons == reason).sum():,} of {len(self):,} fits, which "
            "leaves NaN in "
            f"{listed([str(self._keys[i]) for i in np.flatnonzero(reasons == reason)[:100]], 5)}."
            for reason in np.unique(reasons[reasons != ""]).tolist()
        ]

    def table(self) -> "pd.DataFrame":
        """Return a row for each fit and coefficient, indexed by key and name.

        Returns
        -------
        pandas.DataFrame
            The columns coef, se, t, p, p_holm, p_bh, nobs, rsquared and reason. p_holm and p_bh
            (Benjamini-Hochberg) adjust each coefficient's p-values across the fits.

        Notes
        -----
        reason explains NaN. With "too few rows" the whole fit is NaN, with "exact fit" its tests
        are, and with "rank deficient" its aliased columns are. In a model with factors, so is every
        column that those depend on: a fit without the baseline level has no intercept and no
        contrasts with it.

        References
        ----------
        Holm (1979). A simple sequentially rejective multiple test procedure. Scandinavian Journal
        of Statistics 6.

        Benjamini and Hochberg (1995). Controlling the false discovery rate. Journal of the Royal
        Statistical Society B 57.
        """
        import pandas as pd

        coef, se, t, p = map(to_host, (self._figures.coef, self._figures.se, *self._tests))
        each = {
            "coef": coef,
            "se": se,
            "t": t,
            "p": p,
            "p_holm": multiplicity.holm(p),
            "p_bh": multiplicity.benjamini_hochberg(p),
        }
        per_fit = {
            "nobs": self._counts.nobs.astype(int),
            "rsquared": to_host(self._ratios.rsquared),
            "reason": self._reasons(),
        }
        columns = {name: values.ravel() for name, values in each.items()}
        columns |= {name: values.repeat(coef.shape[1]) for name, values in per_fit.items()}
        return pd.DataFrame(
            columns, pd.MultiIndex.from_product([self.keys, self.names], names=["key", "name"])
        )

    def summary(self) -> Summary:
        """Return each coefficient's quartiles over the fits, and in how many it is significant."""
        coef = to_host(self._figures.coef)
        adjusted = multiplicity.benjamini_hochberg(to_host(self._tests.p))
        known = [each[~np.isnan(each)] for each in coef.T]
        table = {
            label: [
                numbers.number(np.quantile(each, share)) if len(each) else "NaN" for each in known
            ]
            for label, share in {
                "Lower quartile": 0.25,
                "Median": 0.5,
                "Upper quartile": 0.75,
            }.items()
        }
        table["Fits with p_bh < 0.05"] = [str(count) for count in (adjusted < 0.05).sum(axis=0)]
        what = (
            "one for each response"
            if self._shared
            else f"of {self._sample.columns.response}, one for each group"
        )
        about = [
            f"{self._counts.nobs.min():,.0f} to {self._counts.nobs.max():,.0f} rows each. "
            "table() has every fit."
        ]
        notes = self._row_notes(self._sample.n_rows - self._sample.n_dropped)
        encoding = self._sample.encoding
        factors = encoding.formula.factors if encoding else ()
        if learned := [factor.text for factor in factors if factor.tree.states()]:
            notes.append(
                f"All the fits' rows together set {listed(learned)}, so that every fit has "
                "the same columns."
            )
        return Summary(
            f"{len(self):,} linear regressions, {what}",
            about,
            self.names,
            table,
            (),
            notes + self._warnings(),
        )

    def _record(self) -> Record:
        shared = self._shared and {
            "solution": records.solution_record(self._shared.solution),
            "solver": self._shared.solver,
            **{
                name: records.host(each)
                for name, each in self._shared.projections._asdict().items()
            },
        }
        return {
            "design": self._sample.record(),
            "keys": self.keys,
            "counts": {name: records.host(each) for name, each in self._counts._asdict().items()},
            "own": self._own and records.factor_record(self._own),
            "shared": shared,
        }

    @classmethod
    def _read(cls, record: Record) -> Self:
        sample, keys = (
            EstimationSample.read(record["design"]),
            items(record, "keys", *records.LEVEL_TYPES),
        )
        columns, count, shared = sample.columns, len(keys), record["shared"]
        counts = Counts(*(array(record["counts"], name, count) for name in Counts._fields))
        positions = counts.position[counts.position >= 0]
        complete = bool(shared) or len(positions) == count
        if not (
            keys
            and complete
            and np.array_equal(positions, np.arange(len(positions)))
            and np.isfinite(counts).all()
        ):
            raise DataError("its fits do not match its keys.")
        own = (
            records.read_factor(record["own"], columns, len(positions)) if len(positions) else None
        )
        if shared:
            vectors = {name: array(shared, name, count) for name in ("residual", "scale", "centre")}
            effects = array(shared, "effects", count, len(columns.names))
            projections = Projections(effects, **vectors)
            shared = Shared(
                records.read_solution(shared["solution"], columns),
                field(shared, "solver", str),
                projections,
            )
        return cls(sample, keys, counts, own, shared or None)


def _figures_of(solution: Solution, counts: Array) -> _Figures:
    place = place_of(solution.coef)
    nobs = place.put(counts)
    rank = place.full(nobs.shape, solution.factor.n_columns)
    if solution.dependence is not None:
        rank = rank - place.xp.sum(place.float64(solution.aliased), axis=-1)
    df_resid = place.xp.where(nobs > rank, nobs - rank, np.nan)
    # Adding this blanks every figure of a fit that has too few rows.
    blank = 0 * df_resid
    sigma, (explained, unexplained) = residual_error(solution, df_resid), variation(solution)
    coef = coefficients.blank_aliased(solution, solution.coef) + blank[:, None]
    se = coefficients.standard_errors(solution, sigma)
    return _Figures(coef, se, df_resid, rank, sigma, explained + blank, unexplained)
