"""What a fit keeps of its absorbed effects, to and from the records of the saved format."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpureg.absorb.estimates import Estimates
from gpureg.absorb.linear import Projection
from gpureg.absorb.panel import Levels
from gpureg.backend.place import Array
from gpureg.data.encoding.encoding import Columns, Encoding
from gpureg.formula.terms import variables_in
from gpureg.models import records
from gpureg.storage.archive import Record, array, count, field, items


class NewRows(NamedTuple):
    """The columns that new rows are read as: the regressors, and then any further `slopes`."""

    columns: Columns
    encoding: Encoding | None
    slopes: tuple[tuple[int, ...], ...]


@dataclass(frozen=True, eq=False)
class Absorbed:
    """`n_removed` counts all the observations that were fitted exactly, the singletons among them.

    `projection` is None once the rows have been dropped.
    """

    sizes: dict[str, int]
    n_parameters: int
    n_singletons: int
    n_removed: int
    explained: tuple[str, ...]
    warnings: tuple[str, ...]
    new_rows: NewRows
    find_estimates: Callable[[], Estimates]
    projection: Projection | None = None

    @cached_property
    def estimates(self) -> Estimates:
        return self.find_estimates()

    @property
    def inputs(self) -> set[str]:
        """The columns that give the effects their labels and their slopes."""
        effects = self.estimates.levels if self.projection is None else self.projection.panel.levels
        # Labels that came as a series go by its name.
        labels = {name or each.name for each in effects for name in each.columns}
        return labels.union(*(variables_in(slope) for each in effects for slope in each.slopes))

    def record(self) -> Record:
        found, (columns, encoding, slopes) = self.estimates, self.new_rows
        effects = [
            {
                "name": levels.name,
                "columns": list(levels.columns),
                "labels": [list(each) for each in levels.labels],
                "cells": np.array(levels.cells, dtype=np.float64),
                "slopes": list(levels.slopes),
                "slope_columns": list(own),
                "origins": np.reshape(levels.origins, (len(own), levels.size)),
                "values": values,
                "null": null,
            }
            for levels, own, values, null in zip(
                found.levels, slopes, found.values, found.null, strict=True
            )
        ]
        counts = {
            name: getattr(self, name) for name in ("n_parameters", "n_singletons", "n_removed")
        }
        return counts | {
            "explained": list(self.explained),
            "warnings": list(self.warnings),
            "design": records.columns_record(columns, encoding),
            "effects": effects,
            "constant": found.constant,
            "centre": found.centre,
            "null_coef": found.null_coef,
        }

    @classmethod
    def read(cls, record: Record, size: int) -> "Absorbed":
        """`size` is the number of regressors."""
        columns, encoding = records.read_columns(record["design"])
        levels, slopes, values, null = zip(*map(_read_effect, record["effects"]), strict=True)
        if size > len(columns.names) or not all(
            0 <= j < len(columns.names) for own in slopes for j in own
        ):
            raise ValueError("its effects do not fit its columns.")
        centre, null_coef = (array(record, name, size) for name in ("centre", "null_coef"))
        found = Estimates(levels, field(record, "constant", float), centre, values, null, null_coef)
        return cls(
            {label_of(each): each.size for each in levels},
            count(record, "n_parameters", 1),
            count(record, "n_singletons"),
            count(record, "n_removed"),
            items(record, "explained", str),
            items(record, "warnings", str),
            NewRows(columns, encoding, slopes),
            lambda: found,
        )


def label_of(levels: Levels) -> str:
    return f"{levels.name}[{', '.join(levels.slopes)}]" if levels.slopes else levels.name


def _read_effect(record: Record) -> tuple[Levels, tuple[int, ...], Array, Array]:
    columns, slopes = items(record, "columns", str, records.NONE), items(record, "slopes", str)
    labels = tuple(
        items({"labels": each}, "labels", *records.LEVEL_TYPES) for each in record["labels"]
    )
    cells = array(record, "cells", len(columns), None)
    size, slope_columns = cells.shape[1], items(record, "slope_columns", int)
    is_valid = all(
        np.isin(own, range(len(each))).all() for own, each in zip(cells, labels, strict=True)
    )
    if not (is_valid and cells.size) or len(slope_columns) != len(slopes):
        raise ValueError("an effect's levels do not fit its labels.")
    levels = Levels(
        field(record, "name", str), columns, labels, (True,) * len(labels),
        tuple(cells.astype(np.intp)), slopes, tuple(array(record, "origins", len(slopes), size)),
    )  # fmt: skip
    values, null = (array(record, name, len(slopes) + 1, size) for name in ("values", "null"))
    return levels, slope_columns, values, null
