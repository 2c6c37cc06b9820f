"""Large files: how often they are parsed, where their columns wait, and when those are let go."""

import errno
import gc
import os
import signal
import subprocess
import sys
import tempfile
import tracemalloc
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close

import gpureg as gr
from gpureg.backend import cuda
from gpureg.backend.calls import one_call
from gpureg.data.design.inputs import table_input
from gpureg.data.tables.files import columnar, inputs, keeping, room
from gpureg.data.tables.files.csv import reader as csv_reader
from gpureg.data.tables.table import Request

N = 9000
ROOMS = {
    "memory": {},
    "both": {room.MEMORY_CAP: "150kB"},
    "disk": {room.MEMORY_CAP: "0"},
    "none": {room.MEMORY_CAP: "0", room.DISK_CAP: "0"},
}
FITS = {
    "logit": lambda data: gr.logit("hit ~ x + z", data),
    "poisson": lambda data: gr.glm("count ~ x + z", data, family="poisson", cov="HC1"),
    "robust": lambda data: gr.ols("y ~ x + z", data, cov="HC3"),
    "levels": lambda data: gr.ols("y ~ x + g", data),
    "knots": lambda data: gr.ols("y ~ bs(x, df=5) + scale(z) + gaps", data),
    "clusters": lambda data: gr.ols("y ~ x + z", data, cluster="firm"),
    "absorbed": lambda data: gr.ols("y ~ x + gaps | firm + g", data),
    "absorbed poisson": lambda data: gr.glm("count ~ x | firm", data, family="poisson"),
    "iv": lambda data: gr.iv("y ~ gaps | x ~ z", data, cov="HC1"),
    "lasso": lambda data: gr.lasso("hit ~ x + z", data, family="binomial", penalty=0.01),
    "multinomial": lambda data: gr.multinomial("g ~ x + z", data),
    "weights beside": lambda data: gr.logit("hit ~ x", data, weights=1 + np.arange(N) % 3),
}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(21)
    z = rng.normal(size=N)
    x = z + rng.normal(size=N)
    columns = {
        "x": x,
        "z": z,
        "y": x + rng.normal(size=N),
        "hit": (x > rng.logistic(size=N)).astype(int),
        "count": rng.poisson(np.exp(x / 4)),
        "g": rng.choice(list("abc"), N),
        "firm": rng.integers(0, 40, N),
        "gaps": np.where(rng.random(N) < 0.01, np.nan, rng.normal(size=N)),
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def folder(frame, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    frame.to_csv(folder / "rows.csv", index=False)
    frame.to_parquet(folder / "rows.parquet")
    return folder


@pytest.fixture(autouse=True)
def seen(monkeypatch, tmp_path):
    """Make every file a large one, and record the tables that are parsed and the files made."""
    monkeypatch.setattr(inputs, "KEEP_BYTES", 0)
    monkeypatch.setattr(csv_reader, "_BATCH_BYTES", 1 << 16)
    monkeypatch.setattr(csv_reader, "_BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr(columnar.ParquetReader, "batch_cells", 1)
    monkeypatch.setattr(room, "_is_in_memory", lambda folder: False)
    for name in (room.MEMORY_CAP, room.DISK_CAP):
        monkeypatch.delenv(name, raising=False)
    seen = SimpleNamespace(rows=0, arrays=[], files=[])

    def counted(original):
        def table(self, batch, request):
            made = original(self, batch, request)
            seen.rows += made.n_rows
            seen.arrays += [weakref.ref(each.array) for each in made.columns.values()]
            return made

        return table

    def temporary(**options):
        seen.files.append(tempfile.TemporaryFile(**options))  # noqa: SIM115
        return seen.files[-1]

    for reader in (csv_reader.CsvReader, columnar.ColumnarReader):
        monkeypatch.setattr(reader, "table", counted(reader.table))
    monkeypatch.setattr(keeping, "tempfile", SimpleNamespace(TemporaryFile=temporary))
    return seen


def allow(monkeypatch, where):
    for name in (room.MEMORY_CAP, room.DISK_CAP):
        monkeypatch.setenv(name, ROOMS[where].get(name, ""))


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
@pytest.mark.parametrize("model", FITS)
def test_a_fit_of_several_passes_parses_once(model, name, folder, frame, seen, monkeypatch):
    fit, expected = FITS[model], FITS[model](frame)
    for where in ("memory", "disk"):
        allow(monkeypatch, where)
        seen.rows = 0
        found = fit(folder / name)
        assert_close(found.coef, expected.coef, 1e-8, 1e-10)
        if model != "lasso":
            assert_close(found.se, expected.se, 1e-8)
        assert seen.rows == N
        assert len(seen.files) == (where == "disk")


@pytest.mark.parametrize("kept", [0, 1 << 30])
@pytest.mark.parametrize(
    "fit",
    [
        lambda data: gr.ols_many("y + gaps + log(count + 1) ~ x + g", data),
        lambda data: gr.ols_many("y + hit ~ x", data, weights=1 + np.arange(N) % 3, cov="HC1"),
        lambda data: gr.ols_rolling("y ~ x", data, window=3.0, time="gaps", min_rows=50),
        lambda data: gr.ols_rolling("y ~ x", data, window=9.0, time="count", by="g", min_rows=50),
    ],
)
def test_columns_that_are_read_apart_share_the_parse(fit, kept, folder, frame, seen, monkeypatch):
    monkeypatch.setattr(inputs, "KEEP_BYTES", kept)
    found = fit(folder / "rows.csv")
    assert seen.rows == N
    assert_close(found.coef, fit(frame).coef, 1e-8, 1e-10)


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_no_digit_depends_on_the_room(name, folder, seen, monkeypatch):
    answers = []
    for where in ROOMS:
        allow(monkeypatch, where)
        seen.rows, seen.files = 0, []
        fit = gr.logit("hit ~ x + z + g + gaps", folder / name, cluster="firm")
        assert len(seen.files) == (where in ("both", "disk"))
        assert (seen.rows > N) == (where == "none")
        answers.append(np.concatenate([fit.coef, fit.se]))
    assert all(np.array_equal(each, answers[0]) for each in answers)


@pytest.mark.parametrize("fitter", [gr.ols, gr.ridge, gr.lasso, gr.select])
def test_a_fit_of_one_pass_keeps_nothing(fitter, folder, seen, monkeypatch):
    most, original = 0, csv_reader.CsvReader.table

    def table(self, batch, request):
        nonlocal most
        most = max(most, sum(len(array) for each in seen.arrays if (array := each()) is not None))
        return original(self, batch, request)

    monkeypatch.setattr(csv_reader, "_BLOCK_BYTES", 1 << 14)
    monkeypatch.setattr(csv_reader, "_BATCH_BYTES", 1 << 15)
    monkeypatch.setattr(csv_reader.CsvReader, "table", table)
    options = {"penalty": 0.1} if fitter in (gr.ridge, gr.lasso) else {}
    fitter("y ~ x + z + gaps", folder / "rows.csv", **options)
    assert seen.rows == N
    assert not seen.files
    assert most < 4 * N / 5


@pytest.mark.parametrize("has_room", [True, False])
def test_a_csv_file_is_uploaded_once_if_it_fits_the_card(has_room, on, folder, frame, monkeypatch):
    if not has_room:
        monkeypatch.setattr(cuda, "free_bytes", lambda: 0)
    fit = partial(gr.logit, "hit ~ x + z", folder / "rows.csv", device=f"cuda:{on.place.device.id}")
    fit()
    with pytest.importorskip("hostcuda").counting() as cost:
        found = fit()
    assert (cost.bytes["to_device"] < 1.2 * 24 * N) == has_room
    assert_close(found.se, FITS["logit"](frame).se, 1e-10)


def test_an_unforeseen_second_pass_keeps_the_columns(folder, seen):
    with one_call():
        tables = table_input(folder / "rows.csv").open(Request(("x",), (), {}))
        for _ in range(4):
            assert sum(tables.each(lambda table: table.n_rows)) == N
    assert seen.rows == 2 * N


@pytest.mark.parametrize("where", ["memory", "both"])
@pytest.mark.parametrize("model", ["logit", "absorbed", "multinomial"])
def test_a_result_holds_no_columns(model, where, folder, frame, seen, monkeypatch):
    allow(monkeypatch, where)
    gc.disable()
    try:
        fit = FITS[model](folder / "rows.csv")
        assert not any(each() is not None for each in seen.arrays)
    finally:
        gc.enable()
    assert all(file.closed for file in seen.files)
    assert_close(fit.fitted, FITS[model](frame).fitted, 1e-7, 1e-9)


def test_a_failed_fit_closes_its_file(frame, tmp_path, seen, monkeypatch):
    allow(monkeypatch, "disk")
    path = tmp_path / "ragged.csv"
    path.write_text(frame.to_csv(index=False) + "1,2\n")
    with pytest.raises(gr.DataError, match="Line 9,002"):
        FITS["logit"](path)
    assert [file.closed for file in seen.files] == [True]


@pytest.mark.parametrize("where", ["memory", "disk"])
def test_a_changed_file_is_noticed(where, frame, tmp_path, monkeypatch):
    allow(monkeypatch, where)
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    fit = FITS["logit"](path)
    with one_call():
        tables = table_input(path).open(Request(("x",), (), {}))
        assert keeping.keep_parsed(tables)
        list(tables.each(len))
        frame[1:].to_csv(path, index=False)
        with pytest.raises(gr.DataError, match="has changed"):
            list(tables.each(len))
    with pytest.raises(gr.DataError, match="has changed"):
        _ = fit.fitted


@pytest.mark.parametrize("n_written", [0, 2])
def test_a_full_disk_means_streaming(n_written, folder, frame, seen, monkeypatch):
    allow(monkeypatch, "disk")
    original = keeping._Spill.write

    def write(self, table):
        if len(self) == n_written:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(self, table)

    monkeypatch.setattr(keeping._Spill, "write", write)
    assert_close(FITS["logit"](folder / "rows.csv").se, FITS["logit"](frame).se, 1e-10)
    assert seen.rows > 2 * N
    assert [file.closed for file in seen.files] == [True]


@pytest.mark.parametrize("seed", range(12))
def test_readings_may_overlap_and_stop_anywhere(seed, frame, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    allow(monkeypatch, list(ROOMS)[seed % 4])
    # From its empty row on the file is read as text, and so in other batches.
    lines = frame[["x", "z", "y"]].to_csv(index=False).splitlines(keepends=True)
    (path := tmp_path / "rows.csv").write_text("".join([*lines[:7000], ",,\n", *lines[7000:]]))
    with one_call():
        tables = table_input(path).open(Request(("x", "z", "y"), (), {}))
        tables = tables.map(lambda table: table.columns["x"].values)
        readings = [(tables.each(np.copy), []) for _ in range(5)]
        for step in range(25):
            if step == 2 * seed:
                keeping.keep_parsed(tables)
            reading, parts = readings[rng.integers(5)]
            parts.append(next(reading, np.zeros(0)))
        for reading, parts in readings[:3]:
            assert np.array_equal(np.concatenate([*parts, *reading]), frame.x)
    reading, parts = readings[3]
    assert np.array_equal(np.concatenate([*parts, *reading]), frame.x)


def test_columns_take_a_third_of_free_memory(folder, seen, monkeypatch):
    monkeypatch.setattr(room, "_ALWAYS_FREE", 0)
    for free, n_files in [(3 * 24 * N, 0), (24 * N, 1)]:
        monkeypatch.setattr(room, "free_memory", lambda free=free: free)
        FITS["logit"](folder / "rows.csv")
        assert len(seen.files) == n_files


def test_a_capped_fit_stays_in_flat_memory(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(columnar.ParquetReader, "batch_cells", 30_000)
    monkeypatch.setenv(room.MEMORY_CAP, "1MB")
    x = rng.normal(size=600_000)
    pd.DataFrame({"y": x + 1, "x": x, "z": x[::-1]}).to_parquet(path := tmp_path / "rows.parquet")
    tracemalloc.start()
    with one_call():
        tables = table_input(path).open(Request(("x", "y", "z"), (), {}))
        assert keeping.keep_parsed(tables)
        for _ in range(2):
            total = sum(tables.each(lambda table: table.columns["x"].values.sum()))
            assert_close(total, x.sum(), 1e-9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6


def test_the_cap_holds_for_small_files_too(folder, seen, monkeypatch):
    monkeypatch.setattr(inputs, "KEEP_BYTES", 1 << 30)
    allow(monkeypatch, "none")
    FITS["logit"](folder / "rows.csv")
    assert seen.rows > 2 * N


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("500MB", 5e8), (" 1.5 GiB", 1.5 * 2**30), ("2g", 2e9), ("9", 9)]
)
def test_sizes(text, size, monkeypatch):
    monkeypatch.setenv(room.MEMORY_CAP, text)
    assert room.cap(room.MEMORY_CAP) == size


@pytest.mark.parametrize("text", ["lots", "-1", "1e9", "50%"])
def test_a_cap_must_be_a_size(text, folder, monkeypatch):
    monkeypatch.setattr(inputs, "KEEP_BYTES", 1 << 30)
    monkeypatch.setenv(room.MEMORY_CAP, text)
    with pytest.raises(gr.DataError, match="GPUREG_FILE_MEMORY must be a size"):
        FITS["logit"](folder / "rows.csv")


def test_a_folder_in_memory_is_not_spilled_to(tmp_path, monkeypatch):
    monkeypatch.undo()
    mounts = {"/": "ext4", str(tmp_path.resolve() / "ram"): "tmpfs"}
    found = [SimpleNamespace(mountpoint=at, fstype=kind) for at, kind in mounts.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: found)
    (inner := tmp_path / "ram" / "inner").mkdir(parents=True)
    for folder, expected in [(inner, None), (tmp_path, str(tmp_path))]:
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        assert room.disk_room()[0] == expected


_KILLED = """
import os, signal, sys, gpureg as gr
from gpureg.data.tables.files import columnar, keeping, room
columnar.ParquetReader.batch_cells, room._is_in_memory = 1, lambda folder: False
def read(self, number):
    status = os.fstat(self._file.fileno())
    print(status.st_size > 0, status.st_nlink, oct(status.st_mode & 0o777), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
keeping._Spill.read = read
gr.logit("hit ~ x", sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="SIGKILL")
def test_a_killed_fit_leaves_nothing(folder, tmp_path):
    (own := tmp_path / "temporary").mkdir()
    settings = os.environ | {"TMPDIR": str(own), room.MEMORY_CAP: "0"}
    command = [sys.executable, "-c", _KILLED, folder / "rows.parquet"]
    run = subprocess.run(command, env=settings, capture_output=True, text=True, check=False)
    assert (run.returncode, run.stdout) == (-signal.SIGKILL, "True 0 0o600\n")
    assert not list(own.iterdir())
