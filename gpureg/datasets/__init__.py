"""Example data: `penguins()` is a table, and `PENGUINS` is the path of its CSV file."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["PENGUINS", "penguins"]

#: The path of the CSV file that `penguins` reads. A fitter takes it as its data.
PENGUINS = Path(__file__).with_name("penguins.csv")


def penguins() -> "pd.DataFrame":
    """Return the Palmer penguins table, which has text columns and missing values.

    The data is CC0, from Palmer Station LTER, as prepared by Allison Horst, Alison Hill and
    Kristen Gorman for the R package palmerpenguins.

    Returns
    -------
    pandas.DataFrame, shape (344, 8)
        A row for each bird: species, island, bill_length_mm, bill_depth_mm, flipper_length_mm,
        body_mass_g, sex and year.

    References
    ----------
    Gorman, Williams and Fraser (2014). Ecological sexual dimorphism and environmental variability
    within a community of Antarctic penguins (genus Pygoscelis). PLoS ONE 9(3), e90081.

    Examples
    --------
    >>> import gpureg as gr
    >>> gr.datasets.penguins().shape
    (344, 8)
    """
    import pandas as pd

    return pd.read_csv(PENGUINS)
