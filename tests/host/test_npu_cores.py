import os
import shlex

import pytest

from ascend_ray.host import npu_cores, npu_host
from tests.host.test_npu_host import write


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(npu_host, "ROOT", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return tmp_path


@pytest.fixture
def npu_smi(root, monkeypatch):
    def npu_smi(chips, replies, allowed=range(16)):
        rows = "".join(f"\t{card}   {place}   {device}   Ascend 910B3\n" for card, place, device in chips)
        replies = {"-m": "\tNPU ID   Chip ID   Chip Logic ID   Chip Name\n" + rows} | replies
        cases = "".join(f"'info {words}') printf %s {shlex.quote(text)};;\n" for words, text in replies.items())
        write(root / "bin/npu-smi", f'#!/bin/sh\ncase "$*" in\n{cases}*) exit 1;;\nesac\n').chmod(0o755)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed), raising=False)

    return npu_smi


def topology(affinity):
    rows = "".join(f"NPU{number}   X   HCCS   {cpus}\n" for number, cpus in affinity.items())
    return {"-t topo": f"\tNPU0   NPU1   CPU Affinity\n{rows}\nLegend:\n  X = Self\n"}


def test_npus_divide_the_allowed_cpus_that_they_share(npu_smi):
    chips = [(0, 0, 0), (0, 1, "-"), (1, 0, 1), (2, 0, 2)]
    npu_smi(chips, topology({0: "0-7", 1: "8-11,14", 2: "0-7"}), allowed=range(2, 16))
    assert [npu_cores.cores_near(device) for device in range(4)] == [{2, 3, 4}, {8, 9, 10, 11, 14}, {5, 6, 7}, set()]


def test_the_threads_of_one_core_stay_together(npu_smi, root):
    npu_smi([(0, 0, 0), (1, 0, 1)], topology({0: "0-3", 1: "0-3"}))
    for cpu in range(4):
        write(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 2},{cpu % 2 + 2}\n")
    assert [npu_cores.cores_near(device) for device in range(2)] == [{0, 2}, {1, 3}]


def test_renumbered_chips_are_found_by_their_card(npu_smi):
    npu_smi([(1, 0, 0), (4, 0, 1)], topology({0: "0-3", 1: "4-7", 4: "8-9"}))
    assert [npu_cores.cores_near(device) for device in range(2)] == [{4, 5, 6, 7}, {8, 9}]


def test_without_a_topology_the_pci_address_tells(npu_smi, root):
    npu_smi([(8, 0, 0), (8, 1, 1)], {"-t board -i 8": "\tPCIe Bus Info      : 0000:C1:00.0\n"})
    write(root / "sys/bus/pci/devices/0000:c1:00.0/local_cpulist", "4-7\n")
    assert [npu_cores.cores_near(device) for device in range(2)] == [{4, 5}, {6, 7}]


@pytest.mark.parametrize("script", [None, "exit 1", "echo 'dcmi failed'; echo 'code -8020'", "exec /bin/sleep 600"])
def test_an_absent_broken_or_stuck_npu_smi_gives_no_cores(root, monkeypatch, script):
    monkeypatch.setattr(npu_cores, "_TOPOLOGY_SECONDS", 0.2)
    if script:
        write(root / "bin/npu-smi", f"#!/bin/sh\n{script}\n").chmod(0o755)
    assert npu_cores.cores_near(0) == set()
