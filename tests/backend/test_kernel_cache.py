"""A kernel cache that is damaged, stale, full or read-only costs only the time to compile."""

import ast
import os
import runpy
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numba
import pytest
from numba.core.codegen import JITCPUCodegen

import gpureg as gr
from gpureg.backend.kernels import store
from gpureg.backend.kernels.compiled import compiler

SOURCE = """
import runpy
from gpureg.backend.kernels.compiled.compiler import kernel

FACTOR = runpy.run_path({shared!r})["FACTOR"]

@kernel()
def scale(x):
    return FACTOR * x + 0
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Return a function that defines a kernel anew, as another process would."""
    shared, source = tmp_path / "shared.py", tmp_path / "own.py"
    shared.write_text("FACTOR = 2")
    source.write_text(SOURCE.format(shared=str(shared)))
    monkeypatch.setattr(compiler, "_imports", lambda _: [shared])
    monkeypatch.setattr(store, "folder", lambda: tmp_path / "cache")

    def run(x=21):
        """Return the answer, and whether the kernel came from the cache."""
        compiler._stamp.cache_clear()
        scale = runpy.run_path(str(source))["scale"]
        return scale(x), bool(scale.stats.cache_hits)

    yield run
    compiler._stamp.cache_clear()


def entries(folder):
    return [path for path in (folder / "cache").rglob("*") if path.is_file()]


def test_a_sound_entry_is_used(load):
    assert [load(), load(0.25), load(), load(0.25)] == [
        (42, False), (0.5, False), (42, True), (0.5, True),
    ]  # fmt: skip


def test_a_damaged_entry_is_replaced(load, tmp_path, rng):
    load()
    (path,) = entries(tmp_path)
    whole = path.read_bytes()
    damaged = [b"", whole[:10], whole[:-1], whole + b"\0", bytes(len(whole))]
    for at in (0, *rng.integers(len(whole), size=4)):
        damaged.append(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    for content in damaged:
        path.write_bytes(content)
        assert [load(), load()] == [(42, False), (42, True)]


def test_an_entry_under_another_name_is_not_run(load, tmp_path):
    load(), load(0.25)
    first, second = entries(tmp_path)
    one, other = first.read_bytes(), second.read_bytes()
    first.write_bytes(other)
    second.write_bytes(one)
    assert [load(), load(0.25)] == [(42, False), (0.5, False)]


@pytest.mark.parametrize(
    ("name", "old", "new", "answer"), [("shared.py", "2", "3", 63), ("own.py", "+ 0", "+ 1", 43)]
)
def test_changed_source_is_compiled_again(load, tmp_path, name, old, new, answer):
    load()
    path = tmp_path / name
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [load(), load()] == [(answer, False), (answer, True)]


@pytest.mark.parametrize(
    "change",
    [
        (gr, "__version__", "99"),
        (numba, "__version__", "99"),
        (JITCPUCodegen, "magic_tuple", lambda _: ("another", "processor", "")),
    ],
)
def test_another_version_or_processor_compiles_again(load, monkeypatch, change):
    load()
    monkeypatch.setattr(*change)
    assert load() == (42, False)


@contextmanager
def files_up_to(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk(load, tmp_path):
    with files_up_to(100):
        found = load()
    assert found == (42, False)
    assert not entries(tmp_path)


def test_an_entry_that_can_be_neither_read_nor_replaced(load, tmp_path):
    load()
    (path,) = entries(tmp_path)
    path.unlink()
    path.mkdir()
    assert load() == (42, False)


def test_no_folder_can_be_written(load, tmp_path):
    (tmp_path / "cache").touch()
    assert [load(), load()] == [(42, False)] * 2


def test_a_cache_that_cannot_be_written_is_still_read(load, tmp_path):
    load()
    (tmp_path / "cache").chmod(0o555)
    assert load() == (42, True)
    (tmp_path / "cache").chmod(0o755)


def test_every_kernel_uses_the_decorator_and_the_stamp_covers_its_sources():
    root = Path(gr.__file__).parent
    users = 0
    for path in set(root.rglob("*.py")) - {Path(compiler.__file__)}:
        text = path.read_text(encoding="utf-8")
        assert "njit" not in text, path
        if "@kernel(" in text or "@loop(" in text:
            users += 1
            nodes = [node for node in ast.parse(text).body if isinstance(node, ast.ImportFrom)]
            for name in {f"{node.module}.{own.name}" for node in nodes for own in node.names}:
                member = root.parent.joinpath(*name.split("."))
                for source in member.with_suffix(".py"), member.parent.with_suffix(".py"):
                    assert not source.exists() or source in compiler._sources(path), (path, name)
    assert users >= 6


@pytest.mark.parametrize("fault", ["no folder", "folder lost"])
def test_cupy_compiles_without_its_cache(cupy_backend, fault, tmp_path):
    (tmp_path / "file").touch()
    folder = tmp_path / ("file/cache" if fault == "no folder" else "cache")
    code = (
        "import os, shutil\n"
        "from gpureg.backend.cuda_cache import import_cupy\n"
        "cupy = import_cupy()\n"
        f"if os.path.isdir({str(folder)!r}):\n"
        f"    os.environ['CUPY_CACHE_IN_MEMORY'] = '0'; shutil.rmtree({str(folder)!r})\n"
        "assert (cupy.arange(3) * 2).tolist() == [0, 2, 4]"
    )
    environment = os.environ | {"CUPY_CACHE_DIR": str(folder), "CUPY_CACHE_IN_MEMORY": "0"}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)
