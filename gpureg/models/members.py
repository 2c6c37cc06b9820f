"""The fits behind a batch of groups or of responses, which are kept as their factors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.data.design.fingerprint import Fingerprint
from gpureg.errors import DataError
from gpureg.inference import batch_sandwich, coefficients
from gpureg.inference.batch_rows import Lines
from gpureg.inference.batch_sandwich import Middles, lags_of
from gpureg.inference.coefficients import CLASSICAL, Covariance, CovarianceChoice, residual_error
from gpureg.inference.goodness import variation
from gpureg.inference.sandwich import with_perfect_rows_noted
from gpureg.linalg.climb import Estimate
from gpureg.linalg.factor import Factor
from gpureg.linalg.moments import check_enough_rows
from gpureg.linalg.panels import Panels, among
from gpureg.linalg.rank import CONFIRMED
from gpureg.linalg.responses import Projections, Responses, marked_sums
from gpureg.linalg.solve import Solution, for_responses
from gpureg.linalg.verdicts import Members, confirmed_roundoff, judged, picked, places_of, solved
from gpureg.models import records
from gpureg.models.linear import LinearFit
from gpureg.models.result import EstimationSample
from gpureg.storage.archive import Record, array, count, field

# Why some figures of a fit are NaN. A fit is given the first that applies.
REASONS = (
    "", "too few rows", "rank deficient", "exact fit", "too many lags", "row of leverage 1",
    "rows without residuals",
)  # fmt: skip
# Up to so many columns, the products of every two are few enough to be written out for a block.
_MOST_FOR_PRODUCTS = 64


class Sums(NamedTuple):
    """Each fit's residual standard error, and its explained and residual squares in one unit."""

    rse: Array
    explained: Array
    unexplained: Array


class Fits(Protocol):
    """What a batch needs of its fits. Each is computed when it is first asked for.

    `nobs` and `reasons`, which are positions in `REASONS`, are on the host. `wald` is None under
    the classical covariance.
    """

    @property
    def choice(self) -> CovarianceChoice: ...
    @property
    def nobs(self) -> Array: ...
    @property
    def reasons(self) -> Array: ...
    @property
    def coef(self) -> Array: ...
    @property
    def se(self) -> Array: ...
    @property
    def rank(self) -> Array: ...
    @property
    def sums(self) -> Sums: ...
    @property
    def wald(self) -> Array | None: ...
    def member(self, number: int) -> LinearFit: ...
    def record(self) -> Record: ...


class Counts(NamedTuple):
    """For each fit, on the host. `position` is its place in the batch of own factors, or -1."""

    n_rows: Array
    n_kept: Array
    nobs: Array
    log_weights: Array
    by_qr: Array
    position: Array


class Shared(NamedTuple):
    """The design's solution, how it was found, and every response's projection on it.

    `inexact` flags, on the host, the responses whose rows have shown that their fit is not exact.
    A saved batch has its `coef`, whose last digits would differ if found on another device.
    """

    solution: Solution
    solver: str
    projections: Projections
    inexact: Array | None = None
    coef: Array | None = None

    def unjudged(self, number: int | None = None) -> Solution:
        """Return the solution for one response or for all, whose residuals may be rounding."""
        own = (each if number is None else each[number, ...] for each in self.projections)
        roundoff = self.solution.roundoff
        open_ended = self.solution._replace(roundoff=(*roundoff[:-1], CONFIRMED))
        found = for_responses(open_ended, *own)._replace(roundoff=roundoff)
        if self.coef is None:
            return found
        return found._replace(coef=self.coef if number is None else self.coef[number])


def withholding(solution: Solution, sample: EstimationSample) -> Solution:
    """Without its baseline level, a fit's dummies would be contrasts with another level."""
    encoding = sample.encoding
    if solution.dependence is None or not (encoding and encoding.levels):
        return solution
    of_dummies = solution.dependence * place_of(solution.coef).asarray(encoding.is_dummy)
    return solution._replace(withheld=solution._replace(dependence=of_dummies).involved)


