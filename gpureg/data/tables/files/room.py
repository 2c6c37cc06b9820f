"""How much memory and disk the parsed columns of files may take."""

import math
import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from gpureg.backend.quotas import free_memory
from gpureg.errors import DataError

MEMORY_CAP, DISK_CAP = "GPUREG_FILE_MEMORY", "GPUREG_FILE_DISK"

# The rest of the memory is for the fit's own vectors, and for other programs.
_MEMORY_SHARE, _DISK_SHARE = 1 / 3, 1 / 2
# Asking the system takes as long as a fit of a small file.
_ALWAYS_FREE = 8 << 20
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.I | re.ASCII)


def fits_in_memory(n_bytes: float, held: int = 0) -> bool:
    """Say whether columns of this size may be kept. So many bytes of them are `held` already."""
    if n_bytes > cap(MEMORY_CAP):
        return False
    return n_bytes <= _ALWAYS_FREE or n_bytes <= _MEMORY_SHARE * (free_memory() + held)


def memory_room() -> float:
    return min(cap(MEMORY_CAP), _MEMORY_SHARE * free_memory())


def disk_room() -> tuple[str | None, float]:
    """Return the folder for a temporary file, and the size that the file may have."""
    if most := cap(DISK_CAP):
        for folder in _temporary_folders():
            with suppress(OSError):
                if not _is_in_memory(folder):
                    return folder, min(most, _DISK_SHARE * shutil.disk_usage(folder).free)
    return None, 0


def cap(name: str) -> float:
    """Read the number of bytes that an environment variable allows."""
    if not (text := os.environ.get(name, "")):
        return math.inf
    if not (size := _SIZE.fullmatch(text)):
        raise DataError(f"{name} must be a size such as 500MB, 4GiB or 0; got {text[:40]!r}.")
    power = " kmgt".index((size[2] or " ").lower())
    return float(float(size[1]) * (1024 if size[3] else 1000) ** power)


def _temporary_folders() -> list[str]:
    folders = []
    with suppress(OSError):
        folders.append(tempfile.gettempdir())
    # Many systems hold /tmp in memory, and keep /var/tmp for large files.
    is_default = folders == ["/tmp"] and not os.environ.get("TMPDIR")
    return [*folders, "/var/tmp"] if is_default else folders


def _is_in_memory(folder: str) -> bool:
    """A file there would count against the very limit that it is meant to keep."""
    import psutil

    path = Path(folder).resolve()
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    kind = next((kinds[at] for at in (path, *path.parents) if at in kinds), None)
    return kind in ("tmpfs", "ramfs")
