"""The tuned GPU path on CuPy: its answers, its self-check, and what a fit asks of the device."""

import gc
import sys
import types
import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, coefficient_error, conditioned, exact_fit
from test_kernels import STORAGE, assert_same_products, random_block

import gpureg as gr
from gpureg.backend import cuda, decompose, devices, selfcheck, staging
from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.card import card, variants
from gpureg.backend.kernels.groups import group_sums
from gpureg.backend.kernels.on_cuda import CUDA
from gpureg.backend.labelling import code_numbers
from gpureg.backend.place import HOST, to_host


@pytest.fixture
def new_process(on, monkeypatch):
    """Forget the kernels that were compiled and checked, before the test and after it."""
    monkeypatch.setattr(selfcheck, "_passed", set())
    monkeypatch.setattr(selfcheck, "_faults", {})
    card.open_card.cache_clear()
    yield
    card.open_card.cache_clear()


@pytest.fixture
def slow_card(new_process, on, monkeypatch):
    facts = cuda.facts(on.place.device.id)._replace(float64_is_fast=False, has_float64_cores=False)
    monkeypatch.setattr(cuda, "facts", lambda _: facts)


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("width", [1, 6, 21, 45, 62, 100, 140])
def test_the_kernels_match_the_portable_ones(width, storage, on, rng):
    block = random_block(rng, 700, width, storage, intercept=width != 45, levels=())
    assert_same_products(CUDA, block, on.place, rng)


@pytest.mark.parametrize("width", [1, 9, 70, 125])
def test_the_kernels_of_a_card_with_slow_float64(width, slow_card, on, rng):
    assert_same_products(CUDA, random_block(rng, 900, width, "C", True, ()), on.place, rng)


@pytest.mark.parametrize("levels", [(12,), (3, 400, 9)])
@pytest.mark.parametrize("intercept", [True, False])
def test_the_kernels_with_coded_columns(levels, intercept, on, rng):
    assert_same_products(CUDA, random_block(rng, 900, 5, "F", intercept, levels), on.place, rng)


@pytest.mark.parametrize("n_groups", [1, 70, 3000, 2_000_000])
def test_group_sums_have_the_same_bits_on_every_run(n_groups, on, rng):
    codes, matrix = rng.integers(0, n_groups, 9000, dtype=np.int32), rng.normal(size=(9000, 2))
    first, second = (to_host(group_sums(on(codes, None), n_groups, on(matrix))) for _ in range(2))
    assert np.array_equal(first, second)
    assert_close(first[:, 1], np.bincount(codes, matrix[:, 1], n_groups), 0, 1e-12)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "u4", "i8", "u8"])
def test_codes_of_any_integer_type(dtype, on, rng):
    codes, matrix = rng.integers(0, 9, 300), rng.integers(0, 9, (300, 1))
    found = to_host(group_sums(on(codes.astype(dtype), None), 9, on(matrix)))
    assert np.array_equal(found[:, 0], np.bincount(codes, matrix[:, 0], 9))


def test_more_rows_and_groups_than_a_kernel_can_count(on, monkeypatch, rng):
    for module in ("kernels.card.arguments", "kernels.groups", "labelling"):
        monkeypatch.setattr(f"gpureg.backend.{module}.MOST_ROWS", 2000)
    values, weights = rng.integers(1, 9, (2, 4500))
    for n_groups in (7, 3000):
        labels = np.sort(rng.integers(0, n_groups, 4500))
        found = group_sums(on(labels, None), n_groups, on(values[:, None]), on(weights))
        assert np.array_equal(to_host(found)[:, 0], np.bincount(labels, values * weights, n_groups))
        codes, distinct = code_numbers(on(labels, None))
        assert distinct == np.unique(labels).tolist()
        assert np.array_equal(np.take(distinct, to_host(codes)), labels)
    with pytest.raises(ValueError, match="up to 2000 rows"):
        CUDA.gram(Block.of_matrix(on(values[:, None])), None)


