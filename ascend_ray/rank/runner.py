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
from ascend_ray.messages import Limits, Sampling, Seating, Step, StepResult
from ascend_ray.models.model import Model
from ascend_ray.parallel.mesh import Mesh
from ascend_ray.rank.batch import Ints
from ascend_ray.rank.constraints import Constraints
from ascend_ray.rank.drafters import Drafter, HeadDrafter, NgramDrafter, Ran
from ascend_ray.rank.forward import Forward
from ascend_ray.rank.media import MediaSeats
from ascend_ray.rank.pooler import Pooler
from ascend_ray.rank.profile import Profile
from ascend_ray.rank.prompt_scorer import PromptScorer
from ascend_ray.rank.sampler import Draw, Sampler
from ascend_ray.rank.seats import Seats
from ascend_ray.rank.speech_rules import SpeechRules
from ascend_ray.rank.split_vocabulary import SplitVocabulary
from ascend_ray.rank.states import States
from ascend_ray.rank.transfer.courier import Courier
from ascend_ray.rank.verifier import Verifier

_WARM_UP_TOKENS = 32
_STEPS_PER_LOAD_READ = 64  # on a card, where reading the experts' load stalls the device


class _Unfinished(NamedTuple):
    """A step whose tokens may still be on the device."""

    result: StepResult
    deliver: Callable[[StepResult], None]
    rows: list[int]
    draw: Draw | None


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
        self._serves_gang = declared.has_experts and len(mesh.gang_group) > 1
        self._expert_load = declared.expert_load
        self._states = States(states, limits)
        self._steps_unread = 0
        self._unfinished: _Unfinished | None = None
        self._seats = Seats(limits)
        overlaps = settings.parallel.enable_dbo and declared.has_experts and len(mesh.expert_group) > 1
        self.forward = Forward(model, self._seats, limits, settings, overlaps=overlaps)
        self._vocabulary = SplitVocabulary(model.backend, model.vocabulary.share)
        self._sampler = Sampler(model.backend, self._vocabulary, limits.max_sequences, limits.max_rows)
        self.constraints = self._sampler.constraints = Constraints(
            self._seats.token_ids, model.vocabulary.share.own, model.backend, samples=self._samples
        )
        self._task = task
        self._pooler = Pooler(model, self._seats, self._vocabulary) if task.pooling and mesh.is_last_stage else None
        self._speech = SpeechRules(task.speech, self._seats, model.backend.device) if task.speech else None
        reader = model.media_reader()
        self._media = MediaSeats(reader, self._seats, encodes=mesh.is_first_stage) if reader else None
        self._scorer = PromptScorer(model, self._seats, self._vocabulary)
        self.courier: Courier | None = None
        self.profile: Profile | None = None
        self._forwards = [self.forward]
        self.verifier: Verifier | None = None
        if speculation := settings.speculation:
            drafter: Drafter = NgramDrafter(self._seats, speculation)
            if head := model.draft_head:
                self._forwards.append(Forward(head, self._seats, limits, settings, overlaps=False))
                drafter = HeadDrafter(head, self._forwards[1], self._sampler, self._seats, limits)
            self.verifier = Verifier(
                model, self.forward, self._sampler, self._seats, self._states, drafter, self.constraints
            )

    def capture_graphs(self) -> list[str]:
        chains = [1 + depth for depth in self._limits.draft_depths] if self._states.pools else []
        sizes = self._model.backend.graph_sizes(self._limits.max_rows, len(self._forwards) + len(chains))
        notices = self.forward.capture_graphs(sizes, chains)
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
            depth = min(room, self._limits.max_yield) - 1
            self.execute(Step([0], [1], [], {}, gang_tokens=1 + depth, depth=depth))
        if self._expert_load is not None:
            self._expert_load.zero_()

    def rehearse_widest_draw(self) -> None:
        """With drafts, a step can sample more rows than there are seats. Call when seat 0 has been taken."""
        if (rows := self._limits.draft_rows) > self._limits.max_sequences:
            backend, seats = self._model.backend, np.zeros(rows, np.int32)
            hidden = torch.ones(rows, self._model.config.hidden_size).to(backend.device, backend.activation_dtype)
            self._sampler.finish(self._sampler.start(self._model.logits(hidden), seats, seats))

    def replayed_and_eager(self) -> tuple[Tensor, Tensor]:
        """The hidden state of the same decode step, by its graph and without."""
        self._rehearse_prompt()
        before = [pool[1].clone() for pool in self._states.pools]
        replayed = self.forward.run(np.zeros(1, np.int32), np.ones(1, np.int32))[0][:1].clone()
        for pool, state in zip(self._states.pools, before, strict=True):
            pool[1] = state
        eager = self.forward.repeat_eagerly(1)[:1]
        if self._expert_load is not None:
            self._expert_load.zero_()
        return replayed, eager

    def _rehearse_prompt(self) -> int:
        """In seat 0 and the first pages, before anyone owns them. Returns its length."""
        limits = self._limits
        length = min(_WARM_UP_TOKENS, limits.max_step_tokens, max(1, limits.max_model_len - 1))
        sampling = Sampling(
            max_tokens=2, temperature=1, top_k=5, top_p=0.9, presence_penalty=1, logprobs=1, prompt_logprobs=1
        )
        if self._task.pooling:
            sampling = Sampling(max_tokens=0, pooling=self._task.pooling)
        seating = Seating(
            0, [token % self._model.config.vocab_size for token in range(length)], length, 0, 1, sampling, 0
        )
        self.execute(Step([0], [length], [seating], {0: list(range(1, self._seats.pages.shape[1] + 1))}))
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
        return bool(self._unfinished and (draw := self._unfinished.draw) and not draw.readback.is_ready())

    def submit(self, step: Step, deliver: Callable[[StepResult], None]) -> None:
        """Start a step. Its result is delivered by the next `submit` or `flush`."""
        state, gang_tokens = self._seats, step.gang_tokens if self._serves_gang else 0
        fed = self._tokens_for(step)
        if fed is None:
            self.flush()
        result = StepResult([[] for _ in step.seats])
        if self.courier:
            for ticket in step.closed:
                self.courier.close(ticket)
        if step.grammars:
            self.constraints.obey(step.grammars)
        for seating in step.seated:
            self._take_seat(seating)
            if self.courier and seating.transfer:
                self.courier.open(seating.transfer, seating, step.new_pages[seating.seat])
        for seat, pages in step.new_pages.items():
            state.add_pages(seat, pages)
        if not (step.seats or gang_tokens):
            self._unfinished = _Unfinished(result, deliver, [], None)
            return
        for seat, token in step.fed.items():
            state.token_ids[seat, state.cached_len[seat]] = token
        seats, counts = np.array(step.seats, np.int32), np.array(step.counts, np.int32)

        self._steps_unread += 1
        if step.depth and self.verifier and (verified := self.verifier.run(step, seats, gang_tokens)):
            self._unfinished = _Unfinished(verified, deliver, [], None)
            return

        gang = gang_tokens, self._serves_gang and step.gang_prefills
        if fed is None:
            self._begin_masks(seats, counts)
        run = partial(self.forward.run, media=self._media) if step.reads_media else self.forward.run
        hidden, logits = run(seats, counts, *gang, fed)
        if self._states.pools:
            self._states.after_step(step, state.cached_len[seats])
        self.flush()  # penalties need the previous tokens, and the device now has this step to work on
        if fed is not None:
            self._begin_masks(seats, counts)

        if self._pooler:
            self._pooler.pool(step, hidden, result)
        if self._scorer.pending and self._samples:
            self._scorer.score(step, hidden, result)
        state.cached_len[seats] = cached = state.cached_len[seats] + counts
        lengths = cached.tolist() if self.courier else []
        [rows], draw = (cached == state.length[seats]).nonzero(), None  # the rest are in mid-prompt
        if len(rows) and self._samples:
            if logits is None or len(rows) < len(seats):
                logits = self._model.logits(hidden[torch.from_numpy(counts.cumsum()[rows] - 1)])
                seats, cached = seats[rows], cached[rows]
            if self._speech:
                self._speech.restrict(logits, seats.tolist())
            draw = self._sampler.start(logits if logits.shape[0] == len(rows) else logits[: len(rows)], seats, cached)
            state.length[seats] = cached + 1
        self._unfinished = _Unfinished(result, deliver, rows.tolist(), draw)
        if self.verifier and self.verifier.drafter.follows_model:
            self._collect()
            self.verifier.drafter.follow(self._describe(step, counts, hidden, *gang))
        if self.courier:  # only now, since a draft head writes into the same pages
            self.courier.after_step(step.seats, lengths)

    def flush(self) -> None:
        if self._unfinished:
            self._collect()
            (result, deliver, *_), self._unfinished = self._unfinished, None
            result.device_seconds = self._model.backend.take_device_seconds() + self._sampler.waited_seconds
            self._sampler.waited_seconds = 0.0
            deliver(result)

    def count_wait(self, seconds: float) -> None:
        self._sampler.waited_seconds += seconds

    def _begin_masks(self, seats: Ints, counts: Ints) -> None:
        if self.constraints:
            lengths = self._seats.length[seats]
            draws = self._seats.cached_len[seats] + counts == lengths
            self.constraints.begin(seats[draws], lengths[draws])

    def _describe(self, step: Step, counts: Ints, hidden: Tensor, gang_tokens: int, gang_prefills: bool) -> Ran:
        seats = np.array(step.seats, np.int32)
        ends = counts.cumsum(dtype=np.int32)
        positions = np.arange(counts.sum()) + (self._seats.cached_len[seats] - ends + 1).repeat(counts)
        next_tokens = self._seats.token_ids[seats.repeat(counts), positions]
        last = dict(zip(step.seats, (ends - 1).tolist(), strict=True))
        return Ran(seats, counts, -counts, next_tokens, hidden, last, gang_tokens, gang_prefills)

    def _collect(self) -> None:
        """Bring the latest step's tokens to the host."""
        assert self._unfinished
        result, deliver, rows, draw = self._unfinished
        if draw:
            self._unfinished = _Unfinished(result, deliver, [], None)
            token_ids, scores = self._sampler.finish(draw)
            # A failed sequence gets a placeholder, because its next step may already be on the way.
            self._seats.token_ids[draw.seats, draw.positions] = np.maximum(token_ids, 0)
            for row, token in zip(rows, token_ids, strict=True):
                if token == NOT_FINITE:
                    result.not_finite.add(row)
                else:
                    result.token_ids[row].append(token)
            result.scores = {rows[index]: [score] for index, score in scores.items()}

    def _tokens_for(self, step: Step) -> Tensor | None:
        """The previous step's tokens on the device, if this step decodes exactly those."""
        draw = self._unfinished.draw if self._unfinished else None
        if (
            draw
            and not (step.seated or step.depth)
            and sum(step.counts) == len(step.seats)
            and draw.seats.tolist() == step.seats
        ):
            return draw.tokens
        return None

    def _take_seat(self, seating: Seating) -> None:
        self._seats.take(seating)
        self._sampler.take_seat(seating)
        self._states.take_seat(seating)
        self.constraints.take_seat(seating)
        if self._media:
            self._media.take_seat(seating)
        if self._pooler:
            self._pooler.take_seat(seating)
        if self._speech:
            self._model.hear(1 + seating.seat, seating.audio)
            self._speech.take_seat(seating)
        self._scorer.take_seat(seating)
