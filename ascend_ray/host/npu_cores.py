"""The cores that are near each NPU, from npu-smi and the host's topology."""

import os
import re
import shutil
import subprocess
import time
from typing import NamedTuple

from ascend_ray.host import npu_host

_CPU_LIST = re.compile(r"\d{1,5}(-\d{1,5})?(,\d{1,5}(-\d{1,5})?)*")
_TOPOLOGY_SECONDS = 5.0


class _Chip(NamedTuple):
    card: int
    place: int  # on its card


def cores_near(device: int) -> set[int]:
    """This NPU's own share of the allowed CPUs that are local to it; empty if that is unknown.

    `device` is numbered as in ASCEND_RT_VISIBLE_DEVICES. Hidden NPUs keep their shares: other ranks may use them.
    """
    try:
        local = _local_cpus(time.monotonic() + _TOPOLOGY_SECONDS)
        pools: dict[tuple[int, ...], dict[str, set[int]]] = {}
        for cpu in sorted(local.get(device, set()) & os.sched_getaffinity(0)):
            sharers = tuple(sorted(npu for npu, cpus in local.items() if cpu in cpus))
            siblings = npu_host.read_text(
                npu_host.ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
            )
            pools.setdefault(sharers, {}).setdefault(siblings or str(cpu), set()).add(cpu)
    except (OSError, ValueError, LookupError, subprocess.SubprocessError):
        return set()
    share: set[int] = set()
    for sharers, cores in pools.items():
        start, end = ((sharers.index(device) + step) * len(cores) // len(sharers) for step in (0, 1))
        share.update(*list(cores.values())[start:end])
    return share


def _local_cpus(deadline: float) -> dict[int, set[int]]:
    chips = _chips(deadline)
    rows = [line.split() for line in _npu_smi(deadline, "-t", "topo").splitlines()]
    affinity = {
        int(row[0][3:]): cpus for row in rows if row and re.fullmatch(r"NPU\d+", row[0]) and (cpus := _cpus(row[-1]))
    }
    # The table may be numbered by card, and a container that is given only some cards renumbers their chips.
    if affinity.keys() == chips.keys():
        return affinity
    if affinity.keys() >= {chip.card for chip in chips.values()}:
        return {device: affinity[chip.card] for device, chip in chips.items()}
    return {device: _cpus_on_bus(chip, deadline) for device, chip in chips.items()}


def _chips(deadline: float) -> dict[int, _Chip]:
    header, *lines = _npu_smi(deadline, "-m").strip().splitlines()
    columns = re.split(r"\s{2,}", header.strip())
    chips = {}
    for line in filter(str.strip, lines):
        row = dict(zip(columns, line.split(), strict=False))
        if (device := row.get("Chip Logic ID", row["NPU ID"])).isdigit():  # a card's controller has a dash
            chips[int(device)] = _Chip(int(row["NPU ID"]), int(row.get("Chip ID", 0)))
    return chips


def _cpus_on_bus(chip: _Chip, deadline: float) -> set[int]:
    for selector in (("-c", str(chip.place)), ()):  # a card may report one address for all of its chips
        board = _npu_smi(deadline, "-t", "board", "-i", str(chip.card), *selector)
        if bus := re.search(r"PCIe Bus Info[\s:]+([0-9A-Fa-f:.]+)", board):
            return _cpus(npu_host.read_text(npu_host.ROOT / "sys/bus/pci/devices" / bus[1].lower() / "local_cpulist"))
    return set()


def _cpus(text: str) -> set[int]:
    if not _CPU_LIST.fullmatch(text):
        return set()
    spans = (span.split("-") for span in text.split(","))
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _npu_smi(deadline: float, *arguments: str) -> str:
    folders = [
        os.environ.get("PATH", os.defpath),
        str(npu_host.ROOT / "usr/local/bin"),
        str(npu_host.ROOT / "usr/local/sbin"),
    ]
    return subprocess.run(
        [shutil.which("npu-smi", path=os.pathsep.join(folders)) or "npu-smi", "info", *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"LC_ALL": "C"},
        timeout=deadline - time.monotonic(),
    ).stdout
