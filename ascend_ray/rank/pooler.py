"""Turns a prompt's hidden states into a vector, however the prompt was cut into steps."""

import numpy as np
import torch
from torch import Tensor

from ascend_ray.messages import Sampling, Seating, Step, StepResult
from ascend_ray.models.model import Model
from ascend_ray.rank.seats import Seats
from ascend_ray.rank.split_vocabulary import SplitVocabulary


class Pooler:
    def __init__(self, model: Model, seats: Seats, vocabulary: SplitVocabulary) -> None:
        self._model, self._seats, self._vocabulary = model, seats, vocabulary
        self._wishes: dict[int, Sampling] = {}
        self._so_far: dict[int, Tensor] = {}

    def take_seat(self, seating: Seating) -> None:
        self._wishes[seating.seat] = seating.sampling
        self._so_far.pop(seating.seat, None)

    def pool(self, step: Step, hidden: Tensor, result: StepResult) -> None:
        """Call before the seats' caches are counted as longer."""
        vectors = {}
        chunks = hidden[: sum(step.counts)].float().split(step.counts)
        for row, (seat, states) in enumerate(zip(step.seats, chunks, strict=True)):
            length = int(self._seats.length[seat])
            if is_done := self._seats.cached_len[seat] + len(states) == length:
                result.token_ids[row].append(0)  # ends the sequence, which has no room for it
            if self._wishes[seat].pooling == "all":
                self._report(result, row, states)
            else:
                self._so_far[seat] = self._fold(seat, states, length)
                if is_done:
                    vectors[row] = self._so_far.pop(seat)
        if vectors:
            labels = self._wishes[step.seats[0]].label_tokens
            for row, vector in zip(vectors, self._project(torch.stack([*vectors.values()]), labels).cpu(), strict=True):
                self._report(result, row, vector)

    def _fold(self, seat: int, states: Tensor, length: int) -> Tensor:
        earlier = self._so_far.get(seat)
        match self._wishes[seat].pooling:
            case "first":
                return states[0].clone() if earlier is None else earlier
            case "mean":
                return states.sum(0) / length + (0 if earlier is None else earlier)
            case "max":
                return states.amax(0) if earlier is None else states.amax(0).maximum(earlier)
        return states[-1]

    def _project(self, vectors: Tensor, label_tokens: tuple[int, ...]) -> Tensor:
        model = self._model
        if label_tokens:
            return self._vocabulary.whole(model.logits(vectors.to(model.backend.activation_dtype)))[:, label_tokens]
        for layer in model.projections:
            vectors = layer(vectors)
        return vectors

    def _report(self, result: StepResult, row: int, values: Tensor) -> None:
        numbers = values.cpu().numpy()
        result.pooled[row] = numbers.tobytes()
        if not np.isfinite(numbers).all():
            result.not_finite.add(row)
