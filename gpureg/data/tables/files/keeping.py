"""Large files as a stream that is parsed once in a call, however many passes the call makes.

The batches are the same whether they come from memory, from the disk or from the parser, so no
digit of an answer depends on how much memory was free.
"""

import pickle
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count
from typing import IO, Any, Literal
from weakref import WeakKeyDictionary

from gpureg.backend.calls import for_this_call
from gpureg.data.tables.files import room
from gpureg.data.tables.files.ahead import read_ahead
from gpureg.data.tables.table import Source, Stream, Table

Tables = Generator[Table, None, None]
# A part, and its rows if the table that it comes from is held in memory.
_Keyed = tuple[range | None, Any]

# About what Python takes for a short label, and for its place in a tuple.
_LABEL_BYTES = 64


class Parsed:
    """Some columns of files. `parse` reads them afresh, and `check` raises if they have changed."""

    def __init__(
        self, parse: Callable[[], Tables], check: Callable[[], None], n_bytes: float
    ) -> None:
        self._parse, self._check, self._n_bytes = parse, check, n_bytes

    def store(self) -> "_Store | None":
        return for_this_call(self, lambda: _Store(self._parse, self._n_bytes))

    def tables(self) -> Iterator[Table]:
        self._check()
        if (store := self.store()) is None:
            return read_ahead(self._parse())
        return store.tables() if store.holds_all else read_ahead(store.tables())

    def stream(self, numbered: Stream[Table], about_rows: int) -> "FileStream":
        """Take the stream that was made of `tables`, with the same rows in each part."""

        def keyed() -> Iterator[_Keyed]:
            store = self.store()
            for table in numbered.parts():
                rows = range(table.start, table.start + table.n_rows)
                yield rows if store and rows and rows.stop <= store.held_rows else None, table

        return FileStream(numbered.parts, about_rows, self, keyed)


@dataclass(frozen=True)
class FileStream(Stream[Any]):
    """What is made of a table in memory is made once, as it is for a frame."""

    # A CSV file's length is an estimate until it has been read.
    about_rows: int
    parsed: Parsed
    keyed: Callable[[], Iterator[_Keyed]]

    def map(self, change: Callable[[Any], Any]) -> Source[Any]:
        # The store forgets what was made for a stream once that stream is gone.
        owner = _Owner()

        def keyed() -> Iterator[_Keyed]:
            store = self.parsed.store()
            for rows, part in self.keyed():
                if store is None or rows is None:
                    yield None, change(part)
                    continue
                made = store.made.setdefault(owner, {})
                if rows not in made:
                    made[rows] = change(part)
                yield rows, made[rows]

        def parts() -> Iterator[Any]:
            return (part for _, part in keyed())

        return FileStream(parts, self.about_rows, self.parsed, keyed)


def keep_parsed(source: Source[Any]) -> bool:
    """Announce that this call reads `source` more than once. Say whether files are then kept."""
    store = source.parsed.store() if isinstance(source, FileStream) else None
    return store is not None and store.keep()


class _Owner:
    pass


