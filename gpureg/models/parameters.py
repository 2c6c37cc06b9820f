"""The descriptions of the parameters that fitters and methods share, written once."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any, Literal, TypeVar, cast

from gpureg.backend.calls import one_call
from gpureg.errors import FormulaError

Missing = Literal["drop", "raise"]
Cov = Literal["classical", "HC0", "HC1", "HC2", "HC3", "HAC", "DK", "cluster", "CR2", "CR3"]
Unseen = Literal["raise", "nan"]
Documented = TypeVar("Documented")
Fitter = TypeVar("Fitter", bound=Callable[..., Any])

SHARED = {
    "X": """X : array_like or table, shape (n, p), or str
    The predictors, without a column for the intercept, or a formula such as "y ~ x + g".
    One dimension means one column. A table's text and categories become dummy columns.
    A formula may also be passed as `formula=`.""",
    "y": """y : array_like, shape (n,), or table
    The response. After a formula it is the data: a table, a list of tables, a path, a glob
    or the result of `gpureg.csv`. The data may also be passed as `data=`.""",
    "weights": """weights : array_like, shape (n,), or str, optional
    Precision weights, the name of their column, or arithmetic such as "1 / variance". A row
    of weight 0 is left out.""",
    "frequencies": """frequencies : array_like, shape (n,), or str, optional
    How many times each row counts, in whole numbers, or the name of that column. The result is
    that of repeating the rows. Random folds keep a row's copies together.""",
    "offset": """offset : array_like, shape (n,), or str, optional
    A known part of the linear predictor, the name of its column, or arithmetic such as
    "log(exposure)". It adds to any offset() in the formula.""",
    "intercept": """intercept : bool, default True
    Whether to fit an intercept. For `(X, y)` only: in a formula, write "0 +" for none.""",
    "names": """names : sequence of str, optional
    A name for each column of X. By default they are a table's own, or x1, x2 and so on.
    For `(X, y)` only.""",
    "missing": """missing : {"drop", "raise"}, optional
    What to do with a row that has a missing value. The default is "drop" with a formula
    and "raise" with `(X, y)`. Infinity always raises.""",
    "device": """device : str, optional
    Where the work runs, by default where the input is. "cpu", "cuda" and "cuda:1" insist.
    "auto" takes a GPU with fast float64 for at least 200 columns and 2e11 operations.
    Wherever it runs, the result's arrays are in the input's library and on its device.""",
    "progress": """progress : bool, optional
    Whether to show a progress bar. By default one appears after two seconds, on a terminal
    or in a notebook.""",
    "cov": """cov : str
    The covariance of the coefficients, by default "classical". "HC0" to "HC3" allow for
    unequal variances, "HAC" (Newey-West) also for autocorrelation, and "DK" (Driscoll-Kraay)
    also for dependence among the rows of a period. "cluster" is implied by `cluster`, and
    "CR2" and "CR3" correct it for few or unequal clusters.""",
    "cluster": """cluster : array_like, shape (n,), or str, or a list of these, optional
    Each row's cluster, or the name of that column, for errors that allow for correlation
    within clusters. Several give multiway clustering.""",
    "lags": """lags : int, optional
    The longest lag with a weight. The default is floor(4 (n / 100)^(2/9)) for "HAC", and
    floor(T^(1/4)) for "DK" with T periods.""",
    "time": """time : array_like, shape (n,), or str, optional
    Each row's period, as numbers or dates, or the name of that column. "DK" needs it. For
    "HAC" it gives the order and the gaps, and without it the rows are consecutive.""",
    "absorb": """absorb : array_like, shape (n,), or str, or a list of these, optional
    Effects to absorb: each row's label, or the name of that column. In a formula they follow a
    bar, as in "y ~ x | a + b:c + d[t]". They take the place of the intercept.""",
    "new_absorb": """absorb : array_like, shape (m,), or a list of these, optional
    The new rows' labels, for the effects that the fit was given as arrays.""",
    "cv": """cv : int, or array_like, shape (n,), or str, default 10
    The folds for cross-validation: their number, a label for each row, or a column's name.""",
    "cv_or_loo": """cv : int, or array_like, shape (n,), or str, default 10
    The folds for cross-validation: their number, a label for each row, a column's name, or
    "loo" to leave out one row at a time.""",
    "seed": """seed : int, default 0
    Decides which rows go into which fold, when `cv` is a number.""",
    "rule": """rule : {"min", "1se"}, default "min"
    Take the model with the least cross-validated error, or the simplest one within a
    standard error of that.""",
    "standardize": """standardize : bool, default True
    Whether to scale each column by its standard deviation first. The coefficients are in
    the data's units either way.""",
    "level": """level : float, default 0.95
    The coverage of the intervals, between 0 and 1.""",
    "new": """new : array_like, shape (m, p), or table
    The new rows, in any form that a fitter takes, a path included. Columns are matched by
    name if both sides have names, and otherwise by position.""",
    "new_offset": """offset : float, or array_like, shape (m,), or str, optional
    The new rows' offsets. A model that was fitted with an offset needs them, unless `new`
    has the columns that the fitted one was made of. They replace the fit's `offset` option
    or, if it had none, the formula's offset().""",
    "unseen": """unseen : {"raise", "nan"}, default "raise"
    What a row gives whose factor has a level that the fit never saw.""",
    "new_weights": """weights : float, or array_like, shape (m,), or str, optional
    For a prediction interval, the new rows' weights. A weighted fit needs them, unless
    `new` has a column with the fitted weights' name.""",
}

_MARK = re.compile(r"^( *)\{(\w+(?:, \w+)*)\}$", re.MULTILINE)


def documented(target: Documented) -> Documented:
    """Replace each line such as `{weights, offset}` in a docstring by those entries of `SHARED`.

    It changes the docstring and returns the same object, so calls cost nothing. It goes on a
    function, a method or a class, and either above or below `@property` and other decorators::

        @documented
        def ridge(X, y, *, penalty=None, cv=10, seed=0):
            '''Fit ridge regression.

            Parameters
            ----------
            {X, y}
            penalty : float, optional
                A parameter of its own is written out, in the order of the signature.
            {cv_or_loo, seed}
            '''

    A key is the parameter's name, but for `cv_or_loo`, and those that start with `new_`.
    """
    # Under python -OO there are no docstrings.
    if target.__doc__:
        target.__doc__ = _MARK.sub(_entries, target.__doc__)
    return target


def fitter(function: Fitter) -> Fitter:
    """Do as `documented`, and let `formula=` and `data=` stand for the first two arguments."""

    @wraps(documented(function))
    def call(*arguments: Any, **options: Any) -> Any:
        if "formula" in options or "data" in options:
            arguments = _formula_and_data(function.__name__, arguments, options)
        with one_call():
            return function(*arguments, **options)

    return cast(Fitter, call)


def _formula_and_data(
    name: str, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, ...]:
    """Take the two keywords out of `options`. An argument without one stands for the other."""
    keywords = [key for key in ("formula", "data") if key in options]
    if len(keywords) + len(arguments) != 2:
        raise TypeError(f"{name}() takes a formula and the data once each, or else X and y.")
    formula, data = (
        options.pop(key) if key in keywords else arguments[0] for key in ("formula", "data")
    )
    if not isinstance(formula, str):
        raise FormulaError(
            f'data= goes with a formula, which is text such as "y ~ x"; got '
            f"{type(formula).__name__}."
        )
    return formula, data


def _entries(mark: re.Match[str]) -> str:
    indent, keys = mark.groups()
    return "\n".join(indent + line for key in keys.split(", ") for line in SHARED[key].split("\n"))
