"""Multiple linear regression with full inference, on NumPy and CuPy."""

from gpureg import datasets
from gpureg.data.csvfile import csv
from gpureg.errors import DataError, DeviceError, FitWarning, FormulaError
from gpureg.models.linear import LinearFit, ols

__version__ = "0.1.0"

__all__ = [
    "DataError",
    "DeviceError",
    "FitWarning",
    "FormulaError",
    "LinearFit",
    "csv",
    "datasets",
    "ols",
]
