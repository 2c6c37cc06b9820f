"""The CUDA kernels: their source, their launches and their self-check."""

from typing import TYPE_CHECKING

from gpureg.backend.place import Place
from gpureg.backend.selfcheck import why_portable

if TYPE_CHECKING:
    from gpureg.backend.card.card import Card

# The columns whose cross-products fit a warp's registers, and a thread block's.
REGISTER_COLUMNS = 64
MOST_COLUMNS = 128


class KernelFaultError(Exception):
    """A kernel failed its self-check. The work must be done again on the portable path."""


def card_at(place: Place) -> "Card | None":
    """Return the kernels of a place, unless it has none or they are off."""
    if not place.is_cupy or why_portable(place.device):
        return None
    from gpureg.backend.card.card import open_card

    return open_card(place.device.id)
