"""One GPU's kernels in this process, each of which is checked before its first use."""

from collections.abc import Callable, Hashable
from functools import cache

from gpureg.backend import cuda, cuda_blas, selfcheck
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.card import checks, launches, rolling, variants
from gpureg.backend.kernels.card.arguments import Sorted, stored_kind
from gpureg.backend.kernels.card.launches import Job, Launcher
from gpureg.backend.kernels.card.tracing import trace
from gpureg.backend.kernels.card.variants import REGISTER_COLUMNS, Variant, Work
from gpureg.backend.kernels.rowwise import Reweighting, Row, Totals
from gpureg.backend.kernels.windows import Figures, Series, Trust
from gpureg.backend.place import Array, Place
from gpureg.backend.selfcheck import KernelFaultError


class Card:
    """The methods take blocks of up to `MOST_COLUMNS`, none of them coded."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def _check(self, name: str, variant: Hashable, check: Callable[[], None]) -> None:
        if not selfcheck.passes(self._launch.place.device, name, variant, check):
            raise KernelFaultError

    def _job(
        self, choose: Callable[[Work], Variant], block: Block, reweighting: Reweighting | None,
        extra_columns: int = 0,
    ) -> Job:  # fmt: skip
        work = Work(block.layout.n_dense + extra_columns, stored_kind(block))
        if reweighting is None:
            return Job(choose(work))
        traced, n_products = trace(block, reweighting), reweighting.width - reweighting.n_whitened
        return Job(choose(Work(work.columns, work.kind, traced, n_products)), reweighting, traced)

    def gram(
        self, block: Block, centre: Array | None, reweighting: Reweighting | None = None, *,
        single: bool = False, marked: bool = False, groups: tuple[Array, int, Sorted] | None = None,
    ) -> tuple[Array, Totals | None]:  # fmt: skip
        """With a whitening, return the cross-products of the whitened rows."""
        whitened = bool(reweighting and reweighting.n_whitened)

        def choose(work: Work) -> Variant:
            cores = self._launch.facts.has_float64_cores and not single
            # Only the kernel for registers whitens, and it wastes least on small groups.
            if work.columns <= REGISTER_COLUMNS and (cores or whitened or groups):
                return variants.gram_registers(work, whitened=whitened)
            return variants.gram_tiles(work, cores=cores, single=single)

        launch, job = self._launch, self._job(choose, block, reweighting, marked)
        self._check(
            job.variant.file,
            (job.variant, marked, bool(groups)),
            lambda: checks.check_gram(launch, job, block, marked=marked, grouped=bool(groups)),
        )
        return launches.gram(launch, job, block, centre, marked=marked, groups=groups)

    def grams_by(
        self, block: Block, centre: Array | None, codes: Array, n_groups: int, *, marked: bool
    ) -> tuple[Array, Array]:
        """Return each group's cross-products, and its number of rows."""
        by_code = self._sorted(codes, n_groups)
        grams = self.gram(block, centre, marked=marked, groups=(codes, n_groups, by_code))[0]
        return grams, by_code.starts[1:] - by_code.starts[:-1]

    def group_sums(
        self, block: Block, centre: Array | None, codes: Array | None, n_groups: int,
        reweighting: Reweighting | None = None,
    ) -> tuple[Array, Totals | None]:  # fmt: skip
        launch, is_sorted = self._launch, launches.need_sort(n_groups, block.layout.n_dense)
        job = self._job(lambda work: variants.by_warps("group_sums", work), block, reweighting)
        by_code = self._sorted(codes, n_groups) if is_sorted else None
        self._check(
            "group_sums",
            (job.variant, is_sorted),
            lambda: checks.check_group_sums(launch, job, block, is_sorted=is_sorted),
        )
        return launches.group_sums(launch, job, block, centre, codes, n_groups, by_code)

    def _sorted(self, codes: Array, n_groups: int) -> Sorted:
        self._check("sort_codes", None, lambda: checks.check_sort(self._launch))
        return launches.sort_codes(self._launch, codes, n_groups)

    def times(self, block: Block, centre: Array | None, matrix: Array) -> Array:
        job = self._job(lambda work: variants.by_warps("rows_times", work), block, None)
        self._check("rows_times", job.variant, lambda: checks.check_times(self._launch, job, block))
        return launches.times(self._launch, job, block, centre, matrix)

    def map_rows(
        self, block: Block, reweighting: Reweighting, row: Row | None, *, keep: bool
    ) -> tuple[Array, Totals | None]:
        """Run a row function on any block, with the products of `row`. `keep` its two vectors."""
        bare = block.without_columns(intercept=True)
        job = self._job(variants.map_rows, bare, reweighting)
        self._check("map_rows", job.variant, lambda: checks.check_map_rows(self._launch, job, bare))
        given = () if row is None else (None if row.whitened is None else row.spread, *row.products)
        return launches.map_rows(self._launch, job, bare, given, keep=keep)

    def symmetric_product(self, matrix: Array) -> Array:
        self._check("the symmetric product", None, lambda: checks.check_symmetric(self._launch))
        return cuda_blas.symmetric_product(matrix, self._launch.facts.multiprocessors)

    def cholesky_each(self, grams: Array) -> Array:
        self._check("factor_each", None, lambda: checks.check_factors(self._launch))
        return launches.cholesky_each(self._launch, grams)

    def qr_each(self, matrices: Array) -> Array:
        self._check("factor_each", None, lambda: checks.check_factors(self._launch))
        return launches.qr_each(self._launch, matrices)

    def takes_windows(self, series: Series) -> bool:
        """Say whether `fit_windows` takes these rows, and has passed its check for them."""
        launch, sizes = self._launch, (series.size, series.intercept)
        return series.size <= rolling.MOST_SIZE and selfcheck.passes(
            launch.place.device, "fit_windows", sizes, lambda: checks.check_windows(launch, *sizes)
        )

    def fit_windows(
        self, series: Series, first: Array, stop: Array, trust: Trust, out: Figures
    ) -> None:
        rolling.fit_windows(self._launch, series, first, stop, trust, out)


@cache
def open_card(index: int) -> Card:
    @cache
    def kernel(variant: Variant, name: str) -> object:
        return cuda.raw_kernel(variant.source(), name)

    return Card(Launcher(Place(*cuda.open_device(index)), cuda.facts(index), kernel))
