"""uvicorn streams in chunked encoding even to HTTP/1.0 clients, such as nginx by default, which do not know it."""

from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle


class HttpProtocol(HttpToolsProtocol):
    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        async def unchunked(scope: Any, receive: Any, send: Any) -> None:
            async def send_plain(message: Any) -> None:
                cycle.expected_content_length = len(message.get("body", b""))
                await send(message)

            cycle.chunked_encoding = False  # the body ends when the connection closes
            await app(scope, receive, send_plain)

        super()._start_asgi_task(cycle, unchunked if cycle.scope["http_version"] == "1.0" else app)
