"""The JSON of a completion."""

from collections import defaultdict

from ascend_ray.api.common.reply import ChoicesReply
from ascend_ray.api.completions.request import CompletionRequest
from ascend_ray.api.http.errors import Json
from ascend_ray.gateway.gateway import Gateway
from ascend_ray.gateway.requests.events import ChoiceDelta, Text
from ascend_ray.gateway.requests.generation import Generation
from ascend_ray.gateway.text.text_stream import Characters
from ascend_ray.protocol.outputs import TokenLogprobs


class _TokenTexts:
    """Gives each token the characters that it completes, so that tokens join to the text, and their offset in it."""

    def __init__(self) -> None:
        self.characters = Characters()
        self.offset = 0


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, gateway: Gateway, generation: Generation) -> None:
        super().__init__(body, gateway, generation)
        self._with_logprobs = body.logprobs is not None
        self._token_texts: defaultdict[int, _TokenTexts] = defaultdict(_TokenTexts)

    def whole(self, deltas: list[ChoiceDelta]) -> Json:
        return self._whole([*map(self._choice, deltas)])

    def chunks(self, deltas: list[ChoiceDelta]) -> list[Json]:
        return [self._chunk(self._choice(delta)) for delta in deltas]

    def _choice(self, delta: ChoiceDelta) -> Json:
        entry = self._entry(delta) | {"text": ""}
        for event in delta.events:
            if type(event) is Text:
                entry["text"] += event.text
        token_ids: list[int] = delta.token_ids
        scores: list[TokenLogprobs | None] = [*delta.logprobs]
        if delta.is_first:
            choice = self.generation.choices[delta.index]
            prompt = choice.request.prompt
            if self.body.echo:
                entry["text"] = (choice.prompt.text or self.tokenizer.decode(prompt)) + entry["text"]
                token_ids, scores = prompt + token_ids, [None, *choice.prompt_scores, *scores]
            if self.body.return_token_ids:
                entry["prompt_token_ids"] = prompt
            if self.body.prompt_logprobs is not None:
                entry["prompt_logprobs"] = self._prompt_logprobs(choice)
        if self._with_logprobs:
            entry["logprobs"] = self._logprobs(self._token_texts[delta.index], token_ids, scores)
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
