"""A progress bar that appears only once work has lasted long enough to need one."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

DELAY_SECONDS = 2.0
# Passes that follow each other within this time count as one stretch of work.
_PAUSE_SECONDS = 0.5


@dataclass
class Progress:
    """`wanted` is the `progress=` option: True shows the bar at once, and False never."""

    wanted: bool | None
    _began: float = 0.0
    _last_active: float = -math.inf

    @contextmanager
    def stage(self, total: int | None, unit: str = " rows") -> Iterator["Stage"]:
        """Track one stretch of `total` steps, which may be unknown."""
        now = time.monotonic()
        if now - self._last_active > _PAUSE_SECONDS:
            self._began = now
        stage = Stage(self.wanted, self._began + DELAY_SECONDS, total, unit)
        try:
            yield stage
        finally:
            stage.close()
            self._last_active = time.monotonic()


class Stage:
    def __init__(self, wanted: bool | None, due: float, total: int | None, unit: str) -> None:
        self._wanted, self._due, self._total, self._unit = wanted, due, total, unit
        self._done = 0
        self._bar: Any = None

    def advance(self, steps: int) -> None:
        self._done += steps
        if self._bar is not None:
            self._bar.update(steps)
        elif self._wanted or (self._wanted is None and time.monotonic() > self._due and _watched()):
            from tqdm import tqdm

            self._bar = tqdm(
                desc="gpureg",
                total=self._total,
                initial=self._done,
                unit=self._unit,
                unit_scale=True,
                leave=False,
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
