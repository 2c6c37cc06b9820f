"""Times before 1970 that Arrow, until version 23, wrote wrongly in Parquet's INT96 type.

They have a negative time of day, which Arrow reads as 2^64 nanoseconds later.
"""

import re
from typing import Any

import pyarrow as pa

from gpureg.errors import warn

# The type in which INT96 is read. Nanoseconds would end in 2262.
INT96_TIME = pa.timestamp("us")
_LATE_BY = 2**64 // 1000


def suspect_times(metadata: Any) -> set[str]:
    """Name a file's columns that may hold such times."""
    writer = re.match(r"parquet-cpp\S* version (\d+)", metadata.created_by or "")
    if not writer or int(writer[1]) >= 23:
        return set()
    columns = map(metadata.schema.column, range(metadata.num_columns))
    return {column.path for column in columns if column.physical_type == "INT96"}


def with_times_mended(batch: Any, name: str, path: str) -> Any:
    import pyarrow.compute as pc

    ticks = batch[name].cast(pa.int64())
    is_late = pc.and_(pc.greater(ticks, _LATE_BY // 2), pc.less(ticks, _LATE_BY))
    if not pc.any(is_late).as_py():
        return batch
    warn(
        f"Column {name!r} of {path} has times between 2262 and 2554. They are taken for 584 years "
        "earlier, since the PyArrow that wrote the file stored times before 1970 so."
    )
    mended = pc.if_else(is_late, pc.subtract(ticks, _LATE_BY), ticks).cast(batch[name].type)
    return batch.set_column(batch.schema.get_field_index(name), name, mended)
