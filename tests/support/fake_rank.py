"""A rank that has no tensors.

Each cache slot and each state holds the whole context that it was computed from, so a wrong one is noticed when it is
read. A context starts with the request's seed, which stands for its cache salt.
"""

import zlib
from collections import Counter, deque
from dataclasses import dataclass, field

from ascend_ray.protocol.outputs import TokenLogprobs
from ascend_ray.protocol.steps import StepResult
from ascend_ray.protocol.transfer import TransferResult


def next_token(context):
    return zlib.crc32(context) % 29


@dataclass
class FakeRequest:
    text: bytes  # the seed, and then the tokens
    cached_len: int
    unscored: range
    state: bytes | None
    pages: list[list[int]]  # by group
    due_snapshots: dict[int, int] = field(default_factory=dict)

    def context(self, length):
        return self.text[: 1 + length]


@dataclass
class FakeTransfer:
    """It names its request by index, so a late piece would hit the next owner."""

    req_index: int
    length: int
    unmoved: deque[tuple[int, int] | None]  # places among the pages with their groups, and None for the state
    is_open: bool = True


class FakeRank:
    def __init__(self, limits, report=None, reached=None):
        self._limits, self._report, self._reached = limits, report, Counter() if reached is None else reached
        self._windows = [getattr(spec, "window", limits.max_model_len) for spec in limits.paged_groups]
        self.pages = {page: [None] * limits.page_size for page in range(1, limits.num_pages + 1)}
        self.snapshots = dict.fromkeys(range(1, (limits.num_snapshots or 0) + 1))
        self.requests, self.transfers = {}, {}

    def execute(self, step, accepted):
        """Row i accepts `accepted[i]` of its drafts."""
        assert sum(step.counts) <= self._limits.max_step_tokens and all(step.counts)
        assert len(set(step.req_indices)) == len(step.req_indices)
        if step.num_draft_tokens:
            assert set(step.counts) == {1}
            assert len(step.req_indices) * (1 + step.num_draft_tokens) <= self._limits.draft_rows
        self._update(step)

        requests = [self.requests[index] for index in step.req_indices]
        result, starts = StepResult([[] for _ in requests]), [request.cached_len for request in requests]
        for row, request in enumerate(requests):
            self._write(request, step.counts[row], step.num_draft_tokens, accepted[row], row, result)
        for request, start in zip(requests, starts, strict=True):  # as in attention, every write comes before any read
            self._read(request, start)
        for index, slot in step.snapshots.items():
            self._keep(slot, self.requests[index].state)
        for request, start in zip(requests, starts, strict=True):
            for length in range(start + 1, request.cached_len + 1):
                if slot := request.due_snapshots.pop(length, None):
                    self._reached["snapshot among drafts"] += 1
                    self._keep(slot, request.context(length))
        return result

    def read_piece(self, transfer_id):
        """The next piece that has been computed, if there is one."""
        if not ((transfer := self.transfers.get(transfer_id)) and transfer.is_open):
            return None
        request, place = self.requests[transfer.req_index], transfer.unmoved[0]
        if request.cached_len < transfer.length and (
            place is None or request.cached_len < (place[0] + 1) * self._limits.page_size
        ):
            return None
        self._count_piece(transfer_id, place)
        return place, request.state if place is None else list(self.pages[request.pages[place[1]][place[0]]])

    def write_piece(self, transfer_id, place, contents):
        if not ((transfer := self.transfers.get(transfer_id)) and transfer.is_open):
            self._reached["late piece"] += 1
            return
        request = self.requests[transfer.req_index]
        if place is None:
            request.state = contents
        else:
            self.pages[request.pages[place[1]][place[0]]] = contents
        self._count_piece(transfer_id, place)

    def end_transfer(self, transfer_id, problem):
        if (transfer := self.transfers.get(transfer_id)) and transfer.is_open:
            transfer.is_open = False
            self._report(TransferResult(transfer_id, problem))

    def _count_piece(self, transfer_id, place):
        self.transfers[transfer_id].unmoved.remove(place)
        if not self.transfers[transfer_id].unmoved:
            self.end_transfer(transfer_id, None)

    def _update(self, step):
        for index in step.finished:
            del self.requests[index]
        for command in step.commands:
            for transfer_id in command.transfer_ids:
                del self.transfers[transfer_id]
        for request in step.new_requests:
            self._add(request)
        for index, groups in step.new_pages.items():
            assert len(set(map(len, groups))) == 1
            for own, new in zip(self.requests[index].pages, groups, strict=True):
                own += new
        for index, token in step.pp_tokens.items():
            assert list(self.requests[index].text[1 + self.requests[index].cached_len :]) == [token]
        for index, length, slot in step.due_snapshots:
            self.requests[index].due_snapshots[length] = slot

    def _add(self, new):
        assert new.req_index in set(range(self._limits.max_sequences)) - self.requests.keys()
        text = bytes([new.sampling.seed, *new.token_ids])
        state, unscored = (
            self.snapshots[new.snapshot] if new.snapshot else text[:1],
            range(new.scored_len, new.prompt_len),
        )
        self.requests[new.req_index] = FakeRequest(text, new.cached_len, unscored, state, [[] for _ in self._windows])
        self._reached["snapshot restored"] += bool(new.snapshot)
        self._reached["hit beyond a window"] += not new.transfer and new.cached_len > min(self._windows)
        if transfer := new.transfer:
            length, size = len(new.token_ids) - 1, self._limits.page_size
            places = [
                (place, group)
                for group, window in enumerate(self._windows)
                for place in range(max(transfer.first_token, length - window + 1) // size, -(-length // size))
            ]
            self.transfers[transfer.transfer_id] = FakeTransfer(new.req_index, length, deque([*sorted(places), None]))
            self._reached["transfer of a prompt's rest"] += transfer.first_token > 0
            self._reached["transfer of a window"] += length > min(self._windows) + size

    def _write(self, request, count, drafts, accepted, row, result):
        start, size = request.cached_len, self._limits.page_size
        assert start + count < len(request.text)
        assert start + count + drafts <= self._limits.max_model_len
        if start + count == len(request.text) - 1:
            for _ in range(1 + accepted):
                result.token_ids[row].append(token := next_token(request.text))
                request.text += bytes([token])
        request.cached_len += count + accepted
        if self._limits.num_snapshots is not None:
            assert request.state == request.context(start), "a wrong state was read"
            request.state = request.context(request.cached_len)
        for position in range(start, start + count + drafts):
            contents = request.context(position + 1) if position < request.cached_len else "a rejected draft"
            for group, pages in enumerate(request.pages):
                self.pages[pages[position // size]][position % size] = group, contents
        if scored := [position for position in range(start + 1, start + count + 1) if position in request.unscored]:
            result.prompt_scores[row] = [TokenLogprobs(0, position, [], []) for position in scored]

    def _read(self, request, start):
        size = self._limits.page_size
        for group, (pages, window) in enumerate(zip(request.pages, self._windows, strict=True)):
            seen = range(max(0, start - window + 1), request.cached_len)
            found = [self.pages[pages[position // size]][position % size] for position in seen]
            assert found == [(group, request.text[: position + 2]) for position in seen], "a wrong page was read"

    def _keep(self, slot, state):
        assert slot in self.snapshots
        self.snapshots[slot] = state
