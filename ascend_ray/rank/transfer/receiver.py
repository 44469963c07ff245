"""A decode rank's side. Each peer has a thread, which writes pieces straight into the pages reserved for them."""

import socket
import time

from ascend_ray import sockets
from ascend_ray.config.roles import TransferRules
from ascend_ray.messages import Seating, Transfer
from ascend_ray.rank.transfer.caches import Caches
from ascend_ray.rank.transfer.channel import Channel, Manifest, Piece, Welcome
from ascend_ray.rank.transfer.courier import Consignment, Courier
from ascend_ray.rank.transfer.routes import Part


class Receiver(Courier):
    """A transfer has arrived only when this rank has counted every number of it."""

    def __init__(self, caches: Caches, rules: TransferRules, address: str) -> None:
        super().__init__(caches, rules)
        self.door = sockets.listen(address, self._serve)

    def open(self, transfer: Transfer, seating: Seating, pages: list[int]) -> Consignment:
        consignment = super().open(transfer, seating, pages)
        consignment.missing = self.caches.total_numbers(len(consignment.span))
        consignment.advance(0)  # a stage may have nothing to wait for
        return consignment

    def _serve(self, connection: socket.socket) -> None:
        caches = self.caches
        caches.backend.bind_thread()
        channel = Channel(connection, caches.backend, self.rules.timeout)
        begun: set[Consignment] = set()
        try:
            channel.say(Welcome(caches.terms, list(caches.holdings.values()), caches.backend.can_pair))
            manifest: Manifest = channel.hear(Manifest)
            if manifest.communicator:
                channel.pair_up(manifest.communicator, is_sender=False)
            while channel.has_input(wait=True):
                piece: Piece = channel.hear(Piece)
                consignment = self._consignments.get(piece.ticket)
                begun = {each for each in (*begun, consignment) if each and each.is_open}
                self._take(channel, caches.of_kind(manifest.parts, paged=piece.pages > 0), piece, consignment)
        except Exception as error:
            for consignment in begun:
                consignment.end(f"receiving failed: {error}")
        finally:
            channel.close()

    def _take(self, channel: Channel, parts: list[Part], piece: Piece, consignment: Consignment | None) -> None:
        caches, began = self.caches, time.monotonic()
        numbers = channel.receive(sum(caches.numbers(parts, piece.pages)), caches.dtype(piece.pages))
        if consignment:
            with consignment.lock:
                if consignment.is_open:
                    caches.write(parts, consignment.spot(piece.first_page, piece.pages), numbers)
                    consignment.count(numbers.nbytes, channel.transport, began)
                    consignment.advance(len(numbers))
