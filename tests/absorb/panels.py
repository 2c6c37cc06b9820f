"""Small panels, and the comparison of an absorbed fit with the same model's dummies."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from helpers import assert_close

from gpureg.backend.place import to_host

REFERENCE = Path(__file__).with_name("reference")


def panel(seed=0, n=400, graph="random"):
    """Workers `a` at firms `b` in years `c`. Every level has several rows."""
    rng = np.random.default_rng(seed)
    a = np.concatenate([np.arange(40).repeat(3), rng.zipf(1.5, n - 120) % 40])
    b = {
        "random": rng.integers(12, size=n),
        "islands": a // 10 * 3 + rng.integers(3, size=n),
        "chain": np.minimum(a // 2 + rng.integers(2, size=n) * (a % 2), 19),
    }[graph]
    d = pd.DataFrame({"a": a * 7 - 20, "b": b, "c": rng.integers(2000, 2004, n), "state": a // 5})
    for name in ("x", "t", "z1", "z2", "u"):
        d[name] = rng.standard_normal(n)
    effect = rng.standard_normal(40)[a] + rng.standard_normal(30)[b]
    d["x"] += effect / 2
    d["g"], d["w"] = rng.choice(list("pqr"), n), rng.uniform(0.2, 4, n)
    d["e"] = d.z1 + d.z2 + d.u + rng.standard_normal(n)
    d["y"] = d.x + d.e + effect + d.u * (1 + abs(d.x))
    d["k"] = rng.poisson(np.exp(1.5 + 0.3 * d.x + effect / 4) * rng.gamma(3, 1 / 3, n))
    return d.sample(frac=1, random_state=seed).reset_index(drop=True)


def quietly(call, *arguments, **options):
    """Dummies that are redundant give warnings."""
    with warnings.catch_warnings(action="ignore"):
        return call(*arguments, **options)


def assert_same(fit, dummies, tolerance=1e-8):
    own = [dummies.names.index(name) for name in fit.names]
    assert_close(to_host(fit.coef), to_host(dummies.coef)[own], tolerance)
    assert_close(to_host(fit.se), to_host(dummies.se)[own], tolerance)