def test_whole_fits_have_the_same_bits_on_every_run(on, rng):
    X, y = conditioned(rng, 6000, 3, 5)
    data = {"y": on(y), "x": on(X[:, 0]), "f": on(rng.integers(0, 30, 6000), None)}
    data["g"] = on(rng.integers(0, 900, 6000), None)
    for fit in (
        lambda: gr.ols("y ~ x + C(f)", data, cluster="g").vcov,
        lambda: gr.logit("I(y > 2) ~ x + C(f)", data, cov="HC1").vcov,
        lambda: gr.ols_by("y ~ x", data, by="f").se,
    ):
        assert np.array_equal(to_host(fit()), to_host(fit()))


@pytest.mark.parametrize(
    "values",
    [
        [5, 3, 3, 9, -2],
        [1.0, np.nan, 4.0, 1.0],
        [0.5, 1.0],
        [2**60, 2**60 + 1],
        [0, 10**9],
        [np.nan],
    ],
)
def test_numbers_are_coded_as_on_the_host(values, on):
    codes, distinct = code_numbers(on(values, None))
    expected = code_numbers(np.array(values))
    assert (to_host(codes).tolist(), distinct) == (expected[0].tolist(), expected[1])


@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
def test_the_qr_of_a_batch(size, on, rng):
    matrices = size * rng.normal(size=(40, 37, 9))
    matrices[3, :, 4], matrices[5] = 0, 0
    found = to_host(decompose.qr_upper(on(matrices)))
    assert_close(found / size, np.linalg.qr(matrices, mode="r") / size, 0, 1e-13)


def test_a_kernel_is_not_given_arrays_of_other_lengths(on):
    block = Block.of_matrix(on(np.ones((90, 3))))
    for wrong in (block._replace(n_rows=91), block._replace(weights=on(np.ones(9)))):
        with pytest.raises(gr.DataError, match="same length"):
            CUDA.gram(wrong, None)


FITS = {
    "ols": lambda X, y, g: gr.ols(X, y),
    "HC3": lambda X, y, g: gr.ols(X, y, cov="HC3"),
    "logit": lambda X, y, g: gr.logit(X, y > 2),
    "clusters": lambda X, y, g: gr.ols(X, y, cluster=g),
    "groups": lambda X, y, g: gr.ols_by(X, y, by=g),
    "windows": lambda X, y, g: gr.ols_rolling(X[:200], y[:200], window=150),
}


@pytest.mark.parametrize(
    ("fit", "right", "wrong"),
    [
        (
            "ols",
            "min(first + lane % ROWS, segment.end - 1)",
            "min(first + lane / 2, segment.end - 1)",
        ),
        ("ols", "*total = is_first ? value : *total + value", "*total = value"),
        ("ols", "return rows.pick ? (int)rows.pick[row] : row", "return row"),
        ("ols", "typedef long long int64;", "this does not compile"),
        ("HC3", "squares += z[s][t] * z[s][t]", "squares += z[s][t]"),
        ("logit", "= exp(", "= expm1("),
        ("clusters", "if (codes[i + 1] == codes[i]) continue;", "if (i % 2) continue;"),
        ("groups", "sorted[next[digit] + rank] = row", "sorted[next[digit] + rank] = row / 2"),
        ("groups", "value /= sqrt(pivot)", "value /= pivot"),
        ("windows", "item += (int64)gridDim.x * blockDim.x", "item = (count)"),
        ("windows", "out[1] = explained", "out[1] = left"),
    ],
)
def test_a_wrong_kernel_gives_one_warning_and_the_right_answer(
    fit, right, wrong, new_process, on, monkeypatch, rng
):
    X, y = conditioned(rng, 3000, 9, 2, noise=3)
    labels, source = rng.integers(0, 9, 3000), variants.Variant.source
    monkeypatch.setattr(variants.Variant, "source", lambda self: source(self).replace(right, wrong))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = [FITS[fit](on(X), on(y), on(labels, None)) for _ in range(2)]
    (warning,) = caught
    assert warning.category is gr.FitWarning
    assert "failed its self-check" in str(warning.message)
    for each in found:
        assert_close(on.host(each.se), FITS[fit](X, y, labels).se, 1e-9)
    assert "portable, because" in devices.report()[2 * on.place.device.id + 1]


