"""The prefill server. It reads a prompt for the proxy, and exports it from its prefix cache when the decoder calls."""

import hashlib
import secrets
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from msgspec import structs

from ascend_ray.config.topology import ServedModel
from ascend_ray.errors import EngineError, RequestError
from ascend_ray.gateway.connector.connector import Connector, by_prompt
from ascend_ray.gateway.connector.messages import Claim, Decline, Exported, Offer
from ascend_ray.gateway.connector.params import FIELD, KVTransferParams
from ascend_ray.gateway.requests.engine_prompt import EnginePrompt
from ascend_ray.gateway.routing.exports import Export
from ascend_ray.gateway.routing.replicas import DPRank
from ascend_ray.gateway.routing.routed_request import RoutedRequest
from ascend_ray.gateway.routing.router import Router
from ascend_ray.protocol.commands import Release
from ascend_ray.protocol.events import EngineInfo
from ascend_ray.protocol.outputs import Admission
from ascend_ray.protocol.requests import SequenceRequest
from ascend_ray.transport import streams

_PROMPTS_REMEMBERED = 1 << 16


class _Read(NamedTuple):
    """Where a prompt was read."""

    target: DPRank
    sequence_id: str
    cached_tokens: int


class Producer(Connector):
    def __init__(self, model: ServedModel, info: EngineInfo, router: Router, *, reads_media: bool) -> None:
        super().__init__(model, info)
        self._router, self._reads_media = router, reads_media
        self._shares_prefixes = model.settings.cache.enable_prefix_caching
        self._read: OrderedDict[tuple[str, int], _Read] = OrderedDict()  # by transfer id and prompt
        self._listen("a decode server")

    def is_meant(self, params: KVTransferParams) -> bool:
        return bool(params.do_remote_decode)

    def adapt(self, prompts: Sequence[EnginePrompt], params: KVTransferParams | None) -> Sequence[EnginePrompt]:
        """Proxies add `min_tokens` for vLLM's sake, and with a grammar it would be refused."""
        return [
            replace(each, params=replace(each.params, min_tokens=0)) if params and each.grammar else each
            for each in prompts
        ]

    def attach(
        self, routed: list[RoutedRequest], params: KVTransferParams | None, request_id: str
    ) -> dict[str, Any] | None:
        transfer_id = (params and params.transfer_id) or secrets.token_hex(16)
        for each in routed:
            self._isolate(each.request, transfer_id)
        if not params:
            return None
        firsts = [(prompt, each) for prompt, each in by_prompt(routed) if not each.request.choice]
        for prompt, each in firsts:
            each.on_settled = partial(self._remember, (transfer_id, prompt), each.request.id)
            each.request.holds_prompt = len(firsts) == 1  # of many, the first could keep the last from being read
        return self._params(transfer_id)

    async def offer(self, params: KVTransferParams) -> None:
        """For a layerwise proxy, which has been to the decoder first. Returns when that has all that it needs."""
        try:
            decoder = self._signer.verify("decode", params.remote_engine_id or "")
        except EngineError as error:
            raise RequestError(f"{FIELD}: {error}", FIELD) from None
        self._router.require_room()
        try:
            async with streams.dial(decoder, "the decode server", self._timeout) as stream:
                stream.send(Offer(params.transfer_id or "", self.address))
                await stream.wait_for_end()
        except OSError as error:
            raise EngineError(str(error)) from None

    async def _answer(self, stream: streams.MessageStream) -> None:
        message: Claim | Decline = await stream.receive(Claim | Decline)
        if isinstance(message, Decline):
            self._release(self._read.get((message.transfer_id, 0)))
            return
        read = self._read.get((message.transfer_id, message.prompt))
        if problem := self._check(message):
            self._release(read)
            stream.send(Exported(problem))
            return

        def on_end(problem: str | None) -> None:
            cached_tokens = min(export.cached_tokens, read.cached_tokens) if read else export.cached_tokens
            stream.send(Exported(problem, cached_tokens, export.prompt_scores))

        export = Export(message.request, on_end, read.target if read else None)
        export.request.is_reread = bool(read)
        self._isolate(export.request, message.transfer_id)
        self._router.begin_export(export)
        self._release(read)  # only now that the export is first in the queue
        try:
            await stream.wait_for_end()
        finally:
            self._router.cancel_export(export)

    def _check(self, claim: Claim) -> str | None:
        """The ranks would find the first too, but only after running tokens that may not be this model's."""
        for name, ours in self._cache_terms.items():
            if (theirs := claim.cache_terms.get(name)) != ours:
                return f"the prefill and decode servers differ in their {name}: {ours} and {theirs}"
        if claim.request.media and not self._reads_media:
            return "the prefill server takes no media"
        return self._router.refusal

    def _isolate(self, request: SequenceRequest, transfer_id: str) -> None:
        """With --no-enable-prefix-caching, only a request's own export finds its pages."""
        if not self._shares_prefixes:
            salt = hashlib.sha256(repr((transfer_id, request.options.cache_salt)).encode()).hexdigest()
            request.options = structs.replace(request.options, cache_salt=salt)

    def _remember(
        self, key: tuple[str, int], sequence_id: str, target: DPRank | None, admission: Admission | None
    ) -> None:
        if target and admission:
            self._read[key] = _Read(target, sequence_id, admission.cached_tokens)
            if len(self._read) > _PROMPTS_REMEMBERED:
                self._read.popitem(last=False)

    def _release(self, read: _Read | None) -> None:
        if read and read.target in read.target.replica.targets:  # or else its engine has gone
            read.target.replica.send(Release(read.target.dp_rank, read.sequence_id))
