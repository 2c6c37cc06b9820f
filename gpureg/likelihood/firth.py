"""Firth's (1993) correction, which adds half the log determinant of the information."""

from functools import partial

from gpureg.backend.place import Array, namespace
from gpureg.inference.prediction import whitening
from gpureg.likelihood.families.base import Evaluation, Family
from gpureg.likelihood.steps import recentred
from gpureg.likelihood.working import Correction
from gpureg.linalg.solve import Solution


def correction(family: Family, information: Solution, centre: Array) -> Correction:
    """Return the change to the working values, for the design less `centre`."""
    basis = recentred(whitening(information), information.factor.centre, centre)
    return Correction(basis, partial(_corrected, family))


def _corrected(
    family: Family, rows: Evaluation, linear: Array, spread: Array
) -> tuple[Array, Array]:
    """The score gains half the leverage times the link's curvature."""
    residual = rows.working_residual + spread * family.link.curvature(linear) / 2
    if not family.has_trials:
        return rows.working_weight, residual
    # Counting the leverage as further trials keeps steps from overshooting.
    trials = 1 + rows.working_weight * spread
    return rows.working_weight * trials, residual / trials


def log_determinant(solution: Solution) -> float:
    xp = namespace(solution.inverse)
    pivots = solution.factor.scale[:-1] / xp.abs(xp.linalg.diagonal(solution.inverse))
    return 2 * float(xp.sum(xp.where(solution.aliased, 0.0, xp.log(pivots))))