@pytest.mark.parametrize("part", ["symmetric product", "pinned upload"])
def test_the_other_tuned_parts_are_checked_too(part, new_process, on, monkeypatch, rng):
    if part == "pinned upload":
        monkeypatch.setattr(cuda, "send", lambda *_: types.SimpleNamespace(synchronize=list))
    else:
        monkeypatch.setattr("gpureg.backend.cuda_blas.symmetric_product", lambda m, _: 2 * m.T @ m)
    X, y = conditioned(rng, 900, 150, 2)
    with pytest.warns(gr.FitWarning, match=part) as caught:
        fit = gr.ols(X, y, device="cuda")
    assert len(caught) == 1
    assert_close(fit.se, gr.ols(X, y).se, 1e-10)


def test_info_says_which_path_runs_and_why(on, monkeypatch):
    assert "Path: CUDA kernels, which passed their self-check" in devices.report()[1]
    monkeypatch.setenv("GPUREG_CUDA_KERNELS", "0")
    assert "portable, because GPUREG_CUDA_KERNELS is 0" in devices.report()[1]


@pytest.mark.parametrize("staged", ["0", "1"])
@pytest.mark.parametrize(
    "stored",
    [
        np.asarray,
        np.asfortranarray,
        np.ravel,
        lambda a: a[::-1, ::2],
        lambda a: a.astype(">f4"),
        lambda a: np.broadcast_to(a[0], a.shape),
    ],
)
def test_uploads(stored, staged, on, monkeypatch, rng):
    monkeypatch.setenv("GPUREG_CUDA_KERNELS", staged)
    array = stored(rng.normal(size=(2000, 30)))
    assert np.array_equal(to_host(on.place.put(array)), array)
    assert np.array_equal(to_host(staging.upload(array, on.place.xp, most_bytes=2048)), array)


def test_auto_leaves_a_card_with_slow_float64_alone(on, request):
    facts = cuda.facts(on.place.device.id)
    assert devices.choose_place("auto", HOST, 10**6, 1000).is_cupy == facts.float64_is_fast
    request.getfixturevalue("slow_card")
    assert devices.choose_place("auto", HOST, 10**6, 1000) is HOST


def test_an_old_cupy_is_refused(on, monkeypatch):
    X = on(np.arange(9.0))
    monkeypatch.setattr(sys.modules["cupy"], "__version__", "13.6.0")
    for call in (lambda: gr.ols(X, X), lambda: gr.ols([1, 2, 3], [1, 3, 2], device="cuda")):
        with pytest.raises(gr.DeviceError, match=r"needs CuPy 14 or later, and this is 13\.6"):
            call()


@pytest.mark.parametrize("fitter", [gr.ols, gr.ols_many, gr.lasso, gr.logit])
@pytest.mark.parametrize("allocator", ["CuPy", "RAPIDS"])
def test_a_full_device_is_named(fitter, allocator, on, rng):
    import cupy

    X, y = on(rng.normal(size=(500, 2))), on(rng.random(500) < 0.5)

    def full(size):
        if allocator == "CuPy":
            raise cupy.cuda.memory.OutOfMemoryError(size, 0)
        raise MemoryError("std::bad_alloc: out_of_memory: CUDA error")

    with cupy.cuda.using_allocator(full), pytest.raises(gr.DeviceError) as caught:
        fitter(X, y)
    assert "ran out of memory" in str(caught.value)
    assert 'device="cuda"' not in str(caught.value)


def test_an_allocator_without_a_pool_gets_one(on, rng, small_blocks):
    import cupy

    X, y = conditioned(rng, 20_000, 3, 2)
    left, right, sizes = on(X), on(y), []

    def plain(size):
        sizes.append(size)
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)

    gr.ols(left, right, cov="HC1")
    with cupy.cuda.using_allocator(plain):
        fit = gr.ols(left, right, cov="HC1")
        assert cupy.cuda.get_allocator() is plain
    # There are 60 blocks in each of two passes.
    assert len(sizes) < 30
    assert_close(on.host(fit.se), gr.ols(X, y, cov="HC1").se, 1e-10)


