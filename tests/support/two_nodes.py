"""A Ray cluster of two nodes, each in its own network namespace, which reach each other and nothing else."""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.server import wait_until

HEAD, WORKER = "10.77.0.1", "10.77.0.2"
ADDRESS = f"{HEAD}:6379"
NAMESPACES = [f"ascend-ray-{os.getpid()}-{role}" for role in ("head", "worker")]
_CLONE_NEWNET = 0x40000000
_CONFINE = Path(__file__).parents[3] / "shared/bin/loopback"


def is_possible():
    return os.geteuid() == 0 and shutil.which("ip")


@contextlib.contextmanager
def inside(namespace):
    """Moves this thread, and so the processes and sockets that it makes."""
    setns = ctypes.CDLL(None).setns
    with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", namespace).open() as target:
        assert setns(target.fileno(), _CLONE_NEWNET) == 0
        try:
            yield
        finally:
            assert setns(home.fileno(), _CLONE_NEWNET) == 0


@contextlib.contextmanager
def two_nodes(monkeypatch):
    """Yields the head's namespace. Each node declares two NPUs: 0 and 1 on the head, 4 and 5 on the worker."""
    flags = ["--num-cpus=2", '--resources={"NPU": 2}']
    with (
        network(monkeypatch) as folder,
        node(HEAD, folder, [*flags, "--include-dashboard=false"], {"ASCEND_RT_VISIBLE_DEVICES": "0,1"}),
        node(WORKER, folder, flags, {"ASCEND_RT_VISIBLE_DEVICES": "4,5"}),
    ):
        yield NAMESPACES[0]


@contextlib.contextmanager
def network(monkeypatch):
    """Yields a folder for the nodes."""
    names = NAMESPACES
    with contextlib.ExitStack() as stack:
        for name in names:
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
        _ip(f"link add name wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, (HEAD, WORKER), strict=True):
            for command in (f"address add {address}/24 dev wire", "link set lo up", "link set wire up"):
                _ip(f"-n {name} {command}")
            _ip(f"-n {name} route add default dev wire")  # by which Ray's clients find their own address

        for name in [name for name in os.environ if name.startswith(("RAY_", "GLOO_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        (folder / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")  # or Ray asks which cloud it is
        yield folder


def bytes_on_the_wire():
    shown = subprocess.run(["ip", "-n", NAMESPACES[0], "-s", "-j", "link", "show", "wire"], capture_output=True)
    return sum(way["bytes"] for way in json.loads(shown.stdout)[0]["stats64"].values())


@contextlib.contextmanager
def link_cut():
    """Packets vanish, and no connection is told."""
    _ip(f"-n {NAMESPACES[1]} link set wire down")
    try:
        yield
    finally:
        _ip(f"-n {NAMESPACES[1]} link set wire up")
        _ip(f"-n {NAMESPACES[1]} route add default dev wire")


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def node(address, folder, flags, environment):
    confine = [_CONFINE, "--multi-node"] if _CONFINE.exists() else []
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--node-ip-address={address}"]
    role = ["--head", "--disable-usage-stats", f"--temp-dir={folder}"] if address == HEAD else [f"--address={ADDRESS}"]
    environment = environment | {"HOME": str(folder), "RAY_USAGE_STATS_REPORT_URL": "off"}
    environment |= {"PYTHONUNBUFFERED": "1", "RAY_worker_niceness": "0"}
    with inside(NAMESPACES[address == WORKER]), (log := folder / f"{address}.log").open("w") as output:
        command = [*confine, *ray, f"--object-store-memory={100 << 20}", *role, *flags]
        process = subprocess.Popen(command, env=os.environ | environment, stdout=output, stderr=output)
    try:
        wait_until(lambda: "--block" in log.read_text() or process.poll() is not None, timeout=180)
        assert process.poll() is None, log.read_text()
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [parent := psutil.Process(process.pid), *parent.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()
