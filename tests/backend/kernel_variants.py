"""The CUDA kernels' variants, with the models' own row functions. It needs no GPU.

As a script it runs each one's self-check on the host, under the sanitizer that is named.
"""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
from sparse_variants import SparseVariant, check_sparse

import gpureg as gr
from gpureg.backend.cuda import Facts
from gpureg.backend.kernels.block import Block, Layout
from gpureg.backend.kernels.card import checks, variants
from gpureg.backend.kernels.card.launches import Job, Launcher
from gpureg.backend.kernels.card.rolling import MOST_SIZE
from gpureg.backend.kernels.card.tracing import trace
from gpureg.backend.kernels.card.variants import Work
from gpureg.backend.kernels.portable import Kernels
from gpureg.backend.place import HOST


@cache
def row_functions():
    """Return a block and the largest row function of each kind of fit."""
    rng = np.random.default_rng(0)
    X, weights, offset = rng.normal(size=(90, 2)), rng.integers(1, 4, 90), rng.random(90)
    counts, beside = rng.poisson(2, 90), {"weights": weights, "offset": offset}
    fits = {
        "logistic": partial(gr.logit, X, counts > 1),
        "proportions": partial(gr.logit, X, counts / 10),
        "poisson": partial(gr.glm, X, counts, family="poisson"),
        "HC3": partial(gr.ols, X, counts, cov="HC3"),
        "poisson HC3": partial(gr.glm, X, counts, family="poisson", cov="HC3"),
        "clusters": partial(gr.ols, X, counts, cluster=weights),
        "firth": partial(gr.logit, X, counts > 1, firth=True),
    }
    found = {}
    for name, fit in fits.items():
        with mock.patch.object(
            Kernels, "_mapped", autospec=True, side_effect=Kernels._mapped
        ) as spy:
            fit(**beside)
        calls = [call.args[1:3] for call in spy.call_args_list]
        found[name] = max(calls, key=lambda c: (c[1].n_whitened, c[1].width, len(trace(*c).source)))
    return found


def job_of(choose, columns, kind, function=None, *, marked=False):
    """Return a job on so many columns, and a block of the kind that it takes."""
    n_dense = columns - marked
    layout = Layout(n_dense - 1, intercept=True)
    if function is None:
        return Job(choose(Work(columns, kind))), Block(HOST, layout, 0, ())
    block, reweighting = row_functions()[function]
    n_products = reweighting.width - reweighting.n_whitened
    n_whitened = n_dense - 1 if reweighting.n_whitened else 0
    matrix = np.zeros((n_dense, n_whitened + n_products))
    reweighting = reweighting._replace(matrix=matrix, n_whitened=n_whitened)
    traced = trace(block, reweighting)
    variant = choose(Work(columns, kind, traced, n_products))
    return Job(variant, reweighting, traced), block._replace(layout=layout)


