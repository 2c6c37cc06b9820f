"""Dask tasks that run on the caller's GPU, in order with the caller's own work.

CuPy's current device and stream belong to a thread, and a Dask worker shares neither.
"""

import copy
import pickle
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from gpureg.backend.devices import choose_place
from gpureg.backend.place import HOST, Place

# A frame of up to so many cells that is in this process already is not worth a scheduler's time.
LOCAL_CELLS = 1 << 18


def wait_for(*places: Place) -> None:
    """Finish the work that is queued on these places' devices, on whichever stream."""
    for index, place in enumerate(places):
        if place.is_cupy and place not in places[:index]:
            place.device.synchronize()


class Parcel:
    """A value that, once sent to another process, stays pickled until it is opened.

    CuPy unpickles an array onto the current device, so the receiver must choose that first.
    """

    def __init__(self, value: Any, pickled: bytes | None = None) -> None:
        self._value, self._pickled = value, pickled

    def open(self) -> Any:
        return self._value if self._pickled is None else pickle.loads(self._pickled)

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return Parcel, (None, self._pickled or cloudpickle.dumps(self._value))


class Workers(NamedTuple):
    """Where tasks run. In another process that is its own GPU, unless `device` names one."""

    place: Place
    device: str | None = None

    def here(self) -> Place:
        named = self.device is not None and ":" in self.device
        return choose_place(self.device, HOST, 0, 0) if named else self.place

    def packed(self, value: Any) -> Any:
        return Parcel(value) if self.place.is_cupy else value

    def opened(self, value: Any) -> Any:
        if not isinstance(value, Parcel):
            return value
        with self.here().active():
            return value.open()

    def run(self, job: Any, *given: Any) -> Any:
        """Make a part from what is `given`, and return the result of the work on it."""
        make, work = self.opened(job)
        with self.here().active():
            part = make(*given)
        with part.place.active():
            result = work(part)
        wait_for(part.place, getattr(part, "home", HOST))
        return result

    def run_packed(self, job: Any, *given: Any) -> Any:
        return self.packed(self.run(job, *given))

    def merge(self, job: Any, *results: Any) -> Any:
        combine: Callable[[Any, Any], Any] = self.opened(job)
        first, *others = map(self.opened, results)
        with (place := self.here()).active():
            # `combine` may work in place, and after a worker is lost a task may run again on these.
            total = reduce(combine, others, copy.deepcopy(first))
        wait_for(place)
        return self.packed(total)
