"""Who is admitted, who gets a step's tokens, and who is preempted. The scheduler only keeps the books."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator

from ascend_ray.engine.sequence import Sequence

Prompts = dict[Sequence, int]  # in the order of their admission, with the tokens that each has left to read

_LOOKAHEAD = 64  # waiting sequences that may pass a long prompt


class FcfsPolicy:
    """First come, first served, except that much shorter prompts share a long one's steps.

    Decodes always go first. This class also holds the queue.
    """

    def __init__(self) -> None:
        self._queue: list[tuple[int, int, Sequence]] = []
        self._places: dict[str, tuple[int, int, Sequence]] = {}
        self._turns = itertools.count(1)

    def priority(self, sequence: Sequence) -> int:
        """Lower goes first."""
        return 0

    def enqueue(self, sequence: Sequence, *, has_begun: bool) -> None:
        """One that was preempted or resumed goes before its equals, since someone is watching its stream."""
        turn = next(self._turns)
        sequence.turn = -turn if has_begun else turn
        self.put_back(sequence)

    def put_back(self, sequence: Sequence) -> None:
        """Where it last stood."""
        self._places[sequence.id] = place = self.priority(sequence), sequence.turn, sequence
        bisect.insort(self._queue, place)

    def dequeue(self, sequence_id: str) -> Sequence | None:
        if place := self._places.pop(sequence_id, None):
            return self._queue.pop(bisect.bisect_left(self._queue, place[:2]))[2]
        return None

    def waiting(self, *, from_back: bool = False) -> Iterator[Sequence]:
        """Only the first may take what is left of a step. If it lacks pages, those behind it wait too."""
        return (place[2] for place in (reversed(self._queue) if from_back else self._queue))

    def headroom(self, running: int) -> int:
        """Pages that admission leaves free: one for each to grow into, or the newcomer would soon be preempted."""
        return running

    def choose_victim(self, running: Iterable[Sequence]) -> Sequence:
        """The latest to be admitted, of those with the worst priority."""
        return max(reversed(list(running)), key=self.priority)

    def share(self, prompts: Prompts, budget: int, cut: Callable[[Sequence, int], int] = lambda _, n: n) -> Prompts:
        """Each prompt's tokens in this step. The first that cannot finish leaves up to half to much shorter ones."""
        counts: Prompts = {}
        queue = sorted(prompts, key=self.priority)

        def give(sequence: Sequence, most: int) -> int:
            had = counts.get(sequence, 0)
            if more := cut(sequence, min(prompts[sequence], had + most)) - had:
                counts[sequence] = had + more
            return more

        has_shared = False
        for place, sequence in enumerate(queue):
            if prompts[sequence] > budget and not has_shared:
                spare, has_shared = budget // 2, True
                equals = (each for each in queue[place + 1 :] if self.priority(each) == self.priority(sequence))
                for other in sorted(equals, key=prompts.__getitem__):
                    if 2 * prompts[other] <= prompts[sequence]:
                        spare, budget = spare - (given := give(other, spare)), budget - given
            budget -= give(sequence, budget)
        return counts

    def admit_early(
        self,
        prompts: Prompts,
        budget: int,
        uncached_len: Callable[[Sequence], int | None],
        admit: Callable[[Sequence], bool],
    ) -> None:
        """While `prompts` fill the steps, admit those that would get a share all the same."""
        if sum(prompts.values()) <= budget:
            return
        lengths = {
            each: length for each in itertools.islice(self.waiting(), _LOOKAHEAD) if (length := uncached_len(each))
        }
        for sequence in sorted(lengths, key=lambda each: (self.priority(each), lengths[each])):
            # Measured again, since it may begin like one that was admitted a moment ago.
            if sequence in self.share(prompts | {sequence: lengths[sequence]}, budget) and uncached_len(sequence):
                prompts = prompts | {sequence: lengths[sequence]} if admit(sequence) else prompts


class PriorityPolicy(FcfsPolicy):
    """As in vLLM: by each request's `priority`, and among equals as above."""

    def priority(self, sequence: Sequence) -> int:
        return sequence.request.options.priority


POLICIES = {"fcfs": FcfsPolicy, "priority": PriorityPolicy}