def test_a_result_does_not_keep_the_uploaded_rows(on, rng):
    import cupy

    X, y = conditioned(rng, 30_000, 5, 2)
    gc.collect()
    before = cupy.get_default_memory_pool().used_bytes()
    events = y > np.median(y)
    fit = gr.logit(X, events, device="cuda", cov="HC0")
    assert cupy.get_default_memory_pool().used_bytes() - before < X.nbytes / 20
    assert_close(fit.fitted, gr.logit(X, events).fitted, 1e-9)


@pytest.mark.parametrize("fits", [True, False])
def test_a_frame_on_the_host_is_kept_or_streamed(fits, on, monkeypatch, rng, small_blocks):
    if not fits:
        monkeypatch.setattr(cuda, "free_bytes", lambda: 10_000)
    table = pd.DataFrame({"x": rng.random(2000) + 1, "f": rng.integers(0, 12, 2000)})
    table = table.assign(
        y=rng.poisson(table.x), g=rng.choice(list("abc"), 2000), w=rng.random(2000)
    )
    table.loc[::17, "x"] = np.nan
    options = {"family": "poisson", "weights": "w", "cluster": "f"}
    found, expected = (
        gr.glm("y ~ log(x) * g + C(f)", table, device=device, **options)
        for device in ("cuda", None)
    )
    assert_close(found.coef, expected.coef, 1e-9)
    assert_close(found.residuals, expected.residuals, 1e-8, 1e-10)


@pytest.mark.parametrize(
    ("condition", "noise", "single"),
    [(2, 1, True), (2, 0.05, True), (100, 1, False), (2, 1e-6, False)],
)
@pytest.mark.parametrize("unit", [1, 1e-25, 1e25])
def test_single_precision_keeps_its_digits_or_steps_aside(condition, noise, single, unit, xp, rng):
    X, y = conditioned(rng, 5000, 4, condition, noise)
    X, weights = (X + 1000) * [unit, 1, 1, 1], rng.uniform(size=5000)
    fit = gr.ols(xp(X), xp(y), weights=xp(weights), precision="single")
    single = single and unit == 1 and xp.place is not HOST
    coef, se, rss = exact_fit(X, y, weights)
    assert fit.precision == ("single" if single else "double")
    assert f"in {fit.precision} precision" in " ".join(str(fit).split())
    assert coefficient_error(xp.host(fit.coef), coef, se) < 1e-10
    assert_close(xp.host(fit.se), se, 1e-5 if single else 1e-10)
    assert_close([fit.rss, weights @ xp.host(fit.residuals) ** 2], rss, 1e-9)


@pytest.mark.parametrize("xp", ["strict"], indirect=True)
def test_single_precision_steps_aside_for_tf32(xp, monkeypatch, rng):
    kind, product = type(xp(1.0)), type(xp(1.0)).__matmul__

    def ten_bits(array):
        values = to_host(array)
        if values.dtype != np.float32:
            return array
        return xp((values.view(np.int32) & -(1 << 13)).view(np.float32), np.float32)

    monkeypatch.setattr(kind, "__matmul__", lambda a, b: product(ten_bits(a), ten_bits(b)))
    X, y = conditioned(rng, 5000, 4, 2)
    fit = gr.ols(xp(X), xp(y), precision="single")
    assert fit.precision == "double"
    assert_close(xp.host(fit.se), exact_fit(X, y)[1], 1e-10)


def test_an_array_of_more_than_two_to_the_31_cells():
    if not devices.has_gpu() or devices.current_gpu().device.mem_info[0] < 14e9:
        pytest.skip("it needs a card with 14 GB free")
    import cupy

    X = cupy.random.random_sample((2**28 + 5, 8), dtype=cupy.float32)
    y = 2 * X[:, 7] + cupy.random.standard_normal(len(X), dtype=cupy.float32)
    y[-1] = 1e6
    fit = gr.ols(X, y)
    assert fit.nobs == len(X)
    assert_close(fit.rss, len(X) + 1e12, 1e-4)
    assert abs(float(fit.coef[8]) - 2) < 6 * float(fit.se[8])
