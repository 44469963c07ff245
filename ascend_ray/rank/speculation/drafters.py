"""Guess each sequence's next tokens. A wrong guess costs time, and never changes a reply.

Every rank of a tensor group guesses for itself, so a guess may depend on nothing but the sequence.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_ray.config.engine import Speculation
from ascend_ray.models.decoder import DraftHead
from ascend_ray.protocol.limits import Limits
from ascend_ray.rank.sampling.sampler import Sampler
from ascend_ray.rank.step.buffers import Ints
from ascend_ray.rank.step.forward import Forward, Placing
from ascend_ray.rank.step.request_table import RequestTable

NO_GUESS = -1


class Ran(NamedTuple):
    """What the model has just run. The request table already counts the tokens that it kept."""

    req_indices: Ints  # this and the next two: by row
    counts: Ints
    ahead: Ints
    next_tokens: Ints  # this and the next: by token
    hidden: Tensor
    last_kept: dict[int, int]  # by request index, a place among those tokens
    dp_tokens: int
    dp_prefills: bool


class Drafter:
    follows_model = False

    def propose(self, req_indices: Ints, num_draft_tokens: int, dp_sequences: int) -> Ints:
        """[sequences, depth], with NO_GUESS in the rows that have none."""
        raise NotImplementedError

    def follow(self, ran: Ran) -> None:
        """After every step, if it `follows_model`."""


class NgramDrafter(Drafter):
    """Finds where the sequence's last tokens came before, and guesses that it goes on as it did there."""

    def __init__(self, requests: RequestTable, speculation: Speculation) -> None:
        self._requests, self._shortest, self._longest = (
            requests,
            speculation.prompt_lookup_min,
            speculation.prompt_lookup_max,
        )

    def propose(self, req_indices: Ints, num_draft_tokens: int, dp_sequences: int) -> Ints:
        drafts = np.full((len(req_indices), num_draft_tokens), NO_GUESS, np.int32)
        for row, req_index in enumerate(req_indices.tolist()):
            tokens = self._requests.token_ids[req_index, : self._requests.length[req_index]]
            if (end := self._find_match(tokens)) is not None:
                drafts[row] = np.resize(
                    tokens[end + 1 :][:num_draft_tokens], num_draft_tokens
                )  # a short rest is a loop, so it repeats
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

    def __init__(
        self, head: DraftHead, forward: Forward, sampler: Sampler, requests: RequestTable, limits: Limits
    ) -> None:
        self._head, self._forward, self._sampler, self._requests = head, forward, sampler, requests
        self._device, shape = head.backend.device, (limits.max_sequences, head.config.hidden_size)
        self._latest = torch.zeros(shape, dtype=head.backend.activation_dtype, device=self._device)  # by request index

    def follow(self, ran: Ran) -> None:
        tokens = len(ran.next_tokens)
        fed, inputs = self._upload(ran.next_tokens), self._head.read(ran.hidden[:tokens]) if tokens else None
        dp = ran.dp_tokens, ran.dp_prefills
        states = self._forward.run(ran.req_indices, ran.counts, *dp, fed, Placing(ran.ahead), inputs)[0]
        if ran.last_kept:
            self._latest[list(ran.last_kept)] = states[list(ran.last_kept.values())]

    def propose(self, req_indices: Ints, num_draft_tokens: int, dp_sequences: int) -> Ints:
        drafts, ones = np.zeros((len(req_indices), num_draft_tokens), np.int32), np.ones_like(req_indices)
        states, lengths = self._latest[req_indices.tolist()], self._requests.length[req_indices]
        for place in range(num_draft_tokens):
            if place:
                fed, placing = self._upload(drafts[:, place - 1]), Placing(place - 1)
                states = self._forward.run(req_indices, ones, dp_sequences, False, fed, placing, states)[0][
                    : len(req_indices)
                ]
            if len(req_indices):
                drafts[:, place] = self._sampler.guess(
                    self._head.logits(states), req_indices, lengths + place, self._head.token_ids
                )
        return drafts

    def _upload(self, token_ids: Ints) -> Tensor:
        return torch.from_numpy(token_ids.astype(np.int32)).to(self._device)
