"""The commands and their flags."""

import argparse
import sys
from typing import Any, NoReturn, get_args

import gpureg
from gpureg.data.tables.levels import NUMBER
from gpureg.errors import DataError
from gpureg.likelihood.families.names import FamilyName, LinkName
from gpureg.models.parameters import Cov
from gpureg.report.export import FORMATS

MODELS = (
    "ols", "iv", "logit", "poisson", "glm", "multinomial", "ridge", "lasso", "elastic-net",
    "pcr", "pls",
)  # fmt: skip


class _Parser(argparse.ArgumentParser):
    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        # Help that cannot be written fails here, like any other output.
        sys.stdout.flush()
        super().exit(status, message)

    def error(self, message: str) -> NoReturn:
        raise DataError(f"{message}. See {self.prog} --help.")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="gpureg", description="Regression with full inference, on CPUs and GPUs.")
    top.add_argument("--version", action="version", version=gpureg.__version__)
    commands = top.add_subparsers(dest="command", required=True)

    fit = _fitter(commands, "fit", "fit a model and print its summary")
    fit.add_argument(
        "--model", choices=MODELS, help="default: ols, or what the formula or --family implies"
    )
    fit.add_argument(
        "--absorb", metavar="COL", action="append", help='the same as "| COL" in the formula'
    )
    fit.add_argument("--effects", metavar="FILE", help="write the absorbed effects, as CSV")
    errors = fit.add_argument_group("standard errors")
    errors.add_argument("--cov", choices=get_args(Cov))
    errors.add_argument(
        "--cluster", metavar="COL", action="append", help="give it once for each way"
    )
    errors.add_argument("--lags", type=int, help="for --cov HAC or DK")
    errors.add_argument("--time", metavar="COL", help="each row's period, for HAC, DK or --window")
    resampling = errors.add_mutually_exclusive_group()
    resampling.add_argument(
        "--wild", metavar="HYPOTHESIS", help='the wild cluster test of, say, "x = 0"'
    )
    resampling.add_argument(
        "--bootstrap", action="store_true", help="resample the rows or the clusters"
    )
    errors.add_argument("--draws", type=int, metavar="N", help="for --wild or --bootstrap")

    fit.add_argument("--precision", choices=["double", "single"], help="for ols on a GPU")
    fit.add_argument(
        "--by", metavar="COL", action="append", help="one least-squares fit for each group"
    )
    rolling = fit.add_argument_group("a fit for each row's window")
    rolling.add_argument(
        "--window", type=_window, help="a number of rows, a duration such as 90D, or expanding"
    )
    rolling.add_argument("--min-rows", type=int, metavar="N")
    likelihood = fit.add_argument_group("generalised models")
    _family(likelihood)
    likelihood.add_argument("--firth", action="store_const", const=True)
    shrinkage = fit.add_argument_group("ridge, lasso, elastic-net, pcr and pls")
    shrinkage.add_argument("--penalty", type=float, help="default: chosen by cross-validation")
    shrinkage.add_argument("--l1-ratio", type=float)
    shrinkage.add_argument("--positive", action="store_const", const=True, help="no negative slope")
    shrinkage.add_argument("--n-components", type=int, metavar="N")
    shrinkage.add_argument("--rule", choices=["min", "1se"])
    _folds(shrinkage)

    select = _fitter(commands, "select", "choose among the terms of a model")
    select.add_argument("--method", choices=["best", "forward", "backward", "mixed"])
    select.add_argument("--criterion", choices=["bic", "aic", "cp", "rsquared_adj", "cv"])
    select.add_argument("--max-terms", type=int, metavar="N")
    select.add_argument("--keep", metavar="TERM", action="append")
    select.add_argument("--start", choices=["null", "full"])
    _family(select)
    _folds(select)

    predict = commands.add_parser("predict", help="predict from a saved model")
    predict.add_argument("model", metavar="MODEL", help="a file from --save")
    _data(predict)
    predict.add_argument("--interval", choices=["confidence", "prediction"])
    predict.add_argument("--level", type=float, default=0.95)
    predict.add_argument(
        "--weights",
        type=_weight,
        metavar="COL",
        help="a column or a number, for prediction intervals (default: the fitted column)",
    )
    predict.add_argument(
        "--offset",
        type=_weight,
        metavar="COL",
        help="a column or a number (default: the column that was fitted)",
    )
    predict.add_argument(
        "--unseen",
        choices=["raise", "nan"],
        default="raise",
        help="for a level that the fit never saw",
    )
    predict.add_argument(
        "--output",
        metavar="FILE",
        help="such as .csv, .tsv, .csv.gz, .parquet or .arrow (default: CSV on standard output)",
    )

    compare = commands.add_parser("compare", help="show saved models side by side")
    compare.add_argument("models", metavar="MODEL", nargs="+")
    compare.add_argument(
        "--keep", metavar="NAME", action="append", help="a coefficient or a term to show"
    )
    compare.add_argument("--drop", metavar="NAME", action="append", help="one to leave out")
    compare.add_argument(
        "--label", nargs=2, metavar=("NAME", "TEXT"), action="append", help="show NAME as TEXT"
    )
    compare.add_argument("--no-stars", dest="stars", action="store_false")
    compare.add_argument("--digits", type=int, metavar="N")
    compare.add_argument("--format", choices=FORMATS, default="text")

    commands.add_parser("compile", help="compile the CPU kernels ahead of their use")
    commands.add_parser("info", help="show versions, threads and GPUs")
    return top


