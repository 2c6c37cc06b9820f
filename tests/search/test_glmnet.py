"""Paths and folds against glmnet's at a tight threshold, which `glmnet/make.R` stores."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import gpureg as gr

pytestmark = pytest.mark.filterwarnings("ignore:The best penalty")
ANSWERS = json.loads((Path(__file__).parent / "glmnet" / "answers.json").read_text())


def title(case):
    return "-".join(map(str, list(case.values())[:6]))


@pytest.mark.parametrize("case", ANSWERS["cases"], ids=title)
def test_paths_and_folds(case):
    data = {name: np.array(values) for name, values in ANSWERS["data"][case["shape"]].items()}
    family, alpha, penalties = case["family"], case["alpha"], np.array(case["lambda"])
    X, y = sparse.csc_array(data["x"]) if case["shape"] == "sparse" else data["x"], data[family]
    options = {name: case[name] for name in ("family", "positive", "intercept")}
    options |= {"link": "log" if family == "gamma" else None, "standardize": case["plain"]}
    if not case["plain"]:
        # glmnet rescales the factors to a mean of 1.
        options["penalty_factor"] = data["factors"] / data["factors"].mean()
        options |= {"weights": data["weights"], "offset": data["offset"]}
    is_converted = family == "gaussian" and alpha < 1
    if is_converted:
        target, weights = y - options.get("offset", 0), options.get("weights")
        spread = np.sqrt(np.cov(target, aweights=weights, bias=True))
        share = alpha + (1 - alpha) / spread
        penalties, alpha = penalties * share, float(alpha / share)
    fit = gr.elastic_net(X, y, penalty=penalties, l1_ratio=alpha, cv=data["folds"], **options)
    expected = np.array(case["coef"])[:, int(not case["intercept"]) :]
    tolerance = 1e-6 if family == "gamma" else 1e-8
    np.testing.assert_allclose(fit.coef_path, expected, atol=tolerance)
    np.testing.assert_array_equal(fit.coef_path == 0, expected == 0)
    # glmnet converts again in each fold, by the spread of its own responses.
    if not is_converted:
        np.testing.assert_allclose(fit.cv_mean, case["cvm"], rtol=tolerance)
        np.testing.assert_allclose(fit.cv_se, case["cvsd"], rtol=100 * tolerance)
    if alpha and not (is_converted or case["positive"]):
        default = gr.elastic_net(X, y, l1_ratio=alpha, cv=None, **options)
        np.testing.assert_allclose(default.penalties[:2], case["grid"], rtol=10 * tolerance)
