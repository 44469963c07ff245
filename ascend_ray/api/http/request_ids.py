"""Gives each request the id in its X-Request-Id header, or a new one, and returns it in the same header."""

import re
import secrets
from contextvars import ContextVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

current_request_id: ContextVar[str] = ContextVar("request_id", default="")

_HEADER = b"x-request-id"
_USABLE = re.compile(rb"[\w.:/+=@-]{1,128}")  # any other could forge a line of the log


class RequestIds:
    def __init__(self, app: ASGIApp, echo: bool) -> None:
        """Ray Serve does the `echo` itself."""
        self._app, self._echo = app, echo

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope.get("headers", ())).get(_HEADER, b"")
        request_id = given.decode() if _USABLE.fullmatch(given) else secrets.token_hex(16)
        current_request_id.set(request_id)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (_HEADER, request_id.encode())]
            await send(message)

        await self._app(scope, receive, send_with_id if self._echo else send)
