"""Run scikit-learn's installed tests of its linear models, with gpureg's classes in their place.

    python bench/sklearn_suite.py [pytest's options]

It counts the cases that fit one of those classes, and fails if one fails that is not listed here.
"""

import inspect
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from sklearn import linear_model

import gpureg.sklearn as ours

FILES = [
    "tests/test_base.py",
    "tests/test_common.py",
    "tests/test_coordinate_descent.py",
    "tests/test_logistic.py",
    "tests/test_ridge.py",
    "tests/test_sparse_coordinate_descent.py",
    "_glm/tests/test_glm.py",
]
NAMES = [name for name in ours.__all__ if hasattr(linear_model, name)]

# The tests that may fail, without their "test_", under the reason for it. A word in brackets
# limits that to the cases with such a parameter.
EXCUSED = {
    "it counts, limits or restarts the steps of scikit-learn's solvers": """
        warm_start warm_start_convergence warm_start_convergence_with_regularizer_decrement
        warm_start_newton_solver max_iter zero_max_iter n_iter liblinear_dual_random_state
        enet_coordinate_descent_raises_convergence sparse_input_convergence_warning
        sparse_enet_coordinate_descent lbfgs_solver_error newton_cholesky_fallback_to_lbfgs
        linalg_warning_with_newton_solver logistic_regression_callback_support
        logistic_regression_callback_fitted_estimator logistic_regression_callback_support_warning
    """,
    "it expects the refusal or the quirk of one of those solvers": """
        raises_value_error_if_positive_and_sparse inplace_data_preprocessing check_input_false
        enet_copy_X_False_check_input_False elasticnet_precompute_incorrect_gram
        overridden_gram_matrix lassoCV_does_not_set_precompute lasso_alpha_warning
        check_solver_option large_sparse_matrix liblinear_with_large_values
        liblinear_multiclass_raises dtype_match[liblinear] ridge_fit_intercept_sparse_error
        ridge_fit_intercept_sparse_sag ridge_positive_error_test
        regularization_limits_ridge_gcv[svd]
    """,
    "it expects the answer at which one of those solvers stops short": """
        lasso_dual_gap 1d_multioutput_enet_and_multitask_enet_cv
        1d_multioutput_lasso_and_multitask_lasso_cv
    """,
    "it expects the words of an error, or a warning about options": """
        enet_nonfinite_params enet_l1_ratio ridge_individual_penalties glm_wrong_y_range
        raises_value_error_if_sample_weights_greater_than_1d l1_ratio_non_elasticnet penalty_none
        c_inf_no_warning penalty_deprecated l1_ratio_None_deprecated lr_scoring_warns
        logisticregressioncv_warns_with_use_legacy_attributes logisticregression_warns_with_n_jobs
        lr_penalty_l1ratio_incompatible
    """,
    "it expects LogisticRegression() to have a penalty": """
        logistic_regression_solvers_multiclass logreg_predict_proba_multinomial
    """,
    "it calls private functions of scikit-learn": """
        logistic_cv_multinomial_score get_default_scorer
    """,
}


def reason_for(item):
    name, *words = re.split(r"[][-]", item.name.removeprefix("test_"))
    own = {name, *(f"{name}[{word}]" for word in words)}
    return next((reason for reason, names in EXCUSED.items() if own & {*names.split()}), None)


def mentions_ours(item):
    values = list(getattr(getattr(item, "callspec", None), "params", {}).values())
    estimators = [v for v in values if hasattr(v, "get_params")]
    values = estimators or [item.function, *values]
    texts = (inspect.getsource(v) if inspect.isfunction(v) else repr(v) for v in values)
    return any(re.search(rf"\b({'|'.join(NAMES)})\b", text) for text in texts)


class Tally:
    """A plugin that leaves out other estimators' cases, and counts the outcomes of the rest."""

    def __init__(self):
        self.outcomes, self.unexplained, self.n_fits = Counter(), Counter(), 0

    def swap(self):
        # The tests' fixtures ask an estimator for its loss, to find the answers that they expect.
        ours.PoissonRegressor._get_loss = linear_model.PoissonRegressor()._get_loss
        for name in NAMES:
            setattr(linear_model, name, getattr(ours, name))
        checked = ours.base.Estimator._rows

        def counted(*arguments):
            self.n_fits += 1
            return checked(*arguments)

        ours.base.Estimator._rows = counted

    def pytest_collection_modifyitems(self, items):
        items[:] = filter(mentions_ours, items)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if call.when == "setup":
            self.n_fits = 0
        if report.skipped:
            self.outcomes["skipped by scikit-learn, or expected by it to fail"] += 1
        elif report.failed and (reason := reason_for(item)):
            self.outcomes[f"failed: {reason}"] += 1
        elif report.failed:
            self.outcomes["failed: UNEXPLAINED"] += 1
            self.unexplained[item.originalname] += 1
        elif call.when == "call":
            self.outcomes["passed" if self.n_fits else "passed without a fit of ours"] += 1
        return report


def main(options):
    folder, tally = Path(linear_model.__file__).parent, Tally()
    tally.swap()
    with tempfile.TemporaryDirectory() as empty:
        # The project's own settings, which turn warnings into errors, must not apply.
        (settings := Path(empty, "pytest.ini")).write_text("[pytest]\n")
        own = ["-c", str(settings), "--rootdir", str(folder), "--confcutdir", str(folder.parent)]
        own += ["-p", "no:cacheprovider", "-q", "--tb=no", "-rN", "--disable-warnings"]
        pytest.main([*own, *options, *(str(folder / name) for name in FILES)], plugins=[tally])
    for outcome, count in [*sorted(tally.outcomes.items()), *tally.unexplained.items()]:
        print(f"{count:6,}  {outcome}")
    return int(bool(tally.unexplained) or not tally.outcomes["passed"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
