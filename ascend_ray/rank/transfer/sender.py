"""A prefill rank's side. It sends the pages of each chunk while the next is computed, with a thread for each peer."""

import contextlib
import queue
import secrets
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ascend_ray.config.roles import TransferRules
from ascend_ray.console import log
from ascend_ray.errors import EngineError
from ascend_ray.protocol.steps import NewRequest
from ascend_ray.protocol.transfer import CacheShard, Transfer
from ascend_ray.rank.transfer.caches import Caches
from ascend_ray.rank.transfer.channel import Channel, KVChunk, Manifest, Welcome
from ascend_ray.rank.transfer.connector import KVConnector, TransferState
from ascend_ray.rank.transfer.routes import Part, route
from ascend_ray.transport import sockets
from ascend_ray.transport.sockets import Endpoint

_PIECE_BYTES = 8 << 20  # enough for a link's full speed, and written within a few milliseconds
_IDLE_S = 60.0  # between two looks at whether a peer is still there


class _Job(NamedTuple):
    transfer_state: TransferState
    pages: range
    is_last: bool


class KVSender(KVConnector):
    def __init__(self, caches: Caches, rules: TransferRules, shards: list[list[CacheShard]], rank: int) -> None:
        """`shards` has those of every rank that works on this one's sequences, among which it is `rank`."""
        super().__init__(caches, rules)
        self._all_shards, self._rank = shards, rank
        self._unsent: dict[int, tuple[TransferState, int]] = {}  # by request index, with the first such page
        self._jobs: dict[Endpoint, queue.SimpleQueue[_Job]] = {}
        self._lock = threading.Lock()

    def open(self, transfer: Transfer, new_request: NewRequest, pages: list[int]) -> TransferState:
        transfer_state = super().open(transfer, new_request, pages)
        transfer_state.missing = len(transfer.kv_endpoints)
        self._unsent[new_request.req_index] = transfer_state, transfer_state.span.start
        return transfer_state

    def after_step(self, req_indices: list[int], cached_lens: list[int]) -> None:
        for req_index, cached_len in zip(req_indices, cached_lens, strict=True):
            transfer_state, first = self._unsent[req_index]
            is_last = cached_len == transfer_state.length
            pages = range(first, transfer_state.span.stop if is_last else cached_len // self.caches.page_size)
            if pages or is_last:
                self._unsent[req_index] = transfer_state, pages.stop
                for turn, kv_endpoint in enumerate(transfer_state.kv_endpoints):
                    self._post(kv_endpoint, turn, _Job(transfer_state, pages, is_last))

    def _post(self, kv_endpoint: Endpoint, turn: int, job: _Job) -> None:
        with self._lock:
            if kv_endpoint not in self._jobs:
                self._jobs[kv_endpoint] = queue.SimpleQueue()
                threading.Thread(target=self._serve, args=(kv_endpoint, turn), name="cache sender", daemon=True).start()
            self._jobs[kv_endpoint].put(job)

    def _serve(self, kv_endpoint: Endpoint, turn: int) -> None:
        self.caches.backend.bind_thread()
        peer = _Peer(
            kv_endpoint, self.caches, self.rules, lambda theirs: route(self._all_shards, theirs, turn)[self._rank]
        )
        jobs = self._jobs[kv_endpoint]
        while True:
            with contextlib.suppress(queue.Empty):
                peer.deliver(jobs.get(timeout=_IDLE_S))
                continue
            is_connected = peer.is_connected()
            with self._lock:
                if jobs.empty() and not is_connected:
                    del self._jobs[kv_endpoint]
                    return


class _Peer:
    """After any failure it hangs up, and the next transfer begins with a new meeting."""

    def __init__(
        self,
        kv_endpoint: Endpoint,
        caches: Caches,
        rules: TransferRules,
        choose: Callable[[list[CacheShard]], list[Part]],
    ) -> None:
        self._kv_endpoint, self._caches, self._rules, self._choose = kv_endpoint, caches, rules, choose
        self._channel: Channel | None = None
        self._parts: list[Part] = []

    def is_connected(self) -> bool:
        if self._channel and self._channel.has_input():  # a receiver says nothing after the meeting
            self._hang_up()
        return self._channel is not None

    def deliver(self, job: _Job) -> None:
        transfer_state, caches = job.transfer_state, self._caches
        if not transfer_state.is_open:
            return
        try:
            if not self.is_connected():
                self._meet(self._rules.may_use_hccl and caches.backend.can_pair)
            if paged := caches.of_kind(self._parts, paged=True):
                most = max(1, _PIECE_BYTES // (sum(caches.numbers(paged, 1)) * caches.dtype(1).itemsize))
                for first in job.pages[::most]:
                    self._send(transfer_state, paged, first, min(most, job.pages.stop - first))
            if job.is_last and (states := caches.of_kind(self._parts, paged=False)):
                self._send(transfer_state, states, 0, 0)
        except Exception as error:
            self._hang_up()
            transfer_state.end(f"sending to {self._kv_endpoint} failed: {error}")
        else:
            transfer_state.advance(job.is_last)

    def _send(self, transfer_state: TransferState, parts: list[Part], first_page: int, pages: int) -> None:
        assert self._channel
        began = time.monotonic()
        with transfer_state.lock:
            if not transfer_state.is_open:
                return
            numbers = self._caches.read(parts, transfer_state.spot(first_page, pages))
        self._channel.say(KVChunk(transfer_state.transfer_id, first_page, pages))
        self._channel.send(numbers)
        transfer_state.count(numbers.nbytes, self._channel.transport, began)

    def _meet(self, try_hccl: bool) -> None:
        connection = sockets.dial(
            self._kv_endpoint, min(self._rules.timeout, sockets.CONNECT_TIMEOUT_S), "the decode rank"
        )
        self._channel = channel = Channel(connection, self._caches.backend, self._rules.timeout)
        welcome: Welcome = channel.hear(Welcome)
        for name, ours in self._caches.terms.items():
            if (theirs := welcome.terms.get(name)) != ours:
                raise EngineError(f"the replicas differ in their {name}: {ours} and {theirs}")
        self._parts = self._choose(welcome.shards)
        communicator = f"pair/{secrets.token_hex(8)}" if try_hccl and welcome.has_hccl and self._parts else None
        channel.say(Manifest(self._parts, communicator))
        if communicator:
            try:
                channel.pair_up(communicator, is_sender=True)
            except Exception as error:
                log.warning("HCCL does not reach %s, so caches go there by TCP: %s", self._kv_endpoint, error)
                self._hang_up()
                self._meet(try_hccl=False)

    def _hang_up(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None
