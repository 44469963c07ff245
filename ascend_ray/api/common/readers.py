"""From a request body to prompts and sampling parameters."""

from collections.abc import Iterator
from typing import Any

from ascend_ray.api import schemas
from ascend_ray.api.chat.chat_form import ChatForm
from ascend_ray.api.common.grammar_fields import read_grammar_spec
from ascend_ray.api.http.errors import NotFoundError
from ascend_ray.api.http.request_ids import current_request_id
from ascend_ray.console import log
from ascend_ray.errors import RequestError
from ascend_ray.gateway.gateway import Extras, Gateway
from ascend_ray.gateway.media.sources import Source, split_media
from ascend_ray.gateway.requests.generation import Generation
from ascend_ray.gateway.requests.params import SamplingParams, TokenAllowance

# Over all of a request's sequences, since each carries its own.
_MAX_GRAMMAR_CHARACTERS = 32 << 20
_MAX_LISTED_TOKENS = 1 << 18
_LOGPROB_WEIGHT = 4
_MAX_WARNINGS = 256


class Readers:
    """By the model that a request names. Without a name, it gets the first."""

    def __init__(self, gateways: list[Gateway]) -> None:
        readers = map(RequestReader, gateways)
        self.by_name = {name: reader for reader in readers for name in reader.gateway.model.names}

    def find(self, name: str | None) -> "RequestReader":
        if name and name not in self.by_name:
            served = ", ".join(self.by_name)
            raise NotFoundError(f"The model {name[:200]!r} does not exist; this server has {served}.", "model")
        return self.by_name[name or next(iter(self.by_name))]

    def of(self, body: schemas.ModelBody) -> "RequestReader":
        reader = self.find(body.model)
        reader.check_fields(body)
        return reader


