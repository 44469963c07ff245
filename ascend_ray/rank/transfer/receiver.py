"""A decode rank's side. Each peer has a thread, which writes pieces straight into the pages reserved for them."""

import socket
import time

from ascend_ray.config.roles import TransferRules
from ascend_ray.protocol.steps import NewRequest
from ascend_ray.protocol.transfer import Transfer
from ascend_ray.rank.transfer.caches import Caches
from ascend_ray.rank.transfer.channel import Channel, KVChunk, Manifest, Welcome
from ascend_ray.rank.transfer.connector import KVConnector, TransferState
from ascend_ray.rank.transfer.routes import Part
from ascend_ray.transport import sockets


class KVReceiver(KVConnector):
    """A transfer has arrived only when this rank has counted every number of it."""

    def __init__(self, caches: Caches, rules: TransferRules, address: str) -> None:
        super().__init__(caches, rules)
        self.kv_endpoint = sockets.listen(address, self._serve, "a prefill rank")

    def open(self, transfer: Transfer, new_request: NewRequest, pages: list[int]) -> TransferState:
        transfer_state = super().open(transfer, new_request, pages)
        transfer_state.missing = self.caches.total_numbers(len(transfer_state.span))
        transfer_state.advance(0)  # a stage may have nothing to wait for
        return transfer_state

    def _serve(self, connection: socket.socket) -> None:
        caches = self.caches
        caches.backend.bind_thread()
        channel = Channel(connection, caches.backend, self.rules.timeout)
        begun: set[TransferState] = set()
        try:
            channel.say(Welcome(caches.terms, list(caches.shards.values()), caches.backend.can_pair))
            manifest: Manifest = channel.hear(Manifest)
            if manifest.communicator:
                channel.pair_up(manifest.communicator, is_sender=False)
            while channel.has_input(wait=True):
                piece: KVChunk = channel.hear(KVChunk)
                transfer_state = self._transfer_states.get(piece.transfer_id)
                begun = {each for each in (*begun, transfer_state) if each and each.is_open}
                self._take(channel, caches.of_kind(manifest.parts, paged=piece.pages > 0), piece, transfer_state)
        except Exception as error:
            for transfer_state in begun:
                transfer_state.end(f"receiving failed: {error}")
        finally:
            channel.close()

    def _take(self, channel: Channel, parts: list[Part], piece: KVChunk, transfer_state: TransferState | None) -> None:
        caches, began = self.caches, time.monotonic()
        numbers = channel.receive(sum(caches.numbers(parts, piece.pages)), caches.dtype(piece.pages))
        if transfer_state:
            with transfer_state.lock:
                if transfer_state.is_open:
                    caches.write(parts, transfer_state.spot(piece.first_page, piece.pages), numbers)
                    transfer_state.count(numbers.nbytes, channel.transport, began)
                    transfer_state.advance(len(numbers))
