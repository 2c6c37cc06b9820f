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

# The tests that may fail, without their "test_", under the reason for it.
EXCUSED = {}


def reason_for(name):
    own = name.removeprefix("test_")
    return next((reason for reason, names in EXCUSED.items() if own in names.split()), None)


def mentions_ours(item):
    values = [item.function, *getattr(getattr(item, "callspec", None), "params", {}).values()]
    texts = (inspect.getsource(v) if inspect.isfunction(v) else repr(v) for v in values)
    return any(re.search(rf"\b({'|'.join(NAMES)})\b", text) for text in texts)


class Tally:
    """A plugin that leaves out other estimators' cases, and counts the outcomes of the rest."""

    def __init__(self):
        self.outcomes, self.unexplained, self.n_fits = Counter(), Counter(), 0

    def swap(self):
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
        elif report.failed and (reason := reason_for(item.originalname)):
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
