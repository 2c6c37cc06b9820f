"""What each command does."""

import inspect
import io
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpureg as gr
from gpureg.backend import devices, threads
from gpureg.cli.arguments import parser
from gpureg.cli.streams import pipe_as_file, write_tables
from gpureg.data.tables.files.folders import matching_paths
from gpureg.formula.parts import split_parts
from gpureg.storage.files import replacing

_LIBRARIES = ("numpy", "scipy", "numba", "pandas", "pyarrow", "matplotlib", "dask")
_FAMILY_FLAGS = ("family", "link", "power", "theta", "event")
_MODEL_FLAGS = (
    "absorb", "cov", "cluster", "lags", "time", "precision", "by", *_FAMILY_FLAGS, "firth",
    "penalty", "l1_ratio", "positive", "n_components", "rule", "cv", "seed", "window", "min_rows",
)  # fmt: skip


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Bad input gives one message on standard error, and the status 2."""
    # A redirected output would otherwise get the locale's code page on Windows.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        options = parser().parse_args(arguments)
        with warnings.catch_warnings(), pipe_as_file(options):
            warnings.simplefilter("default", gr.FitWarning)
            warnings.showwarning = lambda message, *_: _say("warning", message)
            commands = {
                "fit": _fit,
                "select": _select,
                "predict": _predict,
                "compare": _compare,
                "compile": _compile,
                "info": _info,
            }
            commands[options.command](options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as head, has what it wants.
        pass
    except (gr.DataError, gr.FormulaError, gr.DeviceError, OSError, ImportError) as error:
        _say("error", error)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        _drop_refused_output()
    return 0


def _drop_refused_output() -> None:
    """Python would try it again at exit, complain, and change the status."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _say(kind: str, message: object) -> None:
    print(f"gpureg: {kind}: {message}", file=sys.stderr)


def _data(options: Namespace) -> Any:
    sep = "\t" if options.sep in (r"\t", "tab") else options.sep
    own = _given(
        options, "decimal", "skip", "na", "encoding", "keep_default_na", "row_names", "escape"
    )
    return gr.csv(options.data, sep, **own)


def _check_outputs(outputs: list[str | None], inputs: list[str]) -> None:
    """Refuse, before any work, an output that would replace an input or cannot be written."""
    taken = set(map(_identity, inputs))
    if os.path.isfile("/dev/stdin"):
        taken.add(_identity("/dev/stdin"))
    for output in filter(None, outputs):
        target = os.path.realpath(os.path.expanduser(output))
        if _identity(output) in taken:
            raise gr.DataError(
                f"{output} is another of this command's files, and would be overwritten."
            )
        if os.path.isdir(target) or not (
            os.path.exists(output) or os.path.isdir(os.path.dirname(target))
        ):
            raise gr.DataError(f"Cannot write {output}: it must be a file in a folder that exists.")
        taken.add(_identity(output))


def _identity(path: str) -> object:
    """Return what all the names of a file share. Some file systems ignore the case of a name."""
    path = os.path.expanduser(path)
    if os.path.exists(path) and (found := os.stat(path)).st_ino:
        return found.st_dev, found.st_ino
    return os.path.realpath(path)


