"""What a fit is asked after its coefficients: combinations, adjusted means and marginal effects."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import combinations as pairs_of
from itertools import product
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.profile import WRITTEN, Profile, profiles_of
from gpureg.data.tables.table import InMemory
from gpureg.errors import DataError, check_choice
from gpureg.inference import multiplicity, restrictions
from gpureg.inference.coefficients import Covariance, checked_level
from gpureg.inference.combinations import Combinations, Errors, centred, errors_of, predictions
from gpureg.inference.multiplicity import Adjustment
from gpureg.inference.prediction import Predictor
from gpureg.inference.reference_grid import (
    ReferenceRows,
    check_size,
    reference_rows,
    shown_settings,
)
from gpureg.inference.residuals import FittedRows
from gpureg.inference.settings import Inputs, Setting
from gpureg.likelihood.links import Identity, Link
from gpureg.linalg.solve import Solution
from gpureg.models.inputs import inputs_of
from gpureg.models.parameters import documented
from gpureg.models.profiles import profiles_record
from gpureg.models.result import Result, on_device
from gpureg.report.answers import Answers, table_of
from gpureg.storage.archive import Record

if TYPE_CHECKING:
    import pandas as pd

_RATIOS = {"logit": "Odds ratio", "log": "Ratio of means", "cloglog": "Hazard ratio"}


class MeanModel(NamedTuple):
    """How the mean follows from the linear predictor. The default is least squares."""

    link: Link = Identity()
    # The whitened directions in which separation leaves the coefficients free.
    unbounded: Array | None = None
    is_least_squares: bool = True
    # For a response of two labels, the one whose probability is modelled.
    event: Any = None


class Asking(Result):
    """Functions of the coefficients, with errors under the fit's covariance."""

    if TYPE_CHECKING:
        nobs: int
        _solution: Solution
        _covariance: Covariance

        @property
        def _sigma(self) -> Array: ...
        @cached_property
        def _predictor(self) -> Predictor: ...
        def _df_of(self, matrix: Array) -> Array: ...
        def _rows(self) -> FittedRows: ...

    @property
    def _mean_model(self) -> MeanModel:
        return MeanModel()

    @property
    def _absorbed_inputs(self) -> set[str]:
        """The columns that also act through absorbed effects, whose errors are not known."""
        return set()

    def _input_rows(self) -> Design:
        """Return the fitted rows with their inputs as they were given, unless they have changed."""
        design = self._sample.rows()
        design.check_unchanged()
        return design

    def _averaged_rows(self) -> Design:
        """Return the rows over which marginal effects average `_predictor` plus the offset."""
        return self._input_rows()

    def _predictions_at(self, reference: ReferenceRows) -> Combinations:
        """Return the linear predictor in rows of the design that stand for adjusted means.

        Differences on the scale of the link do without this, since any constant cancels in them.
        """
        return predictions(self._predictor, reference.rows, reference.offset)

    @property
    def _inputs(self) -> Inputs:
        # Cached, this would make a cycle that keeps the rows in memory after the fit is dropped.
        return inputs_of(self._sample, lambda: self._profiles)

    @cached_property
    @on_device
    def _profiles(self) -> Mapping[str, Profile]:
        if self._sample.profiles is not None:
            return self._sample.profiles
        if self._sample.design is None:
            raise DataError(
                "This result has no rows, and was saved without the means of its inputs. Give "
                "each number's value with at=, and any offset with offset=, or fit the model again."
            )
        inputs = self._inputs
        names = list(inputs.users) if self._sample.encoding is None else inputs.names
        return profiles_of(self._input_rows(), names, inputs.offsets.get(WRITTEN))

    def _profiles_record(self) -> Record:
        """Saving reads a formula's rows if they are in memory, and never a file or a Dask graph."""
        sample = self._sample
        in_memory = sample.design is not None and isinstance(sample.design.chunks, InMemory)
        is_known = sample.profiles is not None or "_profiles" in vars(self)
        if is_known or (in_memory and sample.encoding is not None):
            # Rows that have changed since the fit do not keep it from being saved.
            with suppress(DataError):
                return {"profiles": profiles_record(self._profiles)}
        return {}

    def _errors(self, gradients: Array) -> Errors:
        return errors_of(gradients, self._solution, self._covariance, self._mean_model.unbounded)

    def _answers(self, values: Array, gradients: Array, errors: Errors) -> Answers:
        se, df = errors.se * float(self._sigma), np.full(len(values), math.inf)
        if (known := errors.se > 0).any():
            # Back from the centred design's coefficients to `coef`.
            matrix = 2 * gradients[known] - centred(self._solution, gradients[known])
            df[known] = self._df_of(matrix * ~to_host(self._solution.aliased))
        return Answers(values, se, df, shows_df=self._covariance.name == "CR2")

    def _determined(self, found: Combinations) -> Answers:
        errors = self._errors(found.gradients)
        values = np.where(errors.determined & ~errors.unbounded, found.values, np.nan)
        return self._answers(values, found.gradients, errors)

    @on_device
    @documented
    def estimate(self, combinations: Any, level: float = 0.95) -> "pd.DataFrame":
        """Estimate linear combinations of the coefficients, each with its test against 0.

        Parameters
        ----------
        combinations : str, or list of str, or array_like, shape (r, k)
            Sums such as "a + 2 * b, a - b", the name of a term for each of its coefficients, or a
            matrix with a row for each. "a = b" stands for a - b. The columns of a pandas matrix are
            matched by name.
        {level}

        Returns
        -------
        pandas.DataFrame
            The columns estimate, se, t, p, lower and upper, on the scale of the link. Where tests
            use the normal distribution, t is z. A combination is NaN if it depends on which aliased
            column was left out, or on a separated one.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
        >>> fit.estimate("Intercept + 4 * x1")[["estimate", "se"]].round(3)
                            estimate     se
        Intercept + 4 * x1       9.0  0.173
        """
        names, matrix, constants = restrictions.combinations(combinations, self._sample.columns)
        values = matrix @ to_host(self._solution.coef) + constants
        found = Combinations(values, centred(self._solution, matrix))
        return table_of(self._determined(found).tests(checked_level(level)), {None: names})

    def _reference(
        self, name: str, by: Any, at: Any, offset: float | None, *, for_differences: bool = False
    ) -> ReferenceRows:
        if offset is not None and not (isinstance(offset, Real) and math.isfinite(offset)):
            raise DataError(f"offset must be one number, such as 0; got {offset!r}.")
        given = self._inputs.read(at)
        outer = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
        shown = shown_settings(self._inputs, [*outer, name], given)
        return self._reference_at(shown, given, offset, for_differences=for_differences)

    def _reference_at(
        self,
        shown: dict[str, Setting],
        given: Mapping[str, Setting],
        offset: float | None,
        *,
        for_differences: bool = False,
    ) -> ReferenceRows:
        sample = self._sample
        return reference_rows(
            self._inputs, shown, given, intercept=sample.columns.intercept,
            offset=offset, for_differences=for_differences,
        )  # fmt: skip

    def _titles(self, settings: Mapping[str, Setting]) -> dict[Any, tuple[Any, ...]]:
        inputs = self._inputs
        return {name: inputs.titles(name, each) for name, each in settings.items()}

    def _mean_columns(self, reference: ReferenceRows, level: float) -> dict[str, Array]:
        """Form intervals on the scale of the link, and carry them to that of the response."""
        link, found = self._mean_model.link, self._predictions_at(reference)
        errors = self._errors(found.gradients)
        answers = self._answers(found.values, found.gradients, errors)
        ends = np.array(answers.interval(checked_level(level)))
        with np.errstate(all="ignore"):
            slope = link.slope(found.values)
            # A separated mean is known only where it has reached its limit, such as 0 or 1.
            known = errors.determined & (~errors.unbounded | (np.abs(slope) < 1e-10))
            known &= found.values > link.least
            # An end past the link's range stops there. Past 0, an inverse link's mean is infinite.
            ends = np.maximum(ends, link.least)
            crosses = (slope < 0) & (ends * found.values < 0)
            ends = link.mean(np.where(crosses, 0 * found.values, ends))
            columns = {"estimate": link.mean(found.values), "se": np.abs(slope) * answers.se}
        columns |= {"lower": ends.min(axis=0), "upper": ends.max(axis=0)} | answers.df_column()
        return {name: np.where(known, values, np.nan) for name, values in columns.items()}

    @on_device
    @documented
    def means(
        self,
        name: str,
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        *,
        level: float = 0.95,
        offset: float | None = None,
    ) -> "pd.DataFrame":
        """Return the adjusted mean at each level of a factor, as R's emmeans does.

        The levels of other factors weigh equally, and numbers sit at their means. A generalised
        model is averaged on the scale of its link, and then carried to that of the response.

        Parameters
        ----------
        name : str
            The factor. A number will do if it has only two values, or if `at` gives them.
        by : str or list of str, optional
            Further inputs, for each level of which there are separate means.
        at : mapping of str to a value or a list of values, optional
            The values to use for some inputs. Several are averaged over, unless the input is
            `name` or in `by`.
        {level}
        offset : float, optional
            The whole offset, such as 0 for rates. By default it is at its mean, unless `at` sets
            an input from which it is computed.

        Returns
        -------
        pandas.DataFrame
            The columns estimate, se, lower and upper, indexed by the levels of `by` and then of
            `name`. A mean that the data do not determine, as over an empty cell, is NaN.

        References
        ----------
        Searle, Speed and Milliken (1980). Population marginal means in the linear model: an
        alternative to least squares means. The American Statistician 34.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.ols("body_mass_g ~ flipper_length_mm + species", gr.datasets.PENGUINS)
        >>> fit.means("species")["estimate"].round().to_dict()
        {'Adelie': 4147.0, 'Chinstrap': 3940.0, 'Gentoo': 4414.0}
        """
        reference = self._reference(name, by, at, offset)
        return table_of(self._mean_columns(reference, level), self._titles(reference.shown))

    @on_device
    @documented
    def pairwise(
        self,
        name: str,
        by: str | Sequence[str] | None = None,
        adjust: Adjustment = "tukey",
        *,
        at: Mapping[str, Any] | None = None,
        scale: Literal["link", "response", "ratio"] = "link",
        level: float = 0.95,
        offset: float | None = None,
    ) -> "pd.DataFrame":
        """Compare each two of the adjusted means of `means`: the earlier level less the later one.

        Parameters
        ----------
        name : str
            The factor. A number will do if it has only two values, or if `at` gives them.
        by : str or list of str, optional
            Further inputs. Each of their levels has its own family of comparisons.
        adjust : {"tukey", "bonferroni", "sidak", "scheffe", "holm", "hochberg", "fdr", "none"}
            How p-values and intervals allow for the number of comparisons, by default Tukey's
            way. "holm", "hochberg" and "fdr" (Benjamini-Hochberg) get Bonferroni's intervals.
        at : mapping of str to a value or a list of values, optional
            The values to use for some inputs, as in `means`.
        scale : {"link", "response", "ratio"}, default "link"
            For a generalised model, "response" gives differences of probabilities or means, and
            "ratio" the odds ratios of a logit link or the rate ratios of a log link.
        {level}
        offset : float, optional
            The whole offset, as in `means`. It matters on the scale of the response.

        Returns
        -------
        pandas.DataFrame
            The columns of `estimate`, with a row such as "a - b" for each pair.

        References
        ----------
        Hochberg and Tamhane (1987). Multiple Comparison Procedures. Wiley.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.ols("body_mass_g ~ flipper_length_mm + species", gr.datasets.PENGUINS)
        >>> fit.pairwise("species").loc["Adelie - Gentoo", ["estimate", "p"]].round(3).tolist()
        [-266.81, 0.015]
        """
        check_choice("adjust", adjust, multiplicity.ADJUSTMENTS)
        check_choice("scale", scale, ("link", "response", "ratio"))
        link, level = self._mean_model.link, checked_level(level)
        if scale == "ratio":
            self._ratio_name()
        on_link = scale != "response" or isinstance(link, Identity)
        reference = self._reference(name, by, at, offset, for_differences=on_link)
        labels = self._titles(reference.shown)
        name = list(labels)[-1]
        if not self._absorbed_inputs.isdisjoint(self._inputs.columns_of(name)):
            raise DataError(
                f"The differences along {name} include absorbed effects, whose errors are not "
                "known. Write those effects as terms, before the bar."
            )
        if (n_means := len(labels[name])) < 2:
            raise DataError(f"Pairs need two values of {name}, or more.")
        starts = np.arange(0, len(reference.rows), n_means)[:, None]
        check_size(len(starts) * math.comb(n_means, 2), reference.rows.shape[1])
        first, second = (np.ravel(starts + each) for each in np.triu_indices(n_means, 1))
        if on_link:
            found = predictions(self._predictor, reference.rows, reference.offset)
        else:
            found = self._on_response_scale(self._predictions_at(reference))
        answers = self._determined(found.differences(first, second))
        sign = "/" if scale == "ratio" else "-"
        pairs = tuple(f"{a} {sign} {b}" for a, b in pairs_of(labels[name], 2))
        columns = answers.pairs(n_means, level, adjust)
        if scale == "ratio":
            with np.errstate(over="ignore"):
                columns |= {each: np.exp(columns[each]) for each in ("estimate", "lower", "upper")}
            columns["se"] = columns["se"] * columns["estimate"]
        return table_of(columns, labels | {name: pairs})

    def _on_response_scale(self, found: Combinations) -> Combinations:
        link, errors = self._mean_model.link, self._errors(found.gradients)
        # Even a shift that two means share changes their difference on this scale.
        known = errors.determined & ~errors.unbounded & (found.values > link.least)
        with np.errstate(all="ignore"):
            slopes = np.where(known, link.slope(found.values), np.nan)
            return Combinations(link.mean(found.values), slopes[:, None] * found.gradients)

    def _ratio_name(self) -> str:
        """Return what the exponential of a coefficient is, or raise if it is no ratio."""
        link = self._mean_model.link.name
        response = self._sample.encoding and self._sample.encoding.formula.response
        if link == "identity" and response and response.tree.operation == "log":
            return "Ratio of geometric means"
        if link not in _RATIOS:
            raise DataError(
                f"Ratios need a logit, log or cloglog link, or a response such as log(y). This "
                f"model has the {link} link."
            )
        return _RATIOS[link]

    @on_device
    @documented
    def marginal_effects(
        self, level: float = 0.95, *, at: Mapping[str, Any] | None = None
    ) -> "pd.DataFrame":
        """Return each input's average effect on the mean or the probability, with its error.

        For a number this is the exact slope through all of its terms and the offset, and for a
        factor the change from its baseline. Errors are by the delta method. The change to or from a
        separated level has no error. Any other effect that separation or aliasing leaves open is
        NaN, and so is one that runs through absorbed effects.

        Parameters
        ----------
        {level}
        at : mapping of str to a value or a list of values, optional
            Values that some inputs take in every row, while the others stay as they were observed.

        Returns
        -------
        pandas.DataFrame
            The columns effect, se, z (t for least squares), p, lower and upper, with a row for each
            numeric input and for each level but the baseline. Each input with several values in
            `at` adds an outer level to the index.

        References
        ----------
        Wooldridge (2010). Econometric Analysis of Cross Section and Panel Data, 2nd edition,
        chapter 15. MIT Press.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.logit([0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 1, 1])
        >>> fit.marginal_effects()["effect"].round(3).to_dict()
        {'x1': 0.308}
        """
        from gpureg.likelihood.margins import Margin, margins, settled

        inputs, model, level = self._inputs, self._mean_model, checked_level(level)
        given, rows = inputs.read_columns(at), cache(self._averaged_rows)
        sizes = [len(each.labels) for each in given.values()]
        check_size(math.prod(sizes) * len(self.names), len(self.names))
        found: list[Margin] = []
        for cell in product(*map(range, sizes)):
            own = {name: given[name].one(i) for name, i in zip(given, cell, strict=True)}
            found += margins(
                inputs, self._sample.columns, self._predictor, model.link, rows, own,
                self._absorbed_inputs,
            )  # fmt: skip
        answers = self._answers(*settled(found, self._solution, self._covariance, model.unbounded))
        outer = {name: each for name, each in self._titles(given).items() if len(each) > 1}
        names = tuple(margin.name for margin in found[: len(found) // math.prod(sizes)])
        headings = {"estimate": "effect", "t": "t" if model.is_least_squares else "z"}
        columns = {headings.get(key, key): each for key, each in answers.tests(level).items()}
        return table_of(columns, {**outer, None: names})
