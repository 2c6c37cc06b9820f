"""A CSV file's text in pieces, and the parsed blocks joined again."""

import numpy as np
import pyarrow as pa
import pytest

import gpureg as gr
from gpureg.data.design.inputs import table_input
from gpureg.data.tables.files import inputs
from gpureg.data.tables.files.csv import reader
from gpureg.data.tables.files.csv.joining import joined
from gpureg.data.tables.files.csv.layout import whole_lines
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
