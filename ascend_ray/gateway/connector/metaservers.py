"""Calls to a layerwise proxy. It signs nothing, so only those that the operator has listed are called."""

import asyncio
import ssl
from typing import Any

from ascend_ray.config.kv_transfer import KVTransferConfig, MetaserverTLS, metaserver_url
from ascend_ray.errors import EngineError, UserError
from ascend_ray.transport.sockets import CONNECT_TIMEOUT_S

_LAST_ANSWERS_S = 10.0


class Metaservers:
    def __init__(self, config: KVTransferConfig) -> None:
        self._allowed = config.metaservers
        self._tls = _context(config.tls) if config.tls.ssl_enable else True

    def require_allowed(self, given: str) -> str:
        if not (url := metaserver_url(given)):  # not quoted, since it may hold a password
            raise EngineError(
                "kv_transfer_params.metaserver is not an http or https URL without a user or a query, "
                "so it cannot be among --allowed-metaservers"
            )
        if url not in self._allowed:
            raise EngineError(f"the metaserver {url!r:.120} is not among --allowed-metaservers")
        return url

    async def post(self, url: str, bodies: list[dict[str, Any]], settled: asyncio.Event) -> None:
        """The proxy answers when the prefill server has, which may take long, and is moot once `settled` is set."""
        posting, waiting = asyncio.create_task(self._post(url, bodies)), asyncio.create_task(settled.wait())
        try:
            await asyncio.wait([posting, waiting], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([posting], timeout=_LAST_ANSWERS_S)
            if posting.done():
                posting.result()
        finally:
            posting.cancel()
            waiting.cancel()

    async def _post(self, url: str, bodies: list[dict[str, Any]]) -> None:
        import aiohttp

        async def post(body: dict[str, Any]) -> int:
            async with session.post(url, json=body, allow_redirects=False) as response:
                return response.status

        connector = aiohttp.TCPConnector(limit=0, ssl=self._tls)
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S)
        try:
            async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
                status = max(await asyncio.gather(*map(post, bodies)))
        except (aiohttp.ClientError, OSError) as error:
            raise EngineError(f"the metaserver {url} cannot be reached: {error}") from None
        if status >= 300:
            raise EngineError(f"the metaserver {url} has answered {status}; see the logs of the proxy and the prefill")


def _context(tls: MetaserverTLS) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ssl_ca_certs or None)
        if tls.ssl_certfile:
            context.load_cert_chain(tls.ssl_certfile, tls.ssl_keyfile, tls.ssl_keyfile_password or "")
    except OSError as error:
        raise UserError(f"--kv-transfer-config: cannot use tls_config: {error}") from None
    return context
