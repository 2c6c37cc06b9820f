"""Designs with a column for each class and predictor, which let code for one response serve here.

Their rows are written out, so they are for separation and robust errors, and not for the fit.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpureg.backend.kernels.block import Block, Layout
from gpureg.backend.kernels.passes import Pass
from gpureg.backend.kernels.portable import Kernels
from gpureg.backend.kernels.sizes import Reading
from gpureg.backend.kernels.tile import make_tile
from gpureg.backend.place import UNIT_ROUNDOFF, Array, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.reshaping import with_blocks
from gpureg.data.encoding.encoding import Columns
from gpureg.likelihood.multinomial.sums import Model, Softmax, indicators

# Keeps a class that a row cannot have from giving 0 / 0.
_LEAST_PROBABILITY = 1e-300


class _Tall(Kernels):
    """For blocks that become so many `copies` taller as they are read."""

    def __init__(self, copies: int) -> None:
        self._copies = copies

    def block_size(self, job: Pass, reading: Reading) -> tuple[int, int]:
        rows, scratch_bytes = super().block_size(job, reading)
        return max(rows // self._copies, 1), scratch_bytes


def _expanded(
    design: Design, width: int, copies: int, change: Callable[[Block], Block],
    roundoff: float = UNIT_ROUNDOFF,
) -> Design:  # fmt: skip
    layout = Layout(width, intercept=False)
    chunks = with_blocks(design, change).chunks.map(
        lambda chunk: chunk._replace(layout=layout, copied=chunk.copied + 3 * width)
    )
    return design._replace(
        columns=Columns(("",) * width, layout, (*(roundoff,) * width, UNIT_ROUNDOFF)),
        chunks=chunks,
        kernels=_Tall(copies),
        fingerprint=None,
    )


def _predictors(block: Block, centre: Array) -> Array:
    """Return the centred design, with zeros in a row without weight, which may hold anything."""
    rows = make_tile(block._replace(weights=None, offset=None), centre).expanded()[:, :-1]
    return block.place.xp.where(block.row_weights()[:, None] > 0, rows, 0.0)


def _crossed(block: Block, by_class: Array, rows: Array, **vectors: Any) -> Block:
    """Return the block of `by_class`, as copies x rows x classes, times each column of `rows`."""
    xp, (copies, n_rows, count) = block.place.xp, by_class.shape
    width = count * rows.shape[1]
    matrix = xp.reshape(by_class[..., None] * rows[:, None, :], (copies * n_rows, width))
    groups = tuple(xp.concat([codes] * copies) for codes in block.groups)
    layout = Layout(width, intercept=False)
    return Block(
        block.place, layout, copies * n_rows, (matrix,), groups=groups, start=block.start, **vectors
    )


def margins_design(model: Model) -> Design:
    """Return a row for each row and other class: the log odds of its own class against that one.

    The likelihood has no maximum just if some direction raises one of these and lowers none.
    """
    place, count = model.design.place, len(model.codes)
    xp, centre, codes = place.xp, place.put(model.centre), place.put(model.codes)
    basis, units = place.put(model.basis), place.eye(count)[:, None, 1:]

    def change(block: Block) -> Block:
        own, rows = indicators(block, codes), _predictors(block, centre) @ basis
        weights = xp.reshape((1 - own) * place.float64(block.row_weights() > 0), (-1,))
        ones = xp.ones_like(weights)
        return _crossed(block, own.mT[:, 1:] - units, rows, response=ones, weights=weights)

    # Rounding in rows that the direction leaves in place must not pass for a margin.
    return _expanded(model.design, model.size, count, change, model.roundoff)


def _at(model: Model, coef: Array) -> Callable[[Block], tuple[Array, Array, Array]]:
    """Return the function that gives a block's centred design, probabilities and indicators."""
    place = model.design.place
    centre, codes, slopes = map(place.put, (model.centre, model.codes, model.slopes(coef)))

    def read(block: Block) -> tuple[Array, Array, Array]:
        rows = _predictors(block, centre)
        return rows, Softmax.of(block, rows @ slopes).probabilities, indicators(block, codes)

    return read


def _width(model: Model) -> int:
    return len(model.basis) * (len(model.codes) - 1)


def scores_design(model: Model, coef: Array) -> Design:
    """Return the design whose rows are the scores, and whose residuals are therefore 1."""
    read = _at(model, coef)

    def change(block: Block) -> Block:
        rows, p, own = read(block)
        vectors = {"weights": block.weights, "frequencies": block.frequencies}
        ones = block.place.full(block.n_rows, 1.0)
        return _crossed(block, (own - p).mT[None, :, 1:], rows, response=ones, **vectors)

    return _expanded(model.design, _width(model), 1, change)


def _pearson(block: Block, weights: Array, rows: Array, p: Array, own: Array) -> Block:
    """Return a row for each class and row, whose least-squares fit is the Newton step."""
    place, xp = block.place, block.place.xp
    roots, weighted = xp.sqrt(xp.maximum(p, _LEAST_PROBABILITY)), xp.sqrt(weights)
    by_class = (place.eye(p.shape[0])[:, None, 1:] - p.mT[:, 1:]) * (roots * weighted)[..., None]
    residuals = xp.reshape((own - p) / roots * weighted, (-1,))
    return _crossed(block, by_class, rows, response=residuals)


def pearson_design(model: Model, coef: Array) -> Design:
    """Return the unweighted design whose cross-products are the information."""
    read = _at(model, coef)

    def change(block: Block) -> Block:
        return _pearson(block, block.row_weights(), *read(block))

    return _expanded(model.design, _width(model), len(model.codes), change)


def leverage_middle(
    model: Model, coef: Array, whitening: Array, power: float
) -> tuple[Array, Array]:
    """Return the sum of the squared whitened scores, from residuals times (I - H)^-`power`.

    H is a row's own block of the hat matrix. Also return the directions in which it is 1.
    """
    read, count, place = _at(model, coef), len(model.codes), model.design.place
    width, matrix = _width(model), place.put(whitening)

    def work(block: Block) -> tuple[Array, list[Array]]:
        copies = place.full(block.n_rows, 1.0)
        if block.frequencies is not None:
            copies = place.xp.maximum(place.float64(block.frequencies), 1.0)
        tall = _pearson(block, block.row_weights() / copies, *read(block))
        q = to_host(tall.dense[0] @ matrix).reshape(count, -1, width).swapaxes(0, 1)
        residuals = to_host(tall.response).reshape(count, -1).T[:, None, :]
        leverages, vectors = np.linalg.eigh(q @ q.mT)
        full, turned = leverages > 1 - 1e-9, vectors.mT @ q
        factors = np.where(full, 0.0, np.where(full, 1.0, 1 - leverages) ** -power)
        scores = ((residuals @ vectors * factors[:, None, :]) @ turned)[:, 0]
        return (scores.T * to_host(copies)) @ scores, list(turned[full])

    job = Pass(work, row_cells=3 * width, result_cells=width**2)
    middle, lost = model.design._replace(kernels=_Tall(count)).reduce(job)
    return middle, np.array(lost) if lost else None
