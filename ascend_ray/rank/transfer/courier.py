"""What the two sides of a transfer share: the right to touch a sequence's pages, and its end."""

import threading
import time
from collections.abc import Callable

from ascend_ray.config.roles import TransferRules
from ascend_ray.messages import Endpoint, Moved, Seating, Transfer
from ascend_ray.rank.transfer.caches import Caches, Spot


class Consignment:
    """Its pages and state may be touched only under `lock`, while it `is_open`.

    The engine closes it no later than in the step that hands them on. So a late piece finds it closed.
    """

    def __init__(
        self, transfer: Transfer, seating: Seating, pages: list[int], page_size: int, report: Callable[[Moved], None]
    ) -> None:
        self.ticket, self.doors = transfer.ticket, transfer.doors
        self.length = len(seating.token_ids) - 1
        self.span = range(transfer.first_token // page_size, -(-self.length // page_size))  # of the sequence's pages
        self._pages, self._page_size, self._slot, self._report = pages, page_size, 1 + seating.seat, report
        self.lock = threading.RLock()
        self.is_open = True
        self.missing = 0  # on a sender, peers; on a receiver, numbers
        self._outcome = Moved(self.ticket)
        self._first_piece_time: float | None = None

    def spot(self, first_page: int, count: int) -> Spot:
        if count and not (first_page in self.span and first_page + count - 1 in self.span):
            raise ValueError("a piece lies outside the transfer")
        return Spot(
            self._pages[first_page : first_page + count], self.length - first_page * self._page_size, self._slot
        )

    def count(self, size: int, transport: str, began: float) -> None:
        with self.lock:
            self._first_piece_time = min(began, self._first_piece_time or began)
            self._outcome.bytes += size
            self._outcome.seconds = time.monotonic() - self._first_piece_time
            self._outcome.transport = max(self._outcome.transport, transport)

    def advance(self, amount: int) -> None:
        with self.lock:
            self.missing -= amount
            if not self.missing:
                self.end(None)

    def end(self, problem: str | None) -> None:
        with self.lock:
            if self.is_open:
                self.is_open, self._outcome.problem = False, problem
                self._report(self._outcome)


class Courier:
    """Its methods are called on the thread that runs the steps, and return at once."""

    door: Endpoint | None = None

    def __init__(self, caches: Caches, rules: TransferRules) -> None:
        self.caches, self.rules = caches, rules
        self.report: Callable[[Moved], None] = lambda moved: None
        self._consignments: dict[str, Consignment] = {}

    def open(self, transfer: Transfer, seating: Seating, pages: list[int]) -> Consignment:
        consignment = Consignment(transfer, seating, pages, self.caches.page_size, self.report)
        self._consignments[transfer.ticket] = consignment
        return consignment

    def close(self, ticket: str) -> None:
        consignment = self._consignments.pop(ticket)
        with consignment.lock:
            consignment.is_open = False

    def after_step(self, seats: list[int], cached_lens: list[int]) -> None:
        """Those seats' caches now hold that many tokens."""
