"""Everything that needs a GPU, in about eight minutes.

That is the tests, the card's limits, kernel variants and the benchmark. `--scale 0.01` rehearses
it quickly.
"""

import argparse
import itertools
import os
import subprocess
import sys
from pathlib import Path

from harness import median_time
from least_squares import GPU_SHAPES, full_inference

from gpureg.backend import cuda, cuda_fused

ROOT = Path(__file__).resolve().parents[1]


def run(title, seconds, *arguments, kernels):
    print(f"\n== {title}, GPUREG_CUDA_KERNELS={kernels}", flush=True)
    settings = os.environ | {"GPUREG_CUDA_KERNELS": kernels}
    try:
        return subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=settings, timeout=seconds
        ).returncode
    except subprocess.TimeoutExpired:
        print(f"Stopped after {seconds} s.")
        return 1


def card_limits(cupy, wait):
    """Return bytes per second of a copy within the card, and float64 operations per second."""
    source, square = cupy.ones(1 << 27), cupy.ones((4096, 4096))
    target = cupy.empty_like(source)
    bandwidth = 2 * source.nbytes / median_time(lambda: cupy.copyto(target, source), wait)[0]
    rate = 2 * 4096**3 / median_time(lambda: square @ square, wait)[0]
    print(
        f"\n== {cuda.describe(0)}: {bandwidth / 1e9:.0f} GB/s, {rate / 1e12:.1f} TFLOP/s in float64"
    )
    return bandwidth, rate


def sweep(cupy, wait, scale):
    bandwidth, rate = card_limits(cupy, wait)
    variants = [
        None,
        *itertools.starmap(
            cuda_fused.Variant, itertools.product((128, 256), (16 << 10, 40 << 10), (2, 8))
        ),
    ]
    for (n_rows, width), order in itertools.product(GPU_SHAPES, "CF"):
        n_rows = int(n_rows * scale)
        X = cupy.random.standard_normal((n_rows, width) if order == "C" else (width, n_rows))
        X = X if order == "C" else X.T
        y = X[:, 0] + cupy.random.standard_normal(n_rows)
        floor = max((X.nbytes + y.nbytes) / bandwidth, n_rows * (width + 2) ** 2 / rate)
        print(f"\n{n_rows:,} x {width}, {order} order: the floor is {floor * 1e3:.1f} ms")
        expected = None
        for variant in variants if width + 2 <= cuda_fused.WIDEST else variants[:2]:
            os.environ["GPUREG_CUDA_KERNELS"] = "1" if variant else "0"
            cuda_fused.variant = variant or cuda_fused.Variant()
            seconds, coef = median_time(lambda X=X, y=y: full_inference(X, y), wait, budget=0.2)
            expected = coef if expected is None else expected
            gap = float(abs(coef - expected).max())
            print(
                f"  {tuple(variant or ['portable'])!s:24}{seconds * 1e3:9.1f} "
                f"ms{seconds / floor:7.1f} x the floor{gap:10.0e}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1)
    scale = parser.parse_args().scale
    cuda.device_count()
    import cupy

    tests = ("-m", "pytest", "-q", "-n", "8", "-k", "cupy or sent_to_a_device")
    failures = [run("tests", 100, *tests, kernels=kernels) for kernels in "01"]
    sweep(cupy, cupy.cuda.Device().synchronize, scale)
    cupy.get_default_memory_pool().free_all_blocks()
    suites = ("robust", "diagnostics", "logistic", "shrinkage", "factors", "responses", "groups")
    arguments = ("bench/run.py", "--no-peers", "--scale", str(scale), *suites)
    failures += [run("benchmark", 80, *arguments, kernels=kernels) for kernels in "01"]
    return any(failures)


if __name__ == "__main__":
    sys.exit(main())
