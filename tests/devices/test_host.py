from types import SimpleNamespace

import pytest

from netfit.devices.host import available_memory, usable_cores
from netfit.units import GIB


def write_cgroups(root, groups, files):
    named = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in named.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


@pytest.mark.parametrize(
    ("groups", "files", "room"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/b/memory.current": 1, "a/memory.max": 90, "a/memory.current": 30}, 60),
        ("0::/", {"memory.max": 900, "memory.current": 800, "memory.stat": "anon 5\ninactive_file 250\n"}, 350),
        ("0::/", {"memory.max": 900, "memory.current": 950}, 0),
        ("4:cpu:/\n3:memory:/box", {"memory/memory.limit_in_bytes": 500, "memory/memory.usage_in_bytes": 100}, 400),
        ("0::/", {"memory.max": 2 * GIB, "memory.current": 0}, GIB),
        ("0::/", {}, GIB),
    ],
)
def test_free_memory_is_the_least_that_any_limit_leaves(tmp_path, monkeypatch, groups, files, room):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=GIB))
    write_cgroups(tmp_path, groups, files)
    assert available_memory(tmp_path) == room


@pytest.mark.parametrize(
    ("groups", "files", "physical", "logical"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8, 12),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1, 1),
        ("2:cpu,cpuacct:/box", {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2, 2),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8, 12),
    ],
)
def test_cores_follow_affinity_and_quota(tmp_path, monkeypatch, groups, files, physical, logical):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16 if logical else 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(12)), raising=False)
    write_cgroups(tmp_path, groups, files)
    assert (usable_cores(tmp_path), usable_cores(tmp_path, logical=True)) == (physical, logical)


def test_a_system_without_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=GIB))
    assert available_memory(tmp_path) == GIB
    assert usable_cores(tmp_path) >= 1
