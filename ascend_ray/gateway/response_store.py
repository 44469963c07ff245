"""The responses that one gateway keeps for later requests. The other gateways ask it for them."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

MAX_BYTES = 256 << 20
MAX_RESPONSES = 10_000
Action = Literal["get", "cancel", "delete"]


class Snapshot(msgspec.Struct):
    response: dict[str, Any]
    history: list[dict[str, Any]]  # the conversation before its output, as chat messages
    events: list[dict[str, Any]] | None  # if it can be streamed again

    @property
    def is_running(self) -> bool:
        return self.response["status"] in ("queued", "in_progress")


@dataclass
class _Running:
    snapshot: Snapshot
    task: asyncio.Task[None] | None


class ResponseStore:
    """The least recently used go first. Running ones are bounded by admission instead."""

    def __init__(self, max_bytes: int = MAX_BYTES, max_responses: int = MAX_RESPONSES) -> None:
        self._max_bytes, self._max_responses = max_bytes, max_responses
        self._running: dict[str, _Running] = {}
        self._ended: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0

    def begin(self, snapshot: Snapshot, task: asyncio.Task[None] | None = None) -> None:
        """The snapshot goes on changing until `end`. One with a task can be cancelled."""
        self._running[snapshot.response["id"]] = _Running(snapshot, task)

    def end(self, response_id: str) -> None:
        if running := self._running.pop(response_id, None):
            self._ended[response_id] = data = msgspec.json.encode(running.snapshot)
            self._bytes += len(data)
            while self._bytes > self._max_bytes or len(self._ended) > self._max_responses:
                self._bytes -= len(self._ended.popitem(last=False)[1])

    async def act(self, action: Action, response_id: str, first_event: int) -> bytes | None:
        """A Snapshot as JSON, or None if the response is not here."""
        if (running := self._running.get(response_id)) and running.task and action != "get":
            running.task.cancel()
            await asyncio.wait([running.task])
        if running := self._running.get(response_id):
            snapshot = running.snapshot
        elif response_id in self._ended:
            self._ended.move_to_end(response_id)
            snapshot = msgspec.json.decode(self._ended[response_id], type=Snapshot)
        else:
            return None
        if action == "delete":
            self._running.pop(response_id, None)
            self._bytes -= len(self._ended.pop(response_id, b""))
        events = snapshot.events and snapshot.events[first_event:]
        return msgspec.json.encode(Snapshot(snapshot.response, snapshot.history, events))
