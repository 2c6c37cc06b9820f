"""A factor's levels: which labels are one, in what order, and how a part's own map to them.

A number, a truth value, a time or a duration is one label, however it is stored or written.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from itertools import compress, pairwise, repeat
from typing import Any

import numpy as np

from gpureg.backend.kernels.groups import group_sums
from gpureg.backend.place import Array, place_of, to_host
from gpureg.data.tables.integer_levels import IntegerLevels, finder_of, integers_in, union_of
from gpureg.data.tables.respelled import Respelled, without_point_zero
from gpureg.data.tables.table import Labels
from gpureg.errors import DataError

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_LONGEST_NUMBER = 300
_TRUTH = {"true": True, "false": False}
# Python's times end at microseconds, so finer ones are left as text.
_FINER = re.compile(r"(?<=:\d\d\.\d{6})\d+")
_TIME = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6}0*)?)?(Z|[-+][\d:]+)?)?")
# Python's "1 day, 8:30:00", the "1 days 08:30:00" and "1 days" of pandas, and "32:30:00".
_DURATION = re.compile(
    r"(?=.)(?:(-?\d{1,7}) days?,? ?)?(?:([-+]?)(\d{1,8}):([0-5]\d):([0-5]\d(?:\.\d{1,6}0*)?))?"
)
_DURATION_START = re.compile(r"[-+]?\d+(:| day)")


def plain_label(label: Any) -> Any:
    """Return a label as text or a Python number, which is how levels are compared and saved."""
    if isinstance(label, np.datetime64):
        label = label.astype("M8[us]")
    label = label.item() if getattr(label, "ndim", None) == 0 else label
    if isinstance(label, str | int | float):
        return label
    if hasattr(label, "as_integer_ratio"):
        return int(label) if label == int(label) else float(label)
    return str(label).removesuffix(" 00:00:00")


def as_value(text: Any) -> Any:
    """Return the number or truth value that a text spells, or None."""
    if not isinstance(text, str):
        return text
    if not NUMBER.fullmatch(text) or len(text) > _LONGEST_NUMBER:
        return _TRUTH.get(text.lower())
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def _as_values(texts: Collection[str]) -> list[Any]:
    """Return `as_value` of each. Identifiers come by the million, and are mostly plain digits."""
    joined = "".join(texts)
    is_plain = joined.isascii() and joined.isdigit() and "" not in texts
    is_plain = is_plain and max(map(len, texts)) <= _LONGEST_NUMBER
    return list(map(int if is_plain else as_value, texts))


def as_time(text: str) -> datetime | timedelta | None:
    """Return the time in UTC that a text spells in ISO 8601, or the duration, or None."""
    if found := _DURATION.fullmatch(text):
        days, sign, hours, minutes, seconds = found.groups("0")
        clock = timedelta(hours=int(hours), minutes=int(minutes), seconds=float(seconds))
        return timedelta(int(days)) + (-clock if sign == "-" else clock)
    if _TIME.fullmatch(text):
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(text)
            return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
    return None


def _time_key(text: str) -> tuple[datetime | timedelta, str] | None:
    """Return what the spellings of one time or duration share, to their last digit."""
    finer = _FINER.search(text)
    time = as_time(_FINER.sub("", text) if finer else text)
    return None if time is None else (time, finer[0].rstrip("0") if finer else "")


def as_text(number: Any) -> str:
    return str(int(number) if isinstance(number, float) and number.is_integer() else number)


def as_decimal(number: Any) -> Any:
    """Return the decimal that a float32 stands for, and any other number as it is."""
    if not isinstance(number, float) or number.is_integer():
        return number
    single = np.float32(number)
    return float(str(single)) if float(single) == number else number


def _has_any(labels: Iterable[Any], kind: type) -> bool:
    """There may be millions of labels, so Python looks only at their distinct types."""
    return any(issubclass(each, kind) for each in set(map(type, labels)))


def _texts_among(labels: set[Any]) -> set[str]:
    kinds = {issubclass(each, str) for each in set(map(type, labels))}
    if len(kinds) > 1:
        return {label for label in labels if isinstance(label, str)}
    return labels.copy() if True in kinds else set()


def are_codes(texts: Collection[str]) -> bool:
    """Say whether two texts spell one number. Side by side, 1.1 and 1.10 are different codes."""
    values = [value for value in _as_values(texts) if value is not None]
    return len(set(values)) < len(values)


def are_text(cells: Collection[str]) -> bool:
    """Say whether a CSV file's labels must stay as they are written.

    Among numbers, 3 and 3.0 are one. Beside words or other codes they may be two diagnoses.
    """
    short = set(map(without_point_zero, cells))
    return are_codes(short) or (not short.issuperset(cells) and None in _as_values(short))


def unified_numbers(numbers: Collection[Any], *, mixed: bool) -> set[Any]:
    """Return one number for each label. They are `mixed` if some parts held integers."""
    if not _has_any(numbers, float):
        return set(numbers)
    if mixed and all(float(number).is_integer() for number in numbers):
        return set(map(int, numbers))
    return {float(number) if float(number) == number else number for number in numbers}


def unified_text(texts: Collection[str], numbers: Collection[Any]) -> set[str]:
    """Return one text for each label. A time keeps its shortest spelling."""
    labels, times = set(texts), dict[Any, str]()
    timed = [*filter(_TIME.match, texts), *filter(_DURATION_START.match, texts)]
    for text in sorted(timed, key=lambda text: (len(text), text)):
        if (time := _time_key(text)) is not None and times.setdefault(time, text) != text:
            labels.remove(text)
    spelled = set(map(as_value, texts)) if numbers else set()
    return labels | {
        as_text(number)
        for number in map(as_decimal, (each for each in numbers if each not in spelled))
        if number not in spelled
    }


class Levels(tuple[Any, ...]):
    """Levels that keep their lookup tables, which every part of every pass needs."""

    last: tuple[Sequence[Any], Array] | None = None
    # Whether these are two levels of a categorical whose order was lost, or given both ways.
    is_order_unknown = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Levels, (tuple(self),)

    @cached_property
    def exact(self) -> dict[Any, int]:
        return dict(zip(self, range(len(self)), strict=True))

    @cached_property
    def _numbers(self) -> dict[Any, int]:
        return {as_decimal(x): at for at, x in enumerate(self) if not isinstance(x, str)}

    @cached_property
    def _spelled(self) -> dict[Any, int]:
        """The position of each number or time that some text spells."""
        texts = ((at, x) for at, x in enumerate(self) if isinstance(x, str))
        found = {_time_key(x) or as_value(x): at for at, x in texts}
        found.pop(None, None)
        return found

    @cached_property
    def _written(self) -> dict[Any, int]:
        """The position of each level by its text. A CSV file has integers so."""
        if set(map(type, self)) != {int} or max(map(abs, self)) >= 2**64:
            return self.exact
        return dict(zip(map(str, self), range(len(self)), strict=True))

    @cached_property
    def _find_integers(self) -> Callable[[Array], Array] | None:
        values = integers_in(self)
        return None if values is None else finder_of(values)

    def positions(self, labels: Sequence[Any]) -> Array:
        if isinstance(labels, IntegerLevels) and self._find_integers:
            return np.append(self._find_integers(labels.values), -1)
        if isinstance(labels, Respelled):
            labels = labels.among(self._written)
        if labels == self:
            return np.append(np.arange(len(self)), -1)
        known = self._written if len(labels) > 1 and isinstance(labels[0], str) else self.exact
        found = np.full(len(labels) + 1, -1)
        found[:-1] = np.fromiter(map(known.get, labels, repeat(-1)), int, len(labels))
        others = np.flatnonzero(found[:-1] < 0).tolist()
        beside = set(labels) if others else set()
        for at in others:
            found[at] = self._alias(labels[at], beside)
        return found

    def _alias(self, label: Any, beside: set[Any]) -> int:
        """Return the position of the level that `label` is another spelling of, or -1."""
        if not isinstance(label, str):
            number = as_decimal(label)
            found = self.exact.get(as_text(number), self._numbers.get(number))
            spelled = self._spelled
            return spelled.get(label, spelled.get(number, -1)) if found is None else found
        if (value := as_value(label)) is None:
            return -1 if (time := _time_key(label)) is None else self._spelled.get(time, -1)
        # 3 is the level "3.0", unless the two stand side by side.
        longer = None if f"{label}.0" in beside else self.exact.get(f"{label}.0")
        found = self.exact.get(value, longer)
        return self._numbers.get(value, -1) if found is None else found


def positions_in(levels: Sequence[Any], labels: Sequence[Any]) -> Array:
    """Return where each label is among `levels`, or -1, and a last -1 for missing rows.

    A number matches the text that spells it, and a time matches in any spelling.
    """
    if len(labels) == 1 and not isinstance(labels, Respelled):
        # It may be the value of an option, and so of any type.
        labels = (plain_label(labels[0]),)
    if not isinstance(levels, Levels):
        return Levels(levels).positions(labels)
    # The parts of one categorical share their labels, which may be far more than a part's rows.
    last = levels.last
    if last is None or last[0] is not labels or not isinstance(labels, tuple):
        last = levels.last = labels, levels.positions(labels)
    return last[1].copy()


@dataclass
class Seen:
    """The labels that used rows have, as each part spells them."""

    levels: set[Any]
    # The orders that parts declared.
    orders: list[tuple[Any, ...]] = field(default_factory=list)
    # Labels that are known to be text. A CSV file's may stand for numbers, so those of the `file`
    # that is being read wait in `pending`, until it is known whether it has two for one number.
    text: set[str] = field(default_factory=set)
    file: Any = None
    pending: set[str] = field(default_factory=set)
    # The whole numbers that earlier CSV files had beside words. They have lost no ".0".
    worded: set[str] = field(default_factory=set)
    has_integers: bool = False
    n_parts: int = 1
    # Some labels that only unused rows have.
    unused: set[str] = field(default_factory=set)
    lost_order: bool = False
    # Whether some text came from a CSV file, and whether some came from elsewhere.
    has_trimmed: bool = False
    has_verbatim: bool = False
    # What parts gave `in_bulk`, in place of all the above.
    integers: list[Array] = field(default_factory=list)

    @property
    def is_mixed(self) -> bool:
        """Whether only some parts gave integers in bulk. All must then be seen one by one."""
        return bool(self.integers and (self.levels or self.orders or self.lost_order))

    def merged(self, other: "Seen") -> "Seen":
        """Take in the labels of the next part."""
        if other.pending and other.file != self.file:
            self.worded |= self._worded()
            self.text, self.pending, self.file = self._known_text(), set(), other.file
        self.levels |= other.levels
        self.text |= other.text
        self.pending |= other.pending
        self.worded |= other.worded
        self.orders += [order for order in other.orders if order not in self.orders[-1:]]
        self.has_integers |= other.has_integers
        self.lost_order |= other.lost_order
        self.has_trimmed |= other.has_trimmed
        self.has_verbatim |= other.has_verbatim
        self.n_parts += other.n_parts
        self.unused = some_of(self.unused | other.unused)
        self.integers += other.integers
        # Only once they have doubled, so that many parts do not each cost a sort of them all.
        if self.integers and sum(map(len, self.integers)) > 2 * len(self.integers[0]):
            self.integers = [union_of(self.integers)]
        return self

    def copy(self) -> "Seen":
        """Return the labels so far, to be merged with those of another input."""
        levels, orders, text = set(self.levels), _compacted(self.orders), set(self._known_text())
        return replace(
            self,
            levels=levels,
            orders=orders,
            text=text,
            pending=set(),
            worded=self.worded | self._worded(),
        )

    def _worded(self) -> set[str]:
        """Return the whole numbers of the file that is being read, if it also has words."""
        whole = {text for text in self.pending if text.removeprefix("-").isdecimal()}
        return whole if whole and None in _as_values(self.pending - whole) else set()

    def _known_text(self) -> set[str]:
        return self.text | self.pending if are_text(self.pending) else self.text

    def ordered(self) -> Levels:
        """Return one level for each label, in the declared order, or else sorted."""
        if self.integers:
            return Levels(union_of(self.integers).tolist())
        if self.has_trimmed and self.has_verbatim:
            self._check_spellings()
        levels = self._in_order()
        if len(levels) == 2:
            ways = {tuple(at for at in levels.positions(own) if at >= 0) for own in self.orders}
            levels.is_order_unknown = {(0, 1), (1, 0)} <= ways or (
                self.lost_order and (0, 1) not in ways
            )
        return levels

    def _check_spellings(self) -> None:
        """Refuse a label beside what a CSV file would have made of it."""
        from_csv = self.levels - self._known_text()
        for label in sorted(self.text):
            cell = unicodedata.normalize("NFC", label.strip())
            number = cell.lstrip("0") or "0" if cell.isdecimal() else cell
            if (cell != label and cell in self.levels) or number in from_csv:
                raise DataError(
                    f"One part of the data has the label {label!r}, and a CSV file has "
                    f"{cell if cell != label else number!r}, which may be the same label without "
                    "its padding. Spell them alike, or keep all the parts in one format."
                )

    def _in_order(self) -> Levels:
        levels = self._unified()
        order = merged_order(self.orders)
        if len(declared := [level for level in order if level in levels]) == len(levels):
            return Levels(declared)
        plain = Levels(sorted(levels))
        if not order or order == tuple(sorted(order, key=_sort_key)):
            return plain
        positions = dict.fromkeys([*positions_in(plain, order).tolist(), *range(len(plain))])
        return Levels(plain[at] for at in positions if at >= 0)

    def _unified(self) -> set[Any]:
        texts = _texts_among(self.levels)
        numbers, known = self.levels - texts, self._known_text()
        mixed = self.has_integers
        if texts:
            values = set(_as_values(texts)) if numbers or not known else {None}
            if None in values or are_codes(known):
                cut = {text for text in texts - known if f"{text}.0" in known}
                if cut:
                    cut -= self.worded | self._worded()
                return unified_text((texts | known) - cut, numbers)
            numbers, mixed = numbers | values, mixed or _has_any(values, int)
        if self.n_parts > 1 and _has_any(numbers, float):
            numbers -= {
                x for x in numbers if x != (decimal := as_decimal(x)) and decimal in numbers
            }
        return unified_numbers(numbers, mixed=mixed)


def some_of(labels: set[str]) -> set[str]:
    """Return enough labels to judge a column by, however many it has."""
    return labels if len(labels) <= 100 else set(sorted(labels)[-100:])


def _compacted(orders: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Return orders that say the same. Many become their distinct pairs of neighbours."""
    if len(distinct := list(dict.fromkeys(orders))) <= 8:
        return distinct
    return list(dict.fromkeys(pair for each in distinct for pair in [*pairwise(each)] or [each]))


