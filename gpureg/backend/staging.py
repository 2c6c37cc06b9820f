"""Uploads through a few pinned buffers that are reused.

Each copy to the device is queued on the current stream and not waited for, so the host fills the
next buffer while the device copies and computes.
"""

import threading
from collections import deque
from typing import Any

import numpy as np

from gpureg.backend import cuda, selfcheck

BUFFER_BYTES = 16 << 20
_BUFFERS = 4
_per_thread = threading.local()


def is_on(device: Any, xp: Any) -> bool:
    """Say whether to stage uploads to a device, which must be current."""

    def check() -> None:
        # Short slices make each buffer serve several times.
        values = np.arange(3000.0).reshape(-1, 6)
        for host in (values, np.asfortranarray(values)):
            selfcheck.compare(upload(host, xp, most_bytes=2400), values)

    return not selfcheck.why_portable(device) and selfcheck.passes(
        device, "the pinned upload", None, check
    )


def upload(host: Any, xp: Any, most_bytes: int = BUFFER_BYTES) -> Any:
    """Return a copy of a host array on the current device, in the same memory order."""
    if host.ndim == 2 and abs(host.strides[0]) < abs(host.strides[1]):
        return upload(host.T, xp, most_bytes).T
    result = xp.empty(host.shape, dtype=host.dtype.newbyteorder("="))
    row_bytes = result.nbytes // len(host)
    if row_bytes > most_bytes:
        for i, row in enumerate(host):
            result[i] = upload(row, xp, most_bytes)
        return result
    ring = _per_thread.__dict__.setdefault("ring", deque())
    step = most_bytes // row_bytes
    for start in range(0, len(host), step):
        if len(ring) < _BUFFERS:
            buffer = cuda.pinned_bytes(BUFFER_BYTES)
        else:
            buffer, sent = ring.popleft()
            sent.synchronize()
        rows = host[start : start + step]
        staged = buffer[: len(rows) * row_bytes].view(result.dtype).reshape(rows.shape)
        np.copyto(staged, rows)
        ring.append((buffer, cuda.send(result[start : start + step], staged)))
    return result
