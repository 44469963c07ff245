"""Two changes to uvicorn's connections."""

import asyncio
from typing import Any

from uvicorn.protocols.http import auto
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

READER_PATIENCE_S = 60.0


class HttpProtocol(HttpToolsProtocol):
    _patience: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        """A client that has stopped reading is cut off, or its reply would be kept for ever."""
        super().pause_writing()
        self._await_reader(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_waiting()

    def _await_reader(self, unread_before: int | None) -> None:
        if (unread := self.transport.get_write_buffer_size()) == unread_before:
            self.transport.abort()
        else:
            self._patience = self.loop.call_later(READER_PATIENCE_S, self._await_reader, unread)

    def _stop_waiting(self) -> None:
        if self._patience:
            self._patience.cancel()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        """uvicorn would stream in chunked encoding even to HTTP/1.0 clients, such as nginx by default."""

        async def unchunked(scope: Any, receive: Any, send: Any) -> None:
            async def send_plain(message: Any) -> None:
                cycle.expected_content_length = len(message.get("body", b""))
                await send(message)

            cycle.chunked_encoding = False  # the body ends when the connection closes
            await app(scope, receive, send_plain)

        super()._start_asgi_task(cycle, unchunked if cycle.scope["http_version"] == "1.0" else app)


def use_everywhere() -> None:
    """For a uvicorn that Ray Serve starts, which has no setting for this."""
    auto.AutoHTTPProtocol = HttpProtocol
