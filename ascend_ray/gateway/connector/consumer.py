"""The decode server. Once it has pages for a prompt, it asks the prefill server that the proxy has chosen."""

import asyncio
import contextlib
import secrets
from functools import partial
from typing import Any

from ascend_ray.config.topology import ServedModel
from ascend_ray.errors import EngineError
from ascend_ray.gateway.connector.connector import Connector, by_prompt
from ascend_ray.gateway.connector.messages import Claim, Decline, Exported, Offer
from ascend_ray.gateway.connector.metaservers import Metaservers
from ascend_ray.gateway.connector.params import KVTransferParams
from ascend_ray.gateway.routing.exports import Export
from ascend_ray.gateway.routing.routed_request import RoutedRequest
from ascend_ray.protocol.events import EngineInfo
from ascend_ray.transport import streams
from ascend_ray.transport.sockets import Endpoint

_PEER = "the prefill server"


class _Source:
    """The prefill server of one request."""

    def __init__(self, transfer_id: str, sequences: int) -> None:
        self.transfer_id, self._unsettled = transfer_id, sequences
        self.found = asyncio.get_running_loop().create_future()  # its Endpoint, or why there is none
        self.is_claimed = False
        self.settled = asyncio.Event()

    def find(self, outcome: Endpoint | str) -> None:
        if not self.found.done():
            self.found.set_result(outcome)

    def settle_one(self, *facts: object) -> None:
        self._unsettled -= 1
        if not self._unsettled:
            self.settled.set()


class Consumer(Connector):
    def __init__(self, model: ServedModel, info: EngineInfo) -> None:
        super().__init__(model, info)
        self._metaservers = Metaservers(self.config)
        self._awaiting_offer: dict[str, _Source] = {}
        if self.config.metaservers:
            self._listen("a prefill server")

    def is_meant(self, params: KVTransferParams) -> bool:
        return bool(params.do_remote_prefill)

    def attach(
        self, routed: list[RoutedRequest], params: KVTransferParams | None, request_id: str
    ) -> dict[str, Any] | None:
        if not params:
            return None
        source = _Source(secrets.token_hex(16) if params.metaserver else params.transfer_id or "", len(routed))
        names = {}
        for prompt, each in by_prompt(routed):
            each.prefill_server, each.on_settled = partial(self._claim, source, prompt), source.settle_one
            names[prompt] = params.prompt_name.format(request_id=request_id, number=prompt)
        if params.metaserver:
            self._spawn(self._ask_proxy(source, params.metaserver, list(names.values())))
        else:
            source.find(self._verified(params.remote_engine_id or ""))
            self._spawn(self._decline_unless_claimed(source))
        return None

    async def _claim(self, source: _Source, prompt: int, export: Export) -> str | None:
        found: Endpoint | str = await asyncio.shield(source.found)
        if isinstance(found, str):
            return found
        async with streams.dial(found, _PEER, self._timeout) as stream:
            source.is_claimed = True
            stream.send(Claim(source.transfer_id, prompt, self._cache_terms, export.request))
            exported: Exported = await stream.receive(Exported)
        export.cached_tokens, export.prompt_scores = exported.cached_tokens, exported.prompt_scores
        return exported.problem

    async def _decline_unless_claimed(self, source: _Source) -> None:
        await source.settled.wait()
        if not source.is_claimed and isinstance(found := source.found.result(), Endpoint):
            with contextlib.suppress(OSError, EngineError):  # its hold runs out anyway
                async with streams.dial(found, _PEER, self._timeout) as stream:
                    stream.send(Decline(source.transfer_id))
                    await stream.wait_for_end()

    async def _ask_proxy(self, source: _Source, metaserver: str, names: list[str]) -> None:
        """At once, since the proxy goes to a prefill server only when it has heard of all the request's prompts."""
        late = f"no prefill server has called within {self._timeout:g} s (--kv-transfer-timeout)"
        timer = asyncio.get_running_loop().call_later(self._timeout, source.find, late)
        self._awaiting_offer[source.transfer_id] = source
        try:
            url = self._metaservers.require_allowed(metaserver)
            bodies = [self._params(source.transfer_id) | {"request_id": name} for name in names]
            await self._metaservers.post(url, bodies, source.settled)
            source.find("the proxy has answered, but no prefill server has called")
        except EngineError as error:
            source.find(str(error))
        finally:
            timer.cancel()
            del self._awaiting_offer[source.transfer_id]

    async def _answer(self, stream: streams.MessageStream) -> None:
        offer: Offer = await stream.receive(Offer)
        if source := self._awaiting_offer.get(offer.transfer_id):
            source.find(self._verified(offer.address))
            await source.settled.wait()

    def _verified(self, address: str) -> Endpoint | str:
        try:
            return self._signer.verify("prefill", address)
        except EngineError as error:
            return str(error)