def _fitter(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=summary, description=summary)
    _data(command)
    command.add_argument("formula", metavar="FORMULA", help='such as "sales ~ TV * radio"')
    command.add_argument("--weights", metavar="COL")
    command.add_argument("--frequencies", metavar="COL")
    command.add_argument("--offset", metavar="COL")
    command.add_argument("--missing", choices=["drop", "raise"])
    command.add_argument("--device", help="cpu, cuda, cuda:N or auto")
    command.add_argument("--format", choices=FORMATS, default="text")
    command.add_argument(
        "--plot", metavar="FILE", help="write the model's plot, as .png, .pdf or .svg"
    )
    command.add_argument("--save", metavar="FILE", help="write the model, for predict")
    return command


def _family(command: Any) -> None:
    command.add_argument("--family", choices=get_args(FamilyName))
    command.add_argument("--link", choices=get_args(LinkName))
    command.add_argument("--power", type=float, help="for --family tweedie")
    command.add_argument("--theta", type=float, help="a known shape of the negative binomial")
    command.add_argument("--event", metavar="LABEL", help="the label to model")


def _window(text: str) -> int | float | str:
    return int(text) if text.isdecimal() else _weight(text)


def _weight(text: str) -> float | str:
    return float(text) if NUMBER.fullmatch(text) else text


def _folds(command: Any) -> None:
    def count_or_name(text: str) -> int | str:
        return int(text) if text.isdecimal() else text

    command.add_argument(
        "--cv", type=count_or_name, help="a number of folds, or a column of fold labels"
    )
    command.add_argument("--seed", type=int)


def _data(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "data",
        metavar="DATA",
        help="a CSV, Parquet or Arrow file, a folder, a quoted glob, or - for piped CSV",
    )
    files = command.add_argument_group("CSV files")
    files.add_argument("--sep", help=r"the separator, such as ; or \t")
    files.add_argument("--decimal", choices=[".", ","], metavar="MARK", help=". or ,")
    files.add_argument("--skip", type=int, metavar="N", help="the lines above the header")
    files.add_argument(
        "--na",
        action="append",
        default=[],
        metavar="TEXT",
        help="a further spelling of a missing value",
    )
    files.add_argument(
        "--no-default-na",
        dest="keep_default_na",
        action="store_false",
        help="read NA, NaN and ? as labels",
    )
    files.add_argument(
        "--row-names",
        action=argparse.BooleanOptionalAction,
        help="whether the cell that the header lacks is a row's first",
    )
    files.add_argument(
        "--backslash-escapes",
        dest="escape",
        action="store_const",
        const="\\",
        help='a quote within a cell is written as \\"',
    )
    files.add_argument("--encoding", default="utf-8")
