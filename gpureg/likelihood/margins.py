"""Average marginal effects, each with its gradient in the coefficients for the delta method."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.place import Array, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.reshaping import with_table
from gpureg.data.design.slopes import moving_columns, split_slopes, with_slopes
from gpureg.data.encoding.encoding import Columns
from gpureg.data.encoding.scope import TableRows
from gpureg.data.tables.table import OFFSET, Labels, Numbers, Table, is_blank
from gpureg.formula.derivatives import is_differentiable
from gpureg.formula.evaluate import evaluate
from gpureg.formula.expression import Expression, Node
from gpureg.inference.coefficients import Covariance
from gpureg.inference.combinations import Errors, errors_of
from gpureg.inference.prediction import Predictor, for_rows, linear_predictor
from gpureg.inference.settings import Inputs, Setting
from gpureg.likelihood.links import Identity, Link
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


def margins(
    inputs: Inputs,
    columns: Columns,
    predictor: Predictor,
    link: Link,
    rows: Callable[[], Design],
    at: Mapping[str, Setting],
    absorbed: Collection[str],
) -> Iterator[Margin]:
    """Yield the average slope for each number, and the average change for each level of a factor.

    Changes are from the baseline. An input's interactions and powers move with it, and so does an
    offset that is computed from it. Under the identity link, an input that is a term by itself and
    in nothing else needs no `rows`. One that also moves `absorbed` effects has no known effect.
    """
    average = Average(inputs, predictor, link, rows, at)
    for name, own in margins_by_input(average, columns, is_linear=isinstance(link, Identity)):
        yield from (_unknown(each.name, average) for each in own) if name in absorbed else own


def _unknown(title: str, average: "Average") -> Margin:
    return Margin(title, math.nan, np.full(average.coef.size, math.nan))


def margins_by_input(
    average: "Average", columns: Columns, *, is_linear: bool = False
) -> Iterator[tuple[str, list[Margin]]]:
    inputs, encoding = average.inputs, average.inputs.encoding
    terms = encoding.formula.terms
    numbers = {term: number for number, term in enumerate(terms)}
    uses = Counter(name for term in terms for factor in term for name in factor.tree.variables)
    for name, factors in inputs.users.items():
        plain: Any = next((factor for factor in factors if factor.tree.operation == "column"), None)
        shown = plain.text if plain else name
        offsets = inputs.offsets_with(name)
        alone = numbers.get((plain,)) if uses[name] == 1 and not offsets else None
        if is_linear and alone is not None:
            own = columns.terms[alone].columns
            yield name, list(_of_own_term(inputs, plain, alone, own, average.coef))
        elif levels := inputs.levels(name) or average.levels(name):
            is_truth = plain not in encoding.levels and list(map(type, levels)) == [bool, bool]
            setting = Setting.of_levels(levels)
            titles = [
                shown if is_truth else f"{shown}[T.{x}]" for x in inputs.titles(name, setting)
            ]
            means = [average.mean_at(name, setting.one(i)) for i in range(len(levels))]
            yield name, list(_changes(titles, means, _base(inputs, plain)))
        elif alone is not None:
            yield name, [Margin(shown, *average.slope_of_column(columns.terms[alone].columns[0]))]
        elif not any(f.coding for f in factors) and all(
            is_differentiable(tree, name) for tree in [*(f.tree for f in factors), *offsets]
        ):
            yield name, [Margin(shown, *average.slope_in(name))]
        else:
            yield name, [_unknown(shown, average)]


def _base(inputs: Inputs, factor: Expression) -> int:
    has_baseline = factor in inputs.encoding.levels and factor.coding in (None, "treatment")
    return inputs.encoding.baselines[factor] if has_baseline else 0


def _of_own_term(
    inputs: Inputs, factor: Expression, number: int, own: range, coef: Array
) -> Iterator[Margin]:
    (part,) = inputs.encoding.term_pieces[number][0]
    if part.levels is None:
        titles, steps = [factor.text], np.ones((1, 1))
    else:
        base, contrasts = _base(inputs, factor), part.contrasts().T
        levels = factor.labels or part.levels
        titles = [f"{factor.text}[T.{x}]" for i, x in enumerate(levels) if i != base]
        steps = np.delete(contrasts - contrasts[base], base, axis=0)
    for title, step in zip(titles, steps, strict=True):
        gradient = np.zeros(len(coef))
        gradient[own.start : own.stop] = step
        yield Margin(title, float(gradient @ coef), gradient)


def _changes(titles: list[str], means: list[tuple[float, Array]], base: int) -> Iterator[Margin]:
    """Yield the change from the baseline to each other level, given their means and gradients."""
    largest = max(mean for mean, _ in means)
    ends = [End(own, mean <= 1e-12 * largest or abs(1 - mean) < 1e-12) for mean, own in means]
    for i, (mean, gradient) in enumerate(means):
        if i != base:
            change = mean - means[base][0], gradient - means[base][1]
            yield Margin(titles[i], *change, (ends[i], ends[base]))


def settled(
    found: list[Margin], solution: Solution, covariance: Covariance, unbounded: Array | None
) -> tuple[Array, Array, Errors]:
    """Return the effects, their gradients and their errors, with NaN for what is not determined."""
    effects = np.array([margin.effect for margin in found])
    gradients = np.array([m.gradient for m in found]).reshape(len(found), solution.coef.shape[0])
    errors = errors_of(gradients, solution, covariance, unbounded)
    known = errors.determined & ~errors.unbounded
    for i, margin in enumerate(found):
        if unbounded is None or not margin.ends or not errors.determined[i]:
            continue
        ends = errors_of(
            np.stack([e.gradient for e in margin.ends]), solution, covariance, unbounded
        )
        if running := list(compress(margin.ends, ends.unbounded)):
            # A separated level's mean has a limit, but the delta method would take it for certain.
            known[i], errors.se[i] = all(end.at_bound for end in running), math.nan
    return np.where(known, effects, np.nan), gradients, errors


@dataclass(frozen=True)
class Average:
    """Weighted averages over the fitted rows, in which each input of `at` has its one value."""

    inputs: Inputs
    predictor: Predictor
    link: Link
    rows: Callable[[], Design]
    at: Mapping[str, Setting]

    def levels(self, name: str) -> tuple[Any, ...] | None:
        """Return the levels of truth values, or of text that the formula only compares."""
        return None if self.rows().encoding is None else self.inputs.survey()[name].levels

    @cached_property
    def _design(self) -> Design:
        design = self.rows()
        if not self.at or design.encoding is None:
            return design
        offsets = [*filter(None, self.inputs.offsets.values())]
        return with_table(design, partial(_set, self.at, offsets, design.encoding.dated))

    @cached_property
    def _fixed(self) -> dict[int, float]:
        """For a matrix, which has no table to change: the centred value of each column of `at`."""
        if self._design.encoding is not None:
            return {}
        centre, names = to_host(self.predictor.centre), self._design.columns.names
        values = {names.index(name): each.numbers for name, each in self.at.items()}
        return {j: float(value[0] - centre[j]) for j, value in values.items() if value is not None}

    def _reader(self) -> Callable[[Block], tuple[Array, Array]]:
        """Return the function that gives a block's weights and, in used rows, its predictor."""
        place, kernels = self._design.place, self._design.kernels
        coef, constant = np.array(to_host(self.predictor.coef)), self.predictor.constant
        for j, value in self._fixed.items():
            constant, coef[j] = constant + float(coef[j]) * value, 0.0
        centre, matrix = place.put(self.predictor.centre), for_rows(coef[:, None], place)

        def read(block: Block) -> tuple[Array, Array]:
            prior = block.row_weights()
            # A response such as y / x need not be finite where x is set.
            product = kernels.times(block._replace(response=None), centre, matrix)
            linear = linear_predictor(block, product, constant)
            # Every link is defined at 1.
            return prior, place.xp.where(prior > 0, linear, 1.0)

        return read

    @cached_property
    def _slope(self) -> tuple[float, Array]:
        """The average derivative of the mean in the linear predictor, and its gradient."""
        design, link, read = self._design, self.link, self._reader()
        xp, kernels = design.place.xp, design.kernels
        centre = design.place.put(self.predictor.centre)

        def work(block: Block) -> tuple[Array, ...]:
            prior, linear = read(block)
            slopes = prior * link.slope(linear)
            bends = slopes * link.curvature(linear)
            sums = kernels.column_sums(block, centre, bends)[:-1]
            return xp.sum(prior), xp.sum(slopes), xp.sum(bends), sums

        weight, slope, bend, sums = map(to_host, design.reduce(Pass(work, streaming=True)))
        gradient = sums / weight
        for j, value in self._fixed.items():
            gradient[j] = value * bend / weight
        return float(slope / weight), gradient

    def slope_of_column(self, j: int) -> tuple[float, Array]:
        (slope, bends), coef = self._slope, self.coef[j]
        gradient = coef * bends
        gradient[j] += slope
        return coef * slope, gradient

    @cached_property
    def coef(self) -> Array:
        return to_host(self.predictor.coef)

    def slope_in(self, name: str) -> tuple[float, Array]:
        """Return the average derivative of the mean in an input, and its gradient."""
        design, link, read = self._design, self.link, self._reader()
        place, xp, kernels = design.place, design.place.xp, design.kernels
        columns, offsets = moving_columns(design, name), self.inputs.offsets_with(name)
        factors = np.append(self.coef[columns], np.ones(len(offsets)))
        centre, coef = place.put(self.predictor.centre), place.put(factors)

        def work(whole: Block) -> tuple[Array, ...]:
            block, moves = split_slopes(whole)
            prior, linear = read(block)
            moves, slopes = xp.where((prior > 0)[:, None], moves, 0.0), prior * link.slope(linear)
            bends = slopes * link.curvature(linear) * (moves @ coef)
            return xp.sum(prior), slopes @ moves, kernels.column_sums(block, centre, bends)[:-1]

        job = Pass(work, row_cells=design.columns.layout.n_dense + len(factors))
        weight, direct, gradient = map(to_host, with_slopes(design, name, offsets).reduce(job))
        gradient = gradient / weight
        gradient[columns] += direct[: len(columns)] / weight
        return float(direct @ factors / weight), gradient

    def mean_at(self, name: str, level: Setting) -> tuple[float, Array]:
        """Return the average prediction if all rows had one level of an input, and its gradient."""
        changed = replace(self, at={**self.at, name: level})
        design, link, read = changed._design, self.link, changed._reader()
        xp, kernels = design.place.xp, design.kernels
        centre = design.place.put(self.predictor.centre)

        def work(block: Block) -> tuple[Array, ...]:
            prior, linear = read(block)
            gradient = kernels.column_sums(block, centre, prior * link.slope(linear))
            return xp.sum(prior), prior @ link.mean(linear), gradient[:-1]

        weight, mean, gradient = map(to_host, design.reduce(Pass(work, streaming=True)))
        return float(mean / weight), gradient / weight


def _set(
    at: Mapping[str, Setting], offsets: list[Node], dated: frozenset[str], table: Table
) -> Table:
    place, columns, groups = table.place, dict(table.columns), dict(table.labels)
    codes = place.xp.zeros(table.n_rows, dtype=place.xp.int32, device=place.device)
    for name, setting in at.items():
        same, old = Labels(codes, setting.labels), columns.get(name)
        if name in groups:
            groups[name] = same
        # A part without any date may have another type, and has no row to change.
        if name in dated and old is not None and is_blank(old):
            continue
        if isinstance(old, Numbers) and setting.numbers is not None:
            values = place.full(table.n_rows, float(setting.numbers[0]))
            columns[name] = old.with_array(values) if name in dated else Numbers(values)
        elif old is not None:
            columns[name] = same
    changed = table._replace(columns=columns, labels=groups)
    for tree in offsets:
        if OFFSET in columns and at.keys() & set(tree.variables):
            new, former = (evaluate(tree, TableRows(t, slice(None))) for t in (changed, table))
            columns[OFFSET] = Numbers(columns[OFFSET].array - former + new)
    return changed
