"""An input that has been opened but not yet read: the one owner of screening and relearning.

Most data has no missing values, and looking for them would double the time of a plain fit. So the
first pass runs on the rows as they are, and again on the screened ones only if it meets a NaN.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from gpureg.backend.kernels.passes import Pass
from gpureg.data.design.design import Design, NotFiniteError
from gpureg.data.design.options import Missing

Result = TypeVar("Result")


class Opened(NamedTuple):
    """`provisional` names the columns, but may hold NaN. Only a settled design can be derived from.

    `missing` says what to do with missing values, or is None if they have been looked for. If the
    levels were learned from only some columns, `relearn` opens the input again from all of them.
    """

    provisional: Design
    missing: Missing | None = None
    relearn: Callable[[], "Opened"] | None = None

    def active(self) -> AbstractContextManager[object]:
        return self.provisional.active()

    def first(self, read: Callable[[Design], tuple[Design, Result]]) -> tuple[Design, Result]:
        """Return the settled design, and what `read` found in its first pass over it.

        `read` calls the design's `confirm` with whether its sums are finite, and may be run again.
        It returns the design with `n_kept` set.
        """
        try:
            design, result = read(self.provisional)
        except NotFiniteError:
            design, result = read(self._screened())
        if self.relearn and design.n_complete != design.n_kept:
            return self.relearn().first(read)
        return design, result

    def settled(self) -> Design:
        """Return the design without its missing rows, at the cost of a pass to find them."""
        design, n_kept = self._screened().counted(Pass(_n_rows, row_cells=0, streaming=True))
        if self.relearn and design.n_complete != n_kept:
            return self.relearn().settled()
        return design._replace(n_kept=n_kept)

    def _screened(self) -> Design:
        return screened(self.provisional, self.missing) if self.missing else self.provisional

    def changed(self, **fields: Any) -> "Opened":
        """Set fields of the design that do not depend on how it was learned."""
        relearn = self.relearn
        return Opened(
            self.provisional._replace(**fields),
            self.missing,
            relearn and (lambda: relearn().changed(**fields)),
        )

    def counted_up_to(self, limit: int) -> "Opened":
        return self._replace(provisional=self.provisional.counted_up_to(limit))

    def pieces(self) -> Iterator["Opened"]:
        """Yield each chunk as an input of its own."""
        return (Opened(piece, self.missing) for piece in self.provisional.pieces())


def _n_rows(block: Any) -> int:
    return block.n_rows


def screened(design: Design, missing: Missing) -> Design:
    """Return the design without its missing rows. Reading it raises at an invalid value."""
    reopen = design.reopen
    return design._replace(
        chunks=design.chunks.map(lambda chunk: chunk.screened(missing)),
        reopen=reopen and (lambda groups: screened(reopen(groups), missing)),
        is_screened=True,
    )
