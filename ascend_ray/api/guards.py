"""What a request must pass before a route sees it: the API key, and the limits on its body."""

import hashlib
import hmac
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from typing import Any

import msgspec
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from ascend_ray.api.errors import error_response

OPEN_PATHS = frozenset({"/health", "/ping", "/metrics"})
MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 64


def digest_key(key: str | bytes) -> bytes:
    """Only digests are kept and passed on, so no log or traceback can show a key."""
    return hashlib.sha256((key.encode(errors="surrogateescape") if isinstance(key, str) else key).strip()).digest()


class RequireApiKey:
    """Runs before routing, so that a new route cannot be left open by mistake."""

    def __init__(self, app: ASGIApp, key_digests: Sequence[bytes]) -> None:
        self._app = app
        self._digests = key_digests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: Callable[[Scope, Receive, Send], Awaitable[None]] = self._app
        if scope["type"] != "lifespan" and scope["path"] not in OPEN_PATHS and not self._has_key(scope):
            message = "missing or wrong API key; send it as `Authorization: Bearer KEY`"
            app = error_response(401, message, headers={"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        offered = digest_key(key)
        return scheme.lower() == b"bearer" and any(hmac.compare_digest(offered, known) for known in self._digests)


class BoundedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            return await handler(_BoundedRequest(request.scope, request.receive))

        return handle_bounded


class _BoundedRequest(Request):
    async def stream(self) -> AsyncGenerator[bytes, None]:
        """Whole bodies and forms are both read from here."""
        too_large, size = HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB"), 0
        if int(self.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        async for piece in super().stream():
            if (size := size + len(piece)) > MAX_BODY_BYTES:
                raise too_large
            yield piece

    async def json(self) -> Any:
        body = (await self.body()).removeprefix(b"\xef\xbb\xbf")
        too_deep = HTTPException(400, f"the body is nested more than {MAX_NESTING} levels deep")
        try:
            value = msgspec.json.decode(body)  # unlike json, it refuses NaN and lone surrogates
        except RecursionError:
            raise too_deep from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise HTTPException(400, f"the body is not valid JSON: {error}") from None
        if body.count(b"{") + body.count(b"[") > MAX_NESTING and _is_too_deep(value):
            raise too_deep
        return value


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (child for parent in level for child in (parent.values() if type(parent) is dict else parent))
        level = [child for child in children if type(child) in (dict, list)]
    return bool(level)
