"""Small Dask frames whose partitions are in this process already, and so need no graph.

Planning and running one graph takes several times as long as the whole fit of such a frame.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any
from uuid import uuid4

import dask.array as da

from gpureg.backend.place import HOST, Array, Place
from gpureg.data.tables import frames, workers
from gpureg.data.tables.containers import is_lazy, is_lazy_frame, is_pandas
from gpureg.data.tables.table import Request

_MOST_PARTITIONS = 256


@dataclass(frozen=True)
class Joined:
    """Partitions of these `lengths` as one part. Vectors are Dask arrays, as for any others."""

    make: Callable[[], Any]
    lengths: tuple[int, ...]
    place: Place = HOST

    @cached_property
    def _part(self) -> Any:
        return self.make()

    def map(self, change: Callable[[Any], Any]) -> "Joined":
        return replace(self, make=lambda: change(self._part))

    def at(self, place: Place, device: str | None) -> "Joined":
        return replace(self, place=place)

    def fold(self, work: Callable[[Any], Any], combine: Any = None) -> Any:
        with self.place.active():
            return work(self._part)

    def each(self, work: Callable[[Any], Any]) -> Iterator[Any]:
        yield self.fold(work)

    def as_collections(self, vectors: Iterable[Array]) -> tuple[Array, ...]:
        spans = list(enumerate(pairwise(accumulate(self.lengths, initial=0))))

        def collection(vector: Array) -> Array:
            name = f"gpureg-{uuid4().hex}"
            graph = {(name, at): vector[start:stop] for at, (start, stop) in spans}
            return da.Array(graph, name, (self.lengths,), meta=vector)

        return tuple(map(collection, vectors))


def small_tables(frame: Any, request: Request) -> Joined | None:
    """Return the source of a frame that is small and at hand, if what is beside it is so too."""
    if (found := _joined(frame.expr)) is None:
        return None
    (rows, lengths), extras = found, dict(request.extras)
    for key, value in request.extras.items():
        if is_lazy(value):
            if not is_lazy_frame(value) or (own := _joined(value.expr)) is None:
                return None
            extras[key] = own[0]
    tables = frames.frame_input(rows).open(request._replace(extras=extras))
    return Joined(lambda: next(tables.each(lambda table: table)), lengths)


def at_hand(expr: Any) -> list[Any] | None:
    """Return the pandas partitions of a frame that was persisted in this process."""
    if type(expr).__name__ != "FromGraph":
        return None
    return _values(expr.operand("layer"), expr.operand("keys"))


def _values(graph: Any, keys: Any) -> list[Any] | None:
    nodes = (graph.get(key) for key in keys)
    parts = [node.value if type(node).__name__ == "DataNode" else node for node in nodes]
    return parts if all(map(is_pandas, parts)) else None


def _joined(expr: Any) -> tuple[Any, tuple[int, ...]] | None:
    """Return all the rows and the partitions' lengths, unless joining could change a value."""
    kind = type(expr).__name__
    if kind == "Projection":
        found = _joined(expr.frame)
        return found and (found[0][expr.operand("columns")], found[1])
    if kind not in ("FromGraph", "FromPandas") or expr.npartitions > _MOST_PARTITIONS:
        return None
    if kind == "FromGraph":
        parts = at_hand(expr)
    elif expr.operand("frame").size <= workers.LOCAL_CELLS:
        parts = _values(expr.__dask_graph__(), expr.__dask_keys__())
    else:
        return None
    if not parts or not 0 < sum(part.size for part in parts) <= workers.LOCAL_CELLS:
        return None
    expected = _types(expr._meta)
    if any(_types(part) != expected for part in parts):
        return None
    import pandas as pd

    return pd.concat(parts) if len(parts) > 1 else parts[0], tuple(map(len, parts))


def _types(part: Any) -> list[Any]:
    """Categoricals count as equal in pandas though their categories come in other orders."""
    frame = part.to_frame() if part.ndim == 1 else part
    kinds = [*frame.dtypes.tolist(), frame.index.dtype]
    orders = [kind.categories.tolist() for kind in kinds if hasattr(kind, "categories")]
    return [frame.columns.tolist(), frame.index.names, kinds, orders]
