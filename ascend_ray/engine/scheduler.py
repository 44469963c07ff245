"""Continuous batching: which tokens run in the next step, and in which pages.

Steps are planned before the results of earlier ones are known. That is safe because a rank runs them in order: a page
or seat may be handed on, and a page shared, as soon as the step that last needs or fills it has been planned.
"""

import time
from collections import OrderedDict, deque

from ascend_ray.engine.pages import PagePool
from ascend_ray.engine.sequence import Sequence
from ascend_ray.engine.snapshots import Snapshots
from ascend_ray.messages import Admission, EngineStats, Limits, Seating, SequenceRequest, Step, StepResult, Update

_Row = tuple[Sequence, int]  # and the most tokens that it can get from the step: 0 in mid-prompt


class Scheduler:
    """First come, first served: running sequences go first, and new prompts fill what is left of the step."""

    def __init__(self, limits: Limits, *, prefix_caching: bool, stages: int = 1) -> None:
        self._limits = limits
        self._stages = stages
        self._prefix_caching = prefix_caching and limits.num_snapshots != 0
        self._snapshots = None
        self._pages = PagePool(limits.num_pages)
        if self._prefix_caching and limits.num_snapshots:
            self._snapshots = Snapshots(limits.num_snapshots, limits.page_size)
            self._pages = PagePool(limits.num_pages, on_evict=self._snapshots.evict)
        self._free_seats = list(reversed(range(limits.max_sequences)))
        self._waiting: OrderedDict[str, Sequence] = OrderedDict()
        self._running: dict[str, Sequence] = {}  # oldest first
        self._in_flight: deque[list[_Row]] = deque()
        self._stats = EngineStats()

    @property
    def load(self) -> int:
        return len(self._running) + len(self._waiting)

    def add(self, request: SequenceRequest) -> None:
        self._waiting[request.id] = Sequence(request)

    def abort(self, sequence_id: str) -> None:
        if sequence := self._running.get(sequence_id):
            self._finish(sequence)
        self._waiting.pop(sequence_id, None)

    def take_stats(self) -> EngineStats:
        stats, self._stats = self._stats, EngineStats()
        stats.running, stats.waiting = len(self._running), len(self._waiting)
        stats.cache_usage = 1 - self._pages.available / self._pages.size
        return stats

    def plan(self) -> Step | None:
        """The next step, or None if nothing can run until a result or a request arrives."""
        chunks, preempted = self._running_chunks(), False
        while self._lacks_pages(chunks):
            if self._in_flight:
                return None  # those steps may free pages, and a victim should have nothing under way
            self._preempt(next(reversed(self._running.values())))
            chunks, preempted = self._running_chunks(), True

        step = Step.empty()
        rows = [self._add_row(step, sequence, count) for sequence, count in chunks]
        budget = self._limits.max_step_tokens - sum(step.counts)
        while budget and not preempted and (admitted := self._admit_next(step)):
            count = min(budget, self._prefill_chunk(admitted))
            rows.append(self._add_row(step, admitted, count))
            budget -= count
        if not rows:
            return None
        self._in_flight.append(rows)
        self._stats.step_tokens += sum(step.counts)
        return step

    def complete(self, result: StepResult) -> list[Update]:
        """Take in the result of the oldest step in flight."""
        updates, page_size = [], self._limits.page_size
        for row, (sequence, most_yield) in enumerate(self._in_flight.popleft()):
            if sequence.finished:
                continue
            token_ids = result.token_ids[row]
            if most_yield:
                sequence.tokens_due -= 1
                sequence.planned_len -= most_yield - len(token_ids)
            taken, reason = (0, "error") if row in result.not_finite else sequence.accept(token_ids)
            if prompt_scores := result.prompt_scores.get(row):
                sequence.scored_len += len(prompt_scores)
            if taken or reason or prompt_scores:
                scores = result.scores[row][:taken] if row in result.scores else None
                admission, sequence.unreported_admission = sequence.unreported_admission, None
                updates.append(Update(sequence.id, token_ids[:taken], scores, prompt_scores, admission, reason))
            if reason != "error" and len(sequence.token_ids) >= (sequence.published_pages + 1) * page_size:
                self._publish_pages(sequence)
            if reason:
                self._finish(sequence)
        return updates

    def _running_chunks(self) -> list[tuple[Sequence, int]]:
        limits, budget, chunks = self._limits, self._limits.max_step_tokens, []
        decodes = -(-len(self._running) // self._stages)  # an even share, so that every stage has a batch to work on
        for sequence in self._running.values():
            if sequence.planned_len < sequence.prefill_len:
                wanted = self._prefill_chunk(sequence)
            elif self._stages > 1 and (sequence.tokens_due or not decodes):
                continue  # the first stage needs the token that the last has yet to choose
            elif len(sequence.token_ids) + sequence.tokens_due < sequence.final_len:
                wanted = min(limits.max_yield, limits.max_model_len - sequence.planned_len)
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
        if available >= len(chunks) * self._limits.max_yield:  # a prompt has had its pages since it was seated
            return False
        return sum(self._pages_short(sequence, count) for sequence, count in chunks) > available

    def _pages_short(self, sequence: Sequence, count: int) -> int:
        return max(0, -(-(sequence.planned_len + count) // self._limits.page_size) - len(sequence.pages))

    def _add_row(self, step: Step, sequence: Sequence, count: int) -> _Row:
        if sequence.planned_len + count > len(sequence.pages) * self._limits.page_size:
            step.new_pages[sequence.seat] = pages = self._pages.allocate(self._pages_short(sequence, count))
            sequence.pages += pages
        step.seats.append(sequence.seat)
        step.counts.append(count)
        decoding = sequence.planned_len >= sequence.prefill_len
        if decoding and self._stages > 1:
            step.fed[sequence.seat] = sequence.token_ids[-1]
        sequence.planned_len += count
        most_yield = count if decoding else int(sequence.planned_len == sequence.prefill_len)
        sequence.tokens_due += most_yield > 0
        if self._snapshots and (slot := self._snapshots.take(sequence)):
            step.snapshots[sequence.seat] = slot
        if sequence.planned_len >= (sequence.published_pages + 1) * self._limits.page_size:
            self._publish_pages(sequence)
        return sequence, most_yield

    def _admit_next(self, step: Step) -> Sequence | None:
        """Seat the first waiting sequence, with pages for its whole prompt: half a prefill is no use to anyone."""
        if not (self._waiting and self._free_seats):
            return None
        sequence, page_size = next(iter(self._waiting.values())), self._limits.page_size
        length = len(sequence.token_ids)
        cached = known = self._cached_pages(sequence)
        snapshot = None
        if self._snapshots:
            usable, snapshot = self._snapshots.find(sequence, len(known))
            if snapshot in step.snapshots.values():
                return None  # it is written at the end of this step, so wait for the next
            cached = known[:usable]
        missing = -(-length // page_size) - len(cached)
        headroom = len(self._running)  # a page for each to grow into, or the newcomer would soon be preempted
        if missing + self._pages.count_idle(cached) + headroom > self._pages.available:
            return None

        self._running[sequence.id] = self._waiting.pop(sequence.id)
        self._pages.share(cached)
        sequence.pages = cached + self._pages.allocate(missing)
        sequence.published_pages = len(cached)
        sequence.seat = self._free_seats.pop()
        sequence.prefill_len, sequence.planned_len = length, len(cached) * page_size
        if self._snapshots:
            self._snapshots.begin(sequence, len(known))
        step.new_pages[sequence.seat] = list(sequence.pages)
        step.seated.append(
            Seating(
                seat=sequence.seat,
                token_ids=list(sequence.token_ids),
                prompt_len=sequence.prompt_len,
                cached_len=sequence.planned_len,
                scored_len=sequence.scored_len,
                sampling=sequence.sampling,
                choice=sequence.choice,
                snapshot=snapshot,
            )
        )
        if not sequence.was_admitted:
            sequence.was_admitted = True
            sequence.unreported_admission = Admission(sequence.planned_len, time.monotonic() - sequence.arrival_time)
            self._stats.prefix_queries += length * self._prefix_caching
            self._stats.prefix_hits += sequence.planned_len
        return sequence

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        if not self._prefix_caching:
            return []
        # The cache holds no logits, so the token before the first one to score or sample must be run again.
        needs_logits = sequence.scored_len if sequence.scored_len < sequence.prompt_len else len(sequence.token_ids)
        page_size = self._limits.page_size
        return self._pages.find(sequence.page_hash(n, page_size) for n in range((needs_logits - 1) // page_size))

    def _publish_pages(self, sequence: Sequence) -> None:
        page_size = self._limits.page_size
        full_pages = min(sequence.planned_len, len(sequence.token_ids)) // page_size
        while self._prefix_caching and (number := sequence.published_pages) < full_pages:
            self._pages.publish(sequence.pages[number], sequence.page_hash(number, page_size))
            sequence.published_pages += 1
        if self._snapshots:
            self._snapshots.publish(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._unseat(sequence)
        self._waiting[sequence.id] = sequence
        self._waiting.move_to_end(sequence.id, last=False)
        self._stats.preemptions += 1

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        self._unseat(sequence)

    def _unseat(self, sequence: Sequence) -> None:
        del self._running[sequence.id]
        self._free_seats.append(sequence.seat)
        self._pages.release(sequence.pages)
        sequence.pages = []
        if self._snapshots:
            self._snapshots.end(sequence)
