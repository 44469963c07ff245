"""The JSON of completions and chat completions. A whole reply is built from the same pieces as a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

from ascend_ray.api import schemas
from ascend_ray.api.chat.chat_form import ChatForm
from ascend_ray.gateway.requests.generation import Choice, ChoiceDelta, Generation
from ascend_ray.gateway.text.chat_template import text_of
from ascend_ray.gateway.text.text_stream import Characters
from ascend_ray.gateway.text.tokenizer import Tokenizer
from ascend_ray.protocol.outputs import TokenLogprobs

Json = dict[str, Any]


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, body: schemas.GenerationRequest, generation: Generation, model: str, tokenizer: Tokenizer
    ) -> None:
        self.body = body
        self.generation = generation
        self.tokenizer = tokenizer
        self._head = {"id": f"{self.id_prefix}-{generation.request_id}", "created": int(time.time()), "model": model}

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def chunks(self, index: int, choice: Choice) -> list[Json]:
        """The events for what `choice` has gained."""

    def closing_chunks(self) -> list[Json]:
        if not self.body.stream_options.include_usage:
            return []
        return [{**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}]

    def _whole(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _chunk(self, entry: Json) -> Json:
        chunk = {**self._head, "object": self.chunk_object, "choices": [entry]}
        if (options := self.body.stream_options).include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def _entry(self, index: int, choice: Choice, delta: ChoiceDelta) -> Json:
        entry: Json = {"index": index, "logprobs": None, "finish_reason": choice.finish_reason}
        if choice.finish_reason:
            entry["stop_reason"] = choice.stop_reason
        if self.body.return_token_ids:
            entry["token_ids"] = delta.token_ids
        return entry

    def _usage(self) -> Json:
        firsts = [choice for choice in self.generation.choices if choice.request.choice == 0]  # a prompt counts once
        prompt = sum(len(choice.request.prompt) for choice in firsts)
        completion = sum(len(choice.token_ids) for choice in self.generation.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
        }

    def _label(self, token: int) -> str:
        return f"token_id:{token}" if self.body.return_tokens_as_token_ids else self.tokenizer.token_label(token)

    def _prompt_logprobs(self, choice: Choice) -> list[Json | None]:
        entries: list[Json | None] = [None]
        for chosen, score in zip(choice.request.prompt[1:], choice.prompt_scores, strict=True):
            entries.append(
                {
                    str(token): {"logprob": logprob, "rank": rank, "decoded_token": self._label(token)}
                    for token, logprob, rank in score.ranked(chosen)
                }
            )
        return entries


class _TokenTexts:
    """Gives each token the characters that it completes, so that tokens join to the text, and their offset in it."""

    def __init__(self) -> None:
        self.characters = Characters()
        self.offset = 0


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self,
        body: schemas.CompletionRequest,
        generation: Generation,
        model: str,
        tokenizer: Tokenizer,
        prompt_texts: list[str | None],
    ) -> None:
        super().__init__(body, generation, model, tokenizer)
        self._with_logprobs = body.logprobs is not None
        self._prompt_texts = prompt_texts
        self._token_texts: defaultdict[int, _TokenTexts] = defaultdict(_TokenTexts)

    def whole(self) -> Json:
        return self._whole([self._choice(index, choice) for index, choice in enumerate(self.generation.choices)])

    def chunks(self, index: int, choice: Choice) -> list[Json]:
        return [self._chunk(self._choice(index, choice))]

    def _choice(self, index: int, choice: Choice) -> Json:
        delta, prompt = choice.read(), choice.request.prompt
        entry = self._entry(index, choice, delta)
        entry["text"] = delta.text
        token_ids: list[int] = delta.token_ids
        scores: list[TokenLogprobs | None] = [*delta.scores]
        if delta.is_first:
            if self.body.echo:
                entry["text"] = (self._prompt_texts[choice.prompt_index] or self.tokenizer.decode(prompt)) + delta.text
                token_ids, scores = prompt + token_ids, [None, *choice.prompt_scores, *scores]
            if self.body.return_token_ids:
                entry["prompt_token_ids"] = prompt
            if self.body.prompt_logprobs is not None:
                entry["prompt_logprobs"] = self._prompt_logprobs(choice)
        if self._with_logprobs:
            entry["logprobs"] = self._logprobs(self._token_texts[index], token_ids, scores)
        return entry

    def _logprobs(self, texts: _TokenTexts, token_ids: list[int], scores: list[TokenLogprobs | None]) -> Json:
        tokens, offsets, alternatives = [], [], []
        for chosen, score in zip(token_ids, scores, strict=True):
            text = texts.characters.feed(self.tokenizer.token_bytes(chosen))
            tokens.append(self._label(chosen) if self.body.return_tokens_as_token_ids else text)
            offsets.append(texts.offset)
            texts.offset += len(text)
            top = None
            if score:
                top = {tokens[-1]: score.logprob}
                for token, logprob, _ in score.ranked(chosen)[1:]:
                    top.setdefault(self._label(token), logprob)
            alternatives.append(top)
        logprobs = [score.logprob if score else None for score in scores]
        return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": alternatives, "text_offset": offsets}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, body: schemas.ChatRequest, generation: Generation, form: ChatForm, model: str, tokenizer: Tokenizer
    ) -> None:
        super().__init__(body, generation, model, tokenizer)
        self._parsers = [form.new_parser() for _ in generation.choices]
        self._is_named = isinstance(body.tool_choice, dict)
        self._may_call_again = body.parallel_tool_calls
        self._with_logprobs = body.logprobs
        last = body.messages[-1]
        self._is_opened = False
        self._role = "assistant" if body.add_generation_prompt else last.role
        self._opening = text_of(last.content or "") if body.echo and last.role == self._role else ""

    def whole(self) -> Json:
        choices = []
        for index, choice in enumerate(self.generation.choices):
            delta = choice.read()
            message: Json = {"role": self._role, "content": "", "refusal": None} | self._message(
                index, choice, delta.text
            )
            message["content"] = self._opening + message["content"]
            if not message["content"] and message.keys() & {"tool_calls", "reasoning"}:
                message["content"] = None
            for call in message.get("tool_calls", ()):
                del call["index"]
            choices.append(self._choice(index, choice, delta) | {"message": message})
        reply, first = self._whole(choices), self.generation.choices[0]
        if self.body.return_token_ids:
            reply["prompt_token_ids"] = first.request.prompt
        if self.body.prompt_logprobs is not None:
            reply["prompt_logprobs"] = self._prompt_logprobs(first)
        return reply

    def chunks(self, index: int, choice: Choice) -> list[Json]:
        delta, chunks = choice.read(), []
        if not self._is_opened:  # all at once: the openai client fails on a choice that appears before an earlier one
            self._is_opened = True
            opening = {"delta": {"role": self._role, "content": self._opening}, "logprobs": None, "finish_reason": None}
            chunks = [self._chunk({"index": each} | opening) for each in range(len(self.generation.choices))]
            if self.body.return_token_ids:
                for chunk in chunks:
                    chunk["prompt_token_ids"] = choice.request.prompt
        message = self._message(index, choice, delta.text)
        return [*chunks, self._chunk(self._choice(index, choice, delta) | {"delta": message})]

    def _message(self, index: int, choice: Choice, text: str) -> Json:
        """What `text` adds to the message."""
        if not (parser := self._parsers[index]):
            return {"content": text}
        message: Json = {}
        calls: dict[int, Json] = {}
        number = parser.calls - 1 if self._may_call_again else min(0, parser.calls - 1)
        for kind, piece in parser.feed(text, choice.finish_reason is not None):
            if kind == "call":
                number += 1
                calls[number] = {"index": number, "id": new_call_id(), "type": "function"}
                calls[number]["function"] = {"name": piece, "arguments": ""}
            elif kind == "arguments":
                call = calls.setdefault(number, {"index": number, "function": {"arguments": ""}})
                call["function"]["arguments"] += piece
            else:
                message[kind] = message.get(kind, "") + piece
        if "reasoning" in message:
            message["reasoning_content"] = message["reasoning"]  # DeepSeek's name for it, and vLLM's earlier one
        return message | ({"tool_calls": [*calls.values()]} if calls else {})

    def _choice(self, index: int, choice: Choice, delta: ChoiceDelta) -> Json:
        entry = self._entry(index, choice, delta)
        if choice.finish_reason == "stop" and (parser := self._parsers[index]) and parser.calls and not self._is_named:
            entry["finish_reason"] = "tool_calls"
        if self._with_logprobs:
            content = [
                self._scored(token, score.logprob)
                | {"top_logprobs": list(map(self._scored, score.top_ids, score.top_logprobs))}
                for token, score in zip(delta.token_ids, delta.scores, strict=True)
            ]
            entry["logprobs"] = {"content": content, "refusal": None}
        return entry

    def _scored(self, token: int, logprob: float) -> Json:
        return {"token": self._label(token), "logprob": logprob, "bytes": list(self.tokenizer.token_bytes(token))}
