"""Multiple linear regression with full inference, on NumPy and CuPy."""

from gpureg import datasets
from gpureg.data.csvfile import csv
from gpureg.errors import DataError, DeviceError, FitWarning, FormulaError
from gpureg.models.comparison import anova, compare
from gpureg.models.exporting import export
from gpureg.models.linear import LinearFit, ols
from gpureg.models.result import load

__version__ = "0.1.0"

__all__ = [
    "DataError",
    "DeviceError",
    "FitWarning",
    "FormulaError",
    "LinearFit",
    "anova",
    "compare",
    "csv",
    "datasets",
    "export",
    "load",
    "ols",
]
