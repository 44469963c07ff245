"""The tokens that each sequence's grammar allows next. They are worked out on a thread, while the model runs."""

import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray
from torch import Tensor

from ascend_ray.backends.base import Backend
from ascend_ray.protocol.requests import TokenTable
from ascend_ray.protocol.steps import Compiled, GrammarCommands, NewRequest
from ascend_ray.rank.step.buffers import Ints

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


class Constraints:
    def __init__(self, token_ids: Ints, own: range, backend: Backend, *, samples: bool) -> None:
        """`token_ids` are the requests', and `own` the tokens that this rank has logits for."""
        self._token_ids, self._own, self._samples = token_ids, own, samples
        self._backend = backend
        self._compilers = ThreadPoolExecutor(_COMPILERS, "grammars")
        self._masker = ThreadPoolExecutor(1, "masks")
        self._compiled: dict[str, Future[tuple[LLMatcher, bool]]] = {}
        self._progress: dict[int, _Progress] = {}
        self._masks: _Masks | None = None
        self.report: Callable[[Compiled], None] = lambda compiled: None

    def __bool__(self) -> bool:
        return bool(self._progress)

    def handle(self, commands: GrammarCommands) -> None:
        if commands.table and self._samples:
            self._tokenizer = self._compilers.submit(_read_table, commands.table)
        for grammar_id in commands.forget:
            self._compiled.pop(grammar_id, None)
        for grammar_id, text in commands.compile.items():
            if self._samples:
                self._compiled[grammar_id] = self._compilers.submit(self._compile, grammar_id, text)
            else:
                self.report(Compiled(grammar_id))

    def add_request(self, new_request: NewRequest) -> None:
        self._progress.pop(new_request.req_index, None)
        if new_request.grammar and self._samples:
            self._progress[new_request.req_index] = _Progress(
                self._compiled[new_request.grammar], new_request.prompt_len
            )

    def begin(self, req_indices: Ints, lengths: Ints, drafts: Ints | None = None) -> None:
        """For a draw after the first `lengths` tokens of `req_indices`, and after each of their `drafts`."""
        jobs, own_indices = [], []
        for row, (req_index, length) in enumerate(zip(req_indices.tolist(), lengths.tolist(), strict=True)):
            if progress := self._progress.get(req_index):
                unseen, progress.length = self._token_ids[req_index, progress.length : length].tolist(), length
                jobs.append((progress, unseen, [] if drafts is None else drafts[row].tolist()))
                own_indices.append(req_index)
        self._masks = _Masks(own_indices, self._masker.submit(self._compute, jobs)) if jobs else None

    def apply(self, logits: Tensor, req_indices: Ints) -> None:
        masks, self._masks = self._masks, None
        if masks:
            rows = torch.from_numpy(np.isin(req_indices, masks.req_indices).nonzero()[0].astype(np.int32))
            self._backend.ban_tokens(
                logits, rows, torch.from_numpy(masks.bits.result().view(np.int32)), self._own.start
            )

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
