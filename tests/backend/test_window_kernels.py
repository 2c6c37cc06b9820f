"""The kernels behind rolling fits and batches: their costs on a GPU, and their answers."""

import mpmath
import numpy as np
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.backend import selfcheck, tails

FITS = {
    "rolling": lambda X, y, g: gr.ols_rolling(X, y, window=100),
    "expanding": lambda X, y, g: gr.ols_rolling(X, y, window=None, min_rows=20),
    "exact windows": lambda X, y, g: gr.ols_rolling(X, y * (g > 0), window=20),
    "rolling groups": lambda X, y, g: gr.ols_rolling(X, y, window=20, by=g),
    "groups": lambda X, y, g: gr.ols_by(X, y, by=g),
    "robust groups": lambda X, y, g: gr.ols_by(X, y, by=g, cov="HC3"),
    "autocorrelated groups": lambda X, y, g: gr.ols_by(X, y, by=g, cov="HAC"),
}


@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
@pytest.mark.parametrize("name", FITS)
def test_launches_and_waits_do_not_grow(name, on, rng):
    counting, costs = pytest.importorskip("hostcuda").counting, []
    # Beyond 1,024 groups, the sort of their codes takes one more round for each further 10 bits.
    for n_rows in (8000, 8000, 32_000):
        X, y, g = rng.normal(size=(n_rows, 2)), rng.normal(size=n_rows), np.arange(n_rows) // 40
        data = on(X), on(y), on(g, None)
        with counting() as cost:
            found = FITS[name](*data).pvalues
        costs.append([sum(each.values()) for each in (cost.launches, cost.calls, cost.syncs)])
    assert costs[1] == costs[2] and costs[2][2] < 30
    assert_close(on.host(found), FITS[name](X, y, g).pvalues, 1e-8)


@pytest.mark.parametrize("width", [0, 14])
def test_narrow_and_wide_windows_from_host_rows(width, on, rng):
    X, y = rng.normal(size=(width, 700)).T, rng.normal(size=700)
    fits = gr.ols_rolling(X, y, window=150, device=f"cuda:{on.place.device.id}")
    assert not selfcheck.why_portable(on.place.device)
    alone = gr.ols(X[-150:], y[-150:])
    assert_close([fits.coef[-1], fits.se[-1]], [alone.coef, alone.se], 1e-10)


@pytest.mark.parametrize("shape", [(70, 25), (129, 53), (300, 600)])
def test_many_responses_through_the_kernel(shape, rng, fused_kernels):
    X, Y = rng.normal(size=(shape[0], 5)), rng.normal(size=(shape[0], shape[1] + 3))[:, 3:] + 1e6
    weights = rng.uniform(size=shape[0])
    fits = gr.ols_many(X, Y, weights=weights)
    for j in (0, 23, shape[1] - 1):
        alone = gr.ols(X, Y[:, j], weights=weights)
        assert_close([fits.coef[j], fits.se[j]], [alone.coef, alone.se], 1e-9)
        assert_close(fits[j].residuals, alone.residuals, 0, 1e-9)


@pytest.mark.parametrize("df", [[20.0] * 6, [3, 19, 20, 47, 4000, 1e7]])
def test_many_tails_at_once(df):
    t = np.tile([0, *np.geomspace(1e-5, 35, 397), np.inf, np.nan], (6, 1))
    found = tails.t_two_sided(-t, np.array(df)[:, None])
    assert (found[:, 0] == 1).all() and (found[:, -2] == 0).all() and np.isnan(found[:, -1]).all()
    with mpmath.workdps(22):
        for i, j in np.ndindex(6, 4):
            j, half = [[1, 300, 345, 356], [200, 330, 352, 397]][i % 2][j], mpmath.mpf(df[i]) / 2
            # The tail as an integral over log(1 + t^2 / df), from which the decay is taken out.
            start = mpmath.log1p(mpmath.mpf(t[i, j]) ** 2 / df[i])
            area = mpmath.quad(
                lambda v, a=half, s=start: mpmath.exp(-v) / mpmath.sqrt(-mpmath.expm1(-s - v / a)),
                [0, 1e-8, 1e-4, 1, mpmath.inf],
            )
            expected = area * mpmath.exp(-half * start) / half / mpmath.beta(half, 0.5)
            assert_close(found[i, j], float(expected), 1e-12)
