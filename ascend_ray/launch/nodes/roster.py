"""The head's list of the commands in its group: who may join, who is missing, and when they all end."""

import contextlib
import itertools
import socket
import threading
import time
from dataclasses import dataclass

from ascend_ray.config.nodes import name_ranks
from ascend_ray.console import log
from ascend_ray.errors import EngineError, UserError
from ascend_ray.launch.nodes.link import REMINDER_PERIOD_S, Admitted, Drained, Link, Stopping, ToHead
from ascend_ray.launch.nodes.offer import Offer, find_disagreement, find_overlap
from ascend_ray.protocol.events import Failure


@dataclass(eq=False)
class Entry:
    offer: Offer
    link: Link
    has_drained: bool = False


class Roster:
    """Until all have come, a command may leave and another take its ranks. From then on they end together."""

    def __init__(self, head: Offer) -> None:
        self._head = head
        self._entries: list[Entry] = []
        self._changed = threading.Condition()
        self._is_formed = False
        self._ending: Failure | None = None
        self._last_refusal = ""

    def serve(self, connection: socket.socket) -> None:
        """One command, until it leaves."""
        with contextlib.closing(Link(connection, ToHead, "a command")) as link:
            try:
                entry = self._admit(link)
            except UserError as error:
                log.error("Refused a command: %s", error)
                self._last_refusal = f"; one was refused, since {error}"
                link.send(Failure.of(error))
            except EngineError:
                pass  # it never said who it is
            else:
                self._follow(entry)

    def wait_for_all(self, address: str) -> list[Entry]:
        """In the order of their ranks."""
        timeout = self._head.node.wait_timeout
        deadline = time.monotonic() + timeout
        with self._changed:
            while missing := self._name_missing():
                if (left := deadline - time.monotonic()) <= 0:
                    raise EngineError(
                        f"no command for {missing} has come to {address} within {timeout:g} s "
                        f"(--node-wait-timeout){self._last_refusal}"
                    )
                if any(each.offer.node.is_head for each in self._entries):
                    log.info("Waiting at %s for %s", address, missing)
                self._changed.wait(min(left, REMINDER_PERIOD_S))
            self._is_formed = True
            return sorted(self._entries, key=lambda each: each.offer.node.first_rank)

    def end(self, failure: Failure) -> None:
        with self._changed:
            if not self._ending:
                self._ending = failure
                # The head's own command hears last, since it then ends this process.
                for entry in sorted(self._entries, key=lambda each: each.offer.node.is_head):
                    entry.link.send(failure)

    def _admit(self, link: Link) -> Entry:
        if not isinstance(offer := link.receive(), Offer):
            raise EngineError("it began with no offer")
        link.peer = str(offer)
        with self._changed:
            others = [each.offer for each in self._entries]
            problems = [find_disagreement(offer, other) for other in (self._head, *others)]
            if not offer.node.is_head:  # whose ranks are kept for it
                others.append(self._head)
            if problem := next(filter(None, [*problems, *(find_overlap(offer, other) for other in others)]), None):
                raise UserError(problem)
            if self._ending or self._is_formed:
                raise UserError(self._ending.message if self._ending else f"the group is complete without {offer}")
            link.send(Admitted(self._head.launch.settings.cache.block_size))
            self._entries.append(entry := Entry(offer, link))
            if not offer.node.is_head:
                log.info("Joined by %s", offer)
            self._changed.notify()
            return entry

    def _follow(self, entry: Entry) -> None:
        try:
            while isinstance(message := entry.link.receive(), Drained):
                self._note_drained(entry)
            reason = f"{entry.offer} has failed: {message.message if isinstance(message, Failure) else 'a bad message'}"
        except EngineError as error:
            reason = str(error)
        with self._changed:
            self._entries.remove(entry)
            if self._is_formed:
                self.end(Failure(reason))
            elif not self._ending:
                log.warning("Before the group was complete, %s", reason)
                self._changed.notify()

    def _note_drained(self, entry: Entry) -> None:
        with self._changed:
            if not any(each.has_drained for each in self._entries):
                for other in self._entries:
                    if other is not entry:
                        other.link.send(Stopping(f"{entry.offer} has been stopped"))
            entry.has_drained = True
            if all(each.has_drained for each in self._entries):
                self.end(Failure("the group has been stopped", planned=True))

    def _name_missing(self) -> str:
        node, nodes = self._head.node, [each.offer.node for each in self._entries]
        taken = {rank for each in (node, *nodes) for rank in each.ranks}
        gaps = [
            list(run)
            for is_taken, run in itertools.groupby(range(node.total_ranks), taken.__contains__)
            if not is_taken
        ]
        names = [name_ranks(range(gap[0], gap[-1] + 1), node.ranks_per_dp_rank) for gap in gaps]
        return " and ".join(names) or ("" if any(each.is_head for each in nodes) else "the head's own part")
