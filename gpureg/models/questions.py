"""How a fit whose coefficients have a covariance is shown: its figures and its summary's rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.errors import DataError, check_choice
from gpureg.inference.points import diagnostic_points
from gpureg.inference.reference_grid import ReferenceRows
from gpureg.inference.residuals import FittedRows
from gpureg.inference.restrictions import columns_named
from gpureg.models import dummies
from gpureg.models.asking import Asking
from gpureg.models.parameters import documented
from gpureg.models.result import on_device
from gpureg.report import plots
from gpureg.report.summary import Summary


class Questions(Asking):
    """The part of `WaldFit` that estimates functions of the coefficients, and draws them."""

    _axis_titles: ClassVar[plots.AxisTitles] = plots.OF_ANY_LIKELIHOOD

    if TYPE_CHECKING:
        predict: ClassVar[Callable[..., Array]]

        @property
        def rank(self) -> int: ...
        @property
        def coef(self) -> Array: ...
        def conf_int(self, level: float = 0.95) -> Array: ...
        def _critical(self, level: float) -> float: ...
        def _with_leverage(self, rows: FittedRows) -> FittedRows: ...

    def _without_controls(self, summary: Summary) -> Summary:
        """Replace the rows of each large factor, in a summary with one for each name, by a note."""
        if not (terms := dummies.controls(self._sample)):
            return summary
        hidden = {j for term in terms for j in term.columns}

        def kept(cells: Sequence[str]) -> list[str]:
            return [cell for j, cell in enumerate(cells) if j not in hidden]

        counts = " and ".join(f"the {len(t.columns):,} coefficients of {t.name}" for t in terms)
        return replace(
            summary,
            labels=kept(summary.labels),
            table={heading: kept(cells) for heading, cells in summary.table.items()},
            notes=[f"Not shown: {counts}. table() has them all.", *summary.notes],
        )

    @on_device
    def plot(self) -> Any:
        """Draw the standard diagnostic panels.

        In the four panels of residuals the most notable rows are labelled, and large data shows as
        a random sample of about 4,000 rows and the most extreme ones. The panels of a binary
        outcome count every row.

        Returns
        -------
        matplotlib.figure.Figure
            Residuals against fitted values, normal quantiles, scale and location, and leverage.
            For a response of two labels: binned residuals, calibration and the ROC curve.
        """
        from gpureg.inference.calibration import probability_bins
        from gpureg.report import binary

        rows: Any = self._rows()
        model, response = self._mean_model, self._sample.columns.response
        if model.event is not None:
            bins = probability_bins(rows, model.link.mean, rows.response.values)
            return binary.diagnostics(bins, self.nobs, f"{response} = {model.event}")
        points = diagnostic_points(self._with_leverage(rows), model.link.direction)
        return plots.diagnostics(points, self.nobs, self.rank, response, self._axis_titles)

    @documented
    def plot_coef(
        self,
        names: str | Sequence[str] | None = None,
        level: float = 0.95,
        *,
        scale: Literal["link", "ratio"] = "link",
        ax: Any = None,
    ) -> Any:
        """Draw coefficients with their confidence intervals.

        A term such as `treated:C(period, ref=3)` is drawn as an event study, with the periods along
        the x axis and the reference at 0. That is the default if the model has one such term.

        Parameters
        ----------
        names : str or list of str, optional
            The columns or whole terms to show. By default they are all but the intercept and the
            dummies of large factors.
        {level}
        scale : {"link", "ratio"}, default "link"
            "ratio" draws `exp(coef)` on a logarithmic axis, for odds ratios or rate ratios.
        ax : matplotlib.axes.Axes, optional
            Where to draw, instead of in a new figure.

        Returns
        -------
        matplotlib.figure.Figure
            A point and a bar for each column.
        """
        from gpureg.report import estimates

        check_choice("scale", scale, ("link", "ratio"))
        sample, ratio = self._sample, self._ratio_name() if scale == "ratio" else None
        coef, limits = to_host(self.coef), to_host(self.conf_int(level))
        names = [names] if isinstance(names, str) else [] if names is None else list(names)
        controls = [] if names else dummies.controls(sample)
        if names:
            chosen = columns_named(names, sample.columns)
            events = dummies.event_terms(sample, alone=True)
            events = [
                each
                for each in events
                if list(each.term.columns) == chosen or [each.term.name] == names
            ]
        else:
            hidden = {j for term in controls for j in term.columns}
            slopes = range(sample.columns.intercept, len(coef))
            chosen = [j for j in slopes if j not in hidden] or [0]
            events = dummies.event_terms(sample)
        # The arms of a trial, with a reference among them, are no periods.
        events = [
            each for each in events if _are_periods(each.levels) or (names and each.is_interaction)
        ]
        if len(events) == 1:
            term, along, levels, reference, _ = events[0]
            coef, limits = (
                np.insert(x[term.columns], reference, 0, axis=0) for x in (coef, limits)
            )
            shown = estimates.Coefficients(levels, coef, limits, level, ratio)
            return estimates.event_study(shown, reference, term.name, along, ax)
        labels = [sample.columns.names[j] for j in chosen]
        shown = estimates.Coefficients(labels, coef[chosen], limits[chosen], level, ratio)
        return estimates.coefficients(shown, [term.name for term in controls], ax)

    @on_device
    @documented
    def plot_effect(
        self,
        name: str,
        level: float = 0.95,
        *,
        by: str | None = None,
        at: Mapping[str, Any] | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw the adjusted means of `means` along one input, and say where the others are held.

        Other numbers sit at their means, and the levels of other factors weigh equally.

        Parameters
        ----------
        name : str
            A column of the data, which moves through all the terms that use it.
        {level}
        by : str, optional
            An input that gets a curve for each of its levels, of which there may be 10. A number
            is taken at its mean, and halfway from there to each end of its range.
        at : mapping of str to a value or a list of values, optional
            The values to use for some inputs. For a number that is `name`, they give the range.
        ax : matplotlib.axes.Axes, optional
            Where to draw, instead of in a new figure.

        Returns
        -------
        matplotlib.figure.Figure
            The mean and its confidence band. A linear fit adds partial residuals for a sample of
            rows and, if it has no weights and there is one curve, the prediction band.
        """
        from gpureg.models import effects
        from gpureg.report import estimates

        inputs, model, sample = self._inputs, self._mean_model, self._sample
        given = inputs.read(at)
        name, axis = effects.axis_of(inputs, name, given)
        shown = dict([] if by is None else [effects.groups_of(inputs, by, given)])
        labels = [
            f"{key} = {effects.shown_value(x)}"
            for key, own in self._titles(shown).items()
            for x in own
        ]
        if name in shown:
            raise DataError(f"{name} is named twice.")
        if len(labels) > len(estimates.COLOURS):
            raise DataError(
                f"{by} has {len(labels):,} levels, and the limit is {len(estimates.COLOURS)} "
                "curves. Choose some with at=."
            )
        reference = self._reference_at(shown | {name: axis}, given, None)
        found = self._mean_columns(reference, level)
        fit, se, lower, upper = (
            found[key].reshape(-1, len(axis.labels)) for key in ("estimate", "se", "lower", "upper")
        )
        curves, points = [], self._partial_residuals(reference, fit)
        for i, label in enumerate(labels or [""]):
            bands = {f"{100 * level:g}% confidence": (lower[i], upper[i])}
            # Under weights, the prediction interval differs from row to row.
            if model.is_least_squares and not sample.weighted and not labels:
                margin = self._critical(level) * np.hypot(se[i], float(self._sigma))
                bands[f"{100 * level:g}% prediction"] = (fit[i] - margin, fit[i] + margin)
            curves.append(estimates.Curve(label, fit[i], bands, points[i]))
        held = effects.held_text(
            self._titles(reference.others), has_offset=reference.has_mean_offset
        )
        held += f" With {100 * level:g}% confidence intervals." if labels else ""
        response = sample.columns.response
        response = response if model.event is None else f"Probability of {response} = {model.event}"
        effect = estimates.Effect(
            name, response, inputs.titles(name, axis), axis.is_factor, curves, held.strip()
        )
        return estimates.effect(effect, ax)

    def _partial_residuals(
        self, reference: ReferenceRows, fit: Array
    ) -> list[tuple[Array, Array] | None]:
        """Return, for each curve of a least-squares fit, a sample of the rows that belong to it."""
        from gpureg.data.design.sampling import raw_sample
        from gpureg.models import effects

        *outer, (name, axis) = reference.shown.items()
        none: list[tuple[Array, Array] | None] = [None] * len(fit)
        if (
            not self._mean_model.is_least_squares
            or self._sample.design is None
            or not reference.shown.keys() <= self._inputs.users.keys()
            or not all(setting.is_factor for _, setting in outer)
        ):
            return none
        observed = raw_sample(self._input_rows(), effects.SAMPLE_ROWS)
        residuals = effects.residuals_of(observed, self.predict)
        x, curve = effects.positions_of(observed.columns[name], axis), np.zeros(len(residuals))
        for key, setting in outer:
            curve = effects.positions_of(observed.columns[key], setting)
        return [
            effects.partial_residuals(x[curve == i], residuals[curve == i], axis, own)
            for i, own in enumerate(fit)
        ]


def _are_periods(levels: Sequence[Any]) -> bool:
    """Numbers are, and so are labels with a digit, such as dates and "2020Q1"."""
    return all(isinstance(x, Real) or any(map(str.isdigit, str(x))) for x in levels)
