"""Which coefficients are worth showing: not the many dummies that are only there as controls."""

from dataclasses import replace
from typing import Any, NamedTuple

from gpureg.data.encoding.encoding import Term
from gpureg.formula.coding import Piece, piece_width
from gpureg.models.result import EstimationSample

# A term of factors alone is a set of controls beyond so many columns. Slopes by level, such as the
# periods of an event study, get more room.
_MOST_DUMMIES = 30
_MOST_SLOPES = 100


def _terms(sample: EstimationSample) -> list[tuple[Term, list[Piece]]]:
    if sample.encoding is None:
        return []
    return list(zip(sample.columns.terms, sample.encoding.term_pieces, strict=True))


def factor_terms(sample: EstimationSample) -> list[Term]:
    return [
        term
        for term, pieces in _terms(sample)
        if any(part.levels is not None for piece in pieces for part in piece)
    ]


def controls(sample: EstimationSample) -> list[Term]:
    """Return the terms with too many dummies to show, unless the model has nothing else."""
    found, events = [], [each.term.name for each in event_terms(sample)]
    for term, pieces in _terms(sample):
        coded = [part.levels is not None for piece in pieces for part in piece]
        most = _MOST_DUMMIES if all(coded) else _MOST_SLOPES
        if any(coded) and len(term.columns) > most and term.name not in events:
            found.append(term)
    return found if len(found) < len(sample.columns.terms) else []


class EventTerm(NamedTuple):
    """A term with a coefficient for each level of one factor but the `reference`."""

    term: Term
    along: str
    levels: tuple[Any, ...]
    reference: int
    is_interaction: bool


def event_terms(sample: EstimationSample, *, alone: bool = False) -> list[EventTerm]:
    """Return the terms like treated:C(period, ref=3) and, if `alone`, like C(period, ref=3)."""
    found, absorbed = [], sample.encoding is not None and sample.encoding.formula.absorbed
    for term, pieces in _terms(sample):
        # Any earlier pieces are margins, which absorbed effects usually explain.
        is_last = len(pieces) == 1 or (pieces and absorbed)
        piece = pieces[-1] if is_last else ()
        own = replace(term, columns=term.columns[-piece_width(piece) :])
        for part in piece:
            if (
                part.levels is not None
                and part.dropped is not None
                and part.factor.reference is not None
                and not part.sums_to_zero
                and 1 < part.width == piece_width(piece)
                and (alone or len(piece) > 1)
            ):
                tree = part.factor.tree
                along = tree.value if tree.operation == "column" else part.factor.text
                found.append(
                    EventTerm(
                        own, along, part.factor.labels or part.levels, part.dropped, len(piece) > 1
                    )
                )
    return found
