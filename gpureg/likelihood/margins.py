"""Average marginal effects, each with its gradient in the coefficients for the delta method."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.design.chunk import Chunk
from gpureg.data.design.design import Design
from gpureg.data.design.reshaping import with_table
from gpureg.data.design.slopes import moving_columns, split_slopes, with_slopes
from gpureg.data.encoding.scope import used_rows
from gpureg.data.tables.levels import Seen, seen_in
from gpureg.data.tables.table import Labels, Numbers, Table
from gpureg.formula.derivatives import is_differentiable
from gpureg.inference.coefficients import Covariance
from gpureg.inference.prediction import Predictor, for_rows, linear_predictor, whitening
from gpureg.inference.residuals import FittedRows, Rows
from gpureg.likelihood.links import Link
from gpureg.linalg.solve import Solution


class End(NamedTuple):
    """A mean that is compared: its gradient, and whether it is as good as 0 or 1."""

    gradient: Array
    at_bound: bool


class Margin(NamedTuple):
    """`gradient` is in the coefficients of the centred design, on the host.

    For a change of level, `ends` has the two means that are compared.
    """

    name: str
    effect: float
    gradient: Array
    ends: tuple[End, ...] = ()


def margins(rows: FittedRows, link: Link) -> Iterator[Margin]:
    """Yield the average slope for each number, and the average change for each level of a factor.

    Changes are from the baseline. An input's interactions and powers move with it.
    """
    design, encoding = rows.design, rows.design.encoding
    coef = to_host(rows.predictor.coef)
    slope, curvatures = _average_slope(rows, link)

    def of_column(j: int) -> Margin:
        gradient = coef[j] * curvatures
        gradient[j] += slope
        return Margin(design.columns.names[j], coef[j] * slope, gradient)

    if encoding is None:
        yield from map(of_column, range(design.columns.intercept, len(coef)))
        return
    terms = encoding.formula.terms
    uses = Counter(name for term in terms for factor in term for name in factor.tree.variables)
    labels, truths = _discrete_inputs(design, list(uses))
    for name, count in uses.items():
        factors = [factor for factor in encoding.formula.factors if name in factor.tree.variables]
        plain: Any = next((factor for factor in factors if factor.tree.operation == "column"), None)
        shown = plain.text if plain else name
        if name in labels or name in truths:
            levels = encoding.levels.get(plain) or labels.get(name, (False, True))
            has_baseline = plain in encoding.levels and plain.coding != "sum"
            base = encoding.baselines[plain] if has_baseline else 0
            mean_at = partial(_mean_at, design, rows.predictor, link, name)
            titles = [f"{shown}[T.{level}]" if name in labels else shown for level in levels]
            yield from _changes(titles, list(map(mean_at, levels)), base)
        elif count == 1 and plain and not plain.coding and (plain,) in terms:
            yield of_column(design.columns.terms[terms.index((plain,))].columns[0])
        elif all(not f.coding and is_differentiable(f.tree, name) for f in factors):
            yield Margin(shown, *_slope_in(design, rows.predictor, link, name))
        else:
            yield Margin(shown, math.nan, coef * math.nan)


def _changes(titles: list[str], means: list[tuple[float, Array]], base: int) -> Iterator[Margin]:
    """Yield the change from the baseline to each other level, given their means and gradients."""
    largest = max(mean for mean, _ in means)
    ends = [End(own, mean <= 1e-12 * largest or abs(1 - mean) < 1e-12) for mean, own in means]
    for i, (mean, gradient) in enumerate(means):
        if i != base:
            change = mean - means[base][0], gradient - means[base][1]
            yield Margin(titles[i], *change, (ends[i], ends[base]))


def estimate(
    margin: Margin, solution: Solution, covariance: Covariance, unbounded: Array | None
) -> tuple[float, float]:
    """Return an effect and its standard error, each NaN if the rows do not determine it."""
    basis, scale = whitening(solution), to_host(solution.factor.scale)[:-1]
    gradients = np.stack([margin.gradient, *(end.gradient for end in margin.ends)])
    if not np.isfinite(gradients).all():
        return math.nan, math.nan
    if solution.dependence is not None:
        # The effect must not move along a dependency among the columns.
        broken, scaled = to_host(solution.dependence), margin.gradient / scale
        noise = 1e-6 * np.linalg.norm(scaled) * np.linalg.norm(broken, axis=0)
        if (np.abs(scaled @ broken) > noise).any():
            return math.nan, math.nan
    whitened = place_of(basis).put(gradients) @ basis
    if unbounded is not None:
        own, *of_ends = to_host(Covariance(unknown=unbounded).touches(whitened)).tolist()
        running = list(compress(margin.ends, of_ends))
        if running and all(end.at_bound for end in running):
            # A separated level's mean has a limit, but the delta method would take it for certain.
            return margin.effect, math.nan
        if own or running:
            return math.nan, math.nan
    return margin.effect, float(np.sqrt(to_host(covariance.variances(whitened))[0]))


def _discrete_inputs(
    design: Design, names: Sequence[str]
) -> tuple[dict[str, tuple[Any, ...]], set[str]]:
    """Return the levels in all used rows of each input that has labels, and the boolean inputs."""

    def of_chunk(chunk: Chunk) -> tuple[dict[str, Seen], set[str]]:
        assert chunk.table is not None
        table = chunk.table._replace(left_out=chunk.left_out)
        every = {**table.labels, **table.columns}
        columns = [(name, every[name]) for name in names]
        with table.place.active():
            used = used_rows(table, chunk.keys.weights, slice(0, table.n_rows))
            seen = {name: seen_in(c, used) for name, c in columns if isinstance(c, Labels)}
        return seen, {name for name, c in columns if isinstance(c, Numbers) and c.kind == "boolean"}

    def merged(first: Any, second: Any) -> tuple[dict[str, Seen], set[str]]:
        both = {
            name: own.merged(second[0][name]) for name, own in first[0].items() if name in second[0]
        }
        return first[0] | second[0] | both, first[1] | second[1]

    seen, truths = design.chunks.fold(of_chunk, merged)
    return {name: each.ordered() for name, each in seen.items() if each.levels}, truths


def _average_slope(rows: FittedRows, link: Link) -> tuple[float, Array]:
    """Return the average derivative of the mean in the linear predictor, and its gradient."""
    place, kernels = rows.design.place, rows.design.kernels
    centre, xp = place.put(rows.predictor.centre), place.xp

    def work(part: Rows) -> tuple[Array, ...]:
        prior = part.block.row_weights()
        linear = xp.where(prior > 0, part.linear, 0.0)
        slopes = prior * link.slope(linear)
        curvatures = kernels.column_sums(part.block, centre, slopes * link.curvature(linear))
        return xp.sum(prior), xp.sum(slopes), curvatures[:-1]

    weight, slope, curvatures = map(to_host, rows.reduce(work))
    return float(slope / weight), curvatures / weight


def _linear_in(design: Design, predictor: Predictor) -> Callable[[Block], tuple[Array, Array]]:
    """Return the function that gives a block's weights and, in used rows, its predictor."""
    place, kernels = design.place, design.kernels
    centre, matrix = place.put(predictor.centre), for_rows(predictor.matrix(), place)

    def read(block: Block) -> tuple[Array, Array]:
        prior = block.row_weights()
        linear = linear_predictor(block, kernels.times(block, centre, matrix), 0.0)
        return prior, place.xp.where(prior > 0, linear, 0.0)

    return read


