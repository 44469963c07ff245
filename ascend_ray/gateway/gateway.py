"""Turns one model's requests into sequences, and hands each frame's tokens to the requests they belong to."""

import itertools
import random
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import structs

from ascend_ray.checkpoint.task import Kind
from ascend_ray.config.topology import ServedModel
from ascend_ray.console import log
from ascend_ray.errors import GenerationError, RequestError
from ascend_ray.gateway.grammars.builder import GrammarBuilder
from ascend_ray.gateway.media.limits import extra_positions, require_memory
from ascend_ray.gateway.metrics.registry import Metrics
from ascend_ray.gateway.metrics.statistics import ChoiceClock, ThroughputLog
from ascend_ray.gateway.requests.generation import Choice, Generation
from ascend_ray.gateway.requests.params import ModelRules, SamplingParams
from ascend_ray.gateway.routing.routed_request import RoutedRequest
from ascend_ray.gateway.routing.router import Router
from ascend_ray.gateway.text.model_text import ModelText
from ascend_ray.protocol.events import EngineInfo
from ascend_ray.protocol.outputs import EngineOutputs
from ascend_ray.protocol.requests import Grammar, Media, Pooling, RequestOptions, SequenceRequest

_PURPOSES = {
    "generate": "generates text (/v1/chat/completions, /v1/completions, /v1/responses)",
    "embed": "makes embeddings (/v1/embeddings, /pooling, /score, /rerank)",
    "classify": "classifies or scores text (/classify, /pooling, /score, /rerank)",
    "transcribe": "transcribes speech (/v1/audio/transcriptions, /v1/audio/translations)",
}


class Extras(NamedTuple):
    """What some prompts bring along."""

    grammar: Grammar | None = None
    shown_ids: frozenset[int] = frozenset()  # special tokens that a parser must see in the text
    audio: bytes = b""
    media: Sequence[Media] = ()
    pooling: Pooling | None = None
    second_text: int | None = None  # where it begins, for a model that tells a pair's texts apart


@dataclass(slots=True)
class _Live:
    generation: Generation
    index: int
    clock: ChoiceClock

    @property
    def media(self) -> list[Media]:
        return self.generation.choices[self.index].request.media


