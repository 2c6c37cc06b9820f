"""Whether a penalised fit runs its loops in Python or compiled. It chooses once, at its start."""

from importlib import import_module
from typing import Any

from gpureg.backend.kernels import jit, loops
from gpureg.search.penalised import active_set, descent

_GRID = 100
# A fit that takes Python fewer seconds than this does not load Numba for its own sake.
_SMALL = 1.0
_V, _M, _I = "f8[::1]", "f8[:, ::1]", "i8[::1]"
_PENALTY, _PENALTIES = f"{_V}, {_V}, b1[::1]", f"{_M}, {_M}, b1[::1]"
_SCORES = f"(i8[:, ::1], {_I}, i8, b1, {_V}, {_I}, f8[:, :, ::1], {_V}, {_M}, {_I}, i8, {_M})"
_NEWTON = {
    active_set.violation: f"({_V}, {_PENALTY}, {_V})",
    active_set.newton_step: f"({_M}, {_V}, {_PENALTY}, {_V}, f8)",
}
_WIDE = _NEWTON | {descent.doubtful: f"({_V}, {_V}, {_V}, f8, {_V}, b1[::1])"}


def _sparse(rows: str) -> dict[loops.Loop, str]:
    matrix = f"Tuple((u8[::1], {rows}[::1], {_V}))"
    return _WIDE | {
        descent.add_times: f"({matrix}, {_I}, {_V}, {_V})",
        descent.transposed_times: f"({matrix}, {_I}, {_V})",
        descent.weigh: f"({matrix}, {_I}, {_V}, {_V})",
        descent.model_value: f"({', '.join([_V] * 8)})",
        descent.descend: f"({matrix}, {_V}, {_I}, {_V}, {_V}, {_V}, {_V}, {_PENALTY}, "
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
    "u4": _sparse("u4"),
    "u8": _sparse("u8"),
}


def prepare(kind: str) -> None:
    if kind == "passes":
        import_module(jit.DENSE)
        scores = import_module("gpureg.search.penalised.scores")
        loops.compile_for(scores._score_sums, _SCORES)
    else:
        from gpureg.backend.kernels.compiled.compiler import kernel

        loops.load(SIGNATURES[kind], kernel)


def _choose(kind: str, seconds: float, compiling: float) -> None:
    jit.obtain(__name__, kind, seconds=seconds, long=_SMALL, compiling=compiling)


def _n_solutions(n_folds: int, penalties: Any) -> int:
    return (n_folds + 1) * (_GRID if penalties is None else len(penalties) + 10)


# Each of these estimates Python's seconds, and states about what the compiler takes.
def for_squares(shape: tuple[int, int], n_folds: int, penalties: Any) -> None:
    width, support = shape[1], min(shape)
    each = 10e-6 + 1.5e-6 * min(width, 600) + 6e-6 * support + 3e-8 * support**2
    _choose("squares", each * _n_solutions(n_folds, penalties), 5.0)


def for_tall(width: int, n_folds: int, penalties: Any) -> None:
    each = 50e-6 + 35e-6 * width + 1.2e-6 * width**2
    _choose("tall", each * _n_solutions(n_folds, penalties), 5.0)


def for_wide(matrix: Any, n_folds: int, penalties: Any) -> None:
    """`matrix` is dense, or sparse and stored by column."""
    n_solutions, (n_rows, width) = _n_solutions(n_folds, penalties), matrix.shape
    each = 1e-6 * width + 50e-6 * min(n_rows, width)
    if hasattr(matrix, "indices"):
        each += 10e-6 * (matrix.nnz + n_rows)
        _choose(f"u{matrix.indices.itemsize}", each * n_solutions, 8.0)
    else:
        _choose("wide", each * n_solutions, 5.0)
