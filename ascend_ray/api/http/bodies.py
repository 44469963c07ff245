"""Reads a request's body, and refuses one that is past a limit while it is still arriving."""

from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

import msgspec
import numpy as np
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute

from ascend_ray.config.topology import RequestLimits
from ascend_ray.console import format_bytes

WEIGHT = 16  # what a string or an object costs to decode and check, in numbers
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


class JsonShape:
    """Measures JSON piece by piece, without building it: decoded, it can take thirty times its size."""

    def __init__(self) -> None:
        self.values = self.deepest = self._depth = 0
        self._is_in_string, self._escape = False, b""

    def feed(self, piece: bytes) -> None:
        piece = (self._escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        bare = b"".join(parts[self._is_in_string :: 2])
        self._is_in_string ^= len(parts) % 2 == 0
        self.values += bare.count(b",") + bare.count(b"[") + WEIGHT * bare.count(b"{") + WEIGHT // 2 * (len(parts) - 1)
        if changes := bare.translate(_DEPTH_CHANGES, _NOT_BRACKETS):
            depths = np.frombuffer(changes, np.int8).cumsum()
            self.deepest = max(self.deepest, self._depth + int(depths.max()))
            self._depth += int(depths[-1])


class BoundedRoute(APIRoute):
    """Takes its limits from the application's `state.limits`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            return await handler(_BoundedRequest(request.scope, request.receive))

        return handle_bounded


class _BoundedRequest(Request):
    async def stream(self) -> AsyncGenerator[bytes, None]:
        """Whole bodies and forms are both read from here."""
        limits: RequestLimits = self.app.state.limits
        kind = self.headers.get("content-type", "").lower()
        shape = None if kind.startswith("multipart/") else JsonShape()
        stated, size = int(self.headers.get("content-length", 0)), 0
        _check_size(stated, limits)
        async for piece in super().stream():
            _check_size(size := size + len(piece), limits)
            if shape and piece:
                shape.feed(piece)
                _check_shape(shape, limits)
            yield piece

    async def json(self) -> Any:
        body = (await self.body()).removeprefix(b"\xef\xbb\xbf")
        try:
            return msgspec.json.decode(body)  # unlike json, it refuses NaN and lone surrogates
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise HTTPException(400, f"the body is not valid JSON: {error}") from None


def _check_size(size: int, limits: RequestLimits) -> None:
    if size > limits.max_body_size:
        raise HTTPException(413, f"the body is larger than {format_bytes(limits.max_body_size)} (--max-body-size)")


def _check_shape(shape: JsonShape, limits: RequestLimits) -> None:
    if shape.deepest > limits.max_body_nesting:
        most = limits.max_body_nesting
        raise HTTPException(400, f"the body is nested more than {most} levels deep (--max-body-nesting)")
    if shape.values > limits.max_body_values:
        weights = f"a string or an object counts as {WEIGHT}"
        most = limits.max_body_values
        raise HTTPException(413, f"the body holds more than {most} JSON values, where {weights} (--max-body-values)")
