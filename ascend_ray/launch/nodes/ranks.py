"""A command's ranks, as its child processes."""

import os
import socket
import subprocess
import threading

from msgspec import Struct

from ascend_ray.config.nodes import Node
from ascend_ray.errors import UserError
from ascend_ray.host import npu_host
from ascend_ray.launch.log_relay import relay_log
from ascend_ray.launch.nodes import processes
from ascend_ray.protocol.events import Place
from ascend_ray.transport import sockets


class _Orders(Struct):
    descriptor: int  # of its socket to the engine
    address: str
    npu: int | None


def choose_npus(node: Node, device: str) -> list[int | None]:
    """For each of this command's ranks: the first of those that are visible."""
    if not (device == "npu" or (device == "auto" and npu_host.has_npus())):
        return [None] * node.num_ranks
    visible = npu_host.visible_devices()
    where = "this node has" if visible is None else f"{npu_host.VISIBLE_DEVICES} lists"
    npus = range(len(npu_host.device_files())) if visible is None else visible
    if len(npus) < node.num_ranks:
        raise UserError(f"this command runs {node.num_ranks} ranks, but {where} {len(npus)} NPUs")
    return list(npus[: node.num_ranks])


class RankProcesses:
    def __init__(self, npus: list[int | None]) -> None:
        self._npus = npus
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lock = threading.RLock()

    def start(self, endpoints: list[sockets.Endpoint], address: str) -> None:
        """Each inherits a socket that we have dialled, so the engine sees its death however early that comes."""
        with self._lock:
            self.kill()
            for endpoint, npu in zip(endpoints, self._npus, strict=True):
                with sockets.dial(endpoint, peer="the engine") as connection:
                    orders = _Orders(connection.fileno(), address, npu)
                    self._processes.append(processes.spawn(__name__, orders, [orders.descriptor]))

    def kill(self) -> None:
        with self._lock:
            processes.kill(self._processes)
            self._processes = []


def _run_rank() -> None:
    orders: _Orders = processes.take_orders(_Orders)
    from ascend_ray.rank.service import RankService

    device = "CPU" if orders.npu is None else f"NPU {orders.npu}"
    place = Place(orders.address, orders.address, device, os.getpid(), orders.npu)
    service = RankService(socket.socket(fileno=orders.descriptor), place)
    relay_log(service.relay)
    service.run()
    os._exit(0)  # without waiting for a collective that nobody wants


if __name__ == "__main__":
    _run_rank()
