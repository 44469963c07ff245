"""Gives a prompt's tokens their log-probabilities, however the prompt was cut into steps."""

import math
from typing import NamedTuple

from torch import Tensor

from ascend_ray.messages import Seating, Step, StepResult
from ascend_ray.models.model import Model
from ascend_ray.rank.sampler import score_tokens
from ascend_ray.rank.seats import Seats
from ascend_ray.rank.split_vocabulary import SplitVocabulary

SCORED_ROWS = 64  # bounds the logits held at once


class _Span(NamedTuple):
    """Prompt tokens from `start` up to `stop` need log-probabilities."""

    start: int
    stop: int
    alternatives: int


class PromptScorer:
    def __init__(self, model: Model, seats: Seats, vocabulary: SplitVocabulary) -> None:
        self._model, self._seats, self._vocabulary = model, seats, vocabulary
        self.pending: dict[int, _Span] = {}  # by seat

    def take_seat(self, seating: Seating) -> None:
        self.pending.pop(seating.seat, None)
        if seating.sampling.prompt_logprobs is not None and seating.scored_len < seating.prompt_len:
            self.pending[seating.seat] = _Span(seating.scored_len, seating.prompt_len, seating.sampling.prompt_logprobs)

    def score(self, step: Step, hidden: Tensor, result: StepResult) -> None:
        """Call before the seats' caches are counted as longer."""
        first_token = 0
        for row, (seat, count) in enumerate(zip(step.seats, step.counts, strict=True)):
            states, first_token = hidden[first_token : first_token + count], first_token + count
            if (span := self.pending.get(seat)) is None:
                continue
            predicted = int(self._seats.cached_len[seat]) + 1  # the token that the first of `states` predicts
            stop = min(span.stop, predicted + count)
            scores = []
            for start in range(max(span.start, predicted), stop, SCORED_ROWS):
                targets = self._seats.token_ids[seat, start : min(stop, start + SCORED_ROWS)].tolist()
                logits = self._model.logits(states[start - predicted :][: len(targets)])
                scores += score_tokens(self._vocabulary.whole(logits), targets, [span.alternatives] * len(targets))
            result.prompt_scores[row] = scores
            if any(math.isnan(score.logprob) for score in scores):
                result.not_finite.add(row)
            if stop == span.stop:
                del self.pending[seat]
