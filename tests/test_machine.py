import os
import resource
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from paceline import machine

GIB = 2**30

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="Linux only")


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Builds a machine with 8 usable cores, 16 GiB free, and the given cgroup files."""
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self: list(range(8)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=16 * GIB))

    def build(membership, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | {"proc/self/cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return build


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3),
        ("2:cpu,cpuacct:/host", {"cpu/cpu.cfs_quota_us": 400, "cpu/cpu.cfs_period_us": 100}, 4),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
    ],
)
def test_cores_follow_the_affinity_mask_and_the_tightest_quota(system, membership, files, cores):
    assert machine.available_cores(system(membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "files", "gibibytes"),
    [
        ("0::/", {"memory.max": "max", "memory.current": GIB}, 16),
        ("0::/", {"memory.max": 4 * GIB, "memory.current": GIB}, 3),
        ("0::/", {"memory.max": GIB, "memory.current": 2 * GIB}, 0),
        ("0::/a/b", {"a/memory.max": 64 * GIB, "a/memory.current": GIB}, 16),
        (
            "4:memory:/a",
            {"memory/a/memory.limit_in_bytes": 8 * GIB, "memory/a/memory.usage_in_bytes": GIB},
            7,
        ),
    ],
)
def test_memory_follows_the_tightest_limit(system, membership, files, gibibytes):
    assert machine.available_memory(system(membership, files)) == gibibytes * GIB


def test_cached_files_count_as_available_memory(system):
    stat = f"anon {GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}"
    root = system("0::/", {"memory.max": 4 * GIB, "memory.current": 4 * GIB, "memory.stat": stat})
    assert machine.available_memory(root) == 3 * GIB


@pytest.mark.parametrize(("limited", "gibibytes"), [("RLIMIT_AS", 2), ("RLIMIT_DATA", 4)])
def test_memory_follows_a_ulimit(system, monkeypatch, limited, gibibytes):
    def limits(kind):
        soft = 5 * GIB if kind == getattr(resource, limited) else resource.RLIM_INFINITY
        return soft, resource.RLIM_INFINITY

    monkeypatch.setattr(resource, "getrlimit", limits)
    used = SimpleNamespace(vms=3 * GIB, data=GIB)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: used)
    assert machine.available_memory(system("0::/", {})) == gibibytes * GIB


def test_this_machine_reads_sensibly():
    assert 1 <= machine.available_cores() <= len(os.sched_getaffinity(0))
    assert 0 < machine.available_memory() <= psutil.virtual_memory().total
    assert machine.cpu_name()


def test_the_cpu_is_named_by_its_model(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text("model\t\t: 1\nmodel name\t: Example CPU 9\n")
    assert machine.cpu_name(tmp_path) == "Example CPU 9"


def test_the_environment_can_move_the_cache(monkeypatch):
    monkeypatch.setenv("PACELINE_CACHE", "/somewhere/else")
    assert machine.cache_folder() == Path("/somewhere/else")
    monkeypatch.setenv("PACELINE_CACHE", "")
    assert machine.cache_folder().name == "paceline"
