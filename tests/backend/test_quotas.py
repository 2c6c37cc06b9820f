"""A container's quotas, read from made-up control groups."""

import os
from types import SimpleNamespace

import pytest

from gpureg.backend import quotas, threads

GB = 10**9
V2 = ("0::/pod/job", "/ {}/v2 rw shared:4 - cgroup2 cgroup2 rw")
V1 = (
    "5:cpuset:/other\n4:cpu,cpuacct:/pod/job\n3:memory:/pod/job\n0::/",
    "/ {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n/ {0}/memory rw - cgroup cgroup rw,memory\n"
    "/ {0}/cpuset rw - cgroup cgroup rw,cpuset\n/ {0}/v2 rw - cgroup2  rw",
)
# Only the container's own part of the tree is mounted.
V1_PART = ("4:cpu:/pod/job", "/pod {}/cpu ro - cgroup cgroup rw,cpu")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that puts the process in control groups, on 64 cores with 100 GB free."""
    monkeypatch.setattr(quotas, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(threads, "blas_limits", lambda: [64])
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100 * GB))

    def confine(layout, files):
        groups, mounts = layout
        mounts = "\n".join(f"30 20 0:26 {line}" for line in mounts.format(tmp_path).splitlines())
        for name, text in {"cgroup": groups, "mountinfo": mounts, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    quotas._cpu_quota.cache_clear()
    yield confine
    quotas._cpu_quota.cache_clear()


def v1_cpu(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("layout", "files", "cores"),
    [
        (V2, {"v2/pod/job/cpu.max": "250000 100000"}, 3),
        (V2, {"v2/pod/job/cpu.max": "1000 100000"}, 1),
        (V2, {"v2/pod/job/cpu.max": "max 100000", "v2/pod/cpu.max": "200000 50000"}, 4),
        (V2, {"v2/pod/job/cpu.max": "max 100000", "v2/other/cpu.max": "1000 100000"}, 64),
        (V2, {"v2/cpu.max": "12800000 100000"}, 64),
        (V2, {"v2/cpu.max": ""}, 64),
        (V1, v1_cpu("cpu/pod/job", 200_000) | v1_cpu("cpu/pod", 800_000), 2),
        (V1, v1_cpu("cpu/pod/job", -1) | v1_cpu("cpu/other", 100_000), 64),
        (V1_PART, v1_cpu("cpu", 500_000), 5),
        (V1_PART, v1_cpu("cpu", 500_000) | v1_cpu("cpu/job", 300_000), 3),
    ],
)
def test_threads_keep_to_the_quota(machine, layout, files, cores):
    machine(layout, files)
    assert threads.thread_limit() == quotas.usable_cores() == cores


def v2_memory(folder, limit, used):
    stat = f"anon 7\nactive_file {GB}\ninactive_file {2 * GB}"
    names = ("memory.max", "memory.current", "memory.stat")
    return {f"{folder}/{n}": text for n, text in zip(names, (limit, used, stat), strict=True)}


def v1_memory(folder, limit, used):
    stat = f"inactive_file 5\ntotal_active_file 0\ntotal_inactive_file {GB}"
    names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.stat")
    return {f"{folder}/{n}": text for n, text in zip(names, (limit, used, stat), strict=True)}


@pytest.mark.parametrize(
    ("layout", "files", "free"),
    [
        (V2, v2_memory("v2/pod/job", 8 * GB, 7 * GB), 4),
        (V2, v2_memory("v2/pod/job", "max", 7 * GB), 100),
        (V2, v2_memory("v2/pod/job", 50 * GB, 4 * GB) | v2_memory("v2/pod", 60 * GB, 58 * GB), 5),
        (V2, v2_memory("v2", GB, 9 * GB), 0),
        (V2, {"v2/memory.max": 3 * GB, "v2/memory.current": GB}, 2),
        (V1, v1_memory("memory/pod/job", 4 * GB, 3 * GB), 2),
        (V1, v1_memory("memory/pod/job", 2**63 - 4096, 3 * GB), 100),
    ],
)
def test_free_memory_keeps_to_the_limit(machine, layout, files, free):
    machine(layout, files)
    assert quotas.free_memory() == free * GB


def test_a_system_without_control_groups(machine):
    assert (quotas.usable_cores(), quotas.free_memory()) == (64, 100 * GB)
