"""Gives a prompt's tokens their log-probabilities, however the prompt was cut into steps."""

import math
from typing import NamedTuple

from torch import Tensor

from ascend_ray.models.model import Model
from ascend_ray.protocol.steps import NewRequest, Step, StepResult
from ascend_ray.rank.sampling.sampler import score_tokens
from ascend_ray.rank.sampling.split_vocabulary import SplitVocabulary
from ascend_ray.rank.step.request_table import RequestTable

SCORED_ROWS = 64  # bounds the logits held at once


class _Span(NamedTuple):
    """Prompt tokens from `start` up to `stop` need log-probabilities."""

    start: int
    stop: int
    alternatives: int


class PromptScorer:
    def __init__(self, model: Model, req_indices: RequestTable, vocabulary: SplitVocabulary) -> None:
        self._model, self._requests, self._vocabulary = model, req_indices, vocabulary
        self.pending: dict[int, _Span] = {}  # by request index

    def add_request(self, new_request: NewRequest) -> None:
        self.pending.pop(new_request.req_index, None)
        if new_request.sampling.prompt_logprobs is not None and new_request.scored_len < new_request.prompt_len:
            self.pending[new_request.req_index] = _Span(
                new_request.scored_len, new_request.prompt_len, new_request.sampling.prompt_logprobs
            )

    def score(self, step: Step, hidden: Tensor, result: StepResult) -> None:
        """Call before the requests' caches are counted as longer."""
        first_token = 0
        for row, (req_index, count) in enumerate(zip(step.req_indices, step.counts, strict=True)):
            states, first_token = hidden[first_token : first_token + count], first_token + count
            if (span := self.pending.get(req_index)) is None:
                continue
            predicted = int(self._requests.cached_len[req_index]) + 1  # the token that the first of `states` predicts
            stop = min(span.stop, predicted + count)
            scores = []
            for start in range(max(span.start, predicted), stop, SCORED_ROWS):
                targets = self._requests.token_ids[req_index, start : min(stop, start + SCORED_ROWS)].tolist()
                logits = self._model.logits(states[start - predicted :][: len(targets)])
                scores += score_tokens(self._vocabulary.whole(logits), targets, [span.alternatives] * len(targets))
            result.prompt_scores[row] = scores
            if any(math.isnan(score.logprob) for score in scores):
                result.not_finite.add(row)
            if stop == span.stop:
                del self.pending[req_index]
