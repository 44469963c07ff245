"""Runs steps on one device."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_ray.backends.base import NOT_FINITE
from ascend_ray.checkpoint.task import Task
from ascend_ray.config.engine import EngineSettings
from ascend_ray.layers.scope import Declarations
from ascend_ray.models.model import Model
from ascend_ray.parallel.mesh import Mesh
from ascend_ray.protocol.limits import Limits
from ascend_ray.protocol.requests import Sampling
from ascend_ray.protocol.steps import NewRequest, Step, StepResult
from ascend_ray.rank.features.grammars import Constraints
from ascend_ray.rank.features.media import MediaTable
from ascend_ray.rank.features.pooling import Pooler
from ascend_ray.rank.features.prompt_logprobs import PromptScorer
from ascend_ray.rank.features.recurrent_states import RecurrentStates
from ascend_ray.rank.features.speech import SpeechRules
from ascend_ray.rank.profile import Profile
from ascend_ray.rank.sampling.sampler import Sampler, SamplerOutput
from ascend_ray.rank.sampling.split_vocabulary import SplitVocabulary
from ascend_ray.rank.speculation.drafters import Drafter, HeadDrafter, NgramDrafter, Ran
from ascend_ray.rank.speculation.verifier import Verifier
from ascend_ray.rank.step.buffers import Ints
from ascend_ray.rank.step.forward import Forward
from ascend_ray.rank.step.request_table import RequestTable
from ascend_ray.rank.transfer.connector import KVConnector

_WARM_UP_TOKENS = 32
_STEPS_PER_LOAD_READ = 64  # on a card, where reading the experts' load stalls the device


class _Unfinished(NamedTuple):
    """A step whose tokens may still be on the device."""

    result: StepResult
    deliver: Callable[[StepResult], None]
    rows: list[int]
    sampled: SamplerOutput | None


class Runner:
    def __init__(
        self,
        model: Model,
        declared: Declarations,
        mesh: Mesh,
        limits: Limits,
        states: list[Tensor],
        settings: EngineSettings,
        task: Task,
    ) -> None:
        self._model, self._limits = model, limits
        self._samples = mesh.is_last_stage and not task.pooling
        self._in_dp_group = declared.has_experts and len(mesh.dp_group) > 1
        self._expert_load = declared.expert_load
        self._states = RecurrentStates(states, limits)
        self._steps_unread = 0
        self._unfinished: _Unfinished | None = None
        self._requests = RequestTable(limits)
        overlaps = settings.parallel.enable_dbo and declared.has_experts and len(mesh.expert_group) > 1
        self.forward = Forward(model, self._requests, limits, settings, overlaps=overlaps)
        self._vocabulary = SplitVocabulary(model.backend, model.vocabulary.share)
        self._sampler = Sampler(model.backend, self._vocabulary, limits.max_sequences, limits.max_rows)
        self.constraints = self._sampler.constraints = Constraints(
            self._requests.token_ids, model.vocabulary.share.own, model.backend, samples=self._samples
        )
        self._task = task
        self._pooler = Pooler(model, self._requests, self._vocabulary) if task.pooling and mesh.is_last_stage else None
        self._speech = SpeechRules(task.speech, self._requests, model.backend.device) if task.speech else None
        reader = model.media_reader()
        self._media = MediaTable(reader, self._requests, encodes=mesh.is_first_stage) if reader else None
        self._scorer = PromptScorer(model, self._requests, self._vocabulary)
        self.connector: KVConnector | None = None
        self.profile: Profile | None = None
        self._forwards = [self.forward]
        self.verifier: Verifier | None = None
        if speculation := settings.speculation:
            drafter: Drafter = NgramDrafter(self._requests, speculation)
            if head := model.draft_head:
                self._forwards.append(Forward(head, self._requests, limits, settings, overlaps=False))
                drafter = HeadDrafter(head, self._forwards[1], self._sampler, self._requests, limits)
            self.verifier = Verifier(
                model, self.forward, self._sampler, self._requests, self._states, drafter, self.constraints
            )

    def capture_graphs(self) -> list[str]:
        query_lens = (
            [1 + num_draft_tokens for num_draft_tokens in self._limits.draft_lengths] if self._states.pools else []
        )
        sizes = self._model.backend.graph_sizes(self._limits.max_rows, len(self._forwards) + len(query_lens))
        notices = self.forward.capture_graphs(sizes, query_lens)
        return notices + [notice for head in self._forwards[1:] for notice in head.capture_graphs(sizes, [])]

    def use_graphs(self, sizes: list[int]) -> None:
        for forward in self._forwards:
            forward.graph_sizes = sizes

    def distrust_graphs(self) -> None:
        for forward in self._forwards:
            forward.distrust_graphs()

    def bind_thread(self) -> None:
        self._model.backend.bind_thread()

    def warm_up(self) -> None:
        """Take every path once, so that no request pays for a first use."""
        if (room := self._limits.max_model_len - self._rehearse_prompt()) > 0 and not self._task.pooling:
            num_draft_tokens = min(room, self._limits.max_query_len) - 1
            self.execute(Step([0], [1], [], {}, dp_tokens=1 + num_draft_tokens, num_draft_tokens=num_draft_tokens))
        if self._expert_load is not None:
            self._expert_load.zero_()

    def rehearse_widest_draw(self) -> None:
        """With drafts, a step can sample more rows than there are requests. Call when index 0 has been taken."""
        if (rows := self._limits.draft_rows) > self._limits.max_sequences:
            backend, req_indices = self._model.backend, np.zeros(rows, np.int32)
            hidden = torch.ones(rows, self._model.config.hidden_size).to(backend.device, backend.activation_dtype)
            self._sampler.finish(self._sampler.start(self._model.logits(hidden), req_indices, req_indices))

    def replayed_and_eager(self) -> tuple[Tensor, Tensor]:
        """The hidden state of the same decode step, by its graph and without."""
        self._rehearse_prompt()
        before = [pool[1].clone() for pool in self._states.pools]
        replayed = self.forward.run(np.zeros(1, np.int32), np.ones(1, np.int32))[0][:1].clone()
        for pool, requests in zip(self._states.pools, before, strict=True):
            pool[1] = requests
        eager = self.forward.repeat_eagerly(1)[:1]
        if self._expert_load is not None:
            self._expert_load.zero_()
        return replayed, eager

    def _rehearse_prompt(self) -> int:
        """At index 0 and the first pages, before anyone owns them. Returns its length."""
        limits = self._limits
        length = min(_WARM_UP_TOKENS, limits.max_step_tokens, max(1, limits.max_model_len - 1))
        sampling = Sampling(
            max_tokens=2, temperature=1, top_k=5, top_p=0.9, presence_penalty=1, logprobs=1, prompt_logprobs=1
        )
        if self._task.pooling:
            sampling = Sampling(max_tokens=0, pooling=self._task.pooling)
        new_request = NewRequest(
            0, [token % self._model.config.vocab_size for token in range(length)], length, 0, 1, sampling, 0
        )
        self.execute(Step([0], [length], [new_request], {0: list(range(1, self._requests.pages.shape[1] + 1))}))
        return length

    def take_expert_load(self) -> list[int] | None:
        """The tokens that each expert has got since this last gave them."""
        if self._expert_load is None or not self._steps_unread:
            return None
        if self._model.backend.is_asynchronous and self._steps_unread < _STEPS_PER_LOAD_READ:
            return None
        load: list[int] = self._expert_load.tolist()
        self._expert_load.zero_()
        self._steps_unread = 0
        return load

    def execute(self, step: Step) -> StepResult:
        results: list[StepResult] = []
        self.submit(step, results.append)
        self.flush()
        return results[0]

    @property
    def is_busy(self) -> bool:
        """The latest step's tokens have yet to arrive."""
        return bool(self._unfinished and (sampled := self._unfinished.sampled) and not sampled.readback.is_ready())

    def submit(self, step: Step, deliver: Callable[[StepResult], None]) -> None:
        """Start a step. Its result is delivered by the next `submit` or `flush`."""
        requests, dp_tokens = self._requests, step.dp_tokens if self._in_dp_group else 0
        fed = self._tokens_for(step)
        if fed is None:
            self.flush()
        result = StepResult([[] for _ in step.req_indices])
        if self.connector:
            for transfer_id in step.closed:
                self.connector.close(transfer_id)
        if step.grammars:
            self.constraints.handle(step.grammars)
        for new_request in step.new_requests:
            self._add_request(new_request)
            if self.connector and new_request.transfer:
                self.connector.open(new_request.transfer, new_request, step.new_pages[new_request.req_index])
        for req_index, pages in step.new_pages.items():
            requests.add_pages(req_index, pages)
        if not (step.req_indices or dp_tokens):
            self._unfinished = _Unfinished(result, deliver, [], None)
            return
        for req_index, token in step.pp_tokens.items():
            requests.token_ids[req_index, requests.cached_len[req_index]] = token
        req_indices, counts = np.array(step.req_indices, np.int32), np.array(step.counts, np.int32)

        self._steps_unread += 1
        if step.num_draft_tokens and self.verifier and (verified := self.verifier.run(step, req_indices, dp_tokens)):
            self._unfinished = _Unfinished(verified, deliver, [], None)
            return

        dp = dp_tokens, self._in_dp_group and step.dp_prefills
        if fed is None:
            self._begin_masks(req_indices, counts)
        run = partial(self.forward.run, media=self._media) if step.reads_media else self.forward.run
        hidden, logits = run(req_indices, counts, *dp, fed)
        if self._states.pools:
            self._states.after_step(step, requests.cached_len[req_indices])
        self.flush()  # penalties need the previous tokens, and the device now has this step to work on
        if fed is not None:
            self._begin_masks(req_indices, counts)

        if self._pooler:
            self._pooler.pool(step, hidden, result)
        if self._scorer.pending and self._samples:
            self._scorer.score(step, hidden, result)
        requests.cached_len[req_indices] = cached = requests.cached_len[req_indices] + counts
        lengths = cached.tolist() if self.connector else []
        [rows], sampled = (cached == requests.length[req_indices]).nonzero(), None  # the rest are in mid-prompt
        if len(rows) and self._samples:
            if logits is None or len(rows) < len(req_indices):
                logits = self._model.logits(hidden[torch.from_numpy(counts.cumsum()[rows] - 1)])
                req_indices, cached = req_indices[rows], cached[rows]
            if self._speech:
                self._speech.restrict(logits, req_indices.tolist())
            sampled = self._sampler.start(
                logits if logits.shape[0] == len(rows) else logits[: len(rows)], req_indices, cached
            )
            requests.length[req_indices] = cached + 1
        self._unfinished = _Unfinished(result, deliver, rows.tolist(), sampled)
        if self.verifier and self.verifier.drafter.follows_model:
            self._collect()
            self.verifier.drafter.follow(self._describe(step, counts, hidden, *dp))
        if self.connector:  # only now, since a draft head writes into the same pages
            self.connector.after_step(step.req_indices, lengths)

    def flush(self) -> None:
        if self._unfinished:
            self._collect()
            (result, deliver, *_), self._unfinished = self._unfinished, None
            result.device_seconds = self._model.backend.take_device_seconds() + self._sampler.waited_seconds
            self._sampler.waited_seconds = 0.0
            deliver(result)

    def count_wait(self, seconds: float) -> None:
        self._sampler.waited_seconds += seconds

    def _begin_masks(self, req_indices: Ints, counts: Ints) -> None:
        if self.constraints:
            lengths = self._requests.length[req_indices]
            draws = self._requests.cached_len[req_indices] + counts == lengths
            self.constraints.begin(req_indices[draws], lengths[draws])

    def _describe(self, step: Step, counts: Ints, hidden: Tensor, dp_tokens: int, dp_prefills: bool) -> Ran:
        req_indices = np.array(step.req_indices, np.int32)
        ends = counts.cumsum(dtype=np.int32)
        positions = np.arange(counts.sum()) + (self._requests.cached_len[req_indices] - ends + 1).repeat(counts)
        next_tokens = self._requests.token_ids[req_indices.repeat(counts), positions]
        last = dict(zip(step.req_indices, (ends - 1).tolist(), strict=True))
        return Ran(req_indices, counts, -counts, next_tokens, hidden, last, dp_tokens, dp_prefills)

    def _collect(self) -> None:
        """Bring the latest step's tokens to the host."""
        assert self._unfinished
        result, deliver, rows, sampled = self._unfinished
        if sampled:
            self._unfinished = _Unfinished(result, deliver, [], None)
            token_ids, scores = self._sampler.finish(sampled)
            # A failed sequence gets a placeholder, because its next step may already be on the way.
            self._requests.token_ids[sampled.req_indices, sampled.positions] = np.maximum(token_ids, 0)
            for row, token in zip(rows, token_ids, strict=True):
                if token == NOT_FINITE:
                    result.not_finite.add(row)
                else:
                    result.token_ids[row].append(token)
            result.scores = {rows[index]: [score] for index, score in scores.items()}

    def _tokens_for(self, step: Step) -> Tensor | None:
        """The previous step's tokens on the device, if this step decodes exactly those."""
        sampled = self._unfinished.sampled if self._unfinished else None
        if (
            sampled
            and not (step.new_requests or step.num_draft_tokens)
            and sum(step.counts) == len(step.req_indices)
            and sampled.req_indices.tolist() == step.req_indices
        ):
            return sampled.tokens
        return None

    def _add_request(self, new_request: NewRequest) -> None:
        self._requests.take(new_request)
        self._sampler.add_request(new_request)
        self._states.add_request(new_request)
        self.constraints.add_request(new_request)
        if self._media:
            self._media.add_request(new_request)
        if self._pooler:
            self._pooler.add_request(new_request)
        if self._speech:
            self._model.hear(1 + new_request.req_index, new_request.audio)
            self._speech.add_request(new_request)
        self._scorer.add_request(new_request)
