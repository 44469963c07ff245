"""Continuous batching: which tokens run in the next step, and in which pages.

Steps are planned before the results of earlier ones are known. That is safe because a rank runs them in order: a page
or request index may be handed on, and a page shared, as soon as the step that last needs or fills it has been planned.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import chain, islice

from ascend_ray.console import log
from ascend_ray.engine.cache.leases import Leases
from ascend_ray.engine.cache.pages import PagePool, Prefixes
from ascend_ray.engine.cache.snapshots import Snapshots
from ascend_ray.engine.scheduling.grammars import GrammarTracker
from ascend_ray.engine.sequence import Sequence
from ascend_ray.protocol.commands import Handover
from ascend_ray.protocol.limits import Limits
from ascend_ray.protocol.outputs import Admission, EngineOutputs, EngineStats, FinishReason, SequenceOutput
from ascend_ray.protocol.requests import SequenceRequest, TokenTable
from ascend_ray.protocol.steps import NewRequest, Step, StepResult
from ascend_ray.protocol.transfer import Transfer

_Row = tuple[Sequence, int]  # and the most tokens that it can get from the step: 0 in mid-prompt


class Scheduler:
    """First come, first served: running sequences go first, and new prompts fill what is left of the step."""

    def __init__(
        self,
        limits: Limits,
        *,
        prefix_caching: bool,
        stages: int = 1,
        leases: Leases | None = None,
        grammars: GrammarTracker | None = None,
    ) -> None:
        self._limits = limits
        self._stages = stages
        self._prefix_caching = prefix_caching and limits.num_snapshots != 0 and not limits.whole_prompts
        self._grammars = grammars or GrammarTracker()
        self.prefixes = Prefixes()
        self.leases = Leases(None, 1) if leases is None else leases
        self._snapshots = None
        self._pages = PagePool(limits.num_pages, on_evict=self.prefixes.lose)
        if self._prefix_caching and limits.num_snapshots:
            self._snapshots = Snapshots(limits.num_snapshots, limits.page_size, self.prefixes)
            self._pages = PagePool(limits.num_pages, on_evict=self._snapshots.evict)
        self._free_indices = list(reversed(range(limits.max_sequences)))
        self._waiting: OrderedDict[str, Sequence] = OrderedDict()
        self._running: dict[str, Sequence] = {}  # oldest first
        self._queued_tokens = 0
        self._in_flight: deque[tuple[list[_Row], dict[str, Transfer]]] = deque()  # with the imports that each opens
        self._kv_loads: dict[str, Transfer] = {}
        self._outputs = EngineOutputs([], EngineStats())

    def add(self, request: SequenceRequest, table: TokenTable | None = None) -> None:
        sequence, others = Sequence(request), chain(self._waiting.values(), self._running.values())
        if not request.grammar or self._grammars.admit(sequence, request.grammar, table, others):
            self._enqueue(sequence, first=bool(request.generated))  # someone is watching a resumed stream

    def release(self, grammar_id: str) -> None:
        for sequence in self._grammars.release(grammar_id):
            self._enqueue(sequence, first=len(sequence.token_ids) > sequence.prompt_len)

    def abort(self, sequence_id: str) -> None:
        if sequence := self._running.get(sequence_id):
            self._finish(sequence)
        elif sequence := self._waiting.pop(sequence_id, None):
            self._queued_tokens -= sequence.wanted_len
        else:
            self._grammars.held.pop(sequence_id, None)

    def recall(self, count: int, is_wanted: Callable[[str], bool]) -> None:
        """Give up sequences that have not started, from the back of the queue."""
        unstarted = (key for key, each in reversed(self._waiting.items()) if not each.was_admitted and is_wanted(key))
        for sequence_id in reversed(list(islice(unstarted, count))):
            self.abort(sequence_id)
            self._outputs.returned.append(sequence_id)

    @property
    def has_urgent_outputs(self) -> bool:
        return bool(self._outputs.admitted or self._outputs.returned)

    def take_outputs(self) -> EngineOutputs:
        """All that has happened since the last call, but for the updates."""
        outputs, self._outputs = self._outputs, EngineOutputs([], EngineStats())
        outputs.prefixes, self.prefixes.changes = self.prefixes.changes, {}
        stats = outputs.stats
        stats.running, stats.waiting, stats.queued_tokens = len(self._running), len(self._waiting), self._queued_tokens
        stats.waiting += len(self._grammars.held)
        stats.cache_usage = 1 - self._pages.available / self._pages.size
        return outputs

    def settle_transfers(self) -> list[SequenceOutput]:
        """An export ends its sequence. An import lets it run or, after any failure, sends it back to be recomputed."""
        sequences = []
        for sequence, outcome in self.leases.take_ended():
            self._outputs.stats.transfers.append(outcome)
            if sequence.export:
                self._finish(sequence)
                reason: FinishReason = "error" if outcome.problem else "length"
                sequences.append(
                    SequenceOutput(sequence.id, [], admission=sequence.unreported_admission, finish_reason=reason)
                )
            elif outcome.problem:
                self._release(sequence)
                self._enqueue(sequence, first=True)
            else:
                assert sequence.unreported_admission
                sequence.unreported_admission.imported = True
                sequence.awaits_cache, sequence.scored_len = False, sequence.prompt_len
        return sequences

    @property
    def running(self) -> int:
        return len(self._running)

    def plan(self, num_draft_tokens: int = 0) -> Step | None:
        """The next step, with up to `depth` drafts, or None if nothing can run until a result or a request arrives."""
        num_draft_tokens = max(0, min(num_draft_tokens, self._limits.draft_rows // max(1, len(self._running)) - 1))
        chunks, preempted = self._running_chunks(num_draft_tokens), False
        if num_draft_tokens and self._lacks_pages(chunks):
            chunks = self._running_chunks(0)  # nobody is preempted for a guess
        while self._lacks_pages(chunks):
            if self._in_flight:
                return None  # those steps may free pages, and a victim should have nothing under way
            self._preempt(next(reversed(self._running.values())))
            chunks, preempted = self._running_chunks(0), True

        step = Step.empty()
        rows = [self._add_row(step, sequence, count) for sequence, count in chunks]
        budget = self._limits.max_step_tokens - sum(step.counts)
        while budget and not preempted and (admitted := self._admit_next(step, budget)):
            if not admitted.awaits_cache:
                count = min(budget, self._prefill_chunk(admitted))
                rows.append(self._add_row(step, admitted, count))
                budget -= count
        if not (rows or step.new_requests or self.leases.closed or self._grammars.commands):
            return None
        if num_draft_tokens and rows:
            step.num_draft_tokens = max(0, min(most_tokens for _, most_tokens in rows) - 1)
        step.closed, self.leases.closed = self.leases.closed, []
        step.grammars, self._grammars.commands = self._grammars.commands, None
        self._in_flight.append((rows, self._kv_loads))
        self._kv_loads = {}
        self._outputs.stats.step_tokens += sum(step.counts)
        return step

    def complete(self, result: StepResult) -> list[SequenceOutput]:
        """Take in the result of the oldest step in flight."""
        sequences, page_size = [], self._limits.page_size
        rows, kv_loads = self._in_flight.popleft()
        for sequence_id, transfer in kv_loads.items():
            self.leases.renew(transfer.transfer_id)
            if self.leases.is_open(transfer.transfer_id):
                self._outputs.kv_loads[sequence_id] = transfer
        if result.drafted:
            self._count_drafts(result)
        for row, (sequence, most_tokens) in enumerate(rows):
            if sequence.finished:
                continue
            token_ids = result.token_ids[row]
            if most_tokens and sequence.export:  # its last chunk
                self.leases.record(Handover(sequence.export.transfer_id))
            elif most_tokens:
                sequence.tokens_due -= 1
                sequence.planned_len -= most_tokens - len(token_ids)
            taken, reason = (0, "error") if row in result.not_finite else sequence.accept(token_ids)
            if prompt_scores := result.prompt_scores.get(row):
                sequence.scored_len += len(prompt_scores)
            if taken or reason or prompt_scores or row in result.pooled:
                scores = result.scores[row][:taken] if row in result.scores else None
                admission, sequence.unreported_admission = sequence.unreported_admission, None
                sequences.append(
                    SequenceOutput(sequence.id, token_ids[:taken], scores, prompt_scores, admission, reason)
                )
                sequences[-1].pooled = result.pooled.get(row)
            if reason != "error" and len(sequence.token_ids) >= (sequence.published_pages + 1) * page_size:
                self._publish_pages(sequence)
            elif reason != "error" and self._snapshots and self._limits.max_query_len > 1:
                self._snapshots.publish(sequence)
            if reason:
                self._finish(sequence)
        return sequences

    def count_time(self, seconds: float, device_seconds: float) -> None:
        self._outputs.stats.step_seconds += seconds
        self._outputs.stats.host_seconds += max(0.0, seconds - device_seconds)

    def _count_drafts(self, result: StepResult) -> None:
        stats = self._outputs.stats
        stats.drafts += len(result.drafted)
        stats.draft_tokens += len(result.drafted) * result.num_draft_tokens
        stats.accepted = stats.accepted or [0] * (self._limits.max_query_len - 1)
        for row in result.drafted:
            for place in range(len(result.token_ids[row]) - 1):
                stats.accepted[place] += 1

    def _running_chunks(self, num_draft_tokens: int) -> list[tuple[Sequence, int]]:
        limits, budget, chunks = self._limits, self._limits.max_step_tokens, []
        decodes = -(-len(self._running) // self._stages)  # an even share, so that every stage has a batch to work on
        for sequence in self._running.values():
            if sequence.planned_len < sequence.prefill_len:
                if sequence.awaits_cache:
                    continue
                wanted = self._prefill_chunk(sequence)
            elif self._stages > 1 and (sequence.tokens_due or not decodes):
                continue  # the first stage needs the token that the last has yet to choose
            elif len(sequence.token_ids) + sequence.tokens_due < sequence.final_len:
                wanted = min(1 + num_draft_tokens, limits.max_model_len - sequence.planned_len)
                decodes -= 1
            else:
                continue  # its last token is on the way
            if count := min(wanted, budget):
                chunks.append((sequence, count))
                budget -= count
        return chunks

    def _prefill_chunk(self, sequence: Sequence) -> int:
        count = sequence.prefill_len - sequence.planned_len
        return self._snapshots.cut(sequence, count) if self._snapshots else count

    def _lacks_pages(self, chunks: list[tuple[Sequence, int]]) -> bool:
        available = self._pages.available
        if available >= len(chunks) * self._limits.max_query_len:  # a prompt has had its pages since it was admitted
            return False
        return sum(self._pages_short(sequence, count) for sequence, count in chunks) > available

    def _pages_short(self, sequence: Sequence, count: int) -> int:
        return max(0, -(-(sequence.planned_len + count) // self._limits.page_size) - len(sequence.pages))

    def _add_row(self, step: Step, sequence: Sequence, count: int) -> _Row:
        if sequence.planned_len + count > len(sequence.pages) * self._limits.page_size:
            step.new_pages[sequence.req_index] = pages = self._pages.allocate(self._pages_short(sequence, count))
            sequence.pages += pages
        step.req_indices.append(sequence.req_index)
        decoding = sequence.planned_len >= sequence.prefill_len
        step.counts.append(1 if decoding else count)
        if decoding and self._stages > 1:
            step.pp_tokens[sequence.req_index] = sequence.token_ids[-1]
        sequence.planned_len += count
        if not decoding:
            self._queued_tokens -= count
            step.reads_media |= bool(sequence.media)
        most_tokens = count if decoding else int(sequence.planned_len == sequence.prefill_len)
        sequence.tokens_due += most_tokens > 0
        if self._snapshots and decoding and self._limits.max_query_len > 1:
            step.due_snapshots += [(sequence.req_index, *copy) for copy in self._snapshots.reserve(sequence)]
        elif self._snapshots and (slot := self._snapshots.take(sequence)):
            step.snapshots[sequence.req_index] = slot
        if sequence.planned_len >= (sequence.published_pages + 1) * self._limits.page_size:
            self._publish_pages(sequence)
        return sequence, most_tokens

    def _admit_next(self, step: Step, budget: int) -> Sequence | None:
        """Admit the first waiting sequence, with pages for its whole prompt: half a prefill is no use to anyone."""
        if not (self._waiting and self._free_indices):
            return None
        sequence, page_size = next(iter(self._waiting.values())), self._limits.page_size
        length = sequence.wanted_len
        if self._limits.whole_prompts and length > budget:
            return None
        cached = known = self._cached_pages(sequence)
        snapshot = None
        if self._snapshots:
            usable, snapshot = self._snapshots.find(sequence, len(known))
            if snapshot in step.snapshots.values():
                return None  # it is written at the end of this step, so wait for the next
            cached = known[:usable]
        if imports := self.leases.is_worth_importing(sequence, len(cached) * page_size):
            cached, snapshot = known, None  # the state comes whole, so any known page is of use
        missing = -(-length // page_size) - len(cached)
        headroom = len(self._running)  # a page for each to grow into, or the newcomer would soon be preempted
        if missing + self._pages.count_idle(cached) + headroom > self._pages.available:
            return None

        self._running[sequence.id] = self._waiting.pop(sequence.id)
        self._pages.share(cached)
        sequence.pages = cached + self._pages.allocate(missing)
        sequence.published_pages = len(cached)
        sequence.req_index = self._free_indices.pop()
        cached_len = len(cached) * page_size
        sequence.awaits_cache, sequence.may_import = imports, False
        sequence.prefill_len, sequence.planned_len = length, length - 1 if imports else cached_len
        self._queued_tokens -= sequence.planned_len
        transfer = self.leases.open(sequence, cached_len) if imports or sequence.export else None
        if imports and transfer:
            self._kv_loads[sequence.id] = transfer
        if self._snapshots:
            self._snapshots.begin(sequence, len(known))
        step.new_pages[sequence.req_index] = list(sequence.pages)
        step.new_requests.append(
            NewRequest(
                req_index=sequence.req_index,
                token_ids=list(sequence.token_ids),
                prompt_len=sequence.prompt_len,
                cached_len=sequence.planned_len,
                scored_len=sequence.prompt_len if imports else sequence.scored_len,
                sampling=sequence.sampling,
                choice=sequence.choice,
                snapshot=snapshot,
                transfer=transfer,
                grammar=sequence.grammar,
                audio=sequence.audio,
                media=sequence.media,
            )
        )
        if not sequence.was_admitted:
            sequence.was_admitted = True
            sequence.unreported_admission = Admission(cached_len, time.monotonic() - sequence.arrival_time)
            self._outputs.admitted.append(sequence.id)
            if sequence.request_id:
                work = "exports" if sequence.export else "imports" if imports else "computes"
                own = {"request_id": sequence.request_id}
                log.info("The engine has %d tokens cached, and %s %d", cached_len, work, length - cached_len, extra=own)
            self._outputs.stats.prefix_queries += length * self._prefix_caching
            self._outputs.stats.prefix_hits += cached_len
        elif admission := sequence.unreported_admission:
            admission.cached_tokens = min(admission.cached_tokens, cached_len)
        return sequence

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        if not self._prefix_caching or sequence.sampling.pooling not in (None, "last"):
            return []
        # The cache holds no hidden states or logits, so the token before the first one to score or sample runs again.
        needs_logits = sequence.scored_len if sequence.scored_len < sequence.prompt_len else sequence.wanted_len
        page_size = self._limits.page_size
        return self._pages.find(sequence.page_hash(n, page_size) for n in range((needs_logits - 1) // page_size))

    def _publish_pages(self, sequence: Sequence) -> None:
        page_size = self._limits.page_size
        full_pages = min(sequence.planned_len, len(sequence.token_ids)) // page_size
        while self._prefix_caching and (number := sequence.published_pages) < full_pages:
            self._pages.publish(sequence.pages[number], page_hash := sequence.page_hash(number, page_size))
            if not self._snapshots:
                self.prefixes.gain(page_hash)
            sequence.published_pages += 1
        if self._snapshots:
            self._snapshots.publish(sequence)

    def _enqueue(self, sequence: Sequence, *, first: bool) -> None:
        self._waiting[sequence.id] = sequence
        self._waiting.move_to_end(sequence.id, last=not first)
        self._queued_tokens += sequence.wanted_len

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._enqueue(sequence, first=True)
        self._outputs.stats.preemptions += 1

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        del self._running[sequence.id]
        self._queued_tokens -= max(0, sequence.prefill_len - sequence.planned_len)
        self.leases.close(sequence)
        self._free_indices.append(sequence.req_index)
        self._pages.release(sequence.pages)
        sequence.pages = []
        if self._snapshots:
            self._snapshots.end(sequence)
