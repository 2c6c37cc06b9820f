"""What a fit asks of a GPU, by the counters of hostcuda: launches, waits, transfers and memory."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, cases
from test_reference_lm import check_nist, nist_fit

import gpureg as gr
from gpureg.backend import cuda
from gpureg.backend.kernels import sizes
from gpureg.backend.kernels.card.arguments import Packer

WIDTH = 17
FORMULA = f"y ~ {' + '.join(f'x{j}' for j in range(WIDTH))} + C(g)"
# Each fit, its most launches and waits, and the bytes that it may take for each row's label.
FITS = {
    "ols": (lambda d: gr.ols(d["X"], d["y"]), 25, 4, 0),
    "HC3": (lambda d: gr.ols(d["X"], d["y"], cov="HC3"), 60, 8, 0),
    "clusters": (lambda d: gr.ols(d["X"], d["y"], cluster=d["g"]), 150, 15, 4),
    "logit": (lambda d: gr.logit(d["X"], d["b"]), 250, 30, 0),
    "factor": (lambda d: gr.ols(FORMULA, d), 120, 15, 8),
    "lasso": (lambda d: gr.lasso(d["X"], d["y"]), 120, 15, 5),
    "responses": (lambda d: gr.ols_many(d["X"], d["Y"]), 250, 20, 0),
    "groups": (lambda d: gr.ols_by(d["X"], d["y"], by=d["g"]), 400, 20, 8),
}


def cost_of(fit):
    """Count a second fit, since the first runs the self-check."""
    counting = pytest.importorskip("hostcuda").counting
    fit()
    with counting() as cost:
        result = fit()
        _ = result.coef, getattr(result, "pvalues", None)
    return cost, result


def make_data(n_rows, put=np.asarray):
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(n_rows, WIDTH)), rng.normal(size=(n_rows, 3))
    Y = X @ rng.normal(size=(WIDTH, 3)) / 4 + noise
    data = {
        "X": X,
        "Y": Y,
        "y": Y[:, 0],
        "b": 1.0 * (Y[:, 0] > 0),
        "g": rng.integers(0, 70, n_rows),
    }
    data = {name: put(values, None) for name, values in data.items()}
    return data | {f"x{j}": data["X"][:, j] for j in range(WIDTH)}


@pytest.mark.parametrize("name", FITS)
def test_costs_are_within_budget_and_do_not_grow(name, on, monkeypatch):
    # Any pass that made vectors would now take many blocks.
    monkeypatch.setattr(sizes, "_DEVICE_CELLS", 100_000)
    fit, launches, syncs, label_bytes = FITS[name]
    few, many = (cost_of(partial(fit, make_data(n, on)))[0] for n in (70_000, 150_000))
    assert "gram_registers" in many.launches
    assert many.launches.total() + many.calls.total() <= launches
    assert many.syncs.total() <= syncs
    # A logistic fit may take a step more or fewer.
    steps = many.launches["gram_registers"] - few.launches["gram_registers"]
    assert steps <= (name == "logit")
    assert many.launches.total() <= few.launches.total() + 7 * max(steps, 0)
    assert max(many.bytes["to_device"], many.bytes["to_host"]) < 100_000
    assert many.peak_bytes - few.peak_bytes <= label_bytes * 80_000 + 200_000


@pytest.mark.parametrize("fit", [lambda d: gr.ols(d["X"], d["y"], cov="HC3"), FITS["logit"][0]])
@pytest.mark.parametrize("kernels", ["0", "1"])
def test_the_setting_turns_the_kernels_off(fit, kernels, on, monkeypatch):
    monkeypatch.setenv("GPUREG_CUDA_KERNELS", kernels)
    data = make_data(3000, on)
    cost, result = cost_of(lambda: fit(data))
    assert ("gram_registers" in cost.launches) == (kernels == "1")
    assert_close(on.host(result.se), fit(make_data(3000)).se, 1e-10)


def test_a_newton_step_and_a_robust_covariance_are_one_trip_each(on):
    data = make_data(3000, on)
    cost, fit = cost_of(lambda: gr.logit(data["X"], data["b"]))
    assert (cost.launches["gram_registers"], cost.launches["rows_times"]) == (fit.iterations, 0)
    cost, _ = cost_of(lambda: gr.ols(data["X"], data["y"], cov="HC3"))
    assert (cost.launches["gram_registers"], cost.launches["rows_times"]) == (2, 0)


def test_missing_rows_stay_on_the_device(on):
    data = make_data(100_000)
    data["X"][::9, 3] = np.nan
    X, y = on(data["X"]), on(data["y"])
    cost, fit = cost_of(lambda: gr.ols(X, y, missing="drop", cov="HC1"))
    assert max(cost.bytes["to_device"], cost.bytes["to_host"]) < 20_000
    assert_close(on.host(fit.se), gr.ols(data["X"], data["y"], missing="drop", cov="HC1").se, 1e-10)


def test_host_rows_are_uploaded_once_if_they_fit(on, monkeypatch):
    data, device = make_data(50_000), f"cuda:{on.place.device.id}"
    X, events, size = data["X"], data["b"], data["X"].nbytes + data["b"].nbytes
    cost, kept = cost_of(lambda: gr.logit(X, events, device=device, cov="HC1"))
    assert size <= cost.bytes["to_device"] < 1.05 * size
    monkeypatch.setattr(cuda, "free_bytes", lambda: size)
    monkeypatch.setattr(sizes, "_DEVICE_CELLS", 100_000)
    cost, streamed = cost_of(lambda: gr.logit(X, events, device=device, cov="HC1"))
    assert cost.bytes["to_device"] > 3 * size > 12 * cost.peak_bytes
    assert_close(streamed.se, kept.se, 1e-10)


@pytest.mark.parametrize("stored", [False, True])
def test_parts_are_uploaded_once(stored, on, tmp_path):
    data, device = make_data(30_000), f"cuda:{on.place.device.id}"
    frame = pd.DataFrame(data["X"]).add_prefix("x").assign(b=data["b"])
    parts = [frame[start : start + 10_000] for start in range(0, 30_000, 10_000)]
    for number, part in enumerate(parts):
        part.to_parquet(tmp_path / f"{number}.parquet", index=False)
    cost, fit = cost_of(lambda: gr.logit("b ~ .", tmp_path if stored else parts, device=device))
    assert cost.bytes["to_device"] < 1.2 * frame.to_numpy().nbytes
    assert_close(fit.se, gr.logit(data["X"], data["b"]).se, 1e-10)


def test_kept_rows_leave_room_for_the_work(on, monkeypatch, rng):
    X, device = rng.normal(size=(3000, 200)), f"cuda:{on.place.device.id}"
    y = X[:, 0] + rng.normal(size=3000)
    monkeypatch.setattr(cuda, "free_bytes", lambda: 2 * X.nbytes)
    cost, _ = cost_of(lambda: gr.ols(X, y, device=device, cov="HC1"))
    assert cost.bytes["to_device"] > 1.9 * X.nbytes


def test_host_types_that_a_gpu_lacks_and_a_level_on_it(on, rng):
    X, y = rng.normal(size=(3000, 2)), rng.normal(size=3000)
    fit = gr.ols(X.astype(np.longdouble), y, device=f"cuda:{on.place.device.id}")
    assert_close(fit.conf_int(on(0.9)), gr.ols(X, y).conf_int(0.9), 1e-10)


def test_a_kernel_is_given_no_address_of_the_host(on):
    with pytest.raises(ValueError, match="not on its device"):
        Packer(on.place).columns(np.ones((5, 2)))


@pytest.mark.parametrize("kernels", ["0", "1"])
def test_streamed_uploads_pin_a_bounded_amount(kernels, on, monkeypatch):
    monkeypatch.setenv("GPUREG_CUDA_KERNELS", kernels)
    monkeypatch.setattr(cuda, "free_bytes", lambda: 0)
    monkeypatch.setattr(sizes, "_DEVICE_CELLS", 100_000)
    data = make_data(100_000)
    cost, _ = cost_of(lambda: gr.ols(data["X"], data["y"], device=f"cuda:{on.place.device.id}"))
    assert cost.allocations["pinned"] < 5


def test_a_wide_design_takes_the_symmetric_product(on, rng):
    X = rng.normal(size=(2100, 140))
    y = X[:, 0] + rng.normal(size=2100)
    left, right = on(X), on(y)
    cost, fit = cost_of(lambda: gr.ols(left, right))
    assert sum(count for name, count in cost.calls.items() if "syrk" in name) > 1
    assert_close(on.host(fit.se), gr.ols(X, y).se, 1e-10)


def test_a_deficient_group_sends_no_other_through_a_qr(on):
    data = make_data(7000)
    data["X"][data["g"] == 3, 1] = 2.0
    X, y, labels = on(data["X"]), on(data["y"]), on(data["g"], None)
    with pytest.warns(gr.FitWarning, match="deficient in 1 of 70"):
        cost, _ = cost_of(lambda: gr.ols_by(X, y, by=labels))
    assert not [name for name in cost.calls if "geqrf" in name]


def test_the_penguins_go_through_the_kernels(on):
    """The numbers are those of summary(lm(formula, penguins)) in R 4.2."""
    formula, penguins = "body_mass_g ~ flipper_length_mm + species + sex", gr.datasets.penguins()
    cost, fit = cost_of(lambda: gr.ols(formula, penguins, device=f"cuda:{on.place.device.id}"))
    assert "gram_registers" in cost.launches
    coef = [
        -365.817449761533,
        20.0249154302884,
        -87.6344779188819,
        836.260008147463,
        530.381094486699,
    ]
    se = [532.050312526811, 2.84576535951538, 46.3472503522919, 85.1854485567477, 37.8101047265521]
    assert_close([fit.coef, fit.se], [coef, se], 1e-12)


@cases("nist")
def test_nist_goes_through_the_kernels(case, on):
    cost, fit = cost_of(lambda: nist_fit(case, on))
    assert "gram_registers" in cost.launches
    check_nist(fit, case, on.host)
