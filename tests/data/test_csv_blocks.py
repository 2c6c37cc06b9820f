"""A CSV file's text in pieces, and the parsed blocks joined again."""

import numpy as np
import pyarrow as pa
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.data.design.inputs import table_input
from gpureg.data.tables.files import inputs
from gpureg.data.tables.files.ahead import mapped_ahead
from gpureg.data.tables.files.csv import reader
from gpureg.data.tables.files.csv.joining import joined
from gpureg.data.tables.files.csv.survey import whole_lines
from gpureg.data.tables.table import Request


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_pieces_are_whole_lines_and_lose_nothing(end, tmp_path, rng):
    path = tmp_path / "lines.csv"
    for _ in range(100):
        lines = [b"x" * n for n in rng.geometric(0.1, rng.integers(30))]
        path.write_bytes(text := end.join(lines) + end * int(rng.integers(2)))
        pieces = list(map(bytes, whole_lines(str(path), int(rng.integers(1, 60)))))
        assert b"".join(pieces) == text
        assert all(pieces)
        assert all(piece[-1] in end for piece in pieces[:-1])


def test_joined_blocks_keep_every_value(rng):
    for _ in range(50):
        x = pa.array(rng.normal(size=200), mask=rng.random(200) < 0.1)
        rows = pa.table({"x": x, "k": np.arange(200) + 2**60, "z": rng.normal(size=200)})
        rows = rows.select(rng.permutation(3)[: rng.integers(1, 4)].tolist())
        cuts = [0, *np.sort(rng.integers(0, 200, 12)).tolist(), 200]
        blocks = [rows.take(np.arange(*cuts[at : at + 2])) for at in range(13)]
        batches = list(joined(blocks, most := int(rng.integers(1, 250)), np.inf))
        assert max(map(len, batches)) <= max(most, *map(len, blocks))
        found = pa.concat_tables(batches)
        assert found.schema == rows.schema
        for name in rows.schema.names:
            np.testing.assert_array_equal(found[name].to_numpy(), rows[name].to_numpy())


@pytest.mark.parametrize("kept", [0, 1 << 30])
def test_threads_change_neither_values_nor_batches(kept, tmp_path, monkeypatch, rng):
    monkeypatch.setattr(inputs, "KEEP_BYTES", kept)
    monkeypatch.setattr(reader, "_BLOCK_BYTES", 500)
    monkeypatch.setattr(reader, "_BATCH_BYTES", 4000)
    # The first lines are long, so that the estimate of the rows falls short.
    x = np.append(rng.normal(size=200), rng.normal(size=3000).round(1))
    lines = [f"{value!r},{at % 7}\n" for at, value in enumerate(x.tolist())]
    (path := tmp_path / "rows.csv").write_text("".join(["x,g\n", *lines]))
    sizes = []
    for n_threads in 1, 3:
        monkeypatch.setattr(reader, "thread_limit", lambda n=n_threads: n)
        tables = table_input(path).open(Request(("x",), ("g",), {}))
        parts = list(tables.each(lambda table: table.columns["x"].array))
        np.testing.assert_array_equal(np.concatenate(parts), x)
        sizes.append(list(map(len, parts)))
    assert sizes[0] == sizes[1]
    path.write_text("".join(["x,g\n", *lines[:3000], "1,2,3\n", *lines[3000:]]))
    with pytest.raises(gr.DataError, match="Line 3,002"):
        gr.ols("x ~ g", path)


@pytest.mark.parametrize("n_threads", [1, 3])
def test_an_error_in_reading_comes_after_all_that_was_read(n_threads):
    def parts():
        yield from range(20)
        raise OSError

    found = []
    with pytest.raises(OSError):
        found.extend(mapped_ahead(str, parts(), n_threads))
    assert found == list(map(str, range(20)))


@pytest.mark.parametrize("n_threads", [1, 3])
@pytest.mark.parametrize("kept", [0, 1 << 30])
def test_what_only_a_late_block_shows(kept, n_threads, tmp_path, monkeypatch, rng):
    monkeypatch.setattr(inputs, "KEEP_BYTES", kept)
    monkeypatch.setattr(reader, "_BLOCK_BYTES", 500)
    monkeypatch.setattr(reader, "_BATCH_BYTES", 2000)
    monkeypatch.setattr(reader, "thread_limit", lambda: n_threads)
    x, y = rng.normal(size=(2, 2000))

    def fit(note):
        notes = [b"ok"] * 1800 + [note] + [b"ok"] * 199
        lines = (b"%r,%r,%s\n" % row for row in zip(y.tolist(), x.tolist(), notes, strict=True))
        (path := tmp_path / "rows.csv").write_bytes(b"".join([b"y,x,note\n", *lines]))
        return gr.ols("y ~ x", path)

    for note in b'"two\nlines"', b'"' + b"many\n" * 30 + b'"', b'5" nail', "\u00e9".encode():
        assert_close(fit(note).residuals, gr.ols(x, y).residuals, 1e-10, 1e-12)
    with pytest.raises(gr.DataError, match=r"Line 1,802 .* opens a quote"):
        fit(b'"open')
    with pytest.raises(gr.DataError, match="encoding="):
        fit(b"\xe9")
