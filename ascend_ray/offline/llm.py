"""The offline interface, shaped like vLLM's."""

import asyncio
import itertools
import threading
import weakref
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ascend_ray.config import options
from ascend_ray.config.frontend import LLMSettings
from ascend_ray.config.topology import offline_model
from ascend_ray.console import Stopwatch, configure_logging, log, progress
from ascend_ray.errors import RequestError
from ascend_ray.gateway.gateway import Extras
from ascend_ray.gateway.grammars.builder import grammar_spec_of
from ascend_ray.gateway.media.sources import Source, list_media, split_media
from ascend_ray.gateway.requests.generation import Choice
from ascend_ray.gateway.requests.params import SamplingParams, StructuredOutputsParams
from ascend_ray.gateway.tasks.pooling import Input, Pooled, PoolingHandler, PoolingOptions, Vector
from ascend_ray.launch.local_engine import LocalEngine
from ascend_ray.launch.summary import log_summary
from ascend_ray.outputs import (
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from ascend_ray.protocol.outputs import TokenLogprobs

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]

Result = TypeVar("Result")
Prompt = str | dict[str, Any] | list[int]


@dataclass(kw_only=True)
class PoolingParams:
    dimensions: int | None = None
    use_activation: bool | None = None  # false gives embeddings that are not normalised, or logits


class _Read(NamedTuple):
    text: str | None
    token_ids: list[int]
    sources: Sequence[Source] = ()
    resizing: dict[str, Any] | None = None


