"""Quasi-Newton steps, which read the rows for the gradient alone.

On a wide design such a pass costs a fraction of one that forms the information. An approximate
information, from a sample or an earlier point, whitens the coefficients, and BFGS updates correct
it (Nocedal and Wright, 2006, chapter 7).
"""

import math
from functools import partial

import numpy as np

from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.rowwise import Outputs, Row
from gpureg.backend.place import HOST, Array, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.data.tables.table import InMemory
from gpureg.likelihood.families.base import Response
from gpureg.likelihood.working import Point, at_point

# From so many dense columns a gradient is much cheaper than the information: on rows in the host's
# memory, and on others, which are multiplied faster or read more slowly.
_HOST_COLUMNS, _OTHER_COLUMNS = 48, 200
# Steps that shrink more slowly than this are not worth their passes.
_SLOWEST = 1 / 3
# The inverse links that the kernels know.
_MEANS = {"logit": "logistic", "log": "exp"}


def pays(design: Design) -> bool:
    is_near = design.place is HOST and type(design.chunks) is InMemory
    return design.columns.layout.n_dense >= (_HOST_COLUMNS if is_near else _OTHER_COLUMNS)


def gradient_at(design: Design, response: Response, point: Point) -> Array:
    """Return the score, for the design less the point's centre."""
    kernels, score = design.kernels, response.family.score

    def outputs(row: Row, y: Array, linear: Array) -> Outputs:
        return Outputs(row.weighted(score(y, linear)), row.response)

    reweighting = at_point(design, response, point, outputs)

    is_plain = response.family.is_canonical and response.code is None
    mean = _MEANS.get(response.family.link.name) if is_plain else None
    work = partial(kernels.score_sums, reweighting=reweighting, mean=mean)
    job = Pass(work, streaming=True, reweighting=reweighting)
    return place_of(point.coef).put(design.reduce(job)[:-1])


def approach(
    design: Design, response: Response, point: Point, basis: Array, enough: float,
    size: float = math.inf,
) -> tuple[Point, int]:  # fmt: skip
    """Step for as long as the steps shrink quickly. Return the point, and the number of passes.

    `basis` whitens the design less the point's centre, roughly. Lengths are in standard errors:
    `size` is that of the step which led here, and the search ends within `enough` of the optimum.
    """
    place, best, passes = place_of(basis), point, 0
    history: list[tuple[Array, Array]] = []
    step = before = None
    while True:
        gradient, passes = to_host(gradient_at(design, response, point) @ basis), passes + 1
        if step is not None and step @ (before - gradient) > 0:
            history.append((step, before - gradient))
        step, before = _corrected(gradient, history), gradient
        length = float(np.linalg.norm(step))
        if not length < size * _SLOWEST:
            return point if length < size else best, passes
        best, point = point, point.moved(basis @ place.put(step))
        # The next step would be shorter by about the same factor.
        if length * (length / size if size < math.inf else 1.0) <= enough:
            return point, passes
        size = length


def _corrected(gradient: Array, history: list[tuple[Array, Array]]) -> Array:
    """Return the BFGS step, given each earlier step and the fall of the gradient along it."""
    if not history:
        return gradient
    *earlier, (step, fall) = history
    share = (step @ gradient) / (step @ fall)
    inner = _corrected(gradient - share * fall, earlier)
    return inner + step * (share - (fall @ inner) / (step @ fall))
