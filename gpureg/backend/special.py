"""Special functions of each row, on the rows' own device. All can be traced into a CUDA kernel."""

from functools import cache
from typing import Any

from gpureg.backend.place import Array, namespace, place_of, to_host

# From here on, the series below are exact to about 1e-14.
_ASYMPTOTIC = 10


@cache
def from_scipy() -> Any:
    """Return `scipy.special`, whose import takes longer than all the rest of a small fit."""
    from scipy import special

    return special


def erfc(values: Array) -> Array:
    place = place_of(values)
    if place.is_cupy:
        from cupyx.scipy.special import erfc as on_gpu

        return on_gpu(values)
    if hasattr(values, "erfc"):
        return values.erfc()
    return place.put(from_scipy().erfc(to_host(values)))


def digamma_excess(values: Array) -> tuple[Array, Array]:
    """Return digamma(x) - log(x) and its derivative, for x > 0 (DLMF 5.5.2 and 5.11.2).

    Without the logarithm, differences between large arguments keep their digits.
    """
    t = 1 / (values + _ASYMPTOTIC)
    s = t * t
    series = 1 / 12 - s * (
        1 / 120 - s * (1 / 252 - s * (1 / 240 - s * (1 / 132 - s * 691 / 32760)))
    )
    slopes = 1 / 6 - s * (1 / 30 - s * (1 / 42 - s * (1 / 30 - s * (5 / 66 - s * 691 / 2730))))
    excess = namespace(values).log1p(_ASYMPTOTIC / values) - t / 2 - s * series
    slope = s * (0.5 + t * slopes) - _ASYMPTOTIC * t / values
    for shift in range(_ASYMPTOTIC):
        inverse = 1 / (values + shift)
        excess, slope = excess - inverse, slope + inverse * inverse
    return excess, slope