class _Store:
    """The tables that one call has parsed: the first in memory, and any others in a file.

    Until more passes are announced, or one has been made, it is "waiting". It then holds only the
    first table, at which a fit looks several times before its pass. Without room it is "streaming".
    """

    def __init__(self, parse: Callable[[], Tables], n_bytes: float) -> None:
        self._parse, self._n_bytes = parse, n_bytes
        self.state: Literal["waiting", "keeping", "streaming"] = "waiting"
        self.made: WeakKeyDictionary[_Owner, dict[range, Any]] = WeakKeyDictionary()
        self._lock = threading.RLock()
        self._held: list[Table] = []
        self._spill: _Spill | None = None
        # The parser, stopped after the rows that are stored.
        self._rest: Tables | None = None
        self._n_rows = self.held_rows = self._held_bytes = 0
        self._is_complete = self._was_read = False

    @property
    def holds_all(self) -> bool:
        return self._is_complete and self._spill is None

    def keep(self) -> bool:
        with self._lock:
            if self.state == "waiting":
                lacking = self._n_bytes - room.memory_room()
                has_room = lacking <= 0 or lacking <= room.disk_room()[1]
                self.state = "keeping" if has_room else "streaming"
            return self.state == "keeping"

    def tables(self) -> Tables:
        if self._was_read:
            self.keep()
        n_rows = 0
        for number in count():
            with self._lock:
                try:
                    found = self._next(number, n_rows)
                except BaseException:
                    # The parser has ended, and the next reading must meet the same fault.
                    self._forget()
                    raise
            if not isinstance(found, Table):
                break
            yield found
            n_rows += found.n_rows
        if isinstance(found, Generator):
            with closing(found):
                yield from found
            self._was_read = True

    def _next(self, number: int, n_rows: int) -> Table | Tables | None:
        """Return the table after so many tables and rows, or else all the rest, or None."""
        n_held = len(self._held)
        n_stored = n_held + len(self._spill or ())
        if number < n_held:
            return self._held[number]
        if self._spill and number < n_stored:
            return self._spill.read(number - n_held)
        if (number, n_rows) != (n_stored, self._n_rows):
            return _after(self._parse(), n_rows)
        if self._is_complete:
            return None
        rest, self._rest = self._rest or self._parse(), None
        if self.state == "streaming" or (self.state == "waiting" and number):
            self._forget()
            return rest
        if (table := next(rest, None)) is None:
            self._is_complete = True
            return None
        if self._add(table):
            self._rest, self._n_rows = rest, n_rows + table.n_rows
            return table
        self.close()
        return _before(table, rest)

    def _add(self, table: Table) -> bool:
        size = self._held_bytes + _bytes_of(table)
        # The first batch is in memory anyway while it is read.
        if not self._held or (self._spill is None and room.fits_in_memory(size, self._held_bytes)):
            self._held.append(table)
            self._held_bytes, self.held_rows = size, self.held_rows + table.n_rows
            return True
        try:
            if self._spill is None:
                folder, most = room.disk_room()
                self._spill = _Spill(folder, most) if folder else None
            return self._spill is not None and self._spill.write(table)
        except OSError:
            return False

    def _forget(self) -> None:
        for each in (self._rest, self._spill):
            if each is not None:
                each.close()
        self._held, self._rest, self._spill, self._is_complete = [], None, None, False
        self._n_rows = self.held_rows = self._held_bytes = 0
        self.made.clear()

    def close(self) -> None:
        with self._lock:
            self.state, has_kept = "streaming", len(self._held) > 1
            self._forget()
        if has_kept:
            import pyarrow as pa

            # Arrow's allocator would otherwise hold the memory until it is next used.
            pa.default_memory_pool().release_unused()


class _Spill:
    """Tables in a file that has no name, so that the system frees it however the process ends."""

    def __init__(self, folder: str, most_bytes: float) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile(dir=folder, prefix="gpureg")  # noqa: SIM115
        self._most_bytes, self._ends = most_bytes, [0]

    def __len__(self) -> int:
        return len(self._ends) - 1

    def write(self, table: Table) -> bool:
        if self._ends[-1] + _bytes_of(table) > self._most_bytes:
            return False
        self._file.seek(self._ends[-1])
        # This protocol writes and reads arrays without a copy.
        pickle.dump((table.columns, table.labels, table.n_rows), self._file, protocol=5)
        self._file.flush()
        self._ends.append(self._file.tell())
        return True

    def read(self, number: int) -> Table:
        self._file.seek(self._ends[number])
        return Table(*pickle.load(self._file))

    def close(self) -> None:
        # On a full disk, closing tries again to write what is buffered.
        with suppress(OSError):
            self._file.close()


def _bytes_of(table: Table) -> int:
    columns = (*table.columns.values(), *table.labels.values())
    return sum(c.array.nbytes + _LABEL_BYTES * len(getattr(c, "levels", ())) for c in columns)


def _before(first: Table, rest: Iterable[Table]) -> Tables:
    yield first
    del first
    yield from rest


def _after(tables: Tables, n_rows: int) -> Tables:
    """Pass over the first rows. A CSV file's batches may end elsewhere when it is read again."""

    def cut(columns: Any) -> dict[str, Any]:
        return {name: each.with_array(each.array[n_rows:]) for name, each in columns.items()}

    with closing(tables):
        for table in tables:
            if table.n_rows > n_rows:
                yield Table(cut(table.columns), cut(table.labels), table.n_rows - n_rows)
            n_rows = max(n_rows - table.n_rows, 0)