@dataclass(frozen=True)
class Solved:
    """The figures of fits whose solution has a leading batch axis."""

    solution: Solution
    nobs: Array
    middles: Middles | None = None

    @cached_property
    def rank(self) -> Array:
        place = place_of(self.solution.coef)
        rank = place.full(len(self.nobs), self.solution.factor.n_columns)
        if self.solution.dependence is None:
            return rank
        return rank - place.xp.sum(place.float64(self.solution.aliased), axis=-1)

    @cached_property
    def _df_resid(self) -> Array:
        """NaN where there are too few rows, so that 0 times it blanks every figure."""
        place = place_of(self.rank)
        nobs = place.asarray(self.nobs)
        return place.xp.where(nobs > self.rank, nobs - self.rank, np.nan)

    @cached_property
    def coef(self) -> Array:
        known = coefficients.blank_aliased(self.solution, self.solution.coef)
        return known + 0 * self._df_resid[:, None]

    @cached_property
    def sums(self) -> Sums:
        explained, unexplained = variation(self.solution)
        rse = residual_error(self.solution, self._df_resid)
        return Sums(rse, explained + 0 * self._df_resid, unexplained)

    @cached_property
    def se(self) -> Array:
        covariance = self.middles.covariance() if self.middles else CLASSICAL
        return coefficients.standard_errors(self.solution, self.sums.rse, covariance)

    @property
    def wald(self) -> Array | None:
        return self.middles and batch_sandwich.wald_statistics(
            self.solution, self.middles, self.nobs
        )

    def reasons(self, choice: CovarianceChoice) -> Array:
        place = place_of(self.coef)
        xp = place.xp
        flags = [xp.isnan(self._df_resid), xp.any(xp.isnan(self.coef), axis=1), self.solution.exact]
        flags.append(place.put(lags_of(choice, self.nobs) >= self.nobs))
        if self.middles:
            gaps = xp.isnan(self.se)
            if self.middles.unknown is None:
                lone = xp.zeros_like(gaps)
            else:
                lone = self.middles.covariance().touches(self.solution.root)
            flags += [xp.any(lone, axis=1), xp.any(gaps, axis=1)]
        found = to_host(xp.stack(flags))
        return (found.argmax(axis=0) + found.any(axis=0)).astype(np.int8)

    def member(self, number: int, choice: CovarianceChoice) -> tuple[Solution, Covariance]:
        """Return the solution and the covariance of one of the fits."""
        whole, factor = self.solution, self.solution.factor
        arrays = {
            name: values[number, ...]
            for name, values in whole._asdict().items()
            if name not in ("factor", "roundoff") and values is not None
        }
        own = Factor(*(each[number, ...] for each in factor[:3]), factor.intercept)  # type: ignore[call-arg]
        solution = whole._replace(factor=own, **arrays)
        if solution.rank == factor.n_columns:
            solution = solution._replace(dependence=None, withheld=None)
        return solution, self.covariance(number, choice)

    def covariance(self, number: int, choice: CovarianceChoice) -> Covariance:
        if self.middles is None:
            return CLASSICAL
        name, middle, unknown = (
            choice.name,
            *(a if a is None else a[number, ...] for a in self.middles),
        )
        if bool(self.solution.exact[number]):
            return Covariance(name, f"{name} standard errors")
        if name == "HAC":
            lags, nobs = int(lags_of(choice, self.nobs)[number]), int(self.nobs[number])
            if lags >= nobs:
                raise DataError(f"lags must be less than the {nobs:,} rows; got {lags:,}.")
            return Covariance(
                name, f"Newey-West (HAC) standard errors with {lags:,} lag(s)", middle
            )
        covariance = Covariance(name, f"{name} robust standard errors", middle)
        if unknown is None or not to_host(unknown).any():
            return covariance
        note = (
            f"{name} is undefined for a row of leverage 1, which alone determines some "
            "coefficient. The errors that depend on it are NaN. HC1 has no such gap."
        )
        return covariance._replace(unknown=unknown, notes=(note,))


