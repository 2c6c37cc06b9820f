"""The branch and bound against brute force, on any number of threads, and the deferred path."""

import itertools
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.backend import threads
from gpureg.backend.kernels import jit
from gpureg.models import selection_path
from gpureg.search.subsets import best, rounds

CRITERIA = ["bic", "aic", "cp", "rsquared_adj"]
KINDS = ["chain", "common", "opposed", "aliased", "nearly", "powers", "exact", "wide"]


def awkward(kind, rng, p=11):
    n = 9 if kind == "wide" else 50
    X = rng.normal(size=(n, p))
    if kind == "chain":
        X = X.cumsum(axis=1)
    elif kind == "common":
        X += 30 * rng.normal(size=(n, 1))
    elif kind == "aliased":
        X[:, 5], X[:, 7], X[:, 8] = X[:, 1], X[:, 2] - X[:, 3], 4.0
    elif kind in ("nearly", "opposed"):
        X[:, 5:8] = X[:, :3] + 1e-5 * X[:, 5:8] if kind == "nearly" else X[:, :3] + X[:, 5:8] / 30
    elif kind == "powers":
        X[:, :8] = rng.uniform(size=(n, 1)) ** np.arange(1, 9)
    y = X @ (rng.normal(size=p) * rng.integers(0, 2, p))
    if kind == "opposed":
        # Neither of a pair is of use without the other, so no step of one term finds them.
        y = 30 * (X[:, 5] - X[:, 0] + X[:, 6] - X[:, 1])
    return X, y + rng.normal(size=n) * (1e-7 if kind == "exact" else y.std() + 0.1)


def least_by_rank(X, y, keep, most, intercept):
    """Return the least RSS of each rank, from the singular vectors of every subset."""
    if intercept:
        X, y = X - X.mean(axis=0), y - y.mean()
    X, least = X / np.maximum(np.linalg.norm(X, axis=0), 1e-300), {}
    free = [j for j in range(X.shape[1]) if j not in keep]
    for size in range(most - len(keep) + 1):
        subsets = np.array([[*keep, *c] for c in itertools.combinations(free, size)], dtype=int)
        left, values, _ = np.linalg.svd(X.T[subsets].mT, full_matrices=False)
        counts = values > 1e-11
        residuals = y - (left @ ((y @ left) * counts)[..., None])[..., 0]
        for rank, rss in zip(counts.sum(axis=1), (residuals**2).sum(axis=1), strict=True):
            least[rank] = min(least.get(rank, np.inf), rss)
    return {rank: rss for rank, rss in least.items() if rank < len(y) - intercept}


@pytest.mark.filterwarnings("ignore::gpureg.FitWarning")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_both_searches_equal_brute_force(kind, seed, monkeypatch):
    # Short slices, so that nodes are dealt into lots and factored again.
    monkeypatch.setattr(rounds, "_SLICE", 3000)
    monkeypatch.setattr(rounds, "_FIRST_SLICE", 1000)
    monkeypatch.setattr(best, "_EXHAUSTIVE", 12 * (seed % 2))
    X, y = awkward(kind, np.random.default_rng([seed, KINDS.index(kind)]))
    criterion = CRITERIA[seed % (2 if kind == "wide" else 4)]
    keep, most, intercept = [3] * (seed % 3 == 2), 3 if seed % 5 == 4 else 11, seed % 4 != 3
    found = gr.select(
        X, y, criterion=criterion, keep=["x4"] * len(keep), max_terms=most, intercept=intercept
    )
    least = least_by_rank(X, y, keep, most, intercept)
    ranks, rss, n = np.array([*least]), np.array([*least.values()]), len(y)
    full = max(least_by_rank(X, y, range(11), 11, intercept).items(), default=(0, np.nan))
    scores = {
        "bic": n * np.log(rss) + ranks * np.log(n),
        "aic": n * np.log(rss) + 2 * ranks,
        "cp": rss * (n - intercept - full[0]) / full[1] + 2 * ranks,
        "rsquared_adj": rss / (n - intercept - ranks),
    }[criterion]
    chosen = ranks[np.argmin(np.where(ranks + intercept > 0, scores, np.inf))]
    # An RSS that is tiny, or from nearly dependent columns, has fewer digits on both sides.
    tolerance = {"exact": 1e-5, "wide": 1e-6, "powers": 1e-8, "nearly": 1e-9}.get(kind, 1e-11)
    assert found.fit.rank - intercept == len(found.terms) == chosen
    assert_close(found.fit.rss, least[chosen], tolerance)
    assert_close(found.path["rss"], [least[df] for df in found.path.index], tolerance)
    assert list(found.path.index) == sorted(least)
    assert found.path["terms"][chosen] == found.terms


def chain(rng, p, n=300):
    X = rng.normal(size=(n, p))
    for j in range(1, p):
        X[:, j] = 0.9 * X[:, j - 1] + 0.19**0.5 * X[:, j]
    signal = X[:, ::5].sum(axis=1)
    return X, signal + 1.4 * signal.std() * rng.normal(size=n)


def test_the_answer_and_the_work_are_the_same_on_any_number_of_threads(rng, monkeypatch):
    X, y = chain(rng, 30)
    X[:, 20:24] = X[:, :4] + X[:, 4:8]
    monkeypatch.setattr(rounds, "_SLICE", 200_000)
    visit, outcomes = rounds._visit, []

    def counted(*arguments):
        outcome = visit(*arguments)
        nodes.append(outcome.n_visited)
        return outcome

    gr.select(X, y).table()
    monkeypatch.setattr(rounds, "_visit", counted)
    for count in 1, 2, 5:
        nodes = []
        monkeypatch.setattr(threads, "thread_limit", lambda count=count: count)
        path = gr.select(X, y).path
        outcomes.append((list(path["terms"]), list(path["rss"]), sorted(nodes)))
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert len(nodes) > 30


