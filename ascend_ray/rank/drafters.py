"""Guess each sequence's next tokens. A wrong guess costs time, and never changes a reply.

Every rank of a tensor group guesses for itself, so a guess may depend on nothing but the sequence.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_ray.config.engine import Speculation
from ascend_ray.messages import Limits
from ascend_ray.models.decoder import DraftHead
from ascend_ray.rank.batch import Ints
from ascend_ray.rank.forward import Forward, Placing
from ascend_ray.rank.sampler import Sampler
from ascend_ray.rank.seats import Seats

NO_GUESS = -1


class Ran(NamedTuple):
    """What the model has just run. The seats already count the tokens that it kept."""

    seats: Ints  # this and the next two: by row
    counts: Ints
    ahead: Ints
    next_tokens: Ints  # this and the next: by token
    hidden: Tensor
    last_kept: dict[int, int]  # by seat, a place among those tokens
    gang_tokens: int
    gang_prefills: bool


class Drafter:
    follows_model = False

    def propose(self, seats: Ints, depth: int, gang_sequences: int) -> Ints:
        """[sequences, depth], with NO_GUESS in the rows that have none."""
        raise NotImplementedError

    def follow(self, ran: Ran) -> None:
        """After every step, if it `follows_model`."""


class NgramDrafter(Drafter):
    """Finds where the sequence's last tokens came before, and guesses that it goes on as it did there."""

    def __init__(self, state: Seats, speculation: Speculation) -> None:
        self._state, self._shortest, self._longest = state, speculation.prompt_lookup_min, speculation.prompt_lookup_max

    def propose(self, seats: Ints, depth: int, gang_sequences: int) -> Ints:
        drafts = np.full((len(seats), depth), NO_GUESS, np.int32)
        for row, seat in enumerate(seats.tolist()):
            tokens = self._state.token_ids[seat, : self._state.length[seat]]
            if (end := self._find_match(tokens)) is not None:
                drafts[row] = np.resize(tokens[end + 1 :][:depth], depth)  # a short rest is a loop, so it repeats
        return drafts

    def _find_match(self, tokens: Ints) -> int | None:
        """Where the latest of the longest matches ends."""
        [ends], size = (tokens[:-1] == tokens[-1]).nonzero(), 1
        while len(ends) and size < min(self._longest, len(tokens) - 1):
            longer = ends[(ends >= size) & (tokens[ends - size] == tokens[-1 - size])]
            if not len(longer):
                break
            ends, size = longer, size + 1
        return int(ends[-1]) if len(ends) and size >= self._shortest else None


class HeadDrafter(Drafter):
    """The head's cache lies in the sequence's own pages, and its entry at a position has seen the token after it.

    So a shared prefix's last entry may have seen another sequence's token, which only makes a guess a little worse.
    """

    follows_model = True

    def __init__(self, head: DraftHead, forward: Forward, sampler: Sampler, state: Seats, limits: Limits) -> None:
        self._head, self._forward, self._sampler, self._state = head, forward, sampler, state
        self._device, shape = head.backend.device, (limits.max_sequences, head.config.hidden_size)
        self._latest = torch.zeros(shape, dtype=head.backend.activation_dtype, device=self._device)  # by seat

    def follow(self, ran: Ran) -> None:
        tokens = len(ran.next_tokens)
        fed, inputs = self._upload(ran.next_tokens), self._head.read(ran.hidden[:tokens]) if tokens else None
        gang = ran.gang_tokens, ran.gang_prefills
        states = self._forward.run(ran.seats, ran.counts, *gang, fed, Placing(ran.ahead), inputs)[0]
        if ran.last_kept:
            self._latest[list(ran.last_kept)] = states[list(ran.last_kept.values())]

    def propose(self, seats: Ints, depth: int, gang_sequences: int) -> Ints:
        drafts, ones = np.zeros((len(seats), depth), np.int32), np.ones_like(seats)
        states, lengths = self._latest[seats.tolist()], self._state.length[seats]
        for place in range(depth):
            if place:
                fed, placing = self._upload(drafts[:, place - 1]), Placing(place - 1)
                states = self._forward.run(seats, ones, gang_sequences, False, fed, placing, states)[0][: len(seats)]
            if len(seats):
                drafts[:, place] = self._sampler.guess(
                    self._head.logits(states), seats, lengths + place, self._head.token_ids
                )
        return drafts

    def _upload(self, token_ids: Ints) -> Tensor:
        return torch.from_numpy(token_ids.astype(np.int32)).to(self._device)