def member_fit(
    sample: EstimationSample, estimate: Estimate, covariance: Covariance, counts: Counts,
    design: Design | None,
) -> LinearFit:  # fmt: skip
    """Return one fit of a batch, given its own `counts` and the batch's `sample`."""
    check_enough_rows(int(counts.nobs), estimate.solution.rank)
    sample = sample._replace(
        design=design,
        n_rows=int(counts.n_rows),
        n_dropped=int(counts.n_rows - counts.n_kept),
        n_kept=int(counts.n_kept),
    )
    fit = LinearFit._of(sample, estimate, int(counts.nobs), float(counts.log_weights))
    return fit._with(with_perfect_rows_noted(estimate.solution, covariance))


def choice_record(choice: CovarianceChoice) -> Record:
    return {"cov": choice.name, "lags": choice.lags}


def read_choice(record: Record) -> CovarianceChoice:
    lags = None if record.get("lags") is None else count(record, "lags")
    return batch_sandwich.choose_batch_covariance(record.get("cov"), lags)


@dataclass(frozen=True, eq=False)
class Factored:
    """The `Fits` that have their `own` factors, or project on a `shared` one, or some of each.

    `middles` has those of the shared fits, if there are any, and then those of the others.
    """

    sample: EstimationSample
    counts: Counts
    own: Members | None
    shared: Shared | None = None
    design_of: Callable[[int], Design] | None = None
    choice: CovarianceChoice = CovarianceChoice("classical")  # noqa: RUF009
    middles: tuple[Middles, ...] = ()
    # That of the responses, with an entry for each.
    prints: Fingerprint | None = None

    @property
    def nobs(self) -> Array:
        return self.counts.nobs

    @property
    def _apart(self) -> Array:
        return np.flatnonzero(self.counts.position >= 0)

    @cached_property
    def _parts(self) -> list[Solved]:
        parts = []
        if self.shared:
            parts.append(Solved(judged(self.shared.unjudged(), self.shared.inexact), self.nobs))
        if self.own:
            solution = withholding(solved(self.own, self.sample.columns.roundoff), self.sample)
            parts.append(Solved(solution, self.nobs[self._apart]))
        if not self.middles:
            return parts
        return [replace(part, middles=own) for part, own in zip(parts, self.middles, strict=True)]

    def under(self, choice: CovarianceChoice, panels: Panels, responses: Responses | None) -> Self:
        """Return the fits with another covariance, which reads their rows."""
        if choice.name == "classical":
            return self
        batch_sandwich.check_lags(choice, self.nobs)

        def estimate(part: Solved) -> Middles:
            solution, own = part.solution, panels
            if solution.inverse.ndim == 3:
                own = among(panels, self._apart)
            elif choice.name != "HAC" and solution.factor.n_columns <= _MOST_FOR_PRODUCTS:
                assert responses is not None
                return batch_sandwich.shared_middles(solution, part.nobs, choice, responses)
            return batch_sandwich.middles(solution, part.nobs, choice, own)

        return replace(self, choice=choice, middles=tuple(map(estimate, self._parts)))

    def check_responses(self, matrix: Array) -> None:
        """Raise unless the responses have the sums that they had."""
        assert self.prints is not None
        sums = marked_sums(Responses(self.sample.rows(), matrix), self.prints.centre)
        self.prints.on_host().check(to_host(sums))

    def _merged(self, values: Callable[[Solved], Any]) -> Any:
        first, *others = map(values, self._parts)
        return picked(places_of(len(self.nobs), self._apart), first, *others) if others else first

    @cached_property
    def reasons(self) -> Array:
        return self._merged(lambda part: part.reasons(self.choice))

    @cached_property
    def coef(self) -> Array:
        return self._merged(lambda part: part.coef)

    @cached_property
    def se(self) -> Array:
        return self._merged(lambda part: part.se)

    @cached_property
    def rank(self) -> Array:
        return self._merged(lambda part: part.rank)

    @cached_property
    def sums(self) -> Sums:
        return Sums(*(self._merged(lambda part, i=i: part.sums[i]) for i in range(3)))  # type: ignore[misc]

    @cached_property
    def wald(self) -> Array | None:
        return self._merged(lambda part: part.wald) if self.middles else None

    @cached_property
    def lines(self) -> Lines:
        size = len(self.sample.columns.names)
        flags = [to_host(part.solution.aliased).reshape(-1, size) for part in self._parts]
        aliased = np.flatnonzero(np.concatenate(flags).any(axis=0))
        parts = [Lines.of(a.solution, a.nobs, aliased) for a in self._parts]
        return (
            Lines.merged(places_of(len(self.nobs), self._apart), parts) if parts[1:] else parts[0]
        )

    def member(self, number: int) -> LinearFit:
        counts = Counts(*(each[number].item() for each in self.counts))
        if (position := int(counts.position)) >= 0 and self.own:
            solution, covariance = self._parts[-1].member(position, self.choice)
            flags = False if self.own.confirmed is None else self.own.confirmed[position]
            refined = (
                self.own.coef is not None
                and not np.isnan(to_host(self.own.coef[position, :])).all()
            )
            solution = solution._replace(roundoff=confirmed_roundoff(solution.roundoff, flags))
            estimate = Estimate(solution, "qr" if counts.by_qr else "cholesky", bool(refined))
        elif self.shared:
            solution, inexact = self.shared.unjudged(number), self.shared.inexact
            if inexact is not None and inexact[number]:
                solution = solution._replace(roundoff=(*solution.roundoff[:-1], CONFIRMED))
            estimate = Estimate(judged(solution, None), self.shared.solver)
            covariance = self._parts[0].covariance(number, self.choice)
        design = self.design_of(number) if self.design_of else None
        return member_fit(self.sample, estimate, covariance, counts, design)

    def record(self) -> Record:
        def arrays(values: Any) -> Record:
            return {name: records.host(each) for name, each in values._asdict().items()}

        shared = self.shared and {
            "solution": records.solution_record(self.shared.solution),
            "solver": self.shared.solver,
            "inexact": records.host(self.shared.inexact),
            "coef": records.host(self.shared.unjudged().coef),
            **arrays(self.shared.projections),
        }
        own = self.own and {
            **records.factor_record(self.own.factor),
            "confirmed": records.host(self.own.confirmed),
            "coef": records.host(self.own.coef),
        }
        covariance = choice_record(self.choice) | {"middles": list(map(arrays, self.middles))}
        return {"counts": arrays(self.counts), "own": own, "shared": shared} | covariance

    @classmethod
    def read(cls, record: Record, sample: EstimationSample, n_fits: int) -> Self:
        columns, size = sample.columns, len(sample.columns.names)
        counts = Counts(*(array(record["counts"], name, n_fits) for name in Counts._fields))
        positions = counts.position[counts.position >= 0]
        complete = bool(record["shared"]) or len(positions) == n_fits
        in_order = np.array_equal(positions, np.arange(len(positions)))
        if not (n_fits and complete and in_order and np.isfinite(counts).all()):
            raise DataError("its fits do not match its keys.")
        own = shared = None
        if n_own := len(positions):
            confirmed = _optional(record["own"], "confirmed", n_own, size + 1)
            own = Members(
                records.read_factor(record["own"], columns, n_own),
                None if confirmed is None else confirmed != 0,
                _optional(record["own"], "coef", n_own, size),
            )
        if saved := record["shared"]:
            vectors = {name: array(saved, name, n_fits) for name in ("residual", "scale", "centre")}
            inexact = _optional(saved, "inexact", n_fits)
            shared = Shared(
                records.read_solution(saved["solution"], columns),
                field(saved, "solver", str),
                Projections(array(saved, "effects", n_fits, size), **vectors),
                None if inexact is None else inexact != 0,
                _optional(saved, "coef", n_fits, size),
            )
        choice, lengths = read_choice(record), [n_fits] * bool(shared) + [n_own] * bool(own)
        middles = tuple(
            Middles(array(each, "middle", n, size, size), _optional(each, "unknown", n, size, size))
            for each, n in zip(
                record.get("middles", ()), lengths * (choice.name != "classical"), strict=True
            )
        )
        return cls(sample, counts, own, shared, None, choice, middles)


def _optional(record: Record, name: str, *shape: int) -> Array | None:
    """Return an array that earlier releases did not save."""
    return None if record.get(name) is None else array(record, name, *shape)
