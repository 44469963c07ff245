"""Warns, once, of a header that vLLM acts on and we do not."""

from starlette.types import ASGIApp, Receive, Scope, Send

from ascend_ray.console import log


class WarnOfRankHeader:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._has_warned = app, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._has_warned and b"x-data-parallel-rank" in dict(scope.get("headers", ())):
            self._has_warned = True
            log.warning("Ignoring the header X-data-parallel-rank: the router chooses by load and cached prefixes")
        await self._app(scope, receive, send)
