"""The CUDA kernels' source: compiled for real cards, and run on the host under sanitizers."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from kernel_variants import every_variant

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


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_89", "sm_90"])
@pytest.mark.parametrize("kernel", [*KERNELS, "merge"])
def test_every_variant_compiles_without_spills(kernel, architecture):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    chosen = [(name, variant) for name, variant, _ in every_variant() if name.startswith(kernel)]
    assert chosen
    for name, variant in chosen:
        options = [f"-arch={architecture}".encode(), b"-ftz=true", b"--ptxas-options=-v"]
        _, program = nvrtc.nvrtcCreateProgram(variant.source().encode(), b"kernel.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        nvrtc.nvrtcDestroyProgram(program)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, (name, log.decode())
        assert set(re.findall(r"(\d+) bytes spill", log.decode())) == {"0"}, (name, log.decode())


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
