"""What the two sides of a transfer share: the right to touch a sequence's pages, and its end."""

import threading
import time
from collections.abc import Callable

from ascend_ray.config.roles import TransferRules
from ascend_ray.protocol.steps import NewRequest
from ascend_ray.protocol.transfer import Transfer, TransferResult
from ascend_ray.rank.transfer.caches import Caches, Spot
from ascend_ray.transport.sockets import Endpoint


class TransferState:
    """Its pages and state may be touched only under `lock`, while it `is_open`.

    The engine closes it no later than in the step that hands them on. So a late piece finds it closed.
    """

    def __init__(
        self,
        transfer: Transfer,
        new_request: NewRequest,
        pages: list[int],
        page_size: int,
        report: Callable[[TransferResult], None],
    ) -> None:
        self.transfer_id, self.kv_endpoints = transfer.transfer_id, transfer.kv_endpoints
        self.length = len(new_request.token_ids) - 1
        self.span = range(transfer.first_token // page_size, -(-self.length // page_size))  # of the sequence's pages
        self._pages, self._page_size, self._slot, self._report = pages, page_size, 1 + new_request.req_index, report
        self.lock = threading.RLock()
        self.is_open = True
        self.missing = 0  # on a sender, peers; on a receiver, numbers
        self._outcome = TransferResult(self.transfer_id)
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


class KVConnector:
    """Its methods are called on the thread that runs the steps, and return at once."""

    kv_endpoint: Endpoint | None = None

    def __init__(self, caches: Caches, rules: TransferRules) -> None:
        self.caches, self.rules = caches, rules
        self.report: Callable[[TransferResult], None] = lambda result: None
        self._transfer_states: dict[str, TransferState] = {}

    def open(self, transfer: Transfer, new_request: NewRequest, pages: list[int]) -> TransferState:
        transfer_state = TransferState(transfer, new_request, pages, self.caches.page_size, self.report)
        self._transfer_states[transfer.transfer_id] = transfer_state
        return transfer_state

    def close(self, transfer_id: str) -> None:
        transfer_state = self._transfer_states.pop(transfer_id)
        with transfer_state.lock:
            transfer_state.is_open = False

    def after_step(self, req_indices: list[int], cached_lens: list[int]) -> None:
        """Those requests' caches now hold that many tokens."""