class LLM:
    """A model in a process of its own, which ends when this object is deleted.

    Takes the settings of docs/options.md as keyword arguments.
    """

    def __init__(self, model: str, **settings: Any) -> None:
        configure_logging()
        stopwatch = Stopwatch()
        checked = options.resolve(LLMSettings, {"model": model, "disable_log_stats": True} | settings)
        if checked.frontend.tool_call_parser or checked.frontend.enable_auto_tool_choice:
            log.warning("The tool options are ignored: LLM returns calls as text")
        self._engine = LocalEngine(offline_model(checked))
        self._loop = asyncio.new_event_loop()
        # On a thread, so that this also works where a loop is already running, as in a notebook.
        threading.Thread(target=_run_loop, args=(self._loop,), name="ascend-ray gateway", daemon=True).start()
        close = weakref.finalize(self, _close, self._engine, self._loop)
        try:
            log_summary(self._engine.load(stopwatch), stopwatch)
            self._gateway = self._wait(self._engine.connect())
        except BaseException:
            close()
            raise
        self._ids = map(str, itertools.count())

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue each prompt: a string, `{"prompt": text}` or `{"prompt_token_ids": ids}`.

        A dict may also have `multi_modal_data` and `mm_processor_kwargs`.
        """
        self._gateway.require("generate")
        return self._run([self._read_prompt(prompt) for prompt in _listed(prompts)], sampling_params, use_tqdm)

    def chat(
        self,
        messages: list[dict[str, Any]] | list[list[dict[str, Any]]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each in a list."""
        conversations: list[Any] = list(messages) if messages and isinstance(messages[0], list) else [messages]
        self._gateway.require("generate")
        model_text, prompts = self._gateway.text, []
        if mm_processor_kwargs and not model_text.media:
            log.warning("mm_processor_kwargs is ignored: the model takes only text")
        for given in conversations:
            conversation, sources = split_media(given) if model_text.media else (given, [])
            text = model_text.template.render(
                conversation,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=chat_template_kwargs,
                template=chat_template,
                with_media=bool(sources),
            )
            token_ids = model_text.tokenizer.encode(text, add_special_tokens=False)
            prompts.append(_Read(text, token_ids, sources, mm_processor_kwargs))
        return self._run(prompts, sampling_params, use_tqdm, is_chat=True)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each prompt. One that is too long is refused, unless `truncate_prompt_tokens` is given."""
        self._gateway.require("embed")
        pooled = self._pool_each(prompts, truncate_prompt_tokens, pooling_params, use_tqdm)
        return self._pooled_outputs(pooled, lambda values: EmbeddingOutput(values.tolist()))

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Each label's probability, for each prompt."""
        self._gateway.require("classify")
        pooled = self._pool_each(prompts, truncate_prompt_tokens, pooling_params, use_tqdm)
        return self._pooled_outputs(pooled, lambda values: ClassificationOutput(values.tolist()))

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document answers the one query, or its own."""
        self._gateway.require("embed", "classify")
        left, right = _listed(queries), _listed(documents)
        if not all(isinstance(text, str) for text in left + right):
            raise RequestError("queries and documents must be strings")
        count = len(right) + len(left) * (self._gateway.text.task.kind == "embed")
        pooled = self._pool(
            lambda pooler: pooler.score(left, right), count, truncate_prompt_tokens, pooling_params, use_tqdm
        )
        return self._pooled_outputs(pooled, lambda values: ScoringOutput(float(values[0])))

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, from transformers."""
        return self._gateway.text.tokenizer.hf

    def get_default_sampling_params(self) -> SamplingParams:
        """What is used when none are given: the model's generation_config.json."""
        return SamplingParams(**self._gateway.text.sampling_defaults)

    def _read_prompt(self, prompt: Prompt) -> _Read:
        if isinstance(prompt, str):
            return _Read(prompt, self._gateway.text.tokenizer.encode(prompt, add_special_tokens=True))
        if isinstance(prompt, list):
            return _Read(None, prompt)
        if isinstance(prompt, dict) and "multi_modal_data" in prompt and self._gateway.text.media:
            rest = dict(prompt)
            sources, resizing = list_media(rest.pop("multi_modal_data") or {}), rest.pop("mm_processor_kwargs", None)
            return self._read_prompt(rest)._replace(sources=sources, resizing=resizing)
        if isinstance(prompt, dict) and prompt.keys() == {"prompt"}:
            return self._read_prompt(prompt["prompt"])
        if isinstance(prompt, dict) and prompt.keys() - {"prompt"} == {"prompt_token_ids"}:
            return _Read(prompt.get("prompt"), list(prompt["prompt_token_ids"]))
        found = f"the keys {list(prompt)}" if isinstance(prompt, dict) else type(prompt).__name__
        raise RequestError(f'a prompt is a string, {{"prompt": text}} or {{"prompt_token_ids": ids}}, not {found}')

    def _read_input(self, prompt: Prompt) -> Input:
        if isinstance(prompt, dict) and prompt.keys() == {"prompt"}:
            prompt = prompt["prompt"]
        if isinstance(prompt, str):
            return prompt
        if (read := self._read_prompt(prompt)).sources:
            raise RequestError("only text can be embedded or classified", "multi_modal_data")
        return read.token_ids

    def _pool_each(
        self, prompts: Prompt | Sequence[Prompt], truncate: int | None, params: PoolingParams | None, show: bool
    ) -> list[Pooled]:
        inputs = [self._read_input(prompt) for prompt in _listed(prompts)]
        return self._pool(lambda pooler: pooler.pool(inputs), len(inputs), truncate, params, show)

    def _pool(
        self,
        run: Callable[[PoolingHandler], Coroutine[Any, Any, list[Pooled]]],
        count: int,
        truncate: int | None,
        params: PoolingParams | None,
        show_progress: bool,
    ) -> list[Pooled]:
        chosen = PoolingOptions(truncate=truncate, **vars(params or PoolingParams()))
        with progress("Reading", count, show=bool(show_progress)) as advance:
            return self._wait(run(PoolingHandler(self._gateway, chosen, advance))) if count else []

    def _pooled_outputs(
        self, pooled: list[Pooled], output: Callable[[Vector], Result]
    ) -> list[PoolingRequestOutput[Result]]:
        return [PoolingRequestOutput(next(self._ids), each.token_ids, output(each.values)) for each in pooled]

    def _run(
        self,
        prompts: Sequence[_Read],
        given: SamplingParams | Sequence[SamplingParams] | None,
        show_progress: bool,
        is_chat: bool = False,
    ) -> list[RequestOutput]:
        given = self.get_default_sampling_params() if given is None else given
        params = [given] * len(prompts) if isinstance(given, SamplingParams) else list(given)
        if len(params) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(params)} sampling_params")
        if not prompts:
            return []
        with progress("Generating", sum(own.n for own in params), show=bool(show_progress)) as advance:
            choices = iter(self._wait(self._generate(prompts, params, advance, is_chat)))
        return [
            self._request_output(prompt.text, [next(choices) for _ in range(own.n)])
            for prompt, own in zip(prompts, params, strict=True)
        ]

    async def _generate(
        self,
        prompts: Sequence[_Read],
        params: list[SamplingParams],
        advance: Callable[[int], None],
        is_chat: bool,
    ) -> list[Choice]:
        gateway, expanded, extras = self._gateway, [], []
        reasoning, reader = gateway.text.reasoning if is_chat else None, gateway.text.media
        for (text, token_ids, sources, resizing), own in zip(prompts, params, strict=True):
            spec = own.structured_outputs and grammar_spec_of(own.structured_outputs, "structured_outputs")
            extra = Extras(await gateway.grammars.build(spec, reasoning, text or "") if spec else None)
            if reader and sources:
                token_ids, media = await reader.expand(token_ids, list(sources), gateway.rules.max_model_len, resizing)
                extra = extra._replace(media=media)
            expanded.append(token_ids)
            extras.append(extra)
        generation = gateway.start(expanded, params, extras)
        try:
            async for changed in generation.changes():
                advance(sum(choice.finish_reason is not None for choice in changed.values()))
        finally:
            self._gateway.cancel(generation)
        return generation.choices

    def _wait(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this stops the work too
            del future  # or an error and this frame would keep each other, and so the model, alive

    def _request_output(self, text: str | None, choices: list[Choice]) -> RequestOutput:
        first, outputs = choices[0], []
        for index, choice in enumerate(choices):
            scored = choice.params.logprobs is not None
            outputs.append(
                CompletionOutput(
                    index=index,
                    text=choice.read().text,
                    token_ids=choice.token_ids,
                    cumulative_logprob=sum(score.logprob for score in choice.scores) if scored else None,
                    logprobs=self._logprobs(choice.token_ids, choice.scores) if scored else None,
                    finish_reason=choice.finish_reason,
                    stop_reason=choice.stop_reason,
                )
            )
        prompt_ids, prompt_logprobs = first.request.prompt, None
        if first.params.prompt_logprobs is not None:
            prompt_logprobs = [None, *self._logprobs(prompt_ids[1:], first.prompt_scores)]
        return RequestOutput(next(self._ids), text, prompt_ids, prompt_logprobs, outputs, first.cached_tokens)

    def _logprobs(self, token_ids: list[int], scores: list[TokenLogprobs]) -> list[dict[int, Logprob]]:
        label = self._gateway.text.tokenizer.token_label
        return [
            {token: Logprob(logprob, rank, label(token)) for token, logprob, rank in score.ranked(chosen)}
            for chosen, score in zip(token_ids, scores, strict=True)
        ]


def _listed(prompts: Prompt | Sequence[Prompt]) -> list[Any]:
    is_single = isinstance(prompts, str | dict) or (len(prompts) > 0 and isinstance(prompts[0], int))
    return [prompts] if is_single else list(prompts)


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    try:
        loop.run_forever()
    finally:
        loop.close()


def _close(engine: LocalEngine, loop: asyncio.AbstractEventLoop) -> None:
    engine.close()
    loop.call_soon_threadsafe(engine.disconnect)
    loop.call_soon_threadsafe(loop.call_soon, loop.stop)  # one turn later, when the socket has closed
