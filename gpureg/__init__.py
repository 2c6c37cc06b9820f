"""Multiple linear regression with full inference, on NumPy and CuPy."""

from gpureg import datasets
from gpureg.data.csv_options import CsvFile, csv
from gpureg.errors import DataError, DeviceError, FitWarning, FormulaError
from gpureg.inference.hypotheses import Test
from gpureg.inference.wild import WildTest
from gpureg.models.absorbed_glm import AbsorbedGeneralisedFit
from gpureg.models.absorbed_linear import AbsorbedFit
from gpureg.models.accumulator import Accumulator
from gpureg.models.batch import FitBatch
from gpureg.models.comparison import anova
from gpureg.models.components import ComponentFit, LatentFit, pcr, pls
from gpureg.models.exporting import export
from gpureg.models.generalised import GeneralisedFit
from gpureg.models.glm import glm, logit
from gpureg.models.instrumented import AbsorbedInstrumentedFit, InstrumentedFit
from gpureg.models.iv import iv
from gpureg.models.linear import LinearFit
from gpureg.models.many import ols_by, ols_many
from gpureg.models.multinomial import multinomial
from gpureg.models.multinomial_fit import MultinomialFit
from gpureg.models.ols import ols
from gpureg.models.resampling import Bootstrap
from gpureg.models.result import load
from gpureg.models.rolling import RollingFit, ols_rolling
from gpureg.models.selection import Selection, select
from gpureg.models.shrinkage import PenalisedFit, elastic_net, lasso, ridge
from gpureg.models.side_by_side import compare
from gpureg.report.summary import Summary
from gpureg.report.tables import Influence, Interval

__version__ = "0.1.0"

__all__ = [
    "AbsorbedFit",
    "AbsorbedGeneralisedFit",
    "AbsorbedInstrumentedFit",
    "Accumulator",
    "Bootstrap",
    "ComponentFit",
    "CsvFile",
    "DataError",
    "DeviceError",
    "FitBatch",
    "FitWarning",
    "FormulaError",
    "GeneralisedFit",
    "Influence",
    "InstrumentedFit",
    "Interval",
    "LatentFit",
    "LinearFit",
    "MultinomialFit",
    "PenalisedFit",
    "RollingFit",
    "Selection",
    "Summary",
    "Test",
    "WildTest",
    "anova",
    "compare",
    "csv",
    "datasets",
    "elastic_net",
    "export",
    "glm",
    "iv",
    "lasso",
    "load",
    "logit",
    "multinomial",
    "ols",
    "ols_by",
    "ols_many",
    "ols_rolling",
    "pcr",
    "pls",
    "ridge",
    "select",
]
