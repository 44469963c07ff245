"""The sequences whose pages are held for a transfer, on either side of it."""

import math
import secrets
import time
from dataclasses import dataclass

from ascend_ray.config.roles import TransferRules
from ascend_ray.engine.sequence import Sequence
from ascend_ray.messages import Handover, Moved, Renew, Transfer

LeaseEvent = Moved | Handover | Renew


@dataclass
class _Lease:
    sequence: Sequence
    outcome: Moved
    awaited: int  # reports: one from each rank, and the Handover that says the prefill is over
    deadline: float = math.inf


class Leases:
    def __init__(self, rules: TransferRules | None, ranks: int) -> None:
        self._rules, self._ranks = rules or TransferRules("both", 2**62, 0), ranks
        self._by_ticket: dict[str, _Lease] = {}
        self._tickets: dict[str, str] = {}  # by sequence
        self.closed: list[str] = []  # which the ranks have yet to be told

    def __len__(self) -> int:
        return len(self._by_ticket)

    def is_worth_importing(self, sequence: Sequence, cached_len: int) -> bool:
        return sequence.may_import and sequence.wanted_len - cached_len >= max(2, self._rules.threshold)

    def open(self, sequence: Sequence, cached_len: int) -> Transfer:
        transfer = sequence.export or Transfer(secrets.token_hex(12), cached_len)
        self._tickets[sequence.id] = transfer.ticket
        self._by_ticket[transfer.ticket] = _Lease(sequence, Moved(transfer.ticket), self._ranks + 1)
        return transfer

    def is_open(self, ticket: str) -> bool:
        return ticket in self._by_ticket

    def renew(self, ticket: str) -> None:
        """A lease runs from its first renewal, since a sender's clock should not count its own prefill."""
        if lease := self._by_ticket.get(ticket):
            lease.deadline = time.monotonic() + self._rules.timeout

    def record(self, event: LeaseEvent) -> None:
        if isinstance(event, Renew):
            for ticket in event.tickets:
                self.renew(ticket)
        elif lease := self._by_ticket.get(event.ticket):
            outcome = lease.outcome
            outcome.problem = outcome.problem or event.problem
            lease.awaited -= 1
            if isinstance(event, Moved):
                outcome.bytes += event.bytes
                outcome.seconds = max(outcome.seconds, event.seconds)
                outcome.transport = max(outcome.transport, event.transport)  # "tcp" if any rank fell back to it
            else:
                self.renew(event.ticket)

    def take_ended(self) -> list[tuple[Sequence, Moved]]:
        now, ended = time.monotonic(), []
        for lease in list(self._by_ticket.values()):
            if lease.awaited and now > lease.deadline and not lease.outcome.problem:
                lease.outcome.problem = f"its lease of {self._rules.timeout:g} s ran out (--kv-transfer-timeout)"
            if lease.outcome.problem or not lease.awaited:
                self.close(lease.sequence)
                ended.append((lease.sequence, lease.outcome))
        return ended

    def close(self, sequence: Sequence) -> None:
        if ticket := self._tickets.pop(sequence.id, None):
            del self._by_ticket[ticket]
            self.closed.append(ticket)
