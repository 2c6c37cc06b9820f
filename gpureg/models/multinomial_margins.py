"""The marginal effects of a multinomial logit on the probability of each class."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.linalg import solve_triangular

from gpureg.backend.place import Array, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.profile import WRITTEN, profiles_of
from gpureg.data.design.slopes import moving_columns
from gpureg.inference.coefficients import Covariance
from gpureg.inference.combinations import errors_of
from gpureg.inference.prediction import predictor_of
from gpureg.inference.reference_grid import check_size
from gpureg.inference.settings import Inputs
from gpureg.likelihood.links import Identity
from gpureg.likelihood.margins import Margin, margins_by_input
from gpureg.likelihood.multinomial.margins import ClassAverage
from gpureg.models.inputs import inputs_of
from gpureg.models.multinomial_joint import JointFit
from gpureg.models.result import EstimationSample
from gpureg.report.answers import Answers, table_of

if TYPE_CHECKING:
    import pandas as pd


def marginal_effects(
    sample: EstimationSample, joint: JointFit, classes: tuple[Any, ...], level: float, at: Any
) -> "pd.DataFrame":
    design, found = sample.rows(), joint._found
    design.check_unchanged()

    @cache
    def survey() -> Mapping[str, Any]:
        names = list(inputs.users) if sample.encoding is None else inputs.names
        return profiles_of(design, names, inputs.offsets.get(WRITTEN))

    inputs: Inputs = inputs_of(sample, survey)
    given = inputs.read_columns(at)
    sizes = [len(each.labels) for each in given.values()]
    check_size(math.prod(sizes) * len(classes) * len(sample.columns.names), len(found.coef))
    coef = found.model(design).slopes(found.coef)
    predictor = replace(predictor_of(found.design, joint.nobs), coef=coef)
    running = set(_running_inputs(inputs, design, joint))
    margins: list[Margin] = []
    for *cell, chosen in product(*map(range, sizes), range(len(classes))):
        fixed = {name: given[name].one(i) for name, i in zip(given, cell, strict=True)}
        average = ClassAverage(inputs, predictor, Identity(), lambda: design, fixed, chosen)
        for name, own in margins_by_input(average, sample.columns):
            is_known = running.isdisjoint([name, *fixed])
            margins += [each if is_known else each._replace(effect=math.nan) for each in own]
    outer = {name: inputs.titles(name, s) for name, s in given.items() if len(s.labels) > 1}
    names = [each.name for each in margins[: len(margins) // math.prod(sizes) // len(classes)]]
    headings = {"estimate": "effect", "t": "z"}
    columns = {headings.get(k, k): x for k, x in _answers(margins, joint).tests(level).items()}
    # An input may be called "class" too.
    labels: dict[Any, Any] = {**outer, "class" + "_" * ("class" in outer): classes, None: names}
    return table_of(columns, labels)


def _running_inputs(inputs: Inputs, design: Design, joint: JointFit) -> Iterator[str]:
    """Yield the inputs that move a column with no finite coefficient in some class."""
    names = design.columns.names
    separated = joint.is_separated.reshape(-1, len(names)).any(axis=0)
    for name in inputs.users if separated.any() else ():
        own = names.index(name) if design.encoding is None else moving_columns(design, name)
        if separated[own].any():
            yield name


def _answers(margins: list[Margin], joint: JointFit) -> Answers:
    """Gradients are whitened as they are, since a large centre would cancel their digits."""
    found, shape = joint._found, (len(margins), len(joint.names))
    by_class = np.array([each.gradient for each in margins]).reshape(-1, len(found.design.aliased))
    errors = errors_of(by_class, found.design, Covariance(), None)
    whitened = solve_triangular(found.upper, to_host(errors.whitened).reshape(shape).T, trans="T").T
    effects = np.array([each.effect for each in margins])
    known = errors.determined.reshape(-1, found.n_odds).all(axis=1) & ~np.isnan(effects)
    se = np.sqrt(np.maximum(to_host(joint._covariance.variances(whitened)), 0.0))
    se, df = np.where(known, se, np.nan), np.full(len(margins), math.inf)
    if (has_error := se > 0).any():
        df[has_error] = joint._df_of(_uncentred(by_class, joint).reshape(shape)[has_error])
    return Answers(np.where(known, effects, np.nan), se, df, joint.cov == "CR2")


def _uncentred(gradients: Array, joint: JointFit) -> Array:
    own = joint._found.design
    return (gradients + gradients[:, :1] * to_host(own.factor.centre)[:-1]) * ~own.aliased
