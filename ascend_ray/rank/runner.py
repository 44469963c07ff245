"""Runs steps on one device."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_ray.backends.base import NOT_FINITE
from ascend_ray.config import EngineSettings
from ascend_ray.layers.scope import Declarations
from ascend_ray.messages import Limits, Sampling, Seating, Step, StepResult
from ascend_ray.models.decoder import Decoder
from ascend_ray.parallel.mesh import Mesh
from ascend_ray.rank.batch import Ints
from ascend_ray.rank.forward import Forward
from ascend_ray.rank.sampler import Sampler, score_tokens
from ascend_ray.rank.seats import Seats
from ascend_ray.rank.split_vocabulary import SplitVocabulary

SCORED_ROWS = 64  # bounds the logits held at once while a prompt is scored
_WARM_UP_TOKENS = 32


class _PromptScoring(NamedTuple):
    """Prompt tokens from `start` up to `stop` need log-probabilities."""

    start: int
    stop: int
    alternatives: int


class Runner:
    def __init__(
        self,
        model: Decoder[Any],
        declared: Declarations,
        mesh: Mesh,
        limits: Limits,
        states: Tensor,
        settings: EngineSettings,
    ) -> None:
        """`states` has a row for padding, one for each seat, and one for each snapshot."""
        self._model, self._limits = model, limits
        self._samples = mesh.is_last_stage
        self._serves_gang = declared.has_experts and len(mesh.gang_group) > 1
        self._expert_load = declared.expert_load
        self._seat_states, self._snapshots = states[1:], states[limits.max_sequences :]
        self._seats = Seats(limits)
        self.forward = Forward(model, self._seats, limits, settings)
        self._vocabulary = SplitVocabulary(model.backend, model.vocabulary.share)
        self._sampler = Sampler(model.backend, self._vocabulary, limits.max_sequences)
        self._scoring: dict[int, _PromptScoring] = {}

    def warm_up(self) -> None:
        """Take every path once, so that no request pays for a first use. Runs in page 1, before anyone owns it."""
        limits = self._limits
        length = min(_WARM_UP_TOKENS, limits.max_step_tokens, max(1, limits.max_model_len - 1))
        sampling = Sampling(
            max_tokens=2, temperature=1, top_k=5, top_p=0.9, presence_penalty=1, logprobs=1, prompt_logprobs=1
        )
        seating = Seating(0, [0] * length, length, 0, 1, sampling, 0)
        self.execute(Step([0], [length], [seating], {0: [1] * self._seats.pages.shape[1]}))
        if length < limits.max_model_len:
            self.execute(Step([0], [1], [], {}))
        self.take_expert_load()

    def take_expert_load(self) -> list[int] | None:
        """The tokens that each expert has got since the last call."""
        if self._expert_load is None:
            return None
        load: list[int] = self._expert_load.tolist()
        self._expert_load.zero_()
        return load

    def execute(self, step: Step) -> StepResult:
        state, gang_tokens = self._seats, step.gang_tokens if self._serves_gang else 0
        if not (step.seats or gang_tokens):
            return StepResult([])
        for seating in step.seated:
            self._take_seat(seating)
        for seat, pages in step.new_pages.items():
            state.add_pages(seat, pages)
        for seat, token in step.fed.items():
            state.token_ids[seat, state.cached_len[seat]] = token
        seats, counts = np.array(step.seats, np.int32), np.array(step.counts, np.int32)

        hidden, logits = self.forward.run(seats, counts, gang_tokens, self._serves_gang and step.gang_prefills)
        for seat, snapshot in step.snapshots.items():
            self._snapshots[snapshot] = self._seat_states[seat]

        result = StepResult([[] for _ in step.seats])
        if self._scoring and self._samples:
            self._score_prompts(step, hidden, result)
        state.cached_len[seats] += counts
        rows = np.flatnonzero(state.cached_len[seats] == state.length[seats])  # the others are in mid-prompt
        if len(rows) and self._samples:
            if logits is None or len(rows) < len(seats):
                logits = self._model.logits(hidden[torch.from_numpy(counts.cumsum()[rows] - 1)])
            self._extend(rows.tolist(), seats[rows], logits[: len(rows)], result)
        return result

    def _take_seat(self, seating: Seating) -> None:
        self._seats.take(seating)
        self._sampler.take_seat(seating)
        if seating.snapshot:
            self._seat_states[seating.seat] = self._snapshots[seating.snapshot]
        self._scoring.pop(seating.seat, None)
        if seating.sampling.prompt_logprobs is not None and seating.scored_len < seating.prompt_len:
            scoring = _PromptScoring(seating.scored_len, seating.prompt_len, seating.sampling.prompt_logprobs)
            self._scoring[seating.seat] = scoring

    def _extend(self, rows: list[int], seats: Ints, logits: Tensor, result: StepResult) -> None:
        state = self._seats
        positions = state.length[seats]
        token_ids, scores = self._sampler.sample(logits, seats, positions)
        # A failed sequence gets a placeholder, because its next step may already be on the way.
        state.token_ids[seats, positions] = np.maximum(token_ids, 0)
        state.length[seats] = positions + 1
        for row, token in zip(rows, token_ids, strict=True):
            if token == NOT_FINITE:
                result.not_finite.add(row)
            else:
                result.token_ids[row].append(token)
        result.scores = {rows[index]: [score] for index, score in scores.items()}

    def _score_prompts(self, step: Step, hidden: Tensor, result: StepResult) -> None:
        first_token = 0
        for row, (seat, count) in enumerate(zip(step.seats, step.counts, strict=True)):
            states, first_token = hidden[first_token : first_token + count], first_token + count
            if (scoring := self._scoring.get(seat)) is None:
                continue
            predicted = int(self._seats.cached_len[seat]) + 1  # the token that the first of `states` predicts
            stop = min(scoring.stop, predicted + count)
            scores = []
            for start in range(max(scoring.start, predicted), stop, SCORED_ROWS):
                targets = self._seats.token_ids[seat, start : min(stop, start + SCORED_ROWS)].tolist()
                logits = self._model.logits(states[start - predicted :][: len(targets)])
                scores += score_tokens(self._vocabulary.whole(logits), targets, [scoring.alternatives] * len(targets))
            result.prompt_scores[row] = scores
            if any(math.isnan(score.logprob) for score in scores):
                result.not_finite.add(row)
            if stop == scoring.stop:
                del self._scoring[seat]
