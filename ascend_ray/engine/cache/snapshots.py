"""Copies of recurrent state, which let models that have one use the prefix cache.

A state cannot be rewound, so a prefix is of use only up to a page boundary where its state was copied. Copies are made:
- near the end of a prompt, for the conversation's next turn;
- where a prompt leaves a prefix that was seen before, for the next one that shares it;
- at the last two boundaries of a reply, since the next turn may spell the reply's last tokens differently.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ascend_ray.engine.cache.pages import Prefixes
from ascend_ray.engine.sequence import Sequence

# Chat templates end a prompt with a few tokens, such as an opening <think>, that they leave out of the next turn.
_UNSTABLE_TAIL = 8
_REPLY_SNAPSHOTS = 2


class _Copy(NamedTuple):
    length: int
    slot: int


@dataclass
class _Progress:
    stops: list[int]  # lengths at which the prefill is cut for a copy, last first
    unnamed: deque[_Copy] = field(default_factory=deque)  # copies made before their last tokens were known
    reserved_len: int = 0  # with drafts, every boundary up to here has been given a slot, if one was to be had
    in_reply: deque[bytes] = field(default_factory=deque)


class Snapshots:
    """Slots are numbered from 1. A copy is named by the hash of the page that it follows, and is evicted with it."""

    def __init__(self, size: int, page_size: int, prefixes: Prefixes) -> None:
        self._page_size, self._prefixes = page_size, prefixes
        self._free = list(range(size, 0, -1))
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._progress: dict[str, _Progress] = {}

    def find(self, sequence: Sequence, known_pages: int) -> tuple[int, int | None]:
        """How many of its known pages the sequence can skip, and the slot of the state that follows them."""
        for pages in range(known_pages, 0, -1):
            if slot := self._slots.get(self._name(sequence, pages * self._page_size)):
                return pages, slot
        return 0, None

    def begin(self, sequence: Sequence, known_pages: int) -> None:
        """Call when the sequence has been admitted."""
        start, size = sequence.planned_len, self._page_size
        if start and not sequence.awaits_cache:
            self._slots.move_to_end(self._name(sequence, start))
        stops = {known_pages * size, (sequence.prefill_len - _UNSTABLE_TAIL) // size * size}
        self._progress[sequence.id] = _Progress(sorted((stop for stop in stops if stop > start), reverse=True))

    def cut(self, sequence: Sequence, count: int) -> int:
        """Shorten a chunk so that it ends at the next stop."""
        stops = self._progress[sequence.id].stops
        return min(count, stops[-1] - sequence.planned_len) if stops else count

    def take(self, sequence: Sequence) -> int | None:
        """The slot to copy the state to once the planned steps have run, if it is worth keeping."""
        progress, length = self._progress[sequence.id], sequence.planned_len
        if progress.stops and progress.stops[-1] == length:
            progress.stops.pop()
        elif length < sequence.prefill_len or length % self._page_size:
            return None
        return self._take_slot(progress, length)

    def reserve(self, sequence: Sequence) -> list[tuple[int, int]]:
        """With drafts, only the rank knows in which step a reply crosses a boundary. So it gets lengths and slots."""
        progress, size = self._progress[sequence.id], self._page_size
        first = (max(progress.reserved_len, sequence.prefill_len) // size + 1) * size
        progress.reserved_len = max(progress.reserved_len, sequence.planned_len)
        lengths = range(first, sequence.planned_len + 1, size)
        return [(length, slot) for length in lengths if (slot := self._take_slot(progress, length))]

    def _take_slot(self, progress: _Progress, length: int) -> int | None:
        if not (self._free or self._slots):
            return None
        if not self._free:
            self.evict(next(iter(self._slots)))
        progress.unnamed.append(_Copy(length, slot := self._free.pop()))
        return slot

    def publish(self, sequence: Sequence) -> None:
        """Name the copies whose pages have been published."""
        progress = self._progress[sequence.id]
        known = sequence.published_pages * self._page_size
        if progress.reserved_len:  # such a copy is certain only once a token has come after it
            known = min(known, max(sequence.prefill_len, len(sequence.token_ids) - 1))
        while progress.unnamed and progress.unnamed[0].length <= known:
            length, slot = progress.unnamed.popleft()
            name = self._name(sequence, length)
            self._prefixes.gain(name)
            if self._slots.setdefault(name, slot) != slot:
                self._free.append(slot)
            elif length > sequence.prompt_len:
                progress.in_reply.append(name)
                if len(progress.in_reply) > _REPLY_SNAPSHOTS:
                    self.evict(progress.in_reply.popleft())

    def end(self, sequence: Sequence) -> None:
        """Call when the sequence has stopped running."""
        self._free += [copy.slot for copy in self._progress.pop(sequence.id).unnamed]

    def evict(self, page_hash: bytes) -> None:
        if slot := self._slots.pop(page_hash, None):
            self._free.append(slot)
            self._prefixes.lose(page_hash)

    def _name(self, sequence: Sequence, length: int) -> bytes:
        return sequence.page_hash(length // self._page_size - 1, self._page_size)
