"""Whether a place has CUDA kernels. They are imported only once one has."""

from typing import TYPE_CHECKING

from gpureg.backend.place import Place
from gpureg.backend.selfcheck import why_portable

if TYPE_CHECKING:
    from gpureg.backend.kernels.card.card import Card

# The columns whose cross-products fit the registers of a thread block.
MOST_COLUMNS = 128


def card_at(place: Place) -> "Card | None":
    """Return the kernels of a place, unless it has none or they are off."""
    if not place.is_cupy or why_portable(place.device):
        return None
    from gpureg.backend.kernels.card.card import open_card

    return open_card(place.device.id)
