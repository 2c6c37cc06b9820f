"""Arrow arrays as columns. Whatever is not a plain numeric array comes through here."""

from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from gpureg.data.tables.integer_levels import integer_levels
from gpureg.data.tables.levels import Levels, merged_order, plain_label, positions_in
from gpureg.data.tables.table import Column, Labels, Numbers, labels_of, relabelled, shown
from gpureg.errors import DataError

TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_PER_DAY = {"s": 86_400, "ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}


def from_objects(values: Any, name: str, as_labels: bool) -> Column:
    """Convert a sequence of Python objects."""
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        import pandas as pd

        absent = pd.isna(objects := np.fromiter(values, dtype=object, count=len(values)))
        if not as_labels and all(hasattr(value, "__float__") for value in objects[~absent]):
            return from_arrow(
                pa.array(np.where(absent, np.nan, objects).astype(float)), name, as_labels
            )
        # As text, a stray word among numbers is reported like one in a file.
        array = pa.array([str(value) for value in objects], mask=absent)
    return from_arrow(array, name, as_labels)


def from_arrow(array: Any, name: str, as_labels: bool, *, declared: bool = False) -> Column:
    """`declared` says that the order of a dictionary is the user's, even if Arrow does not."""
    kind, types = array.type, pa.types
    if types.is_floating(kind):
        return Numbers(_to_numpy(array))
    if types.is_dictionary(kind):
        return _from_dictionary(array, declared or kind.ordered)
    if types.is_run_end_encoded(kind):
        import pyarrow.compute as pc

        return from_arrow(pc.run_end_decode(array), name, as_labels)
    if isinstance(kind, pa.BaseExtensionType) and as_labels:
        return relabelled(Labels(np.arange(len(array), dtype=np.int32), ()), _plain_values(array))
    if as_labels and types.is_integer(kind) and not array.null_count:
        return labels_of(Numbers(_to_numpy(array), "integer"))
    is_exact = types.is_integer(kind) or types.is_temporal(kind) or types.is_decimal(kind)
    if kind in TEXT_TYPES or (as_labels and is_exact):
        return _labels(array.dictionary_encode())
    if types.is_temporal(kind) and not types.is_interval(kind):
        return Numbers(_days(array), "days", types.is_date(kind) or types.is_timestamp(kind))
    if types.is_integer(kind):
        return Numbers(_to_numpy(array), "integer")
    if types.is_boolean(kind):
        values = _to_numpy(array.cast(pa.int8()))
        return Numbers(values if array.null_count else values.view(bool), "boolean")
    if types.is_decimal(kind):
        # Arrow's direct cast is not correctly rounded.
        return Numbers(_to_numpy(array.cast(pa.string()).cast(pa.float64())))
    if types.is_null(kind):
        return Numbers(np.full(len(array), np.nan))
    raise DataError(f"{shown(name)} holds {kind}, which is neither numbers, text nor dates.")


def with_order_in_doubt(column: Column) -> Column:
    """Mark a dictionary of the user's that is neither sorted nor said to be ordered.

    It may have the order of a categorical, or only that in which its labels first appeared.
    """
    if not isinstance(column, Labels) or column.declared:
        return column
    return column._replace(lost_order=any(a > b for a, b in pairwise(column.levels)))


def _to_numpy(array: Any, missing: float = np.nan) -> Any:
    """Return numbers as a NumPy array. Arrow's own method would take 0.15 s to import pandas."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    kind, (valid, data) = array.type, array.buffers()
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    stop = array.offset + len(array) if len(array) else 0
    values = np.frombuffer(data or b"", f"{letter}{kind.byte_width}", stop)[array.offset :]
    if not array.null_count:
        return values
    present = np.unpackbits(np.frombuffer(valid, np.uint8), count=stop, bitorder="little")
    return np.where(present[array.offset :], values, missing)


def _days(array: Any) -> Any:
    """Count days, from 1970-01-01 UTC for dates and from midnight for times."""
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("ms"))
    ticks = array.cast(pa.int32() if array.type.bit_width == 32 else pa.int64())
    return _to_numpy(ticks) / _PER_DAY[array.type.unit]


def _from_dictionary(array: Any, declared: bool) -> Labels:
    """Convert a dictionary of the user's, which may repeat a value or differ between chunks."""
    chunks = getattr(array, "chunks", [array]) or [pa.nulls(0, array.type)]
    first = chunks[0].dictionary
    if not declared and len(chunks) == 1 and len(first) > 2 * len(array) + 1000:
        # A slice of a table has the whole table's dictionary.
        used = chunks[0].indices.dictionary_encode()
        chunks = [pa.DictionaryArray.from_arrays(used.indices, first.take(used.dictionary))]
    if all(not first.null_count and first.equals(chunk.dictionary) for chunk in chunks[1:]):
        column = _labels(array if len(chunks) > 1 else chunks[0], declared)
        is_distinct = len(set(column.levels)) == len(column.levels)
        return column if is_distinct else relabelled(column, list(column.levels))
    parts = [_from_dictionary(chunk, declared) for chunk in chunks]
    orders = [tuple(part.levels) for part in parts]
    levels = Levels(merged_order(orders) if declared else dict.fromkeys(chain(*orders)))
    codes = [
        (positions_in(levels, part.levels) % (len(levels) + 1)).astype(np.int32)[part.codes]
        for part in parts
    ]
    return Labels(np.concatenate(codes), levels, declared)


def _labels(array: Any, declared: bool = False) -> Labels:
    if isinstance(array, pa.ChunkedArray):
        # Without any chunks, an older Arrow cannot combine a dictionary of large strings.
        array = array.combine_chunks() if array.num_chunks else pa.nulls(0, array.type)
    kind, indices, values = array.type.value_type, array.indices, array.dictionary
    codes = _to_numpy(indices if indices.type == pa.int32() else indices.cast("int32"), len(values))
    if not values.null_count and pa.types.is_integer(kind):
        levels = integer_levels(_to_numpy(values))
        return Labels(codes, tuple(levels) if declared else levels, declared)
    if not values.null_count and kind in TEXT_TYPES:
        return Labels(codes, tuple(values.to_pylist()), declared)
    return relabelled(Labels(codes, (), declared), _plain_values(values))


def _plain_values(array: Any) -> list[Any]:
    """Return values as levels are saved and compared, with None for null and NaN."""
    is_from_pandas = getattr(array.type, "extension_name", "").startswith("pandas.")
    values = array.to_pandas().tolist() if is_from_pandas else array.to_pylist()
    return [None if value is None or value != value else plain_label(value) for value in values]
