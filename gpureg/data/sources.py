"""An input as an ordered series of parts, such as the batches of a file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from gpureg.backend.place import Array


class Source(Protocol):
    """The parts may be tables or chunks. A source may be read any number of times."""

    @property
    def is_local(self) -> bool:
        """Whether functions run on the parts in this process, in order."""

    def map(self, change: Callable[[Any], Any]) -> "Source":
        """Return the source whose parts are `change` of these."""

    def fold(self, work: Callable[[Any], Any], combine: Callable[[Any, Any], Any]) -> Any:
        """Combine, in order, the results of `work` on the parts."""

    def on_first(self, work: Callable[[Any], Any]) -> Any:
        """Return `work` of the first part."""

    def gather(
        self,
        work: Callable[[Any], tuple[tuple[Array, ...], Any]],
        combine: Callable[[Any, Any], Any],
    ) -> tuple[tuple[Array, ...], Any]:
        """Join the vectors that `work` gives for each part, and combine its totals."""


@dataclass(frozen=True)
class InMemory:
    """One part, held as it is."""

    part: Any
    is_local = True

    def map(self, change: Callable[[Any], Any]) -> "InMemory":
        return InMemory(change(self.part))

    def fold(self, work: Callable[[Any], Any], combine: Callable[[Any, Any], Any]) -> Any:
        return work(self.part)

    def on_first(self, work: Callable[[Any], Any]) -> Any:
        return work(self.part)

    gather = fold
