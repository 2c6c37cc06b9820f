"""What the estimators that cross-validate share: their splits, scorers and routed metadata."""

import inspect
from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from gpureg.backend.place import Array
from gpureg.errors import DataError
from gpureg.models.parameters import SHARED, documented
from gpureg.sklearn.base import Estimator, beside_x, naming_nan
from gpureg.sklearn.rows import Rows, is_foreign, on_host, scorable, taken

SHARED["splitter"] = """cv : int, splitter or iterable of (train, test), optional
    The folds, by default 5. A number gives consecutive rows, which for classes are stratified.
    By default there are no more folds than the largest class has rows."""


class Metadata(NamedTuple):
    """The further arguments of the splitter and of the scorer."""

    split: dict[str, Any]
    score: dict[str, Any]


class Validated(Estimator):
    """An estimator with `cv`. It chooses by `scoring` if it has that, else by squared error."""

    cv: Any
    _default_scoring = "r2"

    def _validate(self, rows: Rows, metadata: Metadata) -> None:
        raise NotImplementedError

    @documented
    @beside_x
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose the penalty, fit all the rows with it, and return this estimator.

        Parameters
        ----------
        {fit_X, fit_y, sample_weight}
        **params
            Metadata for the splitter and the scorer, if scikit-learn's routing is enabled.
        """
        rows = self._rows(X, y, sample_weight)
        weights = None if sample_weight is None else rows.host_weights()
        with naming_nan(rows):
            self._validate(rows, self._metadata("fit", weights, params))
        return self

    def _metadata(self, method: str, weights: Any, params: dict[str, Any]) -> Metadata:
        weighted = {} if weights is None else {"sample_weight": weights}
        routed = None
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, method, **weighted, **params)
        elif params:
            raise DataError(
                f"{method} takes {', '.join(params)} as metadata, which is only supported if "
                "enable_metadata_routing=True. Set that with sklearn.set_config."
            )
        split = dict(routed.splitter.split) if routed and method == "fit" else {}
        if not self._has_scoring():
            return Metadata(split, weighted)
        if routed:
            return Metadata(split, dict(routed.scorer.score))
        return Metadata(split, weighted if _takes(self._scorer(), "sample_weight") else {})

    def _weighted(self, metadata: Metadata, weights: Array) -> Metadata:
        """Return the metadata with other weights for the scorer, if it takes any."""
        is_routed = get_config()["enable_metadata_routing"] and self._has_scoring()
        if "sample_weight" in metadata.score or (
            not is_routed and _takes(self._scorer(), "sample_weight")
        ):
            return metadata._replace(score=metadata.score | {"sample_weight": weights})
        return metadata

    def _has_scoring(self) -> bool:
        return getattr(self, "scoring", None) not in (None, "warn")

    def _scorer(self) -> Callable[..., float]:
        return get_scorer(self.scoring if self._has_scoring() else self._default_scoring)

    def get_metadata_routing(self) -> MetadataRouter:
        """Return how metadata reaches the splitter and the scorer."""
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        router.add(
            splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split")
        )
        if self._has_scoring():
            scored = MethodMapping().add(caller="fit", callee="score")
            if is_classifier(self):
                scored.add(caller="score", callee="score")
            router.add(scorer=self._scorer(), method_mapping=scored)
        return router

    def _splits(self, rows: Rows, metadata: Metadata) -> list[tuple[Array, Array]]:
        y, numbers = on_host(rows.y), np.arange(rows.X.shape[0])
        X = numbers[:, None] if is_foreign(rows.X) else rows.X
        cv = self.cv
        if cv is None and is_classifier(self):
            cv = int(np.clip(np.unique(y, return_counts=True)[1].max(), 2, 5))
        splits = check_cv(cv, y, classifier=is_classifier(self)).split(X, y, **metadata.split)
        return [(numbers[train], numbers[test]) for train, test in splits]

    def _fold_scorer(self, rows: Rows, test: Array, metadata: Metadata) -> Callable[[Any], float]:
        """Return the function that scores a fitted estimator on the `test` rows."""
        X, y, scorer = scorable(taken(rows.X, test)), on_host(rows.y)[test], self._scorer()
        n_rows = rows.X.shape[0]
        own = {
            name: np.asarray(value)[test] if np.shape(value)[:1] == (n_rows,) else value
            for name, value in metadata.score.items()
        }
        if is_classifier(self) and hasattr(scorer, "_kwargs"):
            # A fold may lack a class, and the metric would otherwise take its classes from y.
            classes, scorer = on_host(self.classes_), copy(scorer)
            known = {"labels": classes} | ({"pos_label": classes[1]} if len(classes) == 2 else {})
            known = {name: value for name, value in known.items() if _takes(scorer, name)}
            scorer._kwargs = known | scorer._kwargs  # type: ignore[attr-defined]
        return lambda estimator: float(scorer(estimator, X, y, **own))


def _takes(scorer: Any, name: str) -> bool:
    return name in inspect.signature(getattr(scorer, "_score_func", scorer)).parameters