class Gateway:
    """Lives on one event loop."""

    def __init__(self, model: ServedModel, text: ModelText, info: EngineInfo) -> None:
        self.model, self.text, settings = model, text, model.settings
        eos_ids = frozenset(token for token in text.eos_token_ids if 0 <= token < info.vocab_size)
        self.rules = ModelRules(info.vocab_size, info.limits.max_model_len, settings.frontend, eos_ids)
        self.metrics = Metrics(model.names[0], info, prefix_caching=settings.cache.enable_prefix_caching)
        self.grammars = GrammarBuilder(text.tokenizer, info.vocab_size, eos_ids)
        self.router = Router(model, self)
        self._live: dict[str, _Live] = {}
        self._seeds = random.Random(settings.frontend.seed)
        self._ids = map(f"{secrets.token_hex(4)}-{{}}".format, itertools.count())
        self._throughput = None if settings.observability.disable_log_stats else ThroughputLog(self.metrics)

    @property
    def load(self) -> int:
        """Requests that have not finished."""
        return len({id(live.generation) for live in self._live.values()})

    def require(self, *kinds: Kind) -> None:
        """Before any work is spent on a request."""
        if (own := self.text.task.kind) not in kinds:
            raise RequestError(f"the model {self.model.names[0]} cannot do this: it only {_PURPOSES[own]}", "model")
        self.router.require_room()

    def start(
        self,
        prompts: Sequence[list[int]],
        params: Sequence[SamplingParams],
        extras: Sequence[Extras] | None = None,
        *,
        cache_salt: str = "",
        request_id: str = "",
        is_admitted: bool = False,  # it continues a request, which a full queue must not cut short
    ) -> Generation:
        """Check every prompt, then start them all. The caller must `cancel` the result unless it finishes."""
        if not is_admitted or self.router.refusal:
            self.router.require_room()
        choices, request_id = [], request_id or secrets.token_hex(16)
        options = RequestOptions(cache_salt=cache_salt)
        extras = extras or [Extras()] * len(prompts)
        logged_id = request_id if self.model.settings.observability.enable_log_requests else ""
        for prompt_index, (prompt, own, extra) in enumerate(zip(prompts, params, extras, strict=True)):
            media, length = list(extra.media), len(prompt)
            if media:
                require_memory(media, own.n, (item for live in self._live.values() for item in live.media))
                length += extra_positions(media)
            self.rules.check_length(length, max(own.min_tokens, int(own.max_tokens != 0)))
            token_ids = self.rules.check_token_ids(prompt, "prompt")
            sampling = self.rules.to_sampling(own, length, self._seeds.getrandbits(63))
            if extra.grammar and (own.min_tokens or own.ignore_eos):
                param = "ignore_eos" if own.ignore_eos else "min_tokens"
                raise RequestError(f"{param} cannot be used with a grammar, which decides where the reply ends", param)
            if extra.pooling:
                sampling = structs.replace(sampling, pooling=extra.pooling, label_tokens=self.text.label_ids)
            if (start := extra.second_text) is not None:
                token_ids[start:] = [token + self.rules.vocab_size for token in token_ids[start:]]
            for number in range(own.n):
                request = SequenceRequest(next(self._ids), token_ids, sampling, number, options, logged_id)
                request.grammar, request.audio, request.media = extra.grammar, extra.audio, media
                choices.append(Choice(request, prompt_index, own, self.text.tokenizer, extra.shown_ids))
        if not choices:
            raise RequestError("there is no prompt", "prompt")

        generation, now = Generation(choices, request_id), time.monotonic()
        if logged_id:
            tokens, own_id = sum(map(len, prompts)), {"request_id": logged_id}
            log.info("Received %d prompt tokens for %s, n=%d", tokens, self.model.names[0], len(choices), extra=own_id)
        for index, choice in enumerate(choices):
            self._live[choice.request.id] = _Live(generation, index, ChoiceClock(self.metrics.engine("0"), choice, now))
        failures = [set[str]() for _ in prompts]
        self.router.submit(
            [
                RoutedRequest(each.request, each.token_ids, each.prompt_scores, failures[each.prompt_index])
                for each in choices
            ]
        )
        if self._throughput:
            self._throughput.wake()
        return generation

    async def finish(self, generation: Generation) -> list[Choice]:
        try:
            await generation.finish()
        finally:
            self.cancel(generation)
        return generation.choices

    def cancel(self, generation: Generation, reason: str = "abort") -> None:
        ids = [choice.request.id for choice in generation.choices if choice.request.id in self._live]
        for sequence_id in ids:
            self._live.pop(sequence_id).clock.abandon(reason)
        if ids:
            self.router.abort(ids)

    def fail(self, message: str, ids: list[str] | None = None) -> None:
        """End the requests that own these sequences, or all requests, with an error."""
        for sequence_id in list(self._live) if ids is None else ids:
            if live := self._live.get(sequence_id):
                if not self.router.refusal:
                    log.warning("A request has failed: %s", message, extra={"request_id": live.generation.request_id})
                live.generation.fail(GenerationError(message))
                self.cancel(live.generation, "error")

    def on_outputs(self, outputs: EngineOutputs, engine: str) -> None:
        metrics, now = self.metrics.engine(engine), time.monotonic()
        metrics.record(outputs.stats)
        if outputs.stats.expert_load:
            self.metrics.expert_load.add(outputs.stats.expert_load)
        for transfer in outputs.stats.transfers:
            if transfer.problem:
                log.warning("Engine %s: a cache transfer failed, so it is recomputed: %s", engine, transfer.problem)
        stopped = []
        for output in outputs.sequences:
            if (live := self._live.get(output.id)) is None:
                continue  # the engine may run a step or two past a stop string or a cancellation
            choice = live.generation.choices[live.index]
            if output.finish_reason == "error":
                cause = "the model produced logits that are not finite; with float16, try bfloat16"
                stuck = "the grammar allows no token here, or is too complex to tell in one step; or else "
                self.fail(stuck * bool(choice.request.grammar) + cause, [output.id])
                continue
            choice.update(output)
            if output.admission:
                live.clock.admit(metrics, output.admission)
            if output.token_ids or output.finish_reason:
                live.clock.tick(now)
                live.generation.announce(live.index)
            if choice.finish_reason:
                del self._live[output.id]
                if not output.finish_reason:
                    stopped.append(output.id)
        if stopped:
            self.router.abort(stopped)
