"""Designs whose predictors are a Dask array."""

from typing import Any

import numpy as np

from gpureg.backend.devices import choose_kernels, choose_place
from gpureg.backend.place import Array, place_of
from gpureg.data.design.design import Design, Opened
from gpureg.data.design.frequencies import repeated_design
from gpureg.data.design.matrix import matrix_design
from gpureg.data.design.options import Missing, RowOptions
from gpureg.data.tables.frames import as_numbers
from gpureg.data.tables.partitions import (
    Partitions,
    check_length,
    in_row_blocks,
    paired_with,
    partition_arguments,
)
from gpureg.data.tables.workers import Workers
from gpureg.errors import DataError


def lazy_design(matrix: Any, response: Any, options: RowOptions) -> Opened:
    """Return the design of a Dask array. `response` is None for new rows."""
    options.check_for_array(response)
    if matrix.ndim not in (1, 2):
        raise DataError(f"X must have one or two dimensions, but has {matrix.ndim}.")
    matrix, beside = paired_with(matrix, options.beside(response))
    response, options = options.with_beside(beside)
    matrix = in_row_blocks(matrix[:, None] if matrix.ndim == 1 else matrix)
    arguments, lengths = partition_arguments(matrix, beside)
    home = place_of(matrix._meta)
    place = choose_place(options.device, home, matrix.shape[0], matrix.shape[-1])
    bare = options._replace(
        weights=None, offset=None, frequencies=None, groups=(), device=None, progress=False
    )
    kinds = [name for name, _ in options.groups]
    missing: Missing = options.missing or "raise"

    def make(start: int, n: int, rows: Array, y: Any, *vectors: Any) -> Any:
        weights, offset, frequencies, *groups = vectors
        check_length(rows.shape[0], n)
        own = bare._replace(
            weights=as_numbers(weights, "weights"),
            offset=as_numbers(offset, "offset"),
            frequencies=as_numbers(frequencies, "frequencies"),
            groups=tuple(zip(kinds, groups, strict=True)),
            device=f"cuda:{place.device.id}" if place.is_cupy else "cpu",
        )
        (chunk,) = repeated_design(rows, as_numbers(y, "y"), own, start).provisional.chunks.each(
            lambda x: x
        )
        return chunk.screened(missing) if y is None else chunk

    def reopen(groups: Any) -> Design:
        chosen = options._replace(groups=(*groups, *options.groups))
        return lazy_design(matrix, response, chosen).provisional

    y_type = getattr(response, "dtype", None)
    y_type = getattr(y_type, "numpy_dtype", y_type)
    y_type = y_type if isinstance(y_type, np.dtype) else np.dtype(float)
    outline = matrix_design(
        np.empty((0, *matrix.shape[1:]), matrix.dtype),
        None if response is None else np.empty(0, y_type),
        bare,
    ).provisional
    with home.active():
        chunks = Partitions(arguments, make, lengths, home.zeros(0), Workers(place, options.device))
    design = outline._replace(
        chunks=chunks,
        n_rows=matrix.shape[0],
        place=place,
        kernels=choose_kernels(
            place, outline.columns.layout, matrix.shape[0], streamed=True, by_dask=True
        ),
        is_screened=response is None,
        reopen=reopen,
        response_levels=(False, True) * (y_type.kind == "b"),
    )
    return Opened(design, None if response is None else missing)
