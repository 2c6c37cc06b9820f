"""How much each row moves the fit, in closed form."""

from collections.abc import Callable

from gpureg.backend.place import Array
from gpureg.inference.residuals import FittedRows, Rows

MEASURES = ("hat", "rstandard", "rstudent", "cooks_distance", "dffits")


def influence_measures(rows: FittedRows) -> Callable[[Rows], tuple[Array, ...]]:
    """Return the function that gives the `MEASURES` of a whitened block.

    A row of leverage 1 has no residual to judge, so its other measures are NaN. With
    frequencies, the measures are those of one copy of the row.
    """
    full, rank, sigma = rows.full_leverage, rows.nobs - rows.df_resid, rows.sigma
    df, deletion = rows.df_resid, rows.deletion()

    def measures(part: Rows) -> tuple[Array, ...]:
        xp, single = part.block.place.xp, part.single()
        hat = single.leverage()
        remainder = xp.where(hat < full, 1 - hat, xp.nan)
        odds = hat / remainder
        pearson = single.standardised(part.residuals) / (sigma * xp.sqrt(remainder))
        if deletion is not None:
            standard, student, dffits = deletion(part, pearson, remainder, odds)
        else:
            standard = pearson
            student = pearson * xp.sqrt((df - 1) / xp.maximum(df - pearson * pearson, 0.0))
            dffits = student * xp.sqrt(odds)
        return hat, standard, student, pearson * pearson * odds / rank, dffits

    return measures
