"""The kernels' variants: which source each is compiled from, and with which sizes."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from gpureg.backend.kernels import marks, windows
from gpureg.backend.kernels.card.tracing import MOST_CONSTANTS, Traced

# The columns whose cross-products fit the registers of a warp.
REGISTER_COLUMNS = 64
# The columns whose triangle fits the registers of a thread.
WINDOW_REGISTER_COLUMNS = 10
# A pass of the radix sort takes at most so many bits of the codes.
SORT_BITS = 10
# Rounding errors of one running sum all lean the same way on data with few distinct values.
_RUN_ROWS = 256

_HEADERS = {
    "gram_registers": ("cores.cuh",),
    "gram_tiles": ("cores.cuh", "tile.cuh"),
    "group_sums": ("tile.cuh",),
    "rows_times": ("tile.cuh",),
}
# For 1 to 8 tiles of 8 columns: the steps that a warp holds, and the blocks on a multiprocessor.
_REGISTER_SIZES = ((8, 4), (8, 4), (8, 3), (8, 2), (4, 2), (4, 2), (2, 2), (2, 2))


@dataclass(frozen=True)
class Variant:
    """`resident` thread blocks fit on a multiprocessor, each with `teams` that work apart.

    A team takes `tile_rows` at a time, and ends a run of its sums after `run` such tiles. It keeps
    `copies` of those sums.
    """

    file: str
    threads: int
    resident: int
    columns: int = 8
    kind: str = "MIXED"
    macros: tuple[tuple[str, object], ...] = ()
    row_function: str = ""
    tile_rows: int = 32
    teams: int = 1
    copies: int = 1
    # Given only where it, and not the registers, limits the blocks on a multiprocessor.
    shared_bytes: int = 0

    @property
    def run(self) -> int:
        rows = _RUN_ROWS * self.copies * (1 if self.columns <= 32 else 2)
        return max(rows // self.tile_rows, 1)

    def source(self) -> str:
        macros = {
            "THREADS": self.threads,
            "RESIDENT": self.resident,
            "PADDED": self.columns,
            "KIND": self.kind,
            "MOST_CONSTANTS": MOST_CONSTANTS,
            "PAGE_ROWS": marks.PAGE_ROWS,
            "MARK_SQUARE": f"{marks.SQUARE}u",
            "MARK_LINEAR": f"{marks.LINEAR}u",
            **dict(self.macros),
        }
        files = ("rows.cuh", *_HEADERS.get(self.file, ()), f"{self.file}.cu")
        defined = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        return "\n".join([defined, *map(_text, files), self.row_function])


@cache
def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


@dataclass(frozen=True)
class Work:
    """What a launch does: on how many columns of which kind, and through which row function."""

    columns: int
    kind: str
    traced: Traced | None = None
    n_products: int = 0

    @property
    def padded(self) -> int:
        return self.columns + -self.columns % 8

    def variant(
        self, file: str, threads: int, resident: int, macros: dict[str, object], **sizes: Any
    ) -> Variant:
        source, _, n_sums, n_maxima = self.traced or ("", (), 0, 0)
        if source:
            totals = {"N_SUMS": n_sums, "N_MAXIMA": n_maxima}
            macros = macros | {"ROW_FUNCTION": 1, "N_PRODUCTS": self.n_products} | totals
        fixed = self.padded, self.kind, tuple(macros.items()), source
        return Variant(file, threads, resident, *fixed, **sizes)


def gram_registers(work: Work, *, whitened: bool = False) -> Variant:
    steps, resident = _REGISTER_SIZES[work.padded // 8 - 1]
    if work.traced and not whitened and work.padded == 64:
        steps = 1
    macros: dict[str, object] = {"STEPS": steps, "WHITENED": int(whitened)}
    return work.variant("gram_registers", 128, resident, macros, tile_rows=4 * steps, teams=4)


def gram_tiles(work: Work, *, cores: bool, single: bool = False) -> Variant:
    # So many threads of 4 x 4 cells would leave each too few registers.
    cores = cores or work.columns > 124
    rows = max(1 << (1536 // work.padded).bit_length() - 1, 16)
    macros: dict[str, object] = {"ROWS": rows, "CORES": int(cores)}
    macros["REAL"] = "float" if single else "double"
    across = -(-work.columns // (32 if cores else 4))
    cells = across * (across + 1) // 2
    if cores:
        resident = 2 if cells <= 6 and not work.traced else 1
        return work.variant("gram_tiles", 32 * cells, resident, macros, tile_rows=rows)
    threads = max(256, cells + -cells % 32)
    macros["ACROSS"] = across
    return work.variant(
        "gram_tiles", threads, 1 + (threads == 256), macros, tile_rows=rows, copies=threads // cells
    )


def by_warps(file: str, work: Work) -> Variant:
    """Return `group_sums` or `rows_times`, whose thread blocks are one warp with a tile."""
    return work.variant(file, 32, 12, {"ROWS": 32}, shared_bytes=304 * work.padded + 2560)


def map_rows(work: Work) -> Variant:
    return work.variant("map_rows", 128, 4, {}, tile_rows=128)


def rolling(size: int, intercept: bool) -> Variant:
    macros = {
        "SIZE": size,
        "INTERCEPT": int(intercept),
        "IN_REGISTERS": int(size <= WINDOW_REGISTER_COLUMNS),
        "TILE_ROWS": windows.TILE_ROWS,
        "LEAST_SQUARE": windows.LEAST_SQUARE,
    }
    return Variant("rolling", 128, 1, macros=tuple(macros.items()))


MERGE = Variant("merge", 256, 4)
SORT_CODES = Variant("sort_codes", 32, 16, macros=(("MOST_DIGITS", 1 << SORT_BITS),))
FACTOR_EACH = Variant("factor_each", 32, 16)
