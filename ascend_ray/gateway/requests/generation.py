"""A request as the gateway sees it: the engine's tokens, turned into text and trimmed to the stop."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple

from ascend_ray.errors import EngineError
from ascend_ray.gateway.requests.params import SamplingParams, stop_strings
from ascend_ray.gateway.text.text_stream import Characters, StopScanner
from ascend_ray.gateway.text.tokenizer import Tokenizer
from ascend_ray.protocol.outputs import SequenceOutput, TokenLogprobs
from ascend_ray.protocol.requests import SequenceRequest


class ChoiceDelta(NamedTuple):
    """What a choice has gained since it was last read."""

    text: str
    token_ids: list[int]
    scores: list[TokenLogprobs]
    is_first: bool


class Choice:
    def __init__(
        self,
        request: SequenceRequest,
        prompt_index: int,
        params: SamplingParams,
        tokenizer: Tokenizer,
        shown_ids: frozenset[int] = frozenset(),
    ) -> None:
        self.request = request
        self.prompt_index = prompt_index
        self.token_ids: list[int] = []
        self.scores: list[TokenLogprobs] = []
        self.prompt_scores: list[TokenLogprobs] = []
        self.pooled: list[bytes] = []
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.params = params
        self._tokenizer = tokenizer
        self._shown_ids = shown_ids
        self._characters = Characters()
        stops = stop_strings(params)
        self._scanner = StopScanner(stops, include_stop=params.include_stop_str_in_output) if stops else None
        self._unread_text: list[str] = []
        self._read_tokens = 0

    def update(self, output: SequenceOutput) -> None:
        if output.admission and not self.token_ids:  # a later one comes from resuming elsewhere
            self.cached_tokens = output.admission.cached_tokens
            self.pooled = []  # a prompt that is resumed is read again
        if output.pooled:
            self.pooled.append(output.pooled)
        if output.prompt_scores:
            self.prompt_scores += output.prompt_scores
        for index, token in enumerate(output.token_ids):
            self.token_ids.append(token)
            if output.scores:
                self.scores.append(output.scores[index])
            if self.params.detokenize and self._add_text(token):
                self.finish_reason = "stop"
                return
        if output.finish_reason:
            self.finish_reason = output.finish_reason
            if self._scanner:
                self._unread_text.append(self._scanner.held)
            if output.finish_reason == "stop" and self.token_ids[-1] in (self.params.stop_token_ids or ()):
                self.stop_reason = self.token_ids[-1]

    def read(self) -> ChoiceDelta:
        start, self._read_tokens = self._read_tokens, len(self.token_ids)
        text = "".join(self._unread_text)
        self._unread_text.clear()
        return ChoiceDelta(text, self.token_ids[start:], self.scores[start:], is_first=start == 0)

    def _add_text(self, token: int) -> bool:
        """Return whether the token completes a stop string."""
        params = self.params
        if params.skip_special_tokens and token in self._tokenizer.special_ids and token not in self._shown_ids:
            return False
        if token in self.request.sampling.stop_token_ids and not params.include_stop_str_in_output:
            return False
        text = self._characters.feed(self._tokenizer.token_bytes(token))
        if self._scanner:
            text, self.stop_reason = self._scanner.feed(text, may_stop=len(self.token_ids) > params.min_tokens)
        self._unread_text.append(text)
        return self.stop_reason is not None


class Generation:
    """The choices of one request, prompt by prompt."""

    def __init__(self, choices: list[Choice], request_id: str = "") -> None:
        self.choices, self.request_id = choices, request_id
        self._changed: dict[int, Choice] = {}
        self._error: EngineError | None = None
        self._wake = asyncio.Event()

    async def changes(self) -> AsyncIterator[dict[int, Choice]]:
        """Yield the choices with something to read, by index. A slow reader gets fewer, larger pieces."""
        unfinished = len(self.choices)
        while unfinished:
            await self._wake.wait()
            self._wake.clear()
            if self._error:
                raise self._error
            changed, self._changed = self._changed, {}
            unfinished -= sum(choice.finish_reason is not None for choice in changed.values())
            yield changed

    async def finish(self) -> None:
        async for _ in self.changes():
            pass

    def announce(self, index: int) -> None:
        self._changed[index] = self.choices[index]
        self._wake.set()

    def fail(self, error: EngineError) -> None:
        self._error = error
        self._wake.set()
