"""Multiple linear regression with full inference, on NumPy and CuPy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpureg.errors import DataError, DeviceError, FitWarning, FormulaError

if TYPE_CHECKING:
    from gpureg import datasets
    from gpureg.data.csv_options import CsvFile, csv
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
    from gpureg.models.penalised_fit import PenalisedFit
    from gpureg.models.resampling import Bootstrap
    from gpureg.models.result import load
    from gpureg.models.rolling import RollingFit, ols_rolling
    from gpureg.models.selected import Selection
    from gpureg.models.selection import select
    from gpureg.models.shrinkage import elastic_net, lasso, ridge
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

# A name's module is imported on its first use, so that a program pays only for the models it fits.
_MODULES = {
    "data.csv_options": ("CsvFile", "csv"),
    "inference.hypotheses": ("Test",),
    "inference.wild": ("WildTest",),
    "models.absorbed_glm": ("AbsorbedGeneralisedFit",),
    "models.absorbed_linear": ("AbsorbedFit",),
    "models.accumulator": ("Accumulator",),
    "models.batch": ("FitBatch",),
    "models.comparison": ("anova",),
    "models.components": ("ComponentFit", "LatentFit", "pcr", "pls"),
    "models.exporting": ("export",),
    "models.generalised": ("GeneralisedFit",),
    "models.glm": ("glm", "logit"),
    "models.instrumented": ("AbsorbedInstrumentedFit", "InstrumentedFit"),
    "models.iv": ("iv",),
    "models.linear": ("LinearFit",),
    "models.many": ("ols_by", "ols_many"),
    "models.multinomial": ("multinomial",),
    "models.multinomial_fit": ("MultinomialFit",),
    "models.ols": ("ols",),
    "models.resampling": ("Bootstrap",),
    "models.result": ("load",),
    "models.rolling": ("RollingFit", "ols_rolling"),
    "models.selected": ("Selection",),
    "models.selection": ("select",),
    "models.penalised_fit": ("PenalisedFit",),
    "models.shrinkage": ("elastic_net", "lasso", "ridge"),
    "models.side_by_side": ("compare",),
    "report.summary": ("Summary",),
    "report.tables": ("Influence", "Interval"),
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _imported(name: str) -> Any:
    if name == "datasets":
        return import_module("gpureg.datasets")
    for module, names in _MODULES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"gpureg.{module}"), name))
    raise AttributeError(f"module 'gpureg' has no attribute {name!r}")


# A type checker that saw this would accept any misspelt name.
if not TYPE_CHECKING:
    __getattr__ = _imported