def _given(options: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _fit(options: Namespace) -> None:
    if options.model is None:
        has_instruments = split_parts(options.formula).instruments is not None
        options.model = "iv" if has_instruments else "glm" if options.family else "ols"
    if options.model == "poisson" and options.family:
        raise gr.DataError("--family does not apply to --model poisson.")
    fitter = _fitter(options)
    own, resample = _given(options, *_MODEL_FLAGS), _resampling(options)
    if options.window == "expanding":
        own["window"] = None
    if resample:
        own.pop("seed", None)
    for name in sorted(own.keys() - inspect.signature(fitter).parameters.keys()):
        model = f"--model {options.model}" + (" with --by" if _is_by_group(options) else "")
        raise gr.DataError(f"--{name.replace('_', '-')} does not apply to {model}.")
    if options.plot and _is_by_group(options):
        raise gr.DataError("--plot does not apply with --by.")
    _run_fitter(fitter, options, own, resample)


def _is_by_group(options: Namespace) -> bool:
    return options.model == "ols" and bool(options.by) and options.window is None


def _fitter(options: Namespace) -> Any:
    if options.model == "poisson":
        return partial(gr.glm, family="poisson")
    if options.model == "ols" and options.window is not None:
        return gr.ols_rolling
    return gr.ols_by if _is_by_group(options) else getattr(gr, options.model.replace("-", "_"))


def _resampling(options: Namespace) -> Callable[[Any], Any] | None:
    """Return what makes the table of a wild test or a bootstrap, if either is asked for."""
    if options.wild is None and not options.bootstrap:
        if options.draws is not None:
            raise gr.DataError("--draws applies only with --wild or --bootstrap.")
        return None
    if (
        options.model not in ("ols", "iv", "logit", "poisson", "glm")
        or options.by
        or options.window
    ):
        raise gr.DataError("--wild and --bootstrap apply to one fit by ols, iv or glm.")
    own = _given(options, "draws", "seed")

    def table(fit: Any) -> Any:
        import pandas as pd

        if options.bootstrap:
            return fit.bootstrap(**own).table()
        return pd.DataFrame([asdict(fit.wild_test(options.wild, **own))], index=[options.wild])

    return table


def _effects_table(fit: Any) -> Any:
    import pandas as pd

    if not getattr(fit, "absorbed", None):
        raise gr.DataError("--effects needs absorbed effects, as in y ~ x | firm.")
    parts = [
        pd.DataFrame(
            {
                # As objects, or one effect's fractions would round another's long integers.
                "level": np.array(
                    [":".join(map(str, x)) if isinstance(x, tuple) else x for x in own.index],
                    dtype=object,
                ),
                "estimate": own.to_numpy(),
            },
            index=pd.Index([name] * len(own), name="effect"),
        )
        for name, own in fit.fixed_effects().items()
    ]
    return pd.concat(parts)


def _select(options: Namespace) -> None:
    own = _given(
        options, "method", "criterion", "max_terms", "keep", "start", "cv", "seed", *_FAMILY_FLAGS
    )
    _run_fitter(gr.select, options, own)


def _run_fitter(
    fitter: Any,
    options: Namespace,
    own: dict[str, Any],
    resample: Callable[[Any], Any] | None = None,
) -> None:
    effects = getattr(options, "effects", None)
    _check_outputs([options.save, options.plot, effects], matching_paths(options.data))
    picture = Path(options.plot or "").suffix[1:].lower()
    if options.plot and picture not in ("png", "pdf", "svg", "jpg", "jpeg", "eps"):
        raise gr.DataError(
            f"--plot needs a name that ends in .png, .pdf or .svg; got {options.plot}."
        )
    shared = _given(options, "weights", "frequencies", "offset", "missing", "device")
    result = fitter(options.formula, _data(options), **shared, **own)
    text, figure = gr.export(result, options.format), options.plot and result.plot()
    if resample:
        # A CSV or JSON file holds one table.
        before = "" if options.format in ("csv", "json") else f"{text}\n"
        text = before + gr.export(resample(result), options.format)
    if effects:
        gr.export(_effects_table(result), "csv", effects)
    if options.save:
        result.save(options.save)
    if options.plot:
        with replacing(options.plot) as file:
            figure.savefig(file, format=picture, dpi=150)
    print(text, end="")


def _predict(options: Namespace) -> None:
    output = None if options.output == "-" else options.output
    _check_outputs([output], [options.model, *matching_paths(options.data)])
    write_tables(_predictions(gr.load(options.model), options), output)


def _predictions(model: Any, options: Namespace) -> Iterator[dict[str, Any]]:
    """Yield named columns for each batch of the data, with a row for each of its rows."""
    if not hasattr(model, "predict_interval" if options.interval else "predict"):
        missing = "intervals" if options.interval else "predictions"
        raise gr.DataError(
            f"{options.model} holds a model of the kind {model.kind}, which gives no {missing}."
        )
    if options.weights is not None and options.interval != "prediction":
        raise gr.DataError("--weights applies only with --interval prediction.")
    weights = (
        model._sample.new_weights(options.weights) if options.interval == "prediction" else None
    )
    data, unseen = _data(options), options.unseen
    if model.kind == "rolling":
        raise gr.DataError(
            f"{options.model} holds a fit for each window. Predict from it in Python."
        )
    is_batch = model.kind == "batch"
    if is_batch:
        opened = model._open_new(data, None, options.offset, unseen)
    elif getattr(model, "absorbed", None):
        opened = model._new_design(data, options.offset, None, unseen)
    else:
        opened = model._sample.new_design(data, options.offset, weights, unseen=unseen)
    for piece in opened.pieces():
        if options.interval:
            interval = model.predict_interval(piece, options.interval, options.level)
            yield {name: getattr(interval, name) for name in ("fit", "se", "lower", "upper")}
        elif (found := model.predict(piece, unseen=unseen)).ndim == 2:
            names = [f"fit[{key}]" for key in (model.keys if is_batch else model.classes)]
            yield dict(zip(names, found.T, strict=True))
        else:
            yield {"fit": found}


def _compare(options: Namespace) -> None:
    stems = [Path(path).stem for path in options.models]
    names = stems if len(set(stems)) == len(stems) else options.models
    fits = {name: gr.load(path) for name, path in zip(names, options.models, strict=True)}
    labels = options.label and dict(options.label)
    table = gr.compare(fits, labels=labels, **_given(options, "keep", "drop", "stars", "digits"))
    print(gr.export(table, options.format), end="")


def _compile(_: Namespace) -> None:
    from gpureg.models.compiling import compile_kernels

    print(f"The kernels are in {compile_kernels()}.")


def _info(_: Namespace) -> None:
    from importlib import metadata

    print(f"gpureg {gr.__version__} on Python {sys.version.split()[0]}")
    for name in _LIBRARIES:
        print(
            name,
            next((each.version for each in metadata.distributions(name=name)), "is not installed"),
        )
    print(f"CPU threads: {threads.thread_limit()}")
    print(*devices.report(), sep="\n")
