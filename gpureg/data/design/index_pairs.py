"""Splits as scikit-learn gives them: for each, the indices of its training and its test rows."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gpureg.backend.place import Array, to_host
from gpureg.data.tables.containers import has_rows
from gpureg.errors import DataError

# Splits times rows. A splitter such as LeavePOut can go on almost without end.
MOST_CELLS = 500_000_000


def is_splitter(cv: Any) -> bool:
    return hasattr(cv, "split") and hasattr(cv, "get_n_splits")


def is_pairs(cv: Any) -> bool:
    first = cv[0] if isinstance(cv, list | tuple) and cv else None
    return isinstance(first, list | tuple) and len(first) == 2 and all(map(has_rows, first))


def pairs_of(cv: Any, y: Array) -> Iterator[Any]:
    """Yield the splits of a splitter, which sees the response but no predictor, or of a list."""
    if not is_splitter(cv):
        _check_size(len(cv), len(y))
        yield from cv
        return
    rows = np.broadcast_to(0.0, (len(y), 1))
    try:
        _check_size(cv.get_n_splits(rows, y), len(y))
        yield from cv.split(rows, y)
    except DataError:
        raise
    except (TypeError, ValueError) as error:
        raise DataError(
            f"cv, a {type(cv).__name__}, could not split the rows: {error} If it needs groups or "
            "the predictors, pass its splits: cv=splitter.split(X, y, groups)."
        ) from error


def _check_size(n_splits: int, n_rows: int) -> None:
    if n_splits * n_rows > MOST_CELLS:
        raise DataError(
            f"cv has {n_splits:,} splits of {n_rows:,} rows, and the limit on their product is "
            f"{MOST_CELLS:,}. Pass fewer splits, a number of folds, or a label for each row."
        )


def counts_of(pairs: Iterable[Any], n_rows: int) -> Array:
    """Return how often each split trains and tests on each row, with shape (splits, 2, rows)."""
    counts = []
    for pair in pairs:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise DataError("Each split in cv must be a pair: the training rows and the test rows.")
        counts.append(np.stack([_tally(rows, n_rows) for rows in pair]))
    if not counts:
        raise DataError("cv gives no splits.")
    return np.stack(counts)


def _tally(given: Any, n_rows: int) -> Array:
    rows = to_host(given) if hasattr(given, "__dlpack__") else np.asarray(given)
    if rows.dtype == bool and rows.shape == (n_rows,):
        return rows.astype(np.uint8)
    are_indices = rows.ndim == 1 and (rows.dtype.kind in "iu" or not rows.size)
    if not are_indices or (rows.size and not 0 <= rows.min() <= rows.max() < n_rows):
        raise DataError(
            f"A split in cv must hold row numbers from 0 to {n_rows - 1:,}, or a truth value for "
            "each row."
        )
    tally = np.bincount(rows.astype(np.intp), minlength=n_rows)
    return tally.astype(np.uint8 if tally.max() < 256 else np.int64)


def as_partition(counts: Array) -> Array | None:
    """Return each row's fold, if one split tests on it and all the others train on it."""
    labels = np.full(counts.shape[2], -1)
    for fold, (training, test) in enumerate(counts):
        if test.max() > 1 or (training != 1 - test).any() or (labels[test > 0] >= 0).any():
            return None
        labels[test > 0] = fold
    return labels if labels.min() >= 0 else None
