"""Delivers a reply, whole or as server-sent events, and stops the work if the client leaves."""

import asyncio
from collections.abc import Iterable
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ascend_ray.api.errors import error_body, error_response, json_response
from ascend_ray.api.replies import Reply
from ascend_ray.errors import EngineError
from ascend_ray.gateway.gateway import Gateway

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the tokens back
]
_DONE = b"data: [DONE]\n\n"


class ReplyResponse(Response):
    def __init__(self, gateway: Gateway, reply: Reply) -> None:
        super().__init__()
        self._gateway = gateway
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            if self._reply.body.stream:
                await self._stream(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._gateway.cancel(self._reply.generation)

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._gateway.cancel(self._reply.generation)
        self._reply.generation.fail(EngineError("the client has disconnected"))

    async def _whole(self) -> Response:
        try:
            await self._reply.generation.finish()
        except EngineError as error:
            return error_response(500, str(error))
        return json_response(self._reply.whole())

    async def _stream(self, send: Send) -> None:
        reply = self._reply
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        try:
            async for changed in reply.generation.changes():
                events = _events(chunk for index, choice in changed.items() for chunk in reply.chunks(index, choice))
                await send({"type": "http.response.body", "body": events, "more_body": True})
            closing = reply.closing_chunks()
        except EngineError as error:
            closing = [error_body(500, str(error))]
        await send({"type": "http.response.body", "body": _events(closing) + _DONE, "more_body": False})


def _events(chunks: Iterable[Any]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)