def _sort_key(level: Any) -> tuple[bool, Any]:
    return isinstance(level, str), level


def merged_order(orders: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    """Return the order that keeps each of `orders`. Where they are silent or disagree, sort."""
    if len(orders) < 2:
        return orders[0] if orders else ()
    every = Levels(sorted(set().union(*orders), key=_sort_key))
    graph = TopologicalSorter[int](dict.fromkeys(range(len(every)), ()))
    for order in set(orders):
        for earlier, later in pairwise(order):
            graph.add(every.exact[later], every.exact[earlier])
    try:
        graph.prepare()
    except CycleError:
        return every
    merged, ready = [], list[int]()
    while graph.is_active():
        for at in graph.get_ready():
            heappush(ready, at)
        merged.append(every[at := heappop(ready)])
        graph.done(at)
    return tuple(merged)


def counts_of(column: Labels, used: Array | None) -> Array:
    """Count the rows that are `used` and have each level."""
    size = len(column.levels) + 1
    if isinstance(column.codes, np.ndarray):
        # In pieces, because bincount makes a copy of the codes at twice their size.
        step, counts = max(4 * size, 1 << 18), np.zeros(size)
        for rows in (slice(start, start + step) for start in range(0, len(column.codes), step)):
            counts += np.bincount(column.codes[rows], None if used is None else used[rows], size)
        return counts[:-1]
    with (place := place_of(column.codes)).active():
        ones = place.xp.broadcast_to(place.full(1, 1.0), (column.codes.shape[0], 1))
        return to_host(group_sums(column.codes, size, ones, used))[:-1, 0]


def present_in(column: Labels, used: Array | None) -> set[Any]:
    head = slice(0, 4096 + 16 * len(column.levels))
    if isinstance(column.codes, np.ndarray) and len(column.codes) > 4 * head.stop:
        # The first rows often show every level.
        first = column._replace(codes=column.codes[head])
        if counts_of(first, None if used is None else used[head]).all():
            return set(column.levels)
    return set(compress(column.levels, (counts_of(column, used) > 0).tolist()))


def seen_in(column: Labels, used: Array | None, *, in_bulk: bool = False) -> Seen:
    """`in_bulk` keeps integers in an array, for a caller that checks `is_mixed`."""
    is_plain = in_bulk and not (column.declared or column.lost_order)
    if is_plain and (values := integers_in(column.levels)) is not None:
        return Seen(set(), integers=[values[counts_of(column, used) > 0]])
    present = present_in(column, used)
    seen = Seen(present, [tuple(column.levels)] if column.declared else [])
    texts = _texts_among(present)
    seen.lost_order = column.lost_order
    if texts:
        seen.has_trimmed, seen.has_verbatim = column.trimmed, not column.trimmed
    if column.csv_path:
        seen.file, seen.pending = column.csv_path, texts
        if isinstance(levels := column.levels, Respelled):
            seen.pending = set(compress(levels.in_full, map(texts.__contains__, levels)))
            seen.text = set(seen.pending) if levels.has_both else set()
    else:
        seen.text, seen.has_integers = texts, isinstance(next(iter(present), None), int)
    return seen
