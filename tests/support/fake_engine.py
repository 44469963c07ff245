"""The real step loop, turned by hand, over ranks that have no tensors.

Each cache slot and each state holds the whole context that it was computed from, so a wrong one is noticed when it is
read. A context starts with the request's seed, which stands for its cache salt: a rank is never told the salt.
"""

import zlib
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace

from ascend_ray.engine.execution.executors import ExecutorOutput
from ascend_ray.engine.loop import EngineLoop
from ascend_ray.protocol.commands import Renew, Subscribe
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
    pages: list[int] = field(default_factory=list)
    due_snapshots: dict[int, int] = field(default_factory=dict)

    def context(self, length):
        return self.text[: 1 + length]


@dataclass
class TransferState:
    """It names its request by index and its pages as they were, so a late piece would hit their next owner."""

    req_index: int
    pages: list[int]
    length: int
    unmoved: deque[int | None]  # places in `pages`, and None for the state
    is_open: bool = True


class FakeRank:
    def __init__(self, limits, report, reached):
        self._limits, self._report, self._reached = limits, report, reached
        self.pages = {page: [None] * limits.page_size for page in range(1, limits.num_pages + 1)}
        self.snapshots = dict.fromkeys(range(1, (limits.num_snapshots or 0) + 1))
        self._requests = dict.fromkeys(range(limits.max_sequences))
        self.transfer_states = {}

    def execute(self, step, accepted):
        """Row i accepts `accepted[i]` of its drafts."""
        assert sum(step.counts) <= self._limits.max_step_tokens
        assert len(set(step.req_indices)) == len(step.req_indices)
        if step.num_draft_tokens:
            assert set(step.counts) == {1}
            assert len(step.req_indices) * (1 + step.num_draft_tokens) <= self._limits.draft_rows
        for transfer_id in step.closed:
            del self.transfer_states[transfer_id]
        for new_request in step.new_requests:
            self._add_request(new_request, step.new_pages[new_request.req_index])
        for number, pages in step.new_pages.items():
            self._requests[number].pages += pages
        for number, token in step.pp_tokens.items():
            assert list(self._requests[number].text[1 + self._requests[number].cached_len :]) == [token]
        for number, length, slot in step.due_snapshots:
            self._requests[number].due_snapshots[length] = slot

        req_indices = [self._requests[number] for number in step.req_indices]
        result, starts = StepResult([[] for _ in req_indices]), [req_index.cached_len for req_index in req_indices]
        for row, req_index in enumerate(req_indices):
            self._write(req_index, step.counts[row], step.num_draft_tokens, accepted[row], row, result)
        for req_index in req_indices:  # as in attention, every write comes before any read
            found = [slot for page in req_index.pages for slot in self.pages[page]][: req_index.cached_len]
            assert found == [req_index.context(length + 1) for length in range(req_index.cached_len)], (
                "a wrong page was read"
            )
        for number, slot in step.snapshots.items():
            self._keep(slot, self._requests[number].state)
        for req_index, start in zip(req_indices, starts, strict=True):
            for length in range(start + 1, req_index.cached_len + 1):
                if slot := req_index.due_snapshots.pop(length, None):
                    self._reached["snapshot among drafts"] += 1
                    self._keep(slot, req_index.context(length))
        return result

    def read_piece(self, transfer_id):
        """The next piece that has been computed, if there is one."""
        if not ((transfer_state := self.transfer_states.get(transfer_id)) and transfer_state.is_open):
            return None
        req_index, place = self._requests[transfer_state.req_index], transfer_state.unmoved[0]
        if req_index.cached_len < transfer_state.length and (
            place is None or req_index.cached_len < (place + 1) * self._limits.page_size
        ):
            return None
        self._count_piece(transfer_id, place)
        return place, req_index.state if place is None else list(self.pages[transfer_state.pages[place]])

    def write_piece(self, transfer_id, place, contents):
        if not ((transfer_state := self.transfer_states.get(transfer_id)) and transfer_state.is_open):
            self._reached["late piece"] += 1
            return
        if place is None:
            self._requests[transfer_state.req_index].state = contents
        else:
            self.pages[transfer_state.pages[place]] = contents
        self._count_piece(transfer_id, place)

    def end_transfer(self, transfer_id, problem):
        if (transfer_state := self.transfer_states.get(transfer_id)) and transfer_state.is_open:
            transfer_state.is_open = False
            self._report(TransferResult(transfer_id, problem))

    def _count_piece(self, transfer_id, place):
        self.transfer_states[transfer_id].unmoved.remove(place)
        if not self.transfer_states[transfer_id].unmoved:
            self.end_transfer(transfer_id, None)

    def _add_request(self, new_request, pages):
        assert new_request.req_index in self._requests
        text = bytes([new_request.sampling.seed, *new_request.token_ids])
        state = self.snapshots[new_request.snapshot] if new_request.snapshot else text[:1]
        self._requests[new_request.req_index] = FakeRequest(
            text, new_request.cached_len, range(new_request.scored_len, new_request.prompt_len), state
        )
        self._reached["snapshot restored"] += bool(new_request.snapshot)
        if transfer := new_request.transfer:
            length, size = len(new_request.token_ids) - 1, self._limits.page_size
            places = range(transfer.first_token // size, -(-length // size))
            self.transfer_states[transfer.transfer_id] = TransferState(
                new_request.req_index, list(pages), length, deque([*places, None])
            )
            self._reached["transfer of a prompt's rest"] += transfer.first_token > 0

    def _write(self, req_index, count, drafts, accepted, row, result):
        start, size = req_index.cached_len, self._limits.page_size
        assert start + count < len(req_index.text)
        assert start + count + drafts <= self._limits.max_model_len
        if start + count == len(req_index.text) - 1:
            for _ in range(1 + accepted):
                result.token_ids[row].append(token := next_token(req_index.text))
                req_index.text += bytes([token])
        req_index.cached_len += count + accepted
        if self._limits.num_snapshots is not None:
            assert req_index.state == req_index.context(start), "a wrong state was read"
            req_index.state = req_index.context(req_index.cached_len)
        for position in range(start, start + count + drafts):
            contents = req_index.context(position + 1) if position < req_index.cached_len else "a rejected draft"
            self.pages[req_index.pages[position // size]][position % size] = contents
        if scored := [position for position in range(start + 1, start + count + 1) if position in req_index.unscored]:
            result.prompt_scores[row] = [TokenLogprobs(0, position, [], []) for position in scored]

    def _keep(self, slot, state):
        assert slot in self.snapshots
        self.snapshots[slot] = state


class _ThreadlessLoop(EngineLoop):
    def _run(self):
        pass


class FakeEngine:
    """The loop's executor, and the gateway's connection to it. Nothing moves until it is told to."""

    def __init__(self, limits, launch, rng, reached):
        self.limits, self._rng, self._reached = limits, rng, reached
        self.steps, self._all_outputs, self._connection = deque(), [], None
        self._loop = _ThreadlessLoop(self, limits, launch)
        self._loop._draft_length = SimpleNamespace(
            choose=lambda _: rng.randrange(limits.max_query_len), record=lambda *_: None
        )
        [self.scheduler] = self._loop._schedulers
        self.ranks = [FakeRank(limits, self._report, reached) for _ in range(launch.settings.total_ranks)]
        self.connect()

    def start(self, report):
        self._report = report

    def submit(self, steps):
        self.steps += steps

    def connect(self):
        """Returns a function that lets the engine notice the end of the previous connection."""
        previous, all_outputs = self._connection, []
        self._all_outputs, self._connection = all_outputs, lambda outputs: all_outputs.append(outputs)
        self.send(Subscribe("", wants_prefixes=True))
        return lambda: self._loop.handle(None, previous)

    def send(self, command):
        self._loop.handle(command, self._connection)

    def run_step(self):
        if not self.steps:
            return
        step = self.steps.popleft()
        accepted = [self._rng.randint(0, step.num_draft_tokens) for _ in step.req_indices]
        self._reached.update(
            f"{count} of {step.num_draft_tokens} drafts accepted" for count in accepted if step.num_draft_tokens
        )
        results = [rank.execute(step, accepted) for rank in self.ranks]
        self._report(ExecutorOutput({0: results[-1]}, []))

    def turn(self):
        """Returns the frames that it sent."""
        self.send(Renew([]))  # or the loop would sleep until an event came
        self._loop._turn()
        all_outputs, self._all_outputs[:] = list(self._all_outputs), []
        return all_outputs
