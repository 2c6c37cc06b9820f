"""The cores and memory that this process may use, within the limits of its Linux control groups.

A container sees the whole machine in `os.cpu_count` and psutil, and is throttled or killed if it
believes them.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_PROCESS = Path("/proc/self")
# For cgroup v2 and v1: the limit, the use, and the prefix of the totals in memory.stat.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def usable_cores() -> int:
    """Return how many cores the process can keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, _cpu_quota()))


def free_memory() -> int:
    """Return how many more bytes of host memory the process can take."""
    import psutil

    free = psutil.virtual_memory().available
    for group in _groups("memory"):
        for limit, use, prefix in _MEMORY_FILES:
            # No limit is written "max", which is not a number.
            with suppress(OSError, ValueError):
                room = int((group / limit).read_text()) - int((group / use).read_text())
                free = min(free, room + _file_cache(group, prefix))
    return max(free, 0)


def _file_cache(group: Path, prefix: str) -> int:
    """Return the bytes of cached files, which count as used but are given up on demand."""
    names = (f"{prefix}active_file", f"{prefix}inactive_file")
    rows = map(str.split, _lines(group / "memory.stat"))
    return sum(int(size) for name, size in rows if name in names)


@cache
def _cpu_quota() -> float:
    cores = math.inf
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # No limit is written "max" or -1.
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                if quota > 0 and period > 0:
                    cores = min(cores, quota / period)
    return cores


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of the process's group and of those above it, whose limits all hold."""
    paths = {}
    for line in _lines(_PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _lines(_PROCESS / "mountinfo"):
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            # A container often has only its own part of the tree mounted.
            own = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
            yield from (mount / group for group in (own, *own.parents))


def _lines(path: Path) -> list[str]:
    try:
        return [os.fsdecode(line) for line in path.read_bytes().splitlines()]
    except OSError:
        return []
