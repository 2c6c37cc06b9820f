"""The response distributions, by the names that `glm` takes and that saved fits hold."""

from gpureg.likelihood.families.base import Family
from gpureg.likelihood.families.binomial import Binomial
from gpureg.likelihood.families.poisson import Poisson

FAMILIES: dict[str, Family] = {"binomial": Binomial(), "poisson": Poisson()}
