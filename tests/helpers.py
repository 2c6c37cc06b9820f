"""Reference cases, planted problems and answers that do not come from gpureg."""

import json
import os
from pathlib import Path

import mpmath
import numpy as np
import pytest

import gpureg as gr

REFERENCE = Path(
    os.environ.get("GPUREG_REFERENCE", Path(__file__).resolve().parents[2] / "shared" / "reference")
)
U = 2.0**-53

x = np.arange(8.0)
z = np.array([3.0, 1, 4, 1, 5, 9, 2, 6])
e = 0.1 * np.array([1.0, -1, -1, 1, 1, -1, -1, 1])
y = 1 + 2 * x + e
b = np.array([0.0, 0, 1, 0, 1, 0, 1, 1])


def cases(kind, keep=lambda case: True):
    """Parametrise a test over reference cases. Without them it skips, unless they are required."""
    path = REFERENCE / ("nist/certified.json" if kind == "nist" else f"expected/{kind}.json")
    if not path.exists() and not os.environ.get("GPUREG_REQUIRE_REFERENCE"):
        return pytest.mark.skip(reason="the reference data is not beside this checkout")
    chosen = [case for case in json.loads(path.read_text())["cases"] if keep(case)]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


def read_table(case):
    import pandas as pd

    return pd.read_csv(REFERENCE / case["data"], na_values="?")


def formula_fit(case, xp=None, fitter=None, formula=None, **options):
    """Fit a case from its formula: from its file or, given a backend, from that one's arrays."""
    data = REFERENCE / case["data"]
    if xp is not None:
        data = on_backend(read_table(case), xp)
    beside = {
        name: case["options"][name] for name in ("weights", "offset") if name in case["options"]
    }
    return (fitter or gr.ols)(formula or case["formula"], data, **beside, **options)


def on_backend(table, xp):
    """Return a mapping with the numbers of a pandas table on a backend, and its text as it is."""
    return {
        name: xp(c, None) if c.dtype.kind in "fiub" else c.to_numpy() for name, c in table.items()
    }


def matrices(case, formula=None):
    """Build a case's design with formulaic. Return X, y, the options for ols, and the spec."""
    import formulaic

    table = read_table(case)
    left, right = formulaic.model_matrix(formula or case["formula"], table)
    intercept = "Intercept" in right.columns
    options = {"intercept": intercept, "names": list(right.columns[intercept:])}
    for option in ("weights", "offset"):
        if option in case["options"]:
            options[option] = table.loc[right.index, case["options"][option]].to_numpy(float)
    return (
        right.to_numpy(float)[:, intercept:],
        left.to_numpy(float)[:, -1],
        options,
        right.model_spec,
    )


def assert_close(found, expected, rtol, atol=0.0):
    """Compare with a reference value, in which None stands for NaN."""
    np.testing.assert_allclose(found, np.array(expected, dtype=float), rtol=rtol, atol=atol)


def assert_printed(found, printed):
    """Compare with figures as a book prints them: to half a unit in their last place."""
    for value, text in zip(np.ravel(found), np.ravel(printed), strict=True):
        if text is not None:
            assert abs(value - float(text)) <= 0.5 * 10.0 ** -len(text.partition(".")[2]) + 1e-12


def conditioned(rng, n_rows, width, condition, noise=1.0):
    """Return X with about that condition number and non-zero means, and a response."""
    rotation = np.linalg.qr(rng.normal(size=(width, width)))[0]
    X = rng.normal(size=(n_rows, width)) * np.geomspace(1, 1 / condition, width) @ rotation
    X += rng.uniform(-3, 3, size=width)
    return X, 2 + X @ rng.normal(size=width) + noise * rng.normal(size=n_rows)


def exact_fit(X, y, weights=None, intercept=True):
    """Return the coefficients, standard errors and RSS of these float64 values, to 150 digits."""
    Z = np.column_stack([np.ones(len(y))] * intercept + [X, y]).astype(float)
    weights = np.ones(len(y)) if weights is None else weights

    def integers(column):
        power = int(np.frexp(np.abs(column[column != 0]).min())[1]) - 53
        return np.array([int(value) for value in np.ldexp(column, -power)], dtype=object), power

    columns, (w, w_power) = [integers(column) for column in Z.T], integers(weights)
    with mpmath.workdps(150):
        gram = mpmath.matrix(
            [
                [mpmath.ldexp(int((a * w) @ c), p + q + w_power) for c, q in columns]
                for a, p in columns
            ]
        )
        k = Z.shape[1] - 1
        inverse = gram[:k, :k] ** -1
        coef = inverse * gram[:k, k]
        rss = gram[k, k] - (gram[k, :k] * coef)[0]
        variance = rss / (int(np.count_nonzero(weights)) - k)
        se = [mpmath.sqrt(variance * inverse[j, j]) for j in range(k)]
        return np.array(coef.T.tolist()[0], dtype=float), np.array(se, dtype=float), float(rss)


def coefficient_error(found, coef, se):
    """Return the worst error relative to max(|coef|, se)."""
    return np.max(np.abs(found - coef) / np.maximum(np.abs(coef), se))