def _slope_in(design: Design, predictor: Predictor, link: Link, name: str) -> tuple[float, Array]:
    """Return the average derivative of the mean in an input, and its gradient."""
    place, xp, read = design.place, design.place.xp, _linear_in(design, predictor)
    columns, kernels = moving_columns(design, name), design.kernels
    centre, coef = place.put(predictor.centre), place.put(to_host(predictor.coef)[columns])

    def work(whole: Block) -> tuple[Array, ...]:
        block, moves = split_slopes(whole)
        prior, linear = read(block)
        moves, slopes = xp.where((prior > 0)[:, None], moves, 0.0), prior * link.slope(linear)
        curvatures = slopes * link.curvature(linear) * (moves @ coef)
        return xp.sum(prior), slopes @ moves, kernels.column_sums(block, centre, curvatures)[:-1]

    job = Pass(work, row_cells=design.columns.layout.n_dense + len(columns))
    weight, direct, gradient = map(to_host, with_slopes(design, name).reduce(job))
    gradient = gradient / weight
    gradient[columns] += direct / weight
    return float(direct @ to_host(coef) / weight), gradient


def _mean_at(
    design: Design, predictor: Predictor, link: Link, name: str, level: Any
) -> tuple[float, Array]:
    """Return the average prediction if all rows had one level of an input, and its gradient."""
    xp, read = design.place.xp, _linear_in(design, predictor)
    centre, kernels = design.place.put(predictor.centre), design.kernels

    def work(block: Block) -> tuple[Array, ...]:
        prior, linear = read(block)
        gradient = kernels.column_sums(block, centre, prior * link.slope(linear))
        return xp.sum(prior), prior @ link.mean(linear), gradient[:-1]

    changed = with_table(design, partial(_set, name, level))
    weight, mean, gradient = map(to_host, changed.reduce(Pass(work, streaming=True)))
    return float(mean / weight), gradient / weight


def _set(name: str, level: Any, table: Table) -> Table:
    place, columns, groups = table.place, dict(table.columns), dict(table.labels)
    same = Labels(place.xp.zeros(table.n_rows, dtype=place.xp.int32, device=place.device), (level,))
    if name in groups:
        groups[name] = same
    if name in columns:
        is_text = isinstance(columns[name], Labels) or isinstance(level, str)
        columns[name] = same if is_text else Numbers(place.full(table.n_rows, float(level)))
    return table._replace(columns=columns, labels=groups)
