"""The slots of recurrent state: one for padding, and then the requests', the snapshots' and the drafts'."""

import numpy as np
from torch import Tensor

from ascend_ray.protocol.limits import Limits
from ascend_ray.protocol.steps import NewRequest, Step
from ascend_ray.rank.step.buffers import Ints


class RecurrentStates:
    def __init__(self, pools: list[Tensor], limits: Limits) -> None:
        self.pools = pools
        self._before_snapshots = limits.max_sequences
        self._first_draft = limits.state_slots - limits.draft_rows
        self._due: dict[
            int, dict[int, int]
        ] = {}  # by request index and then by length, a snapshot that is yet to be taken

    def add_request(self, new_request: NewRequest) -> None:
        self._due.pop(new_request.req_index, None)
        if new_request.snapshot:
            self._copy(self._before_snapshots + new_request.snapshot, 1 + new_request.req_index)
        else:
            for pool in self.pools:
                pool[1 + new_request.req_index].zero_()

    def slots_for_drafts(self, req_indices: Ints, query_len: int) -> Ints:
        """[sequences, query_len]. The token before the drafts is certain, so it overwrites the request's own state."""
        slots = self._first_draft + np.arange(len(req_indices) * query_len, dtype=np.int32).reshape(-1, query_len)
        slots[:, 0] = 1 + req_indices
        return slots

    def after_step(
        self, step: Step, cached_lens: Ints, slots: Ints | None = None, kept: list[int] | None = None
    ) -> None:
        """`cached_lens` are from before the step. With drafts, row i keeps the first `kept[i]` of its `slots`."""
        for req_index, snapshot in step.snapshots.items():
            self._copy(1 + req_index, self._before_snapshots + snapshot)
        for req_index, length, snapshot in step.due_snapshots:
            self._due.setdefault(req_index, {})[length] = snapshot
        if not (self._due or kept):
            return
        for row, req_index in enumerate(step.req_indices):
            own = [1 + req_index] if slots is None or kept is None else slots[row, : kept[row]].tolist()
            for length, slot in enumerate(own, 1 + int(cached_lens[row])):
                if snapshot := self._due.get(req_index, {}).pop(length, 0):
                    self._copy(slot, self._before_snapshots + snapshot)
            if len(own) > 1:
                self._copy(own[-1], 1 + req_index)

    def _copy(self, source: int, target: int) -> None:
        for pool in self.pools:
            pool[target] = pool[source]
