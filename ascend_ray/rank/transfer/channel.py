"""The connection between two ranks. Headers always take its socket; tensors take HCCL if a probe has passed."""

import contextlib
import select
import socket
import threading
from concurrent.futures import Future
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from ascend_ray.backends.base import Backend
from ascend_ray.parallel.communicator import Pair, Rendezvous
from ascend_ray.protocol.rank_messages import Put
from ascend_ray.protocol.transfer import CacheShard
from ascend_ray.rank.transfer.routes import Part
from ascend_ray.transport import wire

_PROBE_NUMBERS = 1 << 16


class Welcome(Struct, tag=True):
    """The receiver speaks first."""

    terms: dict[str, str]
    shards: list[CacheShard]
    has_hccl: bool


class Manifest(Struct, tag=True):
    """What every piece from this sender will hold."""

    parts: list[Part]
    communicator: str | None


class Probed(Struct, tag=True):
    """The receiver has had the right numbers over HCCL."""


class KVChunk(Struct, tag=True):
    """Its numbers follow: some blocks of one cache group."""

    transfer_id: str
    group: int
    first_block: int
    blocks: int


class Channel:
    def __init__(self, connection: socket.socket, backend: Backend, timeout: float) -> None:
        self._connection, self._backend, self._timeout = connection, backend, timeout
        connection.settimeout(timeout)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # or a cut link would go on swallowing what fits its buffer
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(timeout * 1000))
        self._pair: Pair | None = None
        self._stored: dict[str, bytes] = {}

    @property
    def transport(self) -> str:
        return "hccl" if self._pair else "tcp"

    def say(self, message: object) -> None:
        self._connection.sendall(wire.pack(message))

    def hear(self, expected: Any) -> Any:
        while isinstance(message := wire.read_message(self._connection, expected | Put), Put):
            pass
        return message

    def has_input(self, wait: bool = False) -> bool:
        """Its end counts as input."""
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        return bool(poller.poll(None if wait else 0))

    def send(self, numbers: Tensor) -> None:
        if self._pair:
            self._pair.send(numbers)
        else:
            self._connection.sendall(numbers.cpu().view(torch.uint8).numpy().data)

    def receive(self, size: int, dtype: torch.dtype) -> Tensor:
        if self._pair:
            self._pair.receive(numbers := torch.empty(size, dtype=dtype, device=self._backend.device))
            return numbers
        numbers = torch.empty(size, dtype=dtype)
        wire.read_into(self._connection, numbers.view(torch.uint8).numpy())
        return numbers.to(self._backend.device)

    def pair_up(self, communicator: str, *, is_sender: bool) -> None:
        """HCCL waits minutes for a device that it cannot reach, and cannot be interrupted. So a thread waits."""
        outcome: Future[Pair] = Future()

        def probe() -> None:
            try:
                self._backend.bind_thread()
                outcome.set_result(self._probed_pair(communicator, is_sender))
            except Exception as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=probe, name="HCCL probe", daemon=True)
        thread.start()
        thread.join(self._timeout)
        if not outcome.done():
            raise TimeoutError(f"the probe took over {self._timeout:g} s")
        self._pair = outcome.result()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # wakes a probe that still waits on it
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()
        if self._pair:
            self._pair.close()

    def _probed_pair(self, communicator: str, is_sender: bool) -> Pair:
        address = self._connection.getsockname()[0]
        rendezvous = Rendezvous(communicator, int(not is_sender), 2, address, False, self, self._timeout, 0, False)
        pair, probe = self._backend.pair(rendezvous), torch.arange(_PROBE_NUMBERS, dtype=torch.float32)
        if is_sender:
            pair.send(probe.to(self._backend.device))
            self.hear(Probed)
            return pair
        pair.receive(arrived := torch.zeros_like(probe, device=self._backend.device))
        if not arrived.cpu().equal(probe):
            raise ConnectionError("the probe came with wrong numbers")
        self.say(Probed())
        return pair

    # The store through which the two ends of a communicator find each other

    def put(self, key: str, value: bytes) -> None:
        self._stored[key] = value
        self.say(Put(key, value))

    def take(self, key: str) -> bytes:
        while key not in self._stored:
            message: Put = wire.read_message(self._connection, Put)
            self._stored[message.key] = message.value
        return self._stored[key]
