"""A prefill rank's side. It sends the pages of each chunk while the next is computed, with a thread for each peer."""

import contextlib
import queue
import secrets
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ascend_ray import sockets
from ascend_ray.config.roles import TransferRules
from ascend_ray.console import log
from ascend_ray.errors import EngineError
from ascend_ray.messages import Endpoint, Holding, Seating, Transfer
from ascend_ray.rank.transfer.caches import Caches
from ascend_ray.rank.transfer.channel import Channel, Manifest, Piece, Welcome
from ascend_ray.rank.transfer.courier import Consignment, Courier
from ascend_ray.rank.transfer.routes import Part, route

_PIECE_BYTES = 8 << 20  # enough for a link's full speed, and written within a few milliseconds
_IDLE_S = 60.0  # between two looks at whether a peer is still there


class _Job(NamedTuple):
    consignment: Consignment
    pages: range
    is_last: bool


class Sender(Courier):
    def __init__(self, caches: Caches, rules: TransferRules, holdings: list[list[Holding]], rank: int) -> None:
        """`holdings` has those of every rank that works on this one's sequences, among which it is `rank`."""
        super().__init__(caches, rules)
        self._holdings, self._rank = holdings, rank
        self._unsent: dict[int, tuple[Consignment, int]] = {}  # by seat, with the first such page
        self._jobs: dict[Endpoint, queue.SimpleQueue[_Job]] = {}
        self._lock = threading.Lock()

    def open(self, transfer: Transfer, seating: Seating, pages: list[int]) -> Consignment:
        consignment = super().open(transfer, seating, pages)
        consignment.missing = len(transfer.doors)
        self._unsent[seating.seat] = consignment, consignment.span.start
        return consignment

    def after_step(self, seats: list[int], cached_lens: list[int]) -> None:
        for seat, cached_len in zip(seats, cached_lens, strict=True):
            consignment, first = self._unsent[seat]
            is_last = cached_len == consignment.length
            pages = range(first, consignment.span.stop if is_last else cached_len // self.caches.page_size)
            if pages or is_last:
                self._unsent[seat] = consignment, pages.stop
                for turn, door in enumerate(consignment.doors):
                    self._post(door, turn, _Job(consignment, pages, is_last))

    def _post(self, door: Endpoint, turn: int, job: _Job) -> None:
        with self._lock:
            if door not in self._jobs:
                self._jobs[door] = queue.SimpleQueue()
                threading.Thread(target=self._serve, args=(door, turn), name="cache sender", daemon=True).start()
            self._jobs[door].put(job)

    def _serve(self, door: Endpoint, turn: int) -> None:
        self.caches.backend.bind_thread()
        peer = _Peer(door, self.caches, self.rules, lambda theirs: route(self._holdings, theirs, turn)[self._rank])
        jobs = self._jobs[door]
        while True:
            with contextlib.suppress(queue.Empty):
                peer.deliver(jobs.get(timeout=_IDLE_S))
                continue
            is_connected = peer.is_connected()
            with self._lock:
                if jobs.empty() and not is_connected:
                    del self._jobs[door]
                    return


class _Peer:
    """After any failure it hangs up, and the next transfer begins with a new meeting."""

    def __init__(
        self, door: Endpoint, caches: Caches, rules: TransferRules, choose: Callable[[list[Holding]], list[Part]]
    ) -> None:
        self._door, self._caches, self._rules, self._choose = door, caches, rules, choose
        self._channel: Channel | None = None
        self._parts: list[Part] = []

    def is_connected(self) -> bool:
        if self._channel and self._channel.has_input():  # a receiver says nothing after the meeting
            self._hang_up()
        return self._channel is not None

    def deliver(self, job: _Job) -> None:
        consignment, caches = job.consignment, self._caches
        if not consignment.is_open:
            return
        try:
            if not self.is_connected():
                self._meet(self._rules.may_use_hccl and caches.backend.can_pair)
            if paged := caches.of_kind(self._parts, paged=True):
                most = max(1, _PIECE_BYTES // (sum(caches.numbers(paged, 1)) * caches.dtype(1).itemsize))
                for first in job.pages[::most]:
                    self._send(consignment, paged, first, min(most, job.pages.stop - first))
            if job.is_last and (states := caches.of_kind(self._parts, paged=False)):
                self._send(consignment, states, 0, 0)
        except Exception as error:
            self._hang_up()
            consignment.end(f"sending to {self._door} failed: {error}")
        else:
            consignment.advance(job.is_last)

    def _send(self, consignment: Consignment, parts: list[Part], first_page: int, pages: int) -> None:
        assert self._channel
        began = time.monotonic()
        with consignment.lock:
            if not consignment.is_open:
                return
            numbers = self._caches.read(parts, consignment.spot(first_page, pages))
        self._channel.say(Piece(consignment.ticket, first_page, pages))
        self._channel.send(numbers)
        consignment.count(numbers.nbytes, self._channel.transport, began)

    def _meet(self, try_hccl: bool) -> None:
        connection = sockets.dial(self._door, min(self._rules.timeout, sockets.CONNECT_TIMEOUT_S))
        self._channel = channel = Channel(connection, self._caches.backend, self._rules.timeout)
        welcome: Welcome = channel.hear(Welcome)
        for name, ours in self._caches.terms.items():
            if (theirs := welcome.terms.get(name)) != ours:
                raise EngineError(f"the replicas differ in their {name}: {ours} and {theirs}")
        self._parts = self._choose(welcome.holdings)
        communicator = f"pair/{secrets.token_hex(8)}" if try_hccl and welcome.has_hccl and self._parts else None
        channel.say(Manifest(self._parts, communicator))
        if communicator:
            try:
                channel.pair_up(communicator, is_sender=True)
            except Exception as error:
                log.warning("HCCL does not reach %s, so caches go there by TCP: %s", self._door, error)
                self._hang_up()
                self._meet(try_hccl=False)

    def _hang_up(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None
