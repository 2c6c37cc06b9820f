"""Collinearity, influence and cross-validation, as methods of a fit."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gpureg.data.design.splits import FoldChoice, choose_folds, is_one_out
from gpureg.inference.collinearity import collinearity_notes, inflation
from gpureg.inference.influence import MEASURES, influence_measures
from gpureg.inference.residuals import FittedRows
from gpureg.linalg.condition import condition_number
from gpureg.linalg.solve import Solution
from gpureg.models.parameters import documented
from gpureg.models.result import Result, on_device
from gpureg.report.tables import Influence, frame

if TYPE_CHECKING:
    import pandas as pd

    from gpureg.search.crossvalidation import Curve


class Diagnostics(Result):
    """The part of `WaldFit` that judges the design, the rows and the predictions."""

    if TYPE_CHECKING:
        _solution: Solution

        def _rows(self) -> FittedRows: ...
        def _rows_with(self, groups: tuple[tuple[str, Any], ...]) -> FittedRows: ...

    @cached_property
    @on_device
    def condition_number(self) -> float:
        """The 2-norm condition number of the kept predictors, centred and scaled alike."""
        return condition_number(self._solution)

    @on_device
    def vif(self) -> "pd.DataFrame":
        """Return each term's generalised variance inflation factor.

        Returns
        -------
        pandas.DataFrame
            The columns gvif, df and gvif_adj, which is `gvif^(1 / (2 df))`. For a term of one
            column, gvif is `1 / (1 - R^2)` of its regression on the others. It is infinite for a
            term in an exact dependency.

        References
        ----------
        Fox and Monette (1992). Generalized collinearity diagnostics. Journal of the American
        Statistical Association 87.
        """
        terms = self._sample.columns.terms
        logs = inflation(self._solution, self._sample.columns)
        df = np.array([len(t.columns) for t in terms])
        columns = {"gvif": np.exp(logs), "df": df, "gvif_adj": np.exp(logs / (2 * df))}
        return frame(columns, [term.name for term in terms])

    def _collinearity_notes(self) -> list[str]:
        return collinearity_notes(self._solution, self._sample.columns, self._sample.encoding)

    @on_device
    def influence(self) -> Influence:
        """Measure each row's leverage and its effect on the fit, in one pass.

        Returns
        -------
        Influence
            Arrays with an entry for each input row.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
        >>> fit.influence().hat.round(3)
        array([0.7, 0.3, 0.3, 0.7])
        """
        rows = self._with_leverage(self._rows())
        vectors = rows.leveraged().map_rows(influence_measures(rows), len(MEASURES))
        return Influence(*vectors, _index=rows.design.row_labels())

    def _with_leverage(self, rows: FittedRows) -> FittedRows:
        """Return the rows with whatever else adds to their leverages."""
        return rows

    @on_device
    @documented
    def cross_validate(self, cv: Any = 10, seed: int = 0) -> "pd.DataFrame":
        """Estimate the error on rows that the model was not fitted to.

        Every fold keeps the levels, knots and breaks of all rows.

        Parameters
        ----------
        {cv_or_loo, seed}

        Returns
        -------
        pandas.DataFrame
            The columns mean and se, and the row mse for the squared error. A generalised model
            adds deviance and, for two labels, error_rate at a probability of one half. Each is a
            mean over the rows under their weights, so for grouped data it is per trial.

        References
        ----------
        Hastie, Tibshirani and Friedman (2009). The Elements of Statistical Learning, 2nd edition,
        section 7.10. Springer.

        Examples
        --------
        >>> import gpureg as gr
        >>> fit = gr.ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
        >>> fit.cross_validate("loo")["mean"].round(4).to_dict()
        {'mse': 0.0658}
        """
        folds = None if is_one_out(cv) else choose_folds(cv, seed)
        rows = self._rows_with(folds.groups if folds else ())
        rows.check()
        names, curve = self._held_out_errors(rows, folds)
        return frame({"mean": curve.mean[: len(names)], "se": curve.se[: len(names)]}, names)

    def _held_out_errors(
        self, rows: FittedRows, folds: FoldChoice | None
    ) -> tuple[list[str], "Curve"]:
        raise NotImplementedError
