"""The first eight minutes on a card: the self-check, the headline times, the tests, and the rest.

The most telling figures come first, and a step is cut short when its share of the time is spent.
A wrong answer, a failed test or a failed self-check gives the exit status 1. `--rehearse` runs it
all at a tiny scale, where the times mean nothing.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from harness import median_time, optional
from least_squares import GPU_SHAPES, full_inference, gpu_peers

import gpureg as gr
from gpureg.backend import cuda, devices
from gpureg.backend.place import to_host

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 480
# They hold the kernels' own tests and the certified digits, and compile few variants.
FIRST_TESTS = ("tests/backend/test_cuda_kernels.py", "tests/inference/test_reference_lm.py")


class Bench:
    """Times work on the card, compares its answers, and remembers what went wrong."""

    def __init__(self, scale):
        self.cupy, self.scale, self.faults = optional("cupy"), scale, []
        self.start, self.budget = time.monotonic(), 0.2 if scale == 1 else 0.0

    def seconds_left(self, share):
        """Return the time until `share` of the whole is spent."""
        return self.start + share * SECONDS - time.monotonic()

    def rows(self, count, least):
        return max(int(count * self.scale), least)

    def timed(self, run):
        return median_time(run, self.cupy.cuda.Device().synchronize, self.budget)

    def report(self, title, name, run, expected, floor=None):
        """Print one time. Return the answer, which must be `expected` if that is given."""
        seconds, answer = self.timed(run)
        answer = to_host(answer)
        gap = 0.0 if expected is None else np.abs(answer - expected).max() / np.abs(expected).max()
        wrong = not (gap <= 1e-8 and np.isfinite(answer).all())
        self.faults += [f"{title}, {name}: the answer is off by {gap:.0e}"] * wrong
        ratio = f"{seconds / floor:7.1f} x the floor" if floor else ""
        print(f"  {name:28}{seconds * 1e3:10.2f} ms{ratio}{'  WRONG' * wrong}", flush=True)
        return answer

    def linear_data(self, n_rows, width, order="C"):
        normal = self.cupy.random.RandomState(0).standard_normal
        X = normal((n_rows, width)) if order == "C" else normal((width, n_rows)).T
        X += 3
        return X, X @ normal(width) / width**0.5 + normal(n_rows)

    def release(self):
        self.cupy.get_default_memory_pool().free_all_blocks()


def portable(run):
    def without_kernels():
        with mock.patch.dict(os.environ, GPUREG_CUDA_KERNELS="0"):
            return run()

    return without_kernels


def card_limits(bench):
    """Return the bytes a second of a copy within the card, and its float64 operations a second."""
    cupy, side = bench.cupy, bench.rows(4096, 64)
    source, square = cupy.ones(bench.rows(1 << 27, 1000)), cupy.ones((side, side))
    target = cupy.empty_like(source)
    bandwidth = 2 * source.nbytes / bench.timed(lambda: cupy.copyto(target, source))[0]
    rate = 2 * side**3 / bench.timed(lambda: square @ square)[0]
    print(f"{bandwidth / 1e9:.0f} GB/s, {rate / 1e12:.1f} TFLOP/s in float64")
    return bandwidth, rate


def headline(bench, n_rows, width, order, limits):
    """Only one shape's data is on the card at a time, and it shrinks to fit a small card."""
    bench.release()
    n_rows = min(bench.rows(n_rows, 2 * width + 500), cuda.free_bytes() // (20 * (width + 2)))
    X, y = bench.linear_data(n_rows, width, order)
    floor = max((X.nbytes + y.nbytes) / limits[0], n_rows * (width + 2) ** 2 / limits[1])
    title = f"{n_rows:,} x {width}, {order} order"
    print(f"\n{title}: the floor is {floor * 1e3:.2f} ms")
    (peer,) = gpu_peers(X, y)
    expected = bench.report(title, peer.name, peer.run, None, floor)
    bench.release()
    bench.report(title, "gpureg", lambda: full_inference(X, y), expected, floor)
    bench.report(title, "gpureg, portable", portable(lambda: full_inference(X, y)), expected, floor)


def features(bench):
    """Time each feature on both paths, and beside the CPU, whose answer is the one expected."""
    cupy, (X, y) = bench.cupy, bench.linear_data(bench.rows(5 * 10**6, 3000), 17)
    labels = cupy.random.RandomState(1).randint(0, 70, len(y))
    events, several = 1.0 * (y > y.mean()), cupy.stack([y, y * y, y + X[:, 0]], axis=1)
    on_card = {"X": X, "y": y, "g": labels, "b": events, "Y": several}
    on_host = {name: to_host(array) for name, array in on_card.items()}

    def with_factor(d):
        table = {f"x{j}": d["X"][:, j] for j in range(17)}
        return gr.ols(f"y ~ {' + '.join(table)} + C(g)", table | {"y": d["y"], "g": d["g"]}).se

    fits = {
        "logistic": lambda d: gr.logit(d["X"], d["b"]).se,
        "HC3": lambda d: gr.ols(d["X"], d["y"], cov="HC3").se,
        "70 clusters": lambda d: gr.ols(d["X"], d["y"], cluster=d["g"]).se,
        "a 70-level factor": with_factor,
        "ten-fold lasso": lambda d: gr.lasso(d["X"], d["y"]).cv_mean,
        "3 responses": lambda d: gr.ols_many(d["X"], d["Y"]).se,
        "70 groups": lambda d: gr.ols_by(d["X"], d["y"], by=d["g"]).se,
        "influence": lambda d: gr.ols(d["X"], d["y"]).influence().hat[:1000],
    }
    for title, fit in fits.items():
        if bench.seconds_left(0.5) < 0:
            print(f"\n{title}: left out, for lack of time")
            continue
        print(f"\n{len(y):,} x 17, {title}")
        expected = bench.report(title, "the CPU", lambda fit=fit: fit(on_host), None)
        bench.report(title, "gpureg", lambda fit=fit: fit(on_card), expected)
        bench.report(title, "gpureg, portable", portable(lambda fit=fit: fit(on_card)), expected)
    print(f"\n{len(y):,} x 17, from host memory")
    host = on_host["X"], on_host["y"]
    bench.report("upload", "cupy.asarray", lambda: cupy.asarray(host[0])[0], host[0][0])
    expected = full_inference(*host)
    bench.report("upload", "gpureg", lambda: full_inference(*host, device="cuda"), expected)


def run_tests(bench, share, *arguments):
    """Tests that run out of time are reported, but only those that fail are a fault."""
    bench.release()
    seconds = bench.seconds_left(share)
    print(f"\n== pytest {' '.join(arguments)}, for up to {seconds:.0f} s", flush=True)
    workers = str(min(os.cpu_count() or 1, 12))
    command = [sys.executable, "-m", "pytest", "-qx", "-n", workers, *arguments]
    with subprocess.Popen(command, cwd=ROOT) as tests:
        with contextlib.suppress(subprocess.TimeoutExpired):
            tests.wait(max(seconds, 0))
        if tests.returncode is None:
            tests.terminate()
            print("\nThe time ran out before these tests were done.")
        elif tests.returncode:
            bench.faults.append(f"pytest {' '.join(arguments)} failed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    cuda.device_count()
    # A failed self-check must not leave the portable path to be timed as the tuned one.
    warnings.simplefilter("error", gr.FitWarning)
    os.environ.pop("GPUREG_CUDA_KERNELS", None)
    bench, lines = Bench(1e-5 if rehearse else 1), devices.report()
    print(*lines, sep="\n")
    bench.faults += [line.strip() for line in lines if "portable" in line]
    limits = card_limits(bench)
    for n_rows, width in GPU_SHAPES:
        for order in "CF":
            headline(bench, n_rows, min(width, 140) if rehearse else width, order, limits)
    features(bench)
    if rehearse:
        run_tests(bench, 1, FIRST_TESTS[1], "-k", "cupy and Norris")
    else:
        run_tests(bench, 0.7, *FIRST_TESTS, "-k", "cupy or two_to_the_31")
        run_tests(bench, 1, "-k", "cupy", *(f"--ignore={path}" for path in FIRST_TESTS))
    return "\n".join(["Faults:", *bench.faults]) if bench.faults else 0


if __name__ == "__main__":
    sys.exit(main())
