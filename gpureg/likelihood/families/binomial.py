"""Two labels, or the shares of events among trials."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from gpureg.backend.place import Array, namespace, place_of, to_host
from gpureg.data.design.design import Design
from gpureg.data.tables.levels import positions_in
from gpureg.errors import DataError, LabelCountError
from gpureg.likelihood.families.base import (
    LEAST_SHARE,
    MISFIT,
    Evaluation,
    Family,
    Response,
    Totals,
)
from gpureg.likelihood.families.poisson import at_own_mean, count_deviance, log_or_zero
from gpureg.likelihood.links import FAR, LEAST_SLOPE
from gpureg.likelihood.survey import Survey, Terms, Vectors, reduce_terms, refuse_outside


@dataclass(frozen=True)
class Binomial(Family):
    """With `has_shares` the response may lie between 0 and 1. Labels skip that extra work."""

    has_shares: bool = False

    name, label, links = "binomial", "Binomial", ("logit", "probit", "cloglog", "log", "identity")
    canonical, has_trials, means = "logit", True, (0.0, 1.0)

    @property
    def title(self) -> str:
        own = {"logit": "Logistic", "probit": "Probit"}.get(self.link.name, self.label)
        return self.label if self.estimates_dispersion else own

    def variance(self, mean: Array) -> Array:
        return mean * (1 - mean)

    def variance_growth(self, mean: Array) -> Array:
        return 1 / mean - 1 / (1 - mean)

    def deviance(self, y: Array, mean: Array) -> Array:
        xp = namespace(y)
        return _deviance_of_shares(y, mean, 1 - mean, xp.log(mean), xp.log1p(-mean))

    def evaluate(self, y: Array, linear: Array) -> Evaluation:
        if self.is_canonical:
            return (_logit_of_shares if self.has_shares else _logit_of_labels)(y, linear)
        return self._at_chances(y, linear)

    def observed(self, y: Array, linear: Array, least: float = LEAST_SHARE) -> Evaluation:
        if self.is_canonical:
            return self.evaluate(y, linear)
        return self._at_chances(y, linear, least)

    def score(self, y: Array, linear: Array) -> Array:
        if not self.is_canonical:
            return super().score(y, linear)
        return y - 1 / (1 + namespace(y).exp(-linear))

    def relative_move(self, linear: Array, move: Array) -> Array:
        least, most = self.bounds
        if most == math.inf:
            return move
        room = namespace(move).minimum(most - linear, linear - least if least > -math.inf else 1.0)
        return move / room

    def of_any_value(self) -> Self:
        return replace(self, has_shares=True)

    def _at_chances(self, y: Array, linear: Array, least: float | None = None) -> Evaluation:
        xp, (log_p, log_q, up, down) = namespace(y), self.link.chances(linear)
        gain, loss = y * up, (1 - y) * down
        score, weight = gain - loss, up * down
        if least is not None:
            bend = self.link.curvature(linear)
            weight = xp.maximum(gain * (up - bend) + loss * (down + bend), least * weight)
        weight = xp.maximum(weight, xp.abs(score) * math.exp(-MISFIT) + LEAST_SLOPE)
        p, q = xp.exp(log_p), xp.exp(log_q)
        if self.has_shares:
            deviance = _deviance_of_shares(y, p, q, log_p, log_q)
        else:
            deviance = -2 * xp.where(y == 1, log_p, log_q)
        residual = y * q - (1 - y) * p
        return Evaluation(residual, score / weight, weight, self.within_bounds(linear, deviance))

    def start(self, y: Array, mean: float) -> Array:
        low, high = self.link.linear(mean / 2), self.link.linear((1 + mean) / 2)
        return low + (high - low) * y

    def separation_sign(self, y: Array) -> Array:
        least, most = self.bounds
        if not self.has_shares and most == math.inf:
            return y + y - 1.0
        rises = place_of(y).float64(y == 1) if most == math.inf else 0 * y
        return rises if least > -math.inf else rises - place_of(y).float64(y == 0)

    def check(self, design: Design, survey: Survey) -> None:
        if survey.has_fractions and (survey.lowest < 0 or survey.highest > 1):
            refuse_outside(
                design,
                lambda y: (y < 0) | (y > 1),
                "has numbers between 0 and 1, so it is taken for proportions, but it also holds",
                "Give two labels, or proportions only.",
            )

    def survey_terms(self, y: Array) -> tuple[Array, ...]:
        return (1 - y,)

    def read(self, design: Design, survey: Survey, event: Any) -> tuple[Response, Totals]:
        """Labels held as 0 and 1 need no further pass. Other labels and proportions take one."""
        name, lowest, highest = design.columns.response, survey.lowest, survey.highest
        (others,), events = survey.own, survey.y
        if survey.has_fractions or design.stated.has_trials:
            _check_no_event(name, event)
            if not (events and others):
                missing = "an event" if not events else "without the event"
                raise DataError(f"No trial of {name} is {missing}, so there is nothing to model.")
            response = Response(self.of_any_value())
            saturated = reduce_terms(design, _proportion_terms).sums
        else:
            plain, codes, sizes = (lowest, highest) == (0, 1), [lowest, highest], (others, events)
            if not plain:
                sizes, (further,) = reduce_terms(design, partial(_label_terms, lowest, highest))
                codes = sorted({lowest, highest, further} - {-math.inf})
            if len(codes) > 2 and not design.response_levels:
                refuse_outside(
                    design, lambda y: (y < 0) | (y > 1), "has more than two values, and holds",
                    "Logistic regression needs a response with two labels, or proportions. For "
                    "counts, write cbind(successes, failures).", LabelCountError,
                )  # fmt: skip
            labels = [_label(design, code) for code in codes]
            chosen = _event_among(labels, event, name)
            if event is None and getattr(design.response_levels, "is_order_unknown", False):
                raise DataError(
                    f"{name} is categorical, but its order was lost in storage or differs between "
                    f"parts. Name the modelled label: event={labels[0]!r} or event={labels[1]!r}."
                )
            response = Response(self, labels[chosen], None if plain and chosen else codes[chosen])
            events, others, saturated = sizes[chosen], sizes[1 - chosen], (0.0, 0.0)
        if self.is_canonical:
            constant = math.log(events) - math.log(others)
        else:
            constant = self.link.linear(min(events / (events + others), 1 - 1e-16))
        response = replace(response, constant=constant, size=survey.weight)
        return response, Totals(survey.weight, events, survey.offset, constant, *saturated)

    def cumulant(self, linear: float) -> float:
        if not self.is_canonical:
            return math.nan
        return max(linear, 0.0) + math.log1p(math.exp(-abs(linear)))


class QuasiBinomial(Binomial):
    name, label, estimates_dispersion = "quasibinomial", "Quasi-binomial", True


def _logit_of_labels(y: Array, linear: Array) -> Evaluation:
    xp, sign = namespace(y), y + y - 1.0
    # Everything is written with the odds against the observed value, which cannot cancel.
    against = -sign * linear
    odds = xp.exp(xp.minimum(xp.maximum(against, -FAR), MISFIT))
    total = 1.0 + odds
    miss = odds / total
    # Beyond MISFIT, the logarithm is that of the odds themselves.
    surprise = xp.maximum(xp.log1p(odds), against)
    return Evaluation(sign * miss, sign * total, miss / total, surprise + surprise)


def _logit_of_shares(y: Array, linear: Array) -> Evaluation:
    xp = namespace(y)
    odds = xp.exp(-xp.minimum(xp.abs(linear), FAR))
    likely, surprise = 1 / (1 + odds), xp.log1p(odds)
    unlikely = odds * likely
    # Counting the less likely outcome keeps the digits of a probability near 1.
    rare, common = xp.where(linear > 0, 1 - y, y), xp.where(linear > 0, y, 1 - y)
    excess = rare - unlikely
    deviance = count_deviance(rare, unlikely, excess, -xp.abs(linear) - surprise)
    deviance = deviance + count_deviance(common, likely, -excess, -surprise)
    variance = xp.maximum(likely * unlikely, rare * math.exp(-MISFIT))
    residual = xp.where(linear > 0, -excess, excess)
    return Evaluation(residual, residual / variance, variance, deviance)


def _deviance_of_shares(y: Array, p: Array, q: Array, log_p: Array, log_q: Array) -> Array:
    residual = y * q - (1 - y) * p
    return count_deviance(y, p, residual, log_p) + count_deviance(1 - y, q, -residual, log_q)


def saturated_shares(y: Array, trials: Array) -> tuple[Array, Array]:
    """Return y t - b(t) at the best t, and the log-probability of the events there."""
    events, others = trials * y, trials * (1 - y)
    # A binomial probability is that of two Poisson counts, given their sum.
    first, second, both = (at_own_mean(k, log_or_zero(k)) for k in (events, others, trials))
    return events * log_or_zero(y) + others * log_or_zero(1 - y), first + second - both


def _check_no_event(name: str, event: Any) -> None:
    if event is not None:
        raise DataError(
            f"event chooses one of two labels, but {name} holds proportions. Leave event out or, "
            "to model whether it has some value, give that comparison as the response."
        )


def _label(design: Design, value: float) -> Any:
    if design.response_levels:
        return design.response_levels[int(value)]
    return int(value) if value.is_integer() else value


def _event_among(labels: list[Any], event: Any, name: str) -> int:
    """Return the position of the event among labels in their order. By default it is the second."""
    if len(labels) != 2:
        raise LabelCountError(
            f"Logistic regression needs a response with two labels, or proportions, and {name} "
            f"has {'more, such as' if len(labels) > 2 else 'only'} {', '.join(map(repr, labels))}."
        )
    if event is None:
        return 1
    if getattr(event, "shape", None) == () and not isinstance(event, np.generic):
        # An element of an array on a device is itself an array.
        event = to_host(event).item()
    chosen = int(positions_in(labels, [event])[0]) if isinstance(event, Hashable) else -1
    if chosen < 0:
        raise DataError(
            f"event is {event!r}, but {name} has the labels {labels[0]!r} and {labels[1]!r}."
        )
    return chosen


def _label_terms(lowest: float, highest: float, rows: Vectors) -> Terms:
    """Give the weight of the lowest and of the highest label, and the largest of any others."""
    place, low, high = place_of(rows.y), rows.y == lowest, rows.y == highest
    further = rows.used(place.xp.where(low | high, -math.inf, rows.y), -math.inf)
    return Terms(tuple(rows.weighted(place.float64(at)) for at in (low, high)), (further,))


def _proportion_terms(rows: Vectors) -> Terms:
    """Without `cbind`, the weight of one copy of a row is its number of trials."""
    weights = 0 * rows.y + 1 if rows.weights is None else rows.weights
    trials = weights / rows.copies if rows.trials is None else rows.trials
    terms = saturated_shares(rows.y, trials)
    return Terms(sums=tuple(rows.used(weights / trials * term, 0.0) for term in terms))
