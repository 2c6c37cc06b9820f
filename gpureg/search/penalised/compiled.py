"""Whether a penalised fit runs its loops in Python or compiled. It chooses once, at its start."""

import math
from importlib import import_module
from typing import Any

from gpureg.backend.kernels import jit, loops
from gpureg.search.penalised import active_set, descent

_GRID = 100
# A fit that takes Python fewer seconds than this does not load Numba for its own sake.
_SMALL = 1.0
# About the seconds that the compiler takes.
_COMPILING = 8.0
# Against LAPACK the loops save only a part of the time, and its estimate may be twice too long.
_REPAID_DENSE = 4 * _COMPILING
_WRITTEN_CELLS, _TINY = 4_000_000, 1e-6
_V, _M, _I = "f8[::1]", "f8[:, ::1]", "i8[::1]"
_PENALTY, _PENALTIES = f"{_V}, {_V}, b1[::1]", f"{_M}, {_M}, b1[::1]"
_SCORES = f"(i8[:, ::1], {_I}, i8, b1, {_V}, {_I}, f8[:, :, ::1], {_V}, {_M}, {_I}, i8, {_M})"
_NEWTON = {
    active_set.violation: f"({_V}, {_PENALTY}, {_V})",
    active_set.newton_step: f"({_M}, {_V}, {_PENALTY}, {_V}, f8)",
}
_WIDE = _NEWTON | {descent.doubtful: f"({_V}, {_V}, {_V}, f8, {_V}, b1[::1])"}


def _descent(rows: str) -> dict[loops.Loop, str]:
    matrix = f"Tuple((u8[::1], {rows}[::1], {_V}))"
    return {
        descent.times: f"({matrix}, {_I}, {_V}, i8)",
        descent.transposed_times: f"({matrix}, {_I}, {_V})",
        descent.gather: f"({matrix}, {_I}, {_V}, {matrix})",
        descent.model_value: f"({', '.join([_V] * 8)})",
        descent.descend: f"({matrix}, {_V}, {_V}, {_V}, {_V}, {_PENALTY}, "
        f"{_V}, {_V}, {_V}, i8, f8)",
    }


SIGNATURES = {
    "squares": {active_set.solve_path: f"({_M}, {_V}, {_PENALTIES}, {_V}, {_M})"},
    "tall": _NEWTON
    | {
        active_set.newton_steps: f"(f8[:, :, ::1], {_I}, {_M}, {_PENALTIES}, {_M}, f8)",
        active_set.secant_updates: f"(f8[:, :, ::1], {_I}, {_M}, {_M})",
    },
    "wide": _WIDE,
    "descent": _descent("u4"),
    "u4": _WIDE | _descent("u4"),
    "u8": _WIDE | _descent("u8"),
}


def prepare(kind: str) -> None:
    if kind == "passes":
        import_module(jit.DENSE)
        scores = import_module("gpureg.search.penalised.scores")
        loops.compile_for(scores._score_sums, _SCORES)
    else:
        from gpureg.backend.kernels.compiled.compiler import kernel

        loops.load(SIGNATURES[kind], kernel)


def _choose(kind: str, each: float, n_folds: int, penalties: Any, repaid: float) -> bool:
    """Python takes `each` seconds for a solution. Say whether the loops are compiled.

    A fit that would take Python `repaid` seconds waits for the compiler.
    """
    seconds = each * (n_folds + 1) * (_GRID if penalties is None else len(penalties) + 10)
    return bool(jit.obtain(__name__, kind, seconds=seconds, long=_SMALL, compiling=repaid))


def _dense_seconds(n_rows: int, width: int) -> float:
    return 60e-6 + 2e-6 * min(n_rows, width) + 3e-11 * min(n_rows, width) ** 3


def for_squares(shape: tuple[int, int], n_folds: int, penalties: Any) -> None:
    _choose("squares", _dense_seconds(*shape) / 2, n_folds, penalties, _REPAID_DENSE)


def for_tall(width: int, n_folds: int, penalties: Any) -> None:
    _choose("tall", _dense_seconds(width, width), n_folds, penalties, _REPAID_DENSE)


def for_wide(matrix: Any, n_folds: int, penalties: Any) -> None:
    """`matrix` is dense, or sparse and stored by column."""
    if hasattr(matrix, "indices"):
        each = 10e-6 * (matrix.nnz + sum(matrix.shape))
        _choose(f"u{matrix.indices.itemsize}", each, n_folds, penalties, _COMPILING)
    else:
        # On either path most of the time goes to the Hessians, which BLAS forms.
        _choose("wide", _dense_seconds(*matrix.shape) / 2, n_folds, penalties, math.inf)


def for_descent() -> None:
    """Call before a dense fit first descends on more columns than a Hessian may have.

    Few fits come to that, and those would take Python longer than the compiler takes.
    """
    jit.obtain(__name__, "descent", seconds=_COMPILING, compiling=_COMPILING)


def writes_out(n_rows: int, width: int, n_folds: int, penalties: Any) -> bool:
    """Say whether sparse rows are better solved with their zeros, for lack of compiled loops.

    Under a tiny penalty they stay sparse, since that solver comes closest to the least norm.
    """
    if n_rows * width > _WRITTEN_CELLS or (penalties is not None and penalties[-1] < _TINY):
        return False
    each = _dense_seconds(n_rows, width) + 2e-9 * n_rows * width
    return not _choose("u4", each, n_folds, penalties, _REPAID_DENSE)
