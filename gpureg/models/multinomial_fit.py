"""The result of a multinomial logit."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.design.design import Opened
from gpureg.data.tables.containers import is_lazy
from gpureg.errors import check_choice, listed
from gpureg.inference import anova, prediction
from gpureg.inference.coefficients import CovarianceChoice, checked_level, choose_covariance
from gpureg.inference.hypotheses import Test
from gpureg.inference.restrictions import columns_named
from gpureg.likelihood.multinomial.nested import Nested
from gpureg.likelihood.multinomial.sums import Softmax
from gpureg.models import multinomial_margins, records
from gpureg.models.covariance_records import covariance_record, read_covariance
from gpureg.models.multinomial_joint import Estimates, JointFit
from gpureg.models.parameters import Cov, Unseen, documented
from gpureg.models.result import EstimationSample, Result, on_device
from gpureg.report import estimates, numbers
from gpureg.report.summary import Summary
from gpureg.report.tables import frame, frame_of_rows
from gpureg.storage.archive import Record, array, count, field, items

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class MultinomialFit(Result, kind="multinomial"):
    """A multinomial logit, from `multinomial`. It has k design columns and c classes.

    Attributes
    ----------
    deviance : float
        -2 `loglik`.
    null_deviance : float
        The deviance with no predictors, but with the intercepts and the offset if there are any.
    """

    _joint: JointFit
    _classes: tuple[Any, ...]
    # The weight of each class.
    _totals: Array
    deviance: float
    null_deviance: float

    _statistics = (
        "classes", "nobs", "n_dropped", "rank", "df_model", "df_resid", "cov", "deviance",
        "null_deviance", "loglik", "aic", "bic", "aliased", "separated",
    )  # fmt: skip

    def _record(self) -> Record:
        found = self._joint._found
        return {
            "design": self._sample.record(),
            "solution": records.solution_record(found.design),
            **{name: getattr(found, name) for name in ("codes", "coef", "upper", "unbounded")},
            "covariance": covariance_record(self._joint._covariance),
            "classes": self.classes,
            "class_weights": self._totals,
            **{name: getattr(self, name) for name in ("nobs", "deviance", "null_deviance")},
        }

    @classmethod
    def _read(cls, record: Record) -> Self:
        sample = EstimationSample.read(record["design"])
        classes = items(record, "classes", *records.LEVEL_TYPES)
        if len(classes) < 2:
            raise ValueError("it has fewer than two classes.")
        size = len(sample.columns.names) * (len(classes) - 1)
        found = Estimates(
            records.read_solution(record["solution"], sample.columns),
            array(record, "codes", len(classes)),
            array(record, "coef", size),
            array(record, "upper", size, size),
            array(record, "unbounded", size, None),
        )
        if not (found.upper.diagonal() > 0).all():
            raise ValueError("its information is singular.")
        covariance = read_covariance(record["covariance"], size)
        joint = JointFit.of(sample, classes, found, count(record, "nobs", 1), covariance)
        deviances = (field(record, name, float) for name in ("deviance", "null_deviance"))
        return cls(sample, joint, classes, array(record, "class_weights", len(classes)), *deviances)

    def _by_class(self, joint: Array) -> Array:
        """Give the joint coefficients an axis for the design columns, and then one for classes."""
        shaped = joint.reshape(len(self._classes) - 1, -1, *joint.shape[1:]).swapaxes(0, 1)
        return self._sample.deliver(np.ascontiguousarray(shaped))

    @property
    def classes(self) -> list[Any]:
        """The labels of the c classes. The first is the reference, and has no coefficients."""
        return list(self._classes)

    @property
    def coef(self) -> Array:
        """The coefficients, with shape (k, c - 1): a column for each class but the first."""
        return self._by_class(self._joint.coef)

    @property
    def se(self) -> Array:
        """The standard errors of `coef`. They are NaN if it is aliased or separated."""
        return self._by_class(self._joint.se)

    @property
    def tvalues(self) -> Array:
        """`coef / se`, with shape (k, c - 1)."""
        return self._by_class(self._joint.tvalues)

    @property
    def pvalues(self) -> Array:
        """Two-sided p-values, with shape (k, c - 1)."""
        return self._by_class(self._joint.pvalues)

    @property
    def vcov(self) -> Array:
        """The covariance of all k (c - 1) coefficients, one class after another as in `table`."""
        return self._sample.deliver(np.array(self._joint.vcov))

    @property
    def cov(self) -> str:
        """The name of the covariance in use."""
        return self._joint.cov

    @property
    def nobs(self) -> int:
        """The number of rows that were fitted, each counted as often as its frequency says."""
        return self._joint.nobs

    @property
    def rank(self) -> int:
        """The number of coefficients that are not aliased, over all classes."""
        return self._joint.rank

    @property
    def df_model(self) -> int:
        """`rank`, less the intercepts."""
        return self.rank - self._sample.columns.intercept * (len(self._classes) - 1)

    @property
    def df_resid(self) -> int:
        """The residual degrees of freedom, `nobs (c - 1) - rank`."""
        return self.nobs * (len(self._classes) - 1) - self.rank

    @property
    def loglik(self) -> float:
        """The log-likelihood at its maximum or, under separation, its upper limit."""
        return -self.deviance / 2

    @property
    def aic(self) -> float:
        """Akaike's criterion, `2 rank - 2 loglik`."""
        return self.deviance + 2 * self.rank

    @property
    def bic(self) -> float:
        """The Bayesian criterion, `log(nobs) rank - 2 loglik`."""
        return self.deviance + math.log(self.nobs) * self.rank

    @property
    def aliased(self) -> list[str]:
        """The names of the columns that depend on earlier ones, and so have no estimates."""
        flags = self._joint._found.design.aliased
        return [name for name, flag in zip(self.names, flags, strict=True) if flag]

    @property
    def separated(self) -> list[str]:
        """The coefficients with no finite estimate, as "class:column". Their sizes mean nothing."""
        joint = self._joint
        return [name for name, flag in zip(joint.names, joint.is_separated, strict=True) if flag]

    @property
    @on_device
    def fitted(self) -> Array:
        """Each class's probability, with shape (n, c) and NaN in dropped rows, from the rows."""
        design = self._sample.rows()
        design.check_unchanged()
        return self._predicted(Opened(design), "response")

    @documented
    def conf_int(self, level: float = 0.95) -> Array:
        """Return the Wald confidence interval of each coefficient.

        Parameters
        ----------
        {level}

        Returns
        -------
        array, shape (k, c - 1, 2)
            The lower and the upper limits.
        """
        return self._by_class(self._joint.conf_int(level))

    @documented
    def table(self, level: float = 0.95) -> "pd.DataFrame":
        """Return the coefficients with their tests and intervals.

        Parameters
        ----------
        {level}

        Returns
        -------
        pandas.DataFrame
            The columns coef, se, t, p, lower and upper, indexed by class and name.
        """
        import pandas as pd

        index = pd.MultiIndex.from_product([self.classes[1:], self.names], names=["class", "name"])
        return frame(self._joint._table_columns(level), index)

    @documented
    def with_cov(
        self, cov: Cov | None = None, cluster: Any = None, lags: int | None = None, *,
        time: Any = None,
    ) -> Self:  # fmt: skip
        """Return a new fit with the same coefficients and another covariance.

        Parameters
        ----------
        {cov, cluster, lags, time}
        """
        return self._under(choose_covariance(cov, cluster, lags, time), reopen=True)

    def _under(self, choice: CovarianceChoice, *, reopen: bool) -> Self:
        return replace(self, _joint=self._joint._under(choice, reopen=reopen))

    @on_device
    def test(self, hypothesis: Any, values: Any = None) -> Test:
        """Make the Wald test of linear restrictions `R b = q`, under the fit's covariance.

        Parameters
        ----------
        hypothesis : str, or list of str, or array_like, shape (r, k (c - 1))
            Equations in coefficients named "class:column", such as "bus:income = car:income", the
            name of a term or a column that is 0 in every class, or R in the order of `vcov`.
        values : array_like, shape (r,), optional
            With a matrix, q. By default it is 0.

        Returns
        -------
        Test
            The statistic, its degrees of freedom and its p-value.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.multinomial([0, 0, 0, 0, 1, 1, 1, 1], list("aabcabcc"))
        >>> fit.test("x1").df_num, fit.test("b:x1 = c:x1").df_num
        (2, 1)
        """
        return self._joint.test_of(hypothesis, values)

    @on_device
    def anova(self, type: Literal[1, 2, 3] = 2) -> "pd.DataFrame":
        """Return the analysis of deviance, which refits the model without each term in any class.

        With a robust covariance the statistics are Wald's instead, which need no rows, and the
        terms' deviances are NaN.

        Parameters
        ----------
        type : {1, 2, 3}, default 2
            Test each term after the earlier ones (1), after those that do not contain it (2), or
            after all others (3). Type 3 is that of sum coding, however the factors are coded.

        Returns
        -------
        pandas.DataFrame
            The columns df, deviance, chi2 (F with clusters) and p, with a row for each term and
            one for the residuals.
        """
        check_choice("type", type, (1, 2, 3))
        sample, joint, found = self._sample, self._joint, self._joint._found
        own, nested = found.design, None
        if self.cov == "classical":
            sample.rows().check_unchanged()
            nested = Nested(sample.rows(), own, found.codes, self._totals)
        rows, deviances = [], {tuple(range(len(self.names))): self.deviance}
        for _, directions, within in anova.comparisons(own, sample.columns, sample.encoding, type):
            larger, df = anova.spanned(own, within), directions.shape[1] * found.n_odds
            smaller, drop = anova.without(larger, directions), math.nan
            if nested and df:
                if tuple(within) not in deviances:
                    deviances[tuple(within)] = nested.maximise(larger).deviance
                drop = max(nested.maximise(smaller).deviance - deviances[tuple(within)], 0.0)
            test = Test.of(drop, df, math.inf) if nested else joint.nested_test(larger, smaller)
            rows.append((df, drop, test.statistic, test.pvalue))
        rows.append((self.df_resid, self.deviance, math.nan, math.nan))
        names = [*(term.name for term in sample.columns.terms), "Residuals"]
        statistic = "chi2" if math.isinf(joint._df_tests) else "F"
        return frame_of_rows(rows, ("df", "deviance", statistic, "p"), names)

    @on_device
    @documented
    def marginal_effects(
        self, level: float = 0.95, *, at: Mapping[str, Any] | None = None
    ) -> "pd.DataFrame":
        """Return each input's average effect on the probability of each class, with its error.

        For a number this is the exact slope through all of its terms, and for a factor the change
        from its baseline. An input's effects sum to 0 over the classes. They are NaN if aliasing
        leaves them open, or if the input, or one in `at`, has a separated coefficient.

        Parameters
        ----------
        {level}
        at : mapping of str to a value or a list of values, optional
            Values that some inputs take in every row, while the others stay as they were observed.

        Returns
        -------
        pandas.DataFrame
            The columns effect, se, z, p, lower and upper, indexed by class and input. Each input
            with several values in `at` adds an outer level to the index.

        References
        ----------
        Cameron and Trivedi (2005). Microeconometrics, section 15.4. Cambridge University Press.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.multinomial("y ~ g", {"g": list("uuuuvvvv"), "y": list("aabcabcc")})
        >>> fit.marginal_effects()["effect"].round(3).loc[["a", "c"]].tolist()
        [-0.25, 0.25]
        """
        return multinomial_margins.marginal_effects(
            self._sample, self._joint, self._classes, checked_level(level), at
        )

    @documented
    def plot_coef(
        self,
        names: str | Sequence[str] | None = None,
        level: float = 0.95,
        *,
        scale: Literal["link", "ratio"] = "link",
        ax: Any = None,
    ) -> Any:
        """Draw each class's coefficients with their confidence intervals.

        Parameters
        ----------
        names : str or list of str, optional
            Columns or whole terms, in all classes, or coefficients named "class:column". By default
            they are all but the intercepts.
        {level}
        scale : {"link", "ratio"}, default "link"
            "ratio" draws the odds ratios against the first class, on a logarithmic axis.
        ax : matplotlib.axes.Axes, optional
            Where to draw, instead of in a new figure.

        Returns
        -------
        matplotlib.figure.Figure
            A point and a bar for each coefficient that has a finite estimate.
        """
        check_choice("scale", scale, ("link", "ratio"))
        joint, width = self._joint, len(self.names)
        if names is None:
            first = min(int(self._sample.columns.intercept), width - 1)
            chosen = [j for j in range(len(joint.names)) if j % width >= first]
        else:
            names = [names] if isinstance(names, str) else list(names)
            chosen = sorted(columns_named(names, joint._sample.columns))
        coef = np.where(joint.is_separated, np.nan, joint.coef)[chosen]
        ratio = f"Odds ratio against {self._classes[0]}" if scale == "ratio" else None
        labels, limits = [joint.names[j] for j in chosen], joint.conf_int(level)[chosen]
        shown = estimates.Coefficients(labels, coef, limits, level, ratio)
        return estimates.coefficients(shown, [], ax)

    @documented
    def predict(
        self,
        new: Any,
        scale: Literal["response", "link", "class"] = "response",
        *,
        offset: Any = None,
        unseen: Unseen = "raise",
    ) -> Array:
        """Predict the probabilities of the classes in new rows.

        Parameters
        ----------
        {new}
        scale : {"response", "link", "class"}, default "response"
            "link" gives the log odds against the first class, with shape (m, c - 1). "class"
            gives a NumPy array of the likeliest labels, with None in place of NaN.
        {new_offset, unseen}

        Returns
        -------
        array, shape (m, c)
            A column for each of `classes`. A row is NaN if it has a missing value, or if the
            fitted rows do not determine it.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.multinomial([0, 0, 0, 0, 1, 1, 1, 1], list("aabcabcc"))
        >>> fit.predict([0]).round(3), fit.predict([1], "class").tolist()
        (array([[0.5 , 0.25, 0.25]]), ['c'])
        """
        check_choice("scale", scale, ("response", "link", "class"))
        values = self._predicted(self._sample.new_design(new, offset, unseen=unseen), scale)
        if scale != "class":
            return values
        values = np.asarray(values) if is_lazy(values) else to_host(values)
        absent, labels = np.isnan(values[:, 0]), np.array(self._classes)[values.argmax(axis=1)]
        return np.where(absent, None, labels.astype(object)) if absent.any() else labels

    def _predicted(self, opened: Opened, scale: str) -> Array:
        found = self._joint._found
        # This one's own prediction only shows which rows have none.
        checking = replace(
            prediction.predictor_of(found.design, self.nobs), coef=np.ones(len(self.names))
        )
        with opened.active():
            finish = _finisher(opened, found, is_link=scale == "link")
        vectors = prediction.predict(opened, checking, finish, found.n_odds + (scale != "link"))
        if is_lazy(vectors[0]):
            import dask.array as da

            return da.stack(vectors, axis=1, allow_unknown_chunksizes=True)
        with (home := place_of(vectors[0])).active():
            return home.xp.stack(vectors, axis=1)

    @documented
    def summary(self, level: float = 0.95) -> Summary:
        """Return a report that prints as text and renders in a notebook, as the fit itself does.

        Parameters
        ----------
        {level}
        """
        joint, fixed, sample = self._joint, numbers.fixed, self._sample
        title = f"Multinomial regression of {sample.columns.response}, against {self._classes[0]}"
        title += ", with an offset" if sample.offset else ""
        facts = [
            ("Deviance", f"{fixed(self.deviance)}, and {fixed(self.null_deviance)} for the null"),
            (
                "Log-likelihood",
                f"{fixed(self.loglik)}, AIC {fixed(self.aic)}, BIC {fixed(self.bic)}",
            ),
        ]
        if self.cov == "classical" and self.df_model:
            drop = max(self.null_deviance - self.deviance, 0.0)
            p = numbers.p_equals(Test.of(drop, self.df_model, math.inf).pvalue)
            text = f"{numbers.number(drop)} on {self.df_model:,} degrees of freedom, {p}"
            facts.insert(1, ("Likelihood ratio", text))
        notes = [*self._row_notes(self.nobs), *self._warnings(), *joint._covariance.notes]
        table = joint._summary_table(level, "z" if math.isinf(joint._df_tests) else "t")
        return Summary(title, joint._about(), joint.names, table, facts, notes)

    def _warnings(self) -> list[str]:
        notes = []
        if aliased := self.aliased:
            notes.append(
                f"No estimate for {listed(aliased)}: aliased, that is constant or a linear "
                "combination of earlier columns."
            )
        if separated := self.separated:
            notes.append(
                f"Separation: some class can be ruled out for some rows, so {listed(separated)} "
                "have no finite estimate and no standard error. Merge sparse classes or levels."
            )
        return notes


def _finisher(opened: Opened, found: Estimates, *, is_link: bool) -> Callable[..., Any]:
    design = opened.provisional
    place, kernels, model = design.place, design.kernels, found.model(design)
    centre, matrix = place.put(model.centre), prediction.for_rows(model.slopes(found.coef), place)

    def finish(block: Block, checked: Array, _: None) -> tuple[Array, ...]:
        product = kernels.times(block, centre, matrix) + 0 * checked[:, None]
        if not is_link:
            values = Softmax.of(block, product).probabilities
        elif block.offset is None:
            values = product.mT
        else:
            values = product.mT + place.float64(block.offset)
        return tuple(values[c, :] for c in range(values.shape[0]))

    return finish