def every_variant():
    """Yield a name, a variant and its self-check, for each size and branch of each kernel."""
    kinds, newton = ("FLOAT64", "FLOAT32", "MIXED"), ("logistic", "poisson", "proportions")

    def gram(name, choose, columns, kind, function=None, *, marked=True, grouped=False):
        job, like = job_of(choose, columns, kind, function, marked=marked)
        check = partial(checks.check_gram, job=job, like=like, marked=marked, grouped=grouped)
        return f"{name}-{columns}-{kind}-{function}", job.variant, check

    whitening = partial(variants.gram_registers, whitened=True)
    for i, columns in enumerate((5, 16, 17, 31, 40, 41, 55, 64)):
        yield gram("registers", variants.gram_registers, columns, kinds[i % 3], grouped=i % 2)
        yield gram("registers", variants.gram_registers, columns, kinds[(i + 1) % 3], newton[i % 3])
        sandwich = ("HC3", "poisson HC3")[i % 2]
        yield gram("whitened", whitening, columns, kinds[(i + 1) % 3], sandwich, marked=False)
    cores, cells = (partial(variants.gram_tiles, cores=flag) for flag in (True, False))
    for i, columns in enumerate((65, 96, 103, 128)):
        yield gram("cores", cores, columns, kinds[i % 3], grouped=i % 2)
        yield gram("cores", cores, columns, kinds[(i + 2) % 3], newton[i % 3])
    for i, columns in enumerate((3, 11, 34, 70, 124)):
        yield gram("cells", cells, columns, kinds[i % 3], grouped=columns > 64)
        yield gram("cells", cells, columns, kinds[(i + 1) % 3], newton[i % 3])
        yield gram("single", partial(cells, single=True), columns, kinds[(i + 2) % 3])
    for i, columns in enumerate((2, 19, 128)):
        sums = partial(variants.by_warps, "group_sums")
        for function in (None, "clusters"):
            job, like = job_of(sums, columns, kinds[i], function)
            is_sorted = (i % 2 == 0) == (function is None)
            check = partial(checks.check_group_sums, job=job, like=like, is_sorted=is_sorted)
            yield f"sums-{columns}-{kinds[i]}-{function}", job.variant, check
        job, like = job_of(partial(variants.by_warps, "rows_times"), columns, kinds[i])
        check = partial(checks.check_times, job=job, like=like)
        yield f"times-{columns}-{kinds[i]}", job.variant, check
    for function in ("proportions", "firth"):
        job, like = job_of(variants.map_rows, 2, "FLOAT64", function)
        yield f"map-{function}", job.variant, partial(checks.check_map_rows, job=job, like=like)
    yield "sort", variants.SORT_CODES, checks.check_sort
    yield "factors", variants.FACTOR_EACH, checks.check_factors
    for size, intercept in ((2, True), (2, False), (10, True), (11, False), (MOST_SIZE, True)):
        check = partial(checks.check_windows, size=size, intercept=intercept)
        yield f"rolling-{size}-{intercept}", variants.rolling(size, intercept), check
    for variant in map(SparseVariant, ("int", "long long")):
        yield f"sparse-{variant.index}", variant, partial(check_sparse, variant=variant)
    # Every check of a sum runs this one.
    yield "merge", variants.MERGE, None


def host_launcher(sanitizer, folder, spoil=("", "")):
    """Return a launcher of kernels on NumPy's memory. `spoil` is a change to their source."""

    @cache
    def library_of(variant):
        source = variant.source().replace(*spoil)
        source = source.replace(
            "extern __shared__ double recent[]", "double* recent = dynamic_shared"
        )
        for name in re.findall(r"__global__ void (?:__launch_bounds__\(.*?\))?\s*(\w+)", source):
            source += f'extern "C" void run_{name}(unsigned* s, void** a) {{ run({name}, s, a); }}'
        path = Path(folder, f"{library_of.cache_info().misses}.so")
        header = Path(__file__).with_name("cuda_on_host.h")
        flags = ["-std=c++17", "-g", "-shared", "-fPIC", "-fno-strict-aliasing", "-pthread"]
        flags += [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-include", header]
        command = ["g++", *flags, "-xc++", "-", "-o", path]
        subprocess.run(command, input=source.encode(), check=True, env={"PATH": os.environ["PATH"]})
        return ctypes.CDLL(str(path))

    def kernel(variant, name):
        run = library_of(variant)[f"run_{name}"]

        def launch(grid, shape, arguments, shared_mem):
            values = [
                np.array(each.ctypes.data if each.dtype.kind != "V" and each.ndim else each)
                for each in arguments
            ]
            sizes = (ctypes.c_uint * 4)(*grid, *(*shape, 1)[:2], shared_mem)
            run(sizes, (ctypes.c_void_p * len(values))(*(v.ctypes.data for v in values)))

        return launch

    return Launcher(HOST, Facts(1, 1 << 16, True, True), kernel)


def main(sanitizer, prefix, *spoil):
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
        launcher = host_launcher(sanitizer, folder, spoil or ("", ""))
        for name, _, check in every_variant():
            if name.startswith(prefix) and check:
                check(launcher)
                print("passed", name, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
