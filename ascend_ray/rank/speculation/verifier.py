"""Runs a step with drafts. A draft is accepted only if it is the very token that a plain step would have drawn."""

import numpy as np

from ascend_ray.backends.base import NOT_FINITE
from ascend_ray.models.model import Model
from ascend_ray.protocol.steps import Step, StepResult
from ascend_ray.rank.features.grammars import Constraints
from ascend_ray.rank.features.recurrent_states import RecurrentStates
from ascend_ray.rank.sampling.sampler import Sampler
from ascend_ray.rank.speculation.drafters import NO_GUESS, Drafter, Ran
from ascend_ray.rank.step.buffers import Ints
from ascend_ray.rank.step.forward import Forward, Placing
from ascend_ray.rank.step.request_table import RequestTable


class Verifier:
    """Each draft is a one-token row on its sequence's pages, so the step is a decode like any other.

    Rolling pages back takes nothing: what lies beyond a sequence's length is never read.
    """

    def __init__(
        self,
        model: Model,
        forward: Forward,
        sampler: Sampler,
        req_indices: RequestTable,
        states: RecurrentStates,
        drafter: Drafter,
        constraints: Constraints,
    ) -> None:
        self._model, self._forward, self._sampler, self._requests, self._states = (
            model,
            forward,
            sampler,
            req_indices,
            states,
        )
        self.drafter, self._constraints = drafter, constraints

    def run(self, step: Step, req_indices: Ints, dp_tokens: int) -> StepResult | None:
        """None if there is no draft, and the step should be a plain one."""
        requests, width = self._requests, 1 + step.num_draft_tokens
        drafts = self.drafter.propose(req_indices, step.num_draft_tokens, dp_tokens // width)
        if not (drafted := (drafts[:, 0] != NO_GUESS).nonzero()[0].tolist()):
            return None
        drafts, cached = np.maximum(drafts, 0), requests.cached_len[req_indices]
        requests.token_ids[req_indices[:, None], cached[:, None] + np.arange(1, width)] = drafts
        if self._constraints:
            self._constraints.begin(req_indices, cached + 1, drafts)

        rows, ahead = req_indices.repeat(width), np.tile(np.arange(width, dtype=np.int32), len(req_indices))
        slots = self._states.slots_for_drafts(req_indices, width) if self._states.pools else None
        placing = Placing(ahead) if slots is None else Placing(ahead, slots.flatten(), width)
        hidden, logits = self._forward.run(rows, ones := np.ones_like(rows), dp_tokens, placing=placing)
        logits = self._model.logits(hidden[: len(rows)]) if logits is None else logits[: len(rows)]
        tokens, scores = self._sampler.finish(
            self._sampler.start(logits, rows, cached.repeat(width) + ahead + 1, drafts)
        )

        drawn = np.array(tokens, np.int32).reshape(-1, width)
        kept = 1 + (drawn[:, :-1] == drafts).cumprod(axis=1, dtype=np.int32).sum(axis=1)
        result = StepResult([], num_draft_tokens=step.num_draft_tokens, drafted=drafted)
        for row, (req_index, count) in enumerate(zip(step.req_indices, kept.tolist(), strict=True)):
            own = tokens[row * width :][:count]
            self._sampler.keep(req_index, own)
            result.token_ids.append([token for token in own if token != NOT_FINITE])
            if own[-1] == NOT_FINITE:
                result.not_finite.add(row)
            if row * width in scores:
                result.scores[row] = [scores[row * width + place] for place in range(count)]
            requests.token_ids[req_index, cached[row] + count] = max(own[-1], 0)
        requests.cached_len[req_indices], requests.length[req_indices] = cached + kept, cached + kept + 1
        if slots is not None:
            self._states.after_step(step, cached, slots, kept.tolist())

        if self.drafter.follows_model:
            last_kept = dict(
                zip(step.req_indices, (np.arange(len(req_indices)) * width + kept - 1).tolist(), strict=True)
            )
            back = (ahead - kept.repeat(width)).astype(np.int32)
            self.drafter.follow(Ran(rows, ones, back, drawn.flatten(), hidden, last_kept, dp_tokens, False))
        return result
