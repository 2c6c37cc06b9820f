"""The rule by which a GPU's tuned path is trusted: each part of it must first pass a check.

The paths are never raced against each other, since the last digits would then depend on a timing.
"""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gpureg.backend import cuda
from gpureg.errors import warn

_passed: set[Hashable] = set()
# For each device on which a check has failed, the cause.
_faults: dict[int, str] = {}
_checking = threading.RLock()


class MismatchError(Exception):
    """A check gave a wrong answer."""


class KernelFaultError(Exception):
    """A kernel failed its self-check. The work must be done again on the portable path."""


def why_portable(device: Any) -> str:
    """Say why the CUDA kernels, the symmetric product and pinned uploads are off, if they are."""
    if os.environ.get("GPUREG_CUDA_KERNELS") == "0":
        return "GPUREG_CUDA_KERNELS is 0"
    return _faults.get(device.id, "")


def passes(device: Any, name: str, variant: Hashable, check: Callable[[], None]) -> bool:
    """Run a check once in this process. If it fails, warn and turn the device's tuned path off."""
    key = device.id, name, variant
    if key not in _passed:
        with _checking, np.errstate(all="ignore"):
            if key not in _passed and device.id not in _faults:
                _run(device.id, name, check)
                _passed.add(key)
    return device.id not in _faults


def _run(index: int, name: str, check: Callable[[], None]) -> None:
    try:
        check()
    except Exception as error:
        if not (isinstance(error, MismatchError) or cuda.is_kernel_error(error)):
            raise
        if index not in _faults:
            _faults[index] = f"{name} failed its self-check ({str(error).strip()[:300]})"
            warn(
                f"On cuda:{index}, {_faults[index]}. This process now takes the slower, portable "
                "path there, which gives the right answers."
            )


def compare(found: Any, expected: Any, tolerance: float = 0.0) -> None:
    """Raise unless a device's answer is the host's. Entries that overflow there do not count."""
    found, known = found.get() if hasattr(found, "get") else found, np.isfinite(expected)
    allowed = tolerance * np.abs(expected[known]).max(initial=0.0)
    if not (np.abs(found - expected)[known] <= allowed).all():
        raise MismatchError("its answer is wrong")