@pytest.mark.parametrize("n_slices", [0, 3, 7])
def test_a_kernel_that_arrives_midway_makes_all_the_searches(n_slices, rng, monkeypatch):
    X, y = chain(rng, 9, 60)
    X[:, 8] = X[:, 0] + X[:, 5]
    monkeypatch.setattr(rounds, "_FIRST_SLICE", 3000)
    monkeypatch.setattr(rounds, "_SHORT", -1.0)
    visit, visits = rounds._visit, []
    monkeypatch.setattr(rounds, "_visit", lambda *own: visits.append(0) or visit(*own))
    expected, asked = gr.select(X, y, criterion="cv", cv=3).path, []
    n_visits = len(visits)

    def obtain(*key, seconds, **_):
        if key == rounds._KERNEL and seconds:
            asked.append(0)
            visits.clear()
        return jit.prepared(key) if key == rounds._KERNEL and len(asked) > n_slices else None

    monkeypatch.setattr(jit, "obtain", obtain)
    assert gr.select(X, y, criterion="cv", cv=3).path.equals(expected)
    assert len(asked) == n_slices + 1 and len(visits) == n_visits


@pytest.mark.parametrize("criterion", CRITERIA)
def test_the_choice_is_the_best_of_every_size(criterion, rng):
    X, y = chain(rng, 34)
    found = gr.select(X, y, criterion=criterion)
    values = gr.select(X, y, max_terms=34, criterion="aic").path[criterion]
    assert len(found.terms) == (values.idxmax() if criterion == "rsquared_adj" else values.idxmin())


def test_200_terms_are_chosen_among_without_the_path(rng, tmp_path):
    X = rng.normal(size=(2000, 200))
    y = X[:, ::2].sum(axis=1) + rng.normal(size=2000)
    found = gr.select(X, y)
    assert found.fit.bic <= gr.select(X, y, method="mixed", start="full").fit.bic + 1e-8
    assert set(found.terms) >= {f"x{j}" for j in range(1, 200, 2)}
    found.save(tmp_path / "found")
    for each in found, gr.load(tmp_path / "found"):
        assert "too many terms" in " ".join(str(each).split())
        assert each.table()["terms"].tolist() == [found.terms]
        assert json.loads(gr.export(each, "json"))["terms"] == list(found.terms)
        assert len(gr.export(each, "csv").splitlines()) == 2
        with pytest.raises(gr.DataError, match="every size is 64"):
            _ = each.path
    with pytest.raises(gr.DataError, match="every size is 64"):
        gr.select(X, y, criterion="cv")


@pytest.mark.parametrize("wide", [False, True])
def test_printing_and_saving_leave_the_path_for_later(wide, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(selection_path, "_FOR_SUMMARY", 1000)
    X, y = chain(rng, 18, 16 if wide else 300)
    data = {"y": y, "g": np.resize(list("abc"), len(y))} | {f"x{j}": X[:, j] for j in range(18)}
    found = gr.select("y ~ . + g:x1", data, keep=["x2"], max_terms=4 if wide else None)
    text = str(found)
    assert "ask for `path`" in " ".join(text.split())
    found.save(tmp_path / "found")
    copies = [gr.load(tmp_path / "found"), pickle.loads(pickle.dumps(found))]
    assert found._every_size.found is None
    y += 1 + X[:, 0]
    for copy in copies:
        assert str(copy) == text
        assert copy.path.equals(found.path)
    assert len(found.path) > 3
    assert "ask for" not in str(found)
    assert str(pickle.loads(pickle.dumps(found))) == str(found)


@pytest.mark.parametrize("seed", range(6))
def test_the_earlier_of_twins_is_chosen(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(8 if seed == 5 else 80, 4))
    y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=len(X))
    found = gr.select(np.column_stack([X, X[:, 0], 32 - 1.8 * X[:, 2], X[:, 1]]), y)
    expected = gr.select(X, y)
    assert found.terms == expected.terms
    assert found.path["terms"].equals(expected.path["terms"])


def test_frequencies_are_repeats(rng):
    (X, y), counts = chain(rng, 8, 60), rng.integers(0, 4, 60)
    found = gr.select(X, y, frequencies=counts)
    expected = gr.select(X.repeat(counts, axis=0), y.repeat(counts))
    assert found.terms == expected.terms
    assert_close(found.path[["bic", "cp"]], expected.path[["bic", "cp"]], 1e-10)


def test_a_quick_path_is_printed(rng):
    assert "df 14" in str(gr.select(*chain(rng, 14)))


def test_a_long_search_shows_progress(rng, capsys):
    found = gr.select(*chain(rng, 20), progress=True)
    assert " models" in capsys.readouterr().err
    found.table()
    assert " models" in capsys.readouterr().err


def test_a_small_search_needs_no_compiler():
    code = (
        "import sys, numpy as np, gpureg as gr\n"
        "X = np.random.default_rng(0).normal(size=(100, 13))\n"
        "found = gr.select(X[:, 1:], X[:, :3].sum(axis=1))\n"
        "print(found.terms, len(found.path), 'numba' in sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert run.stdout.strip() == "('x1', 'x2') 13 False"
