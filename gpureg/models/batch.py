"""The result of many least-squares fits."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np

from gpureg.backend import tails
from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.inputs import has_columns
from gpureg.data.design.keys import label_sets, under_keys
from gpureg.data.tables.containers import is_lazy
from gpureg.data.tables.frames import as_column
from gpureg.errors import DataError, check_choice, listed, warn
from gpureg.inference import batch_rows, coefficients, multiplicity
from gpureg.inference.batch_rows import InputRows
from gpureg.inference.goodness import variance_ratios
from gpureg.models import records
from gpureg.models.linear import LinearFit
from gpureg.models.members import REASONS, Factored, Fits
from gpureg.models.parameters import Unseen, documented
from gpureg.models.result import EstimationSample, Result, on_device
from gpureg.report import batches
from gpureg.report.summary import Summary
from gpureg.storage.archive import Record, items

if TYPE_CHECKING:
    import pandas as pd

# Up to so many fits are printed one by one.
_FEW = 10


class _Ratios(NamedTuple):
    rsquared: Array
    rsquared_adj: Array
    fvalue: Array


def as_label(key: Any) -> Any:
    """Return a key as a batch holds it."""
    if isinstance(key, tuple):
        return tuple(map(as_label, key))
    if getattr(key, "shape", None) == () and not isinstance(key, np.generic):
        # An entry of an array on a device is itself an array.
        key = to_host(key)[()]
    if isinstance(key, date | np.datetime64):
        # Dates are kept as the text that labels them.
        labels: Any = as_column([key], "key", as_labels=True)
        return labels.levels[0]
    return key


@dataclass(frozen=True, eq=False, repr=False)
class FitBatch(Result, kind="batch"):
    """Many least-squares fits, from `ols_many`, `ols_by` or `ols_rolling`.

    Arrays have a leading axis over the r `keys`, but for those with an entry for each row.
    `batch[key]` is one of the fits as a `LinearFit`, which takes no labels for clusters or folds.
    `len(batch)` is r, and iteration gives the keys.
    """

    _keys: Sequence[Any]
    _fits: Fits
    # For each set of labels in `by`, the name of its column if it has one.
    _by: tuple[str | None, ...] = ()
    # The matrix of responses, for as long as the rows are kept.
    _responses: Array = None

    _statistics = ("cov",)

    @property
    def keys(self) -> list[Any]:
        """The responses' positions or names, the sorted group labels, or the rows' positions.

        With several `by` columns, they are the tuples of labels that occur.
        """
        return list(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    @cached_property
    def _numbers(self) -> dict[Any, int]:
        return {key: number for number, key in enumerate(self._keys)}

    def _number(self, key: Any) -> int:
        key = as_label(key)
        if not isinstance(key, Hashable) or key not in self._numbers:
            known = listed([repr(each) for each in self._keys[:100]], 5)
            raise KeyError(f"There is no fit for {key!r}. The keys begin {known}.")
        return self._numbers[key]

    @on_device
    def __getitem__(self, key: Any) -> LinearFit:
        """Return one fit, with all that a `LinearFit` has."""
        fit = self._fits.member(self._number(key))
        if not self._is_of_responses:
            return fit
        columns = replace(fit._sample.columns, response=str(key))
        return replace(fit, _sample=fit._sample._replace(columns=columns))

    @property
    def _is_of_responses(self) -> bool:
        return isinstance(self._fits, Factored) and self._fits.shared is not None

    @cached_property
    @on_device
    def _df_resid(self) -> Array:
        place = place_of(self._fits.coef)
        left = place.asarray(self._fits.nobs) - self._fits.rank
        return place.xp.where(left > 0, left, np.nan)

    @property
    def _df_model(self) -> Array:
        return self._fits.rank - float(self._sample.columns.intercept)

    @cached_property
    @on_device
    def _t(self) -> Array:
        return coefficients.t_statistics(self._fits.coef, self._fits.se)

    @cached_property
    @on_device
    def _p(self) -> Array:
        return tails.t_two_sided(self._t, self._df_resid[:, None])

    @cached_property
    @on_device
    def _ratios(self) -> _Ratios:
        _, explained, unexplained = self._fits.sums
        return _Ratios(*variance_ratios(explained, unexplained, self._df_model, self._df_resid))

    @cached_property
    @on_device
    def _f(self) -> Array:
        if (wald := self._fits.wald) is None:
            return self._ratios.fvalue
        return place_of(wald).xp.where(self._df_model > 0, wald / self._df_model, np.nan)

    def _deliver(self, values: Array) -> Array:
        return values if is_lazy(values) else self._sample.deliver(values)

    @property
    def cov(self) -> str:
        """The covariance in use: "classical", "HC0" to "HC3", or "HAC"."""
        return self._fits.choice.name

    @property
    @on_device
    def coef(self) -> Array:
        """The coefficients, with shape (r, k). `reasons` explains any NaN."""
        return self._deliver(self._fits.coef)

    @property
    @on_device
    def se(self) -> Array:
        """The standard errors of `coef` under the batch's covariance, with shape (r, k)."""
        return self._deliver(self._fits.se)

    @property
    def tvalues(self) -> Array:
        """`coef / se`, with shape (r, k)."""
        return self._deliver(self._t)

    @property
    def pvalues(self) -> Array:
        """Two-sided p-values, with shape (r, k). `table` also has them adjusted across the fits."""
        return self._deliver(self._p)

    @property
    @on_device
    def log10_pvalues(self) -> Array:
        """The base-10 logarithms of `pvalues`, which stay finite where those underflow."""
        return self._deliver(tails.log10_t_two_sided(self._t, self._df_resid[:, None]))

    @property
    def rsquared(self) -> Array:
        """Each fit's R-squared, with shape (r,). It is uncentred if there is no intercept."""
        return self._deliver(self._ratios.rsquared)

    @property
    def rsquared_adj(self) -> Array:
        """Each fit's adjusted R-squared, with shape (r,)."""
        return self._deliver(self._ratios.rsquared_adj)

    @property
    @on_device
    def rse(self) -> Array:
        """Each fit's residual standard error, with shape (r,)."""
        return self._deliver(self._fits.sums.rse)

    @property
    def fvalue(self) -> Array:
        """Each fit's F statistic for all coefficients but the intercept, with shape (r,).

        Under a robust covariance it is the Wald statistic, divided by their number.
        """
        return self._deliver(self._f)

    @property
    @on_device
    def f_pvalue(self) -> Array:
        """The p-values of `fvalue`, with shape (r,)."""
        return self._deliver(tails.f_upper(self._f, self._df_model, self._df_resid))

    @property
    def nobs(self) -> Array:
        """The number of rows in each fit, as float64 with shape (r,)."""
        return self._deliver(np.asarray(self._fits.nobs, dtype=np.float64))

    @property
    @on_device
    def reasons(self) -> Array:
        """Why some of each fit's figures are NaN, as in `table`, or "". A NumPy array of text."""
        return np.array(REASONS, dtype=object)[self._fits.reasons]

    @on_device
    @documented
    def conf_int(self, level: float = 0.95) -> Array:
        """Return the confidence interval of each coefficient of each fit.

        Parameters
        ----------
        {level}

        Returns
        -------
        array, shape (r, k, 2)
            The lower and the upper limits.

        Examples
        --------
        >>> import gpureg as gr
        >>> fits = gr.ols_many([0, 1, 2, 3], {"up": [1.1, 2.9, 4.9, 7.1], "down": [5, 3, 2, 2]})
        >>> fits.conf_int(0.9)[0, 1].round(3)
        array([1.815, 2.185])
        """
        coef, level = self._fits.coef, coefficients.checked_level(level)
        margin = tails.t_criticals(level, self._df_resid)[:, None] * self._fits.se
        return self._deliver(place_of(coef).xp.stack([coef - margin, coef + margin], axis=2))

    @property
    @on_device
    def fitted(self) -> Array:
        """Each row's `offset + X b` under its own fit. Each access reads the rows again.

        The shape is (n,), or that of Y for `ols_many`. A row that was dropped has NaN.
        """
        return self._on_own_rows("fitted")

    @property
    @on_device
    def residuals(self) -> Array:
        """`y - fitted`, unweighted. Each access reads the rows again."""
        return self._on_own_rows("residuals")

    def _on_own_rows(self, what: str) -> Array:
        design, fits = self._sample.rows(), cast(Factored, self._fits)
        design.check_unchanged()
        if fits.shared is None:
            return batch_rows.of_own_fits(design, fits.lines, what)
        fits.check_responses(self._responses)
        rows = InputRows.of(design, guarded=True)
        return batch_rows.of_all_fits(rows, fits.lines, (), what, self._responses)

    @documented
    def predict(
        self, new: Any, *, by: Any = None, offset: Any = None, unseen: Unseen = "raise"
    ) -> Array:
        """Predict the mean response of new rows.

        After `ols_many`, every fit predicts every row. After `ols_by`, the fit of its group does.
        After `ols_rolling`, row i is predicted by the window that ends at row i, so `new` must have
        a row for each window, or one for all. For the latest window, use `fits[-1].predict(new)`.

        Parameters
        ----------
        {new}
        by : array_like, shape (m,), or str, or a list of these, optional
            For `ols_by`, the new rows' groups. By default they are the columns that were fitted by.
        {new_offset}
        unseen : {"raise", "nan"}, default "raise"
            What a row gives whose group, or whose level of a factor, was never seen.

        Returns
        -------
        array, shape (m,), or (m, r) for `ols_many`
            NaN for a row that has a missing value, or that the rows of its fit do not determine.

        Examples
        --------
        >>> import gpureg as gr
        >>> fits = gr.ols_by("body_mass_g ~ flipper_length_mm", gr.datasets.PENGUINS, by="species")
        >>> fits.predict({"species": ["Adelie", "Gentoo"], "flipper_length_mm": [200, 200]}).round()
        array([4031., 4137.])
        """
        opened = self._open_new(new, by, offset, unseen)
        with opened.active():
            return self._predict(opened._screened(), unseen)

    def _open_new(self, new: Any, by: Any, offset: Any, unseen: str) -> Opened:
        check_choice("unseen", unseen, ("raise", "nan"))
        if isinstance(new, Opened):
            return new
        if by is not None and not self._by:
            raise DataError("by is for the predictions of ols_by.")
        if by is None and None in self._by:
            raise DataError("The fits know no column of groups. Pass the new rows' groups as by=.")
        ways = self._by if by is None else by
        if by is not None and not (self._by[1:] and isinstance(by, list | tuple)):
            ways = label_sets(by, new if has_columns(new) else None, None)
        if len(ways) != len(self._by):
            raise DataError(
                f"by has {len(ways)} set(s) of labels, but the fits have {len(self._by)}."
            )
        groups = tuple(("by", way) for way in ways)
        return self._sample.new_design(new, offset, unseen=unseen, groups=groups)

    def _predict(self, design: Design, unseen: str) -> Array:
        with self._sample.active():
            lines = cast(Factored, self._fits).lines
        if self._by:
            return batch_rows.of_own_fits(
                under_keys(design, self._keys, unseen), lines, "predictions"
            )
        rows = InputRows.of(design, guarded=False)
        return batch_rows.of_all_fits(rows, lines, design.columns.roundoff, "predictions")

    @on_device
    def _warnings(self, quiet: str = "") -> list[str]:
        """Say which fits have NaN, for each reason but the one to keep `quiet` about."""
        reasons, messages = self._fits.reasons, []
        found = {reason for reason, n in zip(REASONS, np.bincount(reasons), strict=False) if n}
        for reason in sorted(found - {"", quiet}):
            numbers = np.flatnonzero(reasons == REASONS.index(reason))
            keys = [str(self._keys[i]) for i in numbers[:5]] + [""] * (len(numbers) - 5)
            messages.append(
                f"{reason.capitalize()} in {len(numbers):,} of {len(self):,} fits, which "
                f"leaves NaN in {listed(keys, 5)}."
            )
        return messages

    def _warned(self) -> Self:
        if messages := self._warnings():
            warn(" ".join(messages))
        return self

    def table(self) -> "pd.DataFrame":
        """Return a row for each fit and coefficient, indexed by key and name.

        With several `by` columns, the index has a level for each.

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
        contrasts with it. Errors are NaN with "too many lags", where `lags` is not below the number
        of rows, and under HC2 and HC3 where they depend on a "row of leverage 1". A robust error is
        also NaN where only "rows without residuals" determine its coefficient.

        References
        ----------
        Holm (1979). A simple sequentially rejective multiple test procedure. Scandinavian Journal
        of Statistics 6.

        Benjamini and Hochberg (1995). Controlling the false discovery rate. Journal of the Royal
        Statistical Society B 57.
        """
        import pandas as pd

        with self._sample.active():
            coef, se, t, p = map(to_host, (self._fits.coef, self._fits.se, self._t, self._p))
        each = {
            "coef": coef,
            "se": se,
            "t": t,
            "p": p,
            "p_holm": multiplicity.holm(p),
            "p_bh": multiplicity.benjamini_hochberg(p),
        }
        per_fit = {
            "nobs": self._fits.nobs.astype(int),
            "rsquared": to_host(self._ratios.rsquared),
            "reason": self.reasons,
        }
        columns = {name: values.ravel() for name, values in each.items()}
        columns |= {name: values.repeat(coef.shape[1]) for name, values in per_fit.items()}
        if len(self._by) < 2:
            index = pd.MultiIndex.from_product([self._keys, self.names], names=["key", "name"])
        else:
            titles = [name or f"key{way + 1}" for way, name in enumerate(self._by)]
            labels = [(*key, name) for key in self._keys for name in self.names]
            index = pd.MultiIndex.from_tuples(labels, names=[*titles, "name"])
        return pd.DataFrame(columns, index)

    @on_device
    def summary(self) -> Summary:
        """Return a report of each fit or, if there are over 10, of the coefficients' quartiles."""
        fits, sample = self._fits, self._sample
        what = f"of {sample.columns.response}, one for each group"
        what = "one for each response" if self._is_of_responses else what
        title = f"{len(self):,} linear regression{'s' * (len(self) > 1)}, {what}"
        counted = int(fits.nobs.max() if self._is_of_responses else fits.nobs.sum())
        notes = self._row_notes(
            counted if sample.has_frequencies else sample.n_rows - sample.n_dropped
        )
        factors = sample.encoding.formula.factors if sample.encoding else ()
        if learned := [factor.text for factor in factors if factor.tree.states()]:
            notes.append(
                f"All the fits' rows together set {listed(learned)}, so that every fit has "
                "the same columns."
            )
        notes += self._warnings()
        errors = batches.errors_line(fits.choice.name, fits.choice.lags)
        coef, p = to_host(fits.coef), to_host(self._p)
        if len(self) > _FEW:
            about = [f"{batches.range_of_rows(fits.nobs)} each. table() has every fit.", *errors]
            significant = (multiplicity.benjamini_hochberg(p) < 0.05).sum(axis=0)
            table = batches.quartiles(coef) | {"Fits with p_bh < 0.05": list(map(str, significant))}
            return Summary(title, about, self.names, table, (), notes)
        figures = fits.se, self._t, fits.sums.rse, self._ratios.rsquared
        se, t, rse, rsquared = map(to_host, figures)
        headings = [batches.heading(key, self._by) for key in self._keys]
        each = zip(headings, fits.nobs, coef, se, t, p, rse, rsquared, strict=True)
        return batches.one_by_one(title, errors, self.names, [batches.Fit(*a) for a in each], notes)

    @on_device
    def _record(self) -> Record:
        keys = [list(key) if isinstance(key, tuple) else key for key in self._keys]
        shared = {"design": self._sample.record(), "keys": keys, "by": list(self._by)}
        return shared | self._fits.record()

    @classmethod
    def _read(cls, record: Record) -> Self:
        sample = EstimationSample.read(record["design"])
        by = (None,) * (not record["shared"])
        by = items(record, "by", str, records.NONE) if "by" in record else by
        if len(by) < 2:
            keys = items(record, "keys", *records.LEVEL_TYPES)
        else:
            saved = items(record, "keys", list)
            keys = tuple(items({"keys": key}, "keys", *records.LEVEL_TYPES) for key in saved)
        if bool(by) == bool(record["shared"]) or (by[1:] and {*map(len, keys)} != {len(by)}):
            raise DataError("its keys do not match its groups.")
        return cls(sample, keys, Factored.read(record, sample, len(keys)), by)
