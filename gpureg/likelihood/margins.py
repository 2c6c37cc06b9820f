"""Average marginal effects, each with its gradient in the coefficients for the delta method."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend import products
from gpureg.backend.block import Block
from gpureg.backend.passes import Pass
from gpureg.backend.place import Array, to_host
from gpureg.data.chunk import Chunk
from gpureg.data.design import Design
from gpureg.data.reshaping import with_table
from gpureg.data.sampling import raw_sample
from gpureg.data.table import Labels, Numbers, Table
from gpureg.formula.expression import Expression
from gpureg.inference.prediction import Predictor, for_rows, linear_predictor
from gpureg.inference.residuals import FittedRows, Rows
from gpureg.likelihood.families import Family

_STEP = "\0step"
_JUMPS = {"floor", "ceil", "round", "trunc", "sign", "//", "%"}


class Margin(NamedTuple):
    """`gradient` is in the coefficients of the centred design, on the host."""

    name: str
    effect: float
    gradient: Array


def margins(rows: FittedRows, family: Family) -> Iterator[Margin]:
    """Yield the average slope for each number, and the average change for each level of a factor.

    Changes are from the baseline. An input's interactions and powers move with it.
    """
    design, encoding = rows.design, rows.design.encoding
    coef = to_host(rows.predictor.coef)
    slope, bends = _average_slope(rows, family)

    def of_column(j: int) -> Margin:
        gradient = coef[j] * bends
        gradient[j] += slope
        return Margin(design.columns.names[j], coef[j] * slope, gradient)

    if encoding is None:
        yield from map(of_column, range(design.columns.intercept, len(coef)))
        return
    sample, terms = raw_sample(design, 2000).columns, encoding.formula.terms
    uses = Counter(name for term in terms for factor in term for name in factor.tree.variables)
    average = partial(_average, design, rows.predictor, family)
    for name, count in uses.items():
        factors = [factor for factor in encoding.formula.factors if name in factor.tree.variables]
        column = sample[name]
        plain: Any = next((factor for factor in factors if factor.tree.operation == "column"), None)
        shown = plain.text if plain else name
        if isinstance(column, Labels) or column.kind == "boolean":
            levels: Any = encoding.levels.get(plain, getattr(column, "levels", (False, True)))
            base = (
                encoding.baselines[plain]
                if plain in encoding.levels and plain.coding != "sum"
                else 0
            )
            at_base = average(partial(_set, name, levels[base]))
            for level in (*levels[:base], *levels[base + 1 :]):
                change = average(partial(_set, name, level)) - at_base
                yield Margin(
                    f"{shown}[T.{level}]" if isinstance(column, Labels) else shown,
                    change[-1],
                    change[:-1],
                )
        elif count == 1 and plain and (plain,) in terms:
            yield of_column(design.columns.terms[terms.index((plain,))].columns[0])
        elif any(map(_has_jumps, factors)):
            yield Margin(shown, np.nan, coef * np.nan)
        else:
            shift = partial(_shift, name, *_step_limits(column.values))
            change = (average(partial(shift, 1)) - average(partial(shift, -1))) / 2
            yield Margin(shown, change[-1], change[:-1])


def _has_jumps(factor: Expression) -> bool:
    return bool(factor.coding) or any(
        node.is_logical or node.operation in _JUMPS for node in factor.tree.walk()
    )


def _average_slope(rows: FittedRows, family: Family) -> tuple[float, Array]:
    """Return the average derivative of the mean in the linear predictor, and its gradient."""
    centre, xp = rows.design.place.put(rows.predictor.centre), rows.design.place.xp

    def work(part: Rows) -> tuple[Array, ...]:
        bends = part.weighted(family.bend(family.mean(xp.minimum(part.linear, 700.0))))
        return (
            xp.sum(part.block.row_weights()),
            xp.sum(part.weights),
            products.column_sums(part.block, centre, bends)[:-1],
        )

    weight, slope, bends = map(to_host, rows.reduce(work))
    return float(slope / weight), bends / weight


def _average(
    design: Design, predictor: Predictor, family: Family, change: Callable[[Table], Table]
) -> Array:
    """Return the gradient of the changed rows' average prediction per step, then that average."""
    place, xp = design.place, design.place.xp
    centre, matrix = place.put(predictor.centre), for_rows(predictor.matrix(), place)

    def work(block: Block) -> tuple[Array, ...]:
        prior = block.row_weights()
        linear = linear_predictor(
            block, products.times(block, centre, matrix), 0.0
        ) * place.float64(prior > 0)
        shares = prior / block.response
        slopes = shares * family.local(0 * linear, linear).variance
        return (
            xp.sum(prior),
            products.column_sums(block, centre, slopes)[:-1],
            shares @ family.mean(linear),
        )

    def with_steps(chunk: Chunk) -> Chunk:
        # The response is not needed here, so its place carries each row's step.
        assert chunk.table is not None
        steps = chunk.table.columns[_STEP][0]
        return chunk._replace(read=lambda rows: chunk.read(rows)._replace(response=steps[rows]))

    changed = with_table(design, change)
    changed = changed._replace(chunks=changed.chunks.map(with_steps))
    weight, gradient, mean = map(to_host, changed.reduce(Pass(work)))
    return np.append(gradient, mean) / weight


def _set(name: str, level: Any, table: Table) -> Table:
    place, groups = table.place, dict(table.labels)
    same = Labels(place.xp.zeros(table.n_rows, dtype=place.xp.int32, device=place.device), (level,))
    columns = {**table.columns, _STEP: Numbers(place.full(table.n_rows, 1.0))}
    if name in groups:
        groups[name] = same
    if name in columns:
        is_text = isinstance(columns[name], Labels) or isinstance(level, str)
        columns[name] = same if is_text else Numbers(place.full(table.n_rows, float(level)))
    return table._replace(columns=columns, labels=groups)


def _step_limits(sample: Array) -> tuple[float, float]:
    sizes, spread = np.abs(sample[sample != 0]), float(np.std(sample)) or 1.0
    return float(max(sizes.min(), 1e-6 * np.median(sizes))) if len(sizes) else spread, spread


def _shift(name: str, least: float, most: float, sign: int, table: Table) -> Table:
    """Move each value by a small share of itself, so that a logarithm or a root stays defined."""
    column: Any = table.columns[name]
    xp, values = table.place.xp, table.place.float64(column.values)
    sizes = xp.where(xp.abs(values) + least < most, xp.abs(values) + least, most)
    steps = 2.0 ** xp.round(xp.log2(1e-5 * sizes))
    moved = {name: column._replace(values=values + sign * steps), _STEP: Numbers(steps)}
    return table._replace(columns={**table.columns, **moved})
