"""The slots of recurrent state: one for padding, and then the seats', the snapshots' and the drafts'."""

import numpy as np
from torch import Tensor

from ascend_ray.messages import Limits, Seating, Step
from ascend_ray.rank.batch import Ints


class States:
    def __init__(self, pools: list[Tensor], limits: Limits) -> None:
        self.pools = pools
        self._before_snapshots = limits.max_sequences
        self._first_draft = limits.state_slots - limits.draft_rows
        self._due: dict[int, dict[int, int]] = {}  # by seat and then by length, a snapshot that is yet to be taken

    def take_seat(self, seating: Seating) -> None:
        self._due.pop(seating.seat, None)
        if seating.snapshot:
            self._copy(self._before_snapshots + seating.snapshot, 1 + seating.seat)
        else:
            for pool in self.pools:
                pool[1 + seating.seat].zero_()

    def slots_for_drafts(self, seats: Ints, chain: int) -> Ints:
        """[sequences, chain]. The token before the drafts is certain, so it can overwrite the seat's own state."""
        slots = self._first_draft + np.arange(len(seats) * chain, dtype=np.int32).reshape(-1, chain)
        slots[:, 0] = 1 + seats
        return slots

    def after_step(
        self, step: Step, cached_lens: Ints, slots: Ints | None = None, kept: list[int] | None = None
    ) -> None:
        """`cached_lens` are from before the step. With drafts, row i keeps the first `kept[i]` of its `slots`."""
        for seat, snapshot in step.snapshots.items():
            self._copy(1 + seat, self._before_snapshots + snapshot)
        for seat, length, snapshot in step.due_snapshots:
            self._due.setdefault(seat, {})[length] = snapshot
        if not (self._due or kept):
            return
        for row, seat in enumerate(step.seats):
            own = [1 + seat] if slots is None or kept is None else slots[row, : kept[row]].tolist()
            for length, slot in enumerate(own, 1 + int(cached_lens[row])):
                if snapshot := self._due.get(seat, {}).pop(length, 0):
                    self._copy(slot, self._before_snapshots + snapshot)
            if len(own) > 1:
                self._copy(own[-1], 1 + seat)

    def _copy(self, source: int, target: int) -> None:
        for pool in self.pools:
            pool[target] = pool[source]
