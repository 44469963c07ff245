"""The real step loop, turned by hand, over ranks that have no tensors.

Each cache slot and each state holds the whole context that it was computed from, so a wrong one is noticed when it is
read. A context starts with the request's seed, which stands for its cache salt: a rank is never told the salt.
"""

import zlib
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace

from ascend_ray.engine.executors import Outcome
from ascend_ray.engine.loop import EngineLoop
from ascend_ray.messages import Moved, Renew, StepResult, Subscribe, TokenScore


def next_token(context):
    return zlib.crc32(context) % 29


@dataclass
class Seat:
    text: bytes  # the seed, and then the tokens
    cached_len: int
    unscored: range
    state: bytes | None
    pages: list[int] = field(default_factory=list)
    due_snapshots: dict[int, int] = field(default_factory=dict)

    def context(self, length):
        return self.text[: 1 + length]


@dataclass
class Consignment:
    """It names its seat by number and its pages as they were, so a late piece would hit their next owner."""

    seat: int
    pages: list[int]
    length: int
    unmoved: deque[int | None]  # places in `pages`, and None for the state
    is_open: bool = True


class FakeRank:
    def __init__(self, limits, report, reached):
        self._limits, self._report, self._reached = limits, report, reached
        self.pages = {page: [None] * limits.page_size for page in range(1, limits.num_pages + 1)}
        self.snapshots = dict.fromkeys(range(1, (limits.num_snapshots or 0) + 1))
        self._seats = dict.fromkeys(range(limits.max_sequences))
        self.consignments = {}

    def execute(self, step, accepted):
        """Row i accepts `accepted[i]` of its drafts."""
        assert sum(step.counts) <= self._limits.max_step_tokens
        assert len(set(step.seats)) == len(step.seats)
        if step.depth:
            assert set(step.counts) == {1}
            assert len(step.seats) * (1 + step.depth) <= self._limits.draft_rows
        for ticket in step.closed:
            del self.consignments[ticket]
        for seating in step.seated:
            self._take_seat(seating, step.new_pages[seating.seat])
        for number, pages in step.new_pages.items():
            self._seats[number].pages += pages
        for number, token in step.fed.items():
            assert list(self._seats[number].text[1 + self._seats[number].cached_len :]) == [token]
        for number, length, slot in step.due_snapshots:
            self._seats[number].due_snapshots[length] = slot

        seats = [self._seats[number] for number in step.seats]
        result, starts = StepResult([[] for _ in seats]), [seat.cached_len for seat in seats]
        for row, seat in enumerate(seats):
            self._write(seat, step.counts[row], step.depth, accepted[row], row, result)
        for seat in seats:  # as in attention, every write comes before any read
            found = [slot for page in seat.pages for slot in self.pages[page]][: seat.cached_len]
            assert found == [seat.context(length + 1) for length in range(seat.cached_len)], "a wrong page was read"
        for number, slot in step.snapshots.items():
            self._keep(slot, self._seats[number].state)
        for seat, start in zip(seats, starts, strict=True):
            for length in range(start + 1, seat.cached_len + 1):
                if slot := seat.due_snapshots.pop(length, None):
                    self._reached["snapshot among drafts"] += 1
                    self._keep(slot, seat.context(length))
        return result

    def read_piece(self, ticket):
        """The next piece that has been computed, if there is one."""
        if not ((consignment := self.consignments.get(ticket)) and consignment.is_open):
            return None
        seat, place = self._seats[consignment.seat], consignment.unmoved[0]
        if seat.cached_len < consignment.length and (
            place is None or seat.cached_len < (place + 1) * self._limits.page_size
        ):
            return None
        self._count_piece(ticket, place)
        return place, seat.state if place is None else list(self.pages[consignment.pages[place]])

    def write_piece(self, ticket, place, contents):
        if not ((consignment := self.consignments.get(ticket)) and consignment.is_open):
            self._reached["late piece"] += 1
            return
        if place is None:
            self._seats[consignment.seat].state = contents
        else:
            self.pages[consignment.pages[place]] = contents
        self._count_piece(ticket, place)

    def end_transfer(self, ticket, problem):
        if (consignment := self.consignments.get(ticket)) and consignment.is_open:
            consignment.is_open = False
            self._report(Moved(ticket, problem))

    def _count_piece(self, ticket, place):
        self.consignments[ticket].unmoved.remove(place)
        if not self.consignments[ticket].unmoved:
            self.end_transfer(ticket, None)

    def _take_seat(self, seating, pages):
        assert seating.seat in self._seats
        text = bytes([seating.sampling.seed, *seating.token_ids])
        state = self.snapshots[seating.snapshot] if seating.snapshot else text[:1]
        self._seats[seating.seat] = Seat(text, seating.cached_len, range(seating.scored_len, seating.prompt_len), state)
        self._reached["snapshot restored"] += bool(seating.snapshot)
        if transfer := seating.transfer:
            length, size = len(seating.token_ids) - 1, self._limits.page_size
            places = range(transfer.first_token // size, -(-length // size))
            self.consignments[transfer.ticket] = Consignment(seating.seat, list(pages), length, deque([*places, None]))
            self._reached["transfer of a prompt's rest"] += transfer.first_token > 0

    def _write(self, seat, count, drafts, accepted, row, result):
        start, size = seat.cached_len, self._limits.page_size
        assert start + count < len(seat.text)
        assert start + count + drafts <= self._limits.max_model_len
        if start + count == len(seat.text) - 1:
            for _ in range(1 + accepted):
                result.token_ids[row].append(token := next_token(seat.text))
                seat.text += bytes([token])
        seat.cached_len += count + accepted
        if self._limits.num_snapshots is not None:
            assert seat.state == seat.context(start), "a wrong state was read"
            seat.state = seat.context(seat.cached_len)
        for position in range(start, start + count + drafts):
            contents = seat.context(position + 1) if position < seat.cached_len else "a rejected draft"
            self.pages[seat.pages[position // size]][position % size] = contents
        if scored := [position for position in range(start + 1, start + count + 1) if position in seat.unscored]:
            result.prompt_scores[row] = [TokenScore(0, position, [], []) for position in scored]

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
        self.steps, self._frames, self._connection = deque(), [], None
        self._loop = _ThreadlessLoop(self, limits, launch)
        self._loop._depth = SimpleNamespace(choose=lambda _: rng.randrange(limits.max_yield), record=lambda *_: None)
        [self.scheduler] = self._loop._schedulers
        self.ranks = [FakeRank(limits, self._report, reached) for _ in range(launch.settings.total_ranks)]
        self.connect()

    def start(self, report):
        self._report = report

    def submit(self, steps):
        self.steps += steps

    def connect(self):
        """Returns a function that lets the engine notice the end of the previous connection."""
        previous, frames = self._connection, []
        self._frames, self._connection = frames, lambda frame: frames.append(frame)
        self.send(Subscribe("", wants_prefixes=True))
        return lambda: self._loop.handle(None, previous)

    def send(self, order):
        self._loop.handle(order, self._connection)

    def run_step(self):
        if not self.steps:
            return
        step = self.steps.popleft()
        accepted = [self._rng.randint(0, step.depth) for _ in step.seats]
        self._reached.update(f"{count} of {step.depth} drafts accepted" for count in accepted if step.depth)
        results = [rank.execute(step, accepted) for rank in self.ranks]
        self._report(Outcome({0: results[-1]}, []))

    def turn(self):
        """Returns the frames that it sent."""
        self.send(Renew([]))  # or the loop would sleep until an event came
        self._loop._turn()
        frames, self._frames[:] = list(self._frames), []
        return frames
