"""The tokens that each sequence's grammar allows next. They are worked out on a thread, while the model runs."""

import re
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray
from torch import Tensor

from ascend_ray.protocol.requests import TokenTable
from ascend_ray.protocol.steps import Compiled, NewRequest, UpdateGrammars
from ascend_ray.rank.step.batch import RunningStep
from ascend_ray.rank.step.feature import Feature, RankContext
from ascend_ray.rank.step.request_table import Ints

_COMPILERS = 16  # so that a slow grammar does not hold up the next
_IRREVERSIBLE = re.compile(r"(stop|suffix|max_tokens)\s*=")  # Lark's attributes that cannot be rolled back


class _Masks(NamedTuple):
    req_indices: list[int]
    bits: Future[NDArray[np.uint8]]  # a row for each place that each request draws at


class _Vocabulary:
    """As llguidance reads one. Our grammars force no spelling, so it never asks for text to be encoded."""

    bos_token_id = None

    def __init__(self, table: TokenTable) -> None:
        self.tokens, self.special_token_ids, self.eos_token_id = table.tokens, table.special_ids, table.eos_ids[0]

    def __call__(self, text: bytes) -> list[int]:
        return []


class _Progress:
    """One reply in its grammar. It catches up from the reply's tokens, so preemption and failover need nothing more."""

    def __init__(self, compiled: Future[tuple[LLMatcher, bool]], length: int) -> None:
        self._compiled, self.length = compiled, length
        self._matcher: LLMatcher | None = None

    def fill(self, masks: NDArray[np.uint8], unseen: list[int], drafts: list[int], eos_ids: list[int]) -> None:
        """A matcher that has failed, as by running out of its budget for one step, allows nothing."""
        start, can_roll_back = self._compiled.result()
        matcher = self._matcher = self._matcher or start.deep_copy()
        matcher.consume_tokens(unseen)
        if drafts and not can_roll_back:
            matcher = matcher.deep_copy()
        supposed = 0
        for mask in masks:
            if not matcher.is_error():
                matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            if matcher.is_error():
                mask[:] = 0
            if (
                supposed == len(drafts)
                or (draft := drafts[supposed]) in eos_ids
                or not mask[draft // 8] >> draft % 8 & 1
            ):
                break  # no later row can be kept
            matcher.consume_token(draft)
            supposed += 1
        if supposed and can_roll_back:
            matcher.rollback(supposed)


class GrammarMasks(Feature):
    command_type = UpdateGrammars

    def __init__(self, context: RankContext) -> None:
        self._requests, self._samples = context.requests, context.samples
        self._backend, self._first_id = context.model.backend, context.vocabulary.share.own.start
        self._compilers = ThreadPoolExecutor(_COMPILERS, "grammars")
        self._masker = ThreadPoolExecutor(1, "masks")
        self._compiled: dict[str, Future[tuple[LLMatcher, bool]]] = {}
        self._progress: dict[int, _Progress] = {}
        self._masks: _Masks | None = None

    def remove(self, req_index: int) -> None:
        del self._progress[req_index]

    def handle(self, command: UpdateGrammars) -> None:
        if command.table and self._samples:
            self._tokenizer = self._compilers.submit(_read_table, command.table)
        for grammar_id in command.forget:
            self._compiled.pop(grammar_id, None)
        for grammar_id, text in command.compile.items():
            if self._samples:
                self._compiled[grammar_id] = self._compilers.submit(self._compile, grammar_id, text)
            else:
                self.report(Compiled(grammar_id))

    def add(self, request: NewRequest) -> bool:
        if request.grammar_id and self._samples:
            self._progress[request.req_index] = _Progress(self._compiled[request.grammar_id], request.prompt_len)
        return request.req_index in self._progress

    def before_forward(self, run: RunningStep) -> None:
        if run.batch.token_ids is None:
            self._begin(run)

    def after_forward(self, run: RunningStep, hidden: Tensor) -> None:
        if run.batch.token_ids is not None:
            self._begin(run)

    def ban_tokens(self, logits: Tensor, req_indices: Ints) -> None:
        masks, self._masks = self._masks, None
        if masks:
            rows = torch.from_numpy(np.isin(req_indices, masks.req_indices).nonzero()[0].astype(np.int32))
            allowed = torch.from_numpy(masks.bits.result().view(np.int32))
            self._backend.ban_tokens(logits, rows, allowed, self._first_id)

    def _begin(self, run: RunningStep) -> None:
        """As soon as the latest tokens are known: the masks for this step's draws, and for those after each draft."""
        jobs, own_indices, step = [], [], run.step
        starts, lengths = run.starts.tolist(), self._requests.length[run.req_indices].tolist()
        for row, (index, length) in enumerate(zip(step.req_indices, lengths, strict=True)):
            if (progress := self._progress.get(index)) and starts[row] + step.counts[row] == length:
                unseen, progress.length = self._requests.token_ids[index, progress.length : length].tolist(), length
                jobs.append((progress, unseen, [] if run.drafts is None else run.drafts[row].tolist()))
                own_indices.append(index)
        self._masks = _Masks(own_indices, self._masker.submit(self._compute, jobs)) if jobs else None

    def _compile(self, grammar_id: str, text: str) -> tuple[LLMatcher, bool]:
        try:
            matcher = LLMatcher(self._tokenizer.result(), text, log_level=0)
            matcher.compute_bitmask()  # the first is the dearest, and copies keep what it has learnt
            return matcher, not _IRREVERSIBLE.search(text)
        finally:
            self.report(Compiled(grammar_id))

    def _compute(self, jobs: list[tuple[_Progress, list[int], list[int]]]) -> NDArray[np.uint8]:
        tokenizer = self._tokenizer.result()
        bits = np.full((len(jobs), 1 + len(jobs[0][2]), -(-tokenizer.vocab_size // 32) * 4), 255, np.uint8)
        for masks, (progress, unseen, drafts) in zip(bits, jobs, strict=True):
            progress.fill(masks, unseen, drafts, tokenizer.eos_tokens)
        return bits.reshape(-1, bits.shape[2])


def _read_table(table: TokenTable) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary(table)), eos_token=table.eos_ids)
