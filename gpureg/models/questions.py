"""What can be asked of a fit whose coefficients have a covariance."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from gpureg.backend.place import Array, to_host
from gpureg.errors import DataError
from gpureg.formula.terms import unknown_name
from gpureg.inference.points import diagnostic_points
from gpureg.inference.residuals import FittedRows
from gpureg.models import effects
from gpureg.models.parameters import documented
from gpureg.models.result import Result, on_device
from gpureg.report import plots
from gpureg.report.tables import Interval


class Questions(Result):
    """The part of `WaldFit` that estimates functions of the coefficients, and draws them."""

    _axis_titles: ClassVar[plots.AxisTitles] = plots.OF_ANY_LIKELIHOOD

    if TYPE_CHECKING:
        nobs: int
        predict_interval: ClassVar[Callable[..., Interval]]

        @property
        def rank(self) -> int: ...
        @property
        def coef(self) -> Array: ...
        def conf_int(self, level: float = 0.95) -> Array: ...
        def _rows(self) -> FittedRows: ...

    @on_device
    def plot(self) -> Any:
        """Draw the four standard diagnostic panels, with the most notable rows labelled.

        Large data shows as a random sample of about 4,000 rows, and the most extreme rows.

        Returns
        -------
        matplotlib.figure.Figure
            Residuals against fitted values, normal quantiles, scale and location, and leverage.
        """
        points, response = diagnostic_points(self._rows()), self._sample.columns.response
        return plots.diagnostics(points, self.nobs, self.rank, response, self._axis_titles)

    @documented
    def plot_coef(self, names: list[str] | None = None, level: float = 0.95) -> Any:
        """Draw coefficients with their confidence intervals.

        Parameters
        ----------
        names : list of str, optional
            The columns to show. By default they are all but the intercept.
        {level}

        Returns
        -------
        matplotlib.figure.Figure
            A point and a bar for each column.
        """
        every = {name: j for j, name in enumerate(self.names)}
        names = [names] if isinstance(names, str) else names
        names = names or self.names[self._sample.columns.intercept :] or self.names
        for name in set(names) - set(every):
            raise DataError(unknown_name(str(name), every, "The model"))
        chosen = [every[name] for name in names]
        return plots.coefficients(
            names, to_host(self.coef)[chosen], to_host(self.conf_int(level))[chosen], level
        )

    @on_device
    @documented
    def plot_effect(self, name: str, level: float = 0.95) -> Any:
        """Draw the predictions along one input, with the others at their median or commonest level.

        Parameters
        ----------
        name : str
            A column of the data, which moves through all the terms that use it.
        {level}

        Returns
        -------
        matplotlib.figure.Figure
            The mean and its confidence band. A linear fit adds partial residuals for a sample of
            rows and, if it has no weights, the prediction band.
        """
        return plots.effect(self._effect(effects.sweep_of(self._sample, name), level))

    def _effect(self, sweep: effects.Sweep, level: float) -> plots.Effect:
        mean = self.predict_interval(sweep.new, level=level, offset=sweep.offset)
        bands = {f"{100 * level:g}% confidence": (mean.lower, mean.upper)}
        response = self._sample.columns.response
        return plots.Effect(sweep.name, response, sweep.grid, mean.fit, bands, points=None)
