"""Example data. The README in this folder gives its source and licence."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

PENGUINS = Path(__file__).with_name("penguins.csv")


def penguins() -> "pd.DataFrame":
    """Return the Palmer penguins table: 344 birds, with text columns and missing values."""
    import pandas as pd

    return pd.read_csv(PENGUINS)
