"""The CUDA kernels' source: compiled for real cards, and run on the host under sanitizers."""

import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from kernel_variants import every_variant, job_of

from gpureg.backend.kernels.card import launches, variants

KERNELS = (
    "registers",
    "whitened",
    "cores",
    "cells",
    "single",
    "sums",
    "times",
    "map",
    "sort",
    "factors",
    "rolling",
    "sparse",
)
SANITIZERS = {"address,bounds": "libasan.so", "thread": "libtsan.so"}


def compiled(variant, architecture):
    """Return the assembler's report and the PTX."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    options = [f"-arch={architecture}".encode(), b"-ftz=true", b"--ptxas-options=-v"]
    _, program = nvrtc.nvrtcCreateProgram(variant.source().encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return log.decode(), ptx.decode()


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_89", "sm_90"])
@pytest.mark.parametrize("kernel", [*KERNELS, "merge"])
def test_every_variant_compiles_without_spills(kernel, architecture):
    chosen = [(name, variant) for name, variant, _ in every_variant() if name.startswith(kernel)]
    assert chosen
    for name, variant in chosen:
        log, _ = compiled(variant, architecture)
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, (name, log)


@pytest.mark.parametrize(
    ("architecture", "instructions"),
    [("sm_75", set()), ("sm_80", {"m8n8k4", "cp.async"}), ("sm_90", {"m16n8k4", "cp.async"})],
)
def test_each_card_gets_its_own_instructions(architecture, instructions):
    """The other branches give the same answers, so nothing else would notice a wrong guard."""
    job, _ = job_of(partial(variants.gram_tiles, cores=True), 128, "MIXED", "proportions")
    _, ptx = compiled(job.variant, architecture)
    assert set(re.findall(r"m\d+n8k4|cp\.async", ptx)) == instructions


@pytest.mark.parametrize("width", range(8, 129, 8))
def test_the_largest_table_of_sums_fits_in_shared_memory(width):
    """A launch may have 48 KB without opting in. The self-check has too few groups to show it."""
    job, _ = job_of(partial(variants.by_warps, "group_sums"), width, "MIXED", "proportions")
    (static,) = map(int, re.findall(r"(\d+) bytes smem", compiled(job.variant, "sm_75")[0]))
    n_groups = max(n for n in range(1, 1000) if not launches.need_sort(n, width))
    assert static <= job.variant.shared_bytes
    assert static + 8 * n_groups * width <= 48 * 1024


def sanitized(sanitizer, kernel, *spoil):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the sanitizers need g++ on Linux")
    library = subprocess.check_output(
        ["g++", f"-print-file-name={SANITIZERS[sanitizer]}"], text=True
    )
    settings = {
        "LD_PRELOAD": library.strip(),
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    script = Path(__file__).with_name("kernel_variants.py")
    # ThreadSanitizer needs a fixed layout of memory.
    command = ["setarch", "-R", sys.executable, script, sanitizer, kernel, *spoil]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)


@pytest.mark.parametrize("sanitizer", SANITIZERS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_sanitizers_find_nothing(kernel, sanitizer):
    run = sanitized(sanitizer, kernel)
    assert run.returncode == 0, run.stdout + run.stderr[:5000]
    assert "passed" in run.stdout


@pytest.mark.parametrize(
    ("sanitizer", "kernel", "right", "wrong"),
    [
        ("address,bounds", "registers-5-", "segment.end - 1));", "segment.end));"),
        ("thread", "registers-5-", "= source;\n                __syncwarp();", "= source;"),
        ("address,bounds", "rolling-10-", "row < (side ? stop :", "row < (side ? stop + 1 :"),
        ("thread", "rolling-11-", "blockDim.x + threadIdx.x;\n#endif", "blockDim.x;\n#endif"),
        ("thread", "sparse-int", "before = atomicAdd(cell, term)", "before = *cell += term"),
    ],
)
def test_the_sanitizers_find_a_planted_fault(sanitizer, kernel, right, wrong):
    report = "data race" if sanitizer == "thread" else "heap-buffer-overflow"
    assert report in sanitized(sanitizer, kernel, right, wrong).stderr
