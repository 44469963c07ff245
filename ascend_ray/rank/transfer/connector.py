"""What the two sides of a transfer share: the right to touch a sequence's pages, and its end."""

import threading
import time
from collections.abc import Callable

from ascend_ray.config.roles import TransferRules
from ascend_ray.protocol.steps import CloseTransfers, NewRequest
from ascend_ray.protocol.transfer import Transfer, TransferResult
from ascend_ray.rank.step.feature import Feature
from ascend_ray.rank.transfer.caches import Blocks, Caches
from ascend_ray.transport.sockets import Endpoint


class TransferState:
    """Its pages and state may be touched only under `lock`, while it `is_open`.

    The engine closes it no later than in the step that hands them on. So a late piece finds it closed.
    """

    def __init__(
        self, transfer: Transfer, request: NewRequest, caches: Caches, report: Callable[[TransferResult], None]
    ) -> None:
        self.transfer_id, self.kv_endpoints = transfer.transfer_id, transfer.kv_endpoints
        self.length = len(request.token_ids) - 1
        self.spans = [group.span(transfer.first_token, self.length) for group in caches.groups]
        self._req_index, self._report = request.req_index, report
        self.lock = threading.RLock()
        self.is_open = True
        self.missing = 0  # on a sender, peers; on a receiver, numbers
        self._outcome = TransferResult(self.transfer_id)
        self._first_piece_time: float | None = None

    def blocks(self, group: int, span: range) -> Blocks:
        if not (span.start in self.spans[group] and span.stop - 1 in self.spans[group]):
            raise ValueError("a piece lies outside the transfer")
        return Blocks(group, span, self._req_index, self.length)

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

    def end(self, problem: str | None, *, is_not_finite: bool = False) -> None:
        with self.lock:
            if self.is_open:
                self.is_open, self._outcome.problem, self._outcome.is_not_finite = False, problem, is_not_finite
                self._report(self._outcome)


class KVConnector(Feature):
    """Its hooks are called on the thread that runs the steps, and return at once."""

    command_type = CloseTransfers
    kv_endpoint: Endpoint | None = None

    def __init__(self, caches: Caches, rules: TransferRules) -> None:
        self.caches, self.rules = caches, rules
        self._transfers: dict[str, TransferState] = {}

    def handle(self, command: CloseTransfers) -> None:
        for transfer in map(self._transfers.pop, command.transfer_ids):
            with transfer.lock:
                transfer.is_open = False

    def _open(self, transfer: Transfer, request: NewRequest) -> TransferState:
        self._transfers[transfer.transfer_id] = state = TransferState(transfer, request, self.caches, self.report)
        return state
