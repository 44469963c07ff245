import os
from types import SimpleNamespace

import psutil
import pytest

from ascend_ray.host import system

GIB = 2**30
V2_MOUNT = "35 26 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n"


def v1_mounts(top):
    return "".join(
        f"40 26 0:36 {top} /sys/fs/cgroup/{names} rw - cgroup cgroup rw,{names}\n"
        for names in ("cpuset", "cpu,cpuacct", "memory")
    )


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight cores of two threads each, with 64 GiB available. Call it to add control groups."""

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")

    def with_groups(mounts, membership, files):
        write("proc/self/mountinfo", f"26 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mounts}".strip())
        write("proc/self/cgroup", membership)
        for path, text in files.items():
            write(f"sys/fs/cgroup/{path}", text)

    for cpu in range(16):
        write(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 8},{cpu % 8 + 8}")
    monkeypatch.setattr(system, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    return with_groups


def test_this_machine():
    assert 1 <= system.usable_cores() <= os.cpu_count()
    assert 0 < system.free_memory_bytes() <= psutil.virtual_memory().total


@pytest.mark.parametrize(("mask", "cores"), [(range(16), 8), ({0, 8}, 1), ({0, 1, 9}, 2), ({20, 21, 22}, 3)])
def test_threads_of_one_core_count_once(machine, monkeypatch, mask, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(mask))
    assert system.usable_cores() == cores


def test_without_linux(machine, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12 if logical else 6)
    assert (system.usable_cores(), system.free_memory_bytes()) == (6, 64 * GIB)


@pytest.mark.parametrize(("quota", "cores"), [("max", 8), (250_000, 2), (10_000, 1), (6_400_000, 8)])
def test_v2_quota(machine, quota, cores):
    machine(V2_MOUNT, "0::/", {"cpu.max": f"{quota} 100000"})
    assert system.usable_cores() == cores


def test_v2_tightest_ancestor_wins_and_page_cache_is_free(machine):
    files = {
        "pod/cpu.max": "300000 100000",
        "pod/memory.max": 10 * GIB,
        "pod/memory.current": 9 * GIB,
        "pod/memory.stat": f"file {5 * GIB}\nshmem {2 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
        "pod/a:b/cpu.max": "500000 100000",
        "pod/a:b/memory.max": 8 * GIB,
        "pod/a:b/memory.current": GIB,
        "pod/a:b/leaf/memory.max": "max",
        "pod/a:b/leaf/memory.current": GIB,
        "neighbour/cpu.max": "100000 100000",
    }
    machine(V2_MOUNT, "0::/pod/a:b/leaf", files)
    assert (system.usable_cores(), system.free_memory_bytes()) == (3, 4 * GIB)


@pytest.mark.parametrize(("top", "folder"), [("/", "docker/id/job"), ("/docker/id", "job"), ("/docker/id/job", ".")])
def test_v1_wherever_the_mount_starts(machine, top, folder):
    files = {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": 200_000,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 50_000,
        f"memory/{folder}/memory.limit_in_bytes": 8 * GIB,
        f"memory/{folder}/memory.usage_in_bytes": 7 * GIB,
        f"memory/{folder}/memory.stat": f"inactive_file 4096\ntotal_inactive_file {GIB}\ntotal_active_file {GIB}",
    }
    machine(v1_mounts(top), "5:cpuset:/\n4:memory:/docker/id/job\n3:cpu,cpuacct:/docker/id/job\n0::/", files)
    assert (system.usable_cores(), system.free_memory_bytes()) == (4, 3 * GIB)


def test_v1_without_limits(machine):
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "memory/memory.usage_in_bytes": GIB,
    }
    machine(v1_mounts("/"), "4:memory:/\n3:cpu,cpuacct:/", files)
    assert (system.usable_cores(), system.free_memory_bytes()) == (8, 64 * GIB)


def test_a_group_over_its_limit_has_nothing_free(machine):
    machine(V2_MOUNT, "0::/", {"memory.max": GIB, "memory.current": 2 * GIB})
    assert system.free_memory_bytes() == 0