class RequestReader:
    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self._warned: set[str] = set()

    def check_fields(self, body: schemas.ModelBody) -> None:
        unsupported = schemas.GenerationRequest.unsupported
        for name in _nested_extras(body):
            self.warn_once(f"Ignoring the request field {name[:64]!r}, which is not supported")
        for name, value in (body.model_extra or {}).items():
            if name not in unsupported:
                self.warn_once(f"Ignoring the request field {name[:64]!r}, which is not supported")
            elif value not in unsupported[name] and not (name == "best_of" and value == getattr(body, "n", 1)):
                raise RequestError(f"{name} is not supported", name)

    async def start_completion(self, body: schemas.CompletionRequest) -> tuple[Generation, list[str | None]]:
        """Also returns each prompt's text, where the tokens are exactly that text's."""
        self.gateway.require("generate")
        prompt = body.prompt
        prompts: list[Any] = [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt
        scores_prompt = body.echo and body.prompt_logprobs is None
        params = self._params(body, 16, body.logprobs, body.logprobs if scores_prompt else body.prompt_logprobs)
        self.check_count(len(prompts) * params.n, "prompt")
        token_ids = await self._encode(prompts, body) if isinstance(prompts[0], str) else prompts
        texts = [p if isinstance(p, str) and body.truncate_prompt_tokens is None else None for p in prompts]
        grammar = await self.gateway.grammars.build(spec, None, "") if (spec := read_grammar_spec(body)) else None
        return self._start(body, token_ids, params, Extras(grammar)), texts

    async def start_chat(self, body: schemas.ChatRequest) -> tuple[Generation, ChatForm]:
        self.gateway.require("generate")
        form = ChatForm(self.gateway, body)
        if body.tools and body.tool_choice == "auto" and not self.gateway.text.tool_format:
            self.warn_once("The model's tool calls are returned as text; name their format with --tool-call-parser")
        if body.tools and "tools" not in self.gateway.text.template.source:
            self.warn_once("The chat template has no place for tools, so the model does not see them")
        if body.tool_choice not in ("auto", "none") and read_grammar_spec(body):
            self.warn_once("Ignoring the reply's format, since tool_choice forces a call")
        if effort := body.reasoning_effort:
            implied = {"reasoning_effort": effort} | ({"enable_thinking": False} if effort == "none" else {})
            body.chat_template_kwargs = implied | body.chat_template_kwargs
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        params = self._params(body, None, body.top_logprobs if body.logprobs else None, body.prompt_logprobs)
        self.check_count(params.n, "n")
        messages, sources = schemas.plain_messages(body.messages), list[Source]()
        if media := self.gateway.text.media:
            messages, sources = split_media(messages)
        elif body.mm_processor_kwargs:
            self.warn_once("Ignoring mm_processor_kwargs, since the model takes only text")
        text = await self.render(messages, body, with_media=bool(sources))
        [prompt], extras = await self._encode([text], body, has_media=bool(sources)), await form.extras(text)
        if media and sources:
            context = self.gateway.rules.max_model_len
            prompt, items = await media.expand(prompt, sources, context, body.mm_processor_kwargs, body.cache_salt)
            extras = extras._replace(media=items)
        return self._start(body, [prompt], params, extras), form

    async def render(self, messages: list[dict[str, Any]], body: schemas.ChatFields, with_media: bool = False) -> str:
        return await self.gateway.text.render(
            messages,
            tools=body.tools,
            documents=body.documents,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            variables=body.chat_template_kwargs,
            with_media=with_media,
        )

    def check_count(self, sequences: int, param: str) -> None:
        if sequences > (most := self.gateway.model.limits.max_prompts):
            raise RequestError(f"{param}: a request may have {most} prompts or inputs, times n (--max-prompts)", param)

    def allowance(self) -> TokenAllowance:
        return TokenAllowance(self.gateway.model.limits.max_request_tokens)

    async def _encode(
        self, texts: list[str], body: schemas.CompletionRequest | schemas.ChatRequest, has_media: bool = False
    ) -> list[list[int]]:
        truncates = body.truncate_prompt_tokens is not None and not has_media
        limit = self.gateway.rules.max_model_len
        return await self.gateway.text.encode(
            texts, limit, body.add_special_tokens, self.allowance(), may_lose_start=truncates
        )

    def _params(
        self, body: schemas.GenerationRequest, max_tokens: int | None, logprobs: int | None, prompt_logprobs: int | None
    ) -> SamplingParams:
        if body.stream and body.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        given = {
            name: value for name in schemas.SamplingFields.model_fields if (value := getattr(body, name)) is not None
        }
        defaults: dict[str, Any] = {"max_tokens": max_tokens} | self.gateway.text.sampling_defaults
        if defaults["max_tokens"] is not None:
            defaults["max_tokens"] = max(defaults["max_tokens"], body.min_tokens or 0)
        fields: dict[str, Any] = defaults | given | {"logprobs": logprobs, "prompt_logprobs": prompt_logprobs}
        self.gateway.rules.check_limits(params := SamplingParams(**fields))
        return params

    def _start(
        self, body: schemas.GenerationRequest, prompts: list[list[int]], params: SamplingParams, extras: Extras
    ) -> Generation:
        if extras.grammar and len(extras.grammar.text) * len(prompts) * params.n > _MAX_GRAMMAR_CHARACTERS:
            raise RequestError("the grammar is too large for so many prompts and choices; send fewer at once", "n")
        if (len(params.logit_bias or ()) + len(params.stop_token_ids or ())) * len(
            prompts
        ) * params.n > _MAX_LISTED_TOKENS:
            problem = (
                f"logit_bias and stop_token_ids may list {_MAX_LISTED_TOKENS} tokens, over all prompts and choices"
            )
            raise RequestError(problem, "logit_bias" if params.logit_bias else "stop_token_ids")
        rules = self.gateway.rules
        reply_tokens = 1 if body.max_tokens is None else body.max_tokens
        if (kept := body.truncate_prompt_tokens) is not None:
            kept = max(1, rules.max_model_len - reply_tokens) if kept == -1 else kept
            if extras.media and kept < len(prompts[0]):
                raise RequestError("a prompt with media cannot be truncated", "truncate_prompt_tokens")
            prompts = [prompt[max(0, len(prompt) - kept) :] for prompt in prompts]
        for prompt in prompts:
            rules.check_length(len(prompt), reply_tokens)  # a default may shrink to fit, but not what was asked for
        weight = 1 if params.prompt_logprobs is None else _LOGPROB_WEIGHT * (1 + params.prompt_logprobs)
        self.allowance().spend(sum(map(len, prompts)) * params.n * weight)
        return self.gateway.start(
            prompts,
            [params] * len(prompts),
            [extras] * len(prompts),
            cache_salt=body.cache_salt,
            request_id=current_request_id.get(),
        )

    def warn_once(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(message)
            log.warning("%s", message)


def _nested_extras(body: schemas.Body) -> Iterator[str]:
    for name in body.model_fields_set:
        if isinstance(inner := body.__dict__.get(name), schemas.Body):
            yield from (f"{name}.{key}" for key in (*(inner.model_extra or ()), *_nested_extras(inner)))
