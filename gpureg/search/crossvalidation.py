"""The same search on all rows and on each training set, and the errors that result."""

import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from gpureg.backend.place import Array
from gpureg.backend.threads import SCRATCH_BYTES, in_order
from gpureg.search.condensed import Condensed, Fold, SufficientStatistics

Rule = Literal["min", "1se"]
RULES = get_args(Rule)
_THREADED_CELLS = 4000


class Curve(NamedTuple):
    """The cross-validated error of models in order from the simplest, and its standard error.

    That is NaN for a single split. `by_fold` has a row of errors for each fold, if they were kept.
    """

    mean: Array
    se: Array
    by_fold: Array | None = None

    def choice(self, rule: Rule) -> int:
        """Return the best model or, for "1se", the simplest within a standard error of it."""
        best = int(np.argmin(self.mean))
        if rule == "min" or np.isnan(self.se[best]):
            return best
        return int(np.argmax(self.mean <= self.mean[best] + self.se[best]))


def cross_validate(
    stats: SufficientStatistics, models_of: Callable[[Condensed, threading.Event], Array]
) -> Curve:
    """`models_of` gives a row of intercept and slopes for each model. It may stop when told to."""
    return beside_folds(stats, lambda _: None, models_of)[1]


def beside_folds(
    stats: SufficientStatistics, whole: Callable[[threading.Event], Any],
    models_of: Callable[[Condensed, threading.Event], Array],
) -> tuple[Any, Curve]:  # fmt: skip
    """Cross-validate, and meanwhile run `whole`, the search on all rows. Return both results."""

    def errors(fold: Fold | None, stop: threading.Event) -> Array:
        if fold is None:
            return whole(stop)
        return fold.squares(models_of(fold.training(), stop)) / fold.weight

    cells, results = stats.whole.rows.size, []
    scratch = min(32 * cells, SCRATCH_BYTES // 4)
    with (
        stats.design.progress.stage(len(stats.folds), " folds") as stage,
        in_order(errors, [None, *stats.folds], scratch, threaded=cells > _THREADED_CELLS) as each,
    ):
        found = next(each)
        for result in each:
            results.append(result)
            stage.advance(1)
    return found, curve_over(np.array(results), np.array([fold.weight for fold in stats.folds]))


def curve_over(errors: Array, weights: Array) -> Curve:
    """Summarise a row of mean errors for each fold, whose test rows have these total weights."""
    curve = curve_of(weights @ errors, weights @ np.square(errors), weights.sum(), len(errors))
    return curve._replace(by_fold=errors)


def curve_of(total: Any, squares: Any, weight: float, n_folds: int) -> Curve:
    """Summarise the weighted sums of the folds' errors and of their squares, as glmnet does."""
    mean = total / weight
    variance = np.maximum(squares / weight - mean**2, 0)
    return Curve(mean, np.sqrt(variance / (n_folds - 1 or np.nan)))
