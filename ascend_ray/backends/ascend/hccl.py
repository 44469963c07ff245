"""Collectives over HCCL. Each group stands alone, and waiting for one holds up the card's stream, not the host."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch import Tensor

from ascend_ray.backends.ascend.card import Card
from ascend_ray.parallel.gloo import TorchStore
from ascend_ray.parallel.link import Link, Meeting, Pending

_MC2_BUFFER_MB = 1024  # two copies of 256 tokens from each of 16 ranks, for 8 experts at DeepSeek's hidden size


class HcclLink(Link):
    kind = "HCCL"

    def __init__(self, meeting: Meeting, card: Card, *, for_mc2: bool = False) -> None:
        self.size, self.rank = meeting.size, meeting.rank
        hccl = card.ops._C._distributed_c10d.ProcessGroupHCCL
        options = hccl.Options()
        options.group_id, options.global_ranks_in_group = meeting.name.replace("/", "_"), []
        options._timeout = timedelta(seconds=meeting.deadline_s)
        if for_mc2:
            options.hccl_config = {"hccl_buffer_size": _MC2_BUFFER_MB * -(-meeting.size // 16)}
        self._store = TorchStore(meeting.store, f"{meeting.name}/")
        self._group = hccl(self._store, meeting.rank, meeting.size, options)
        self.communicator = str(self._group.get_hccl_comm_name(meeting.rank)) if for_mc2 else ""

    def all_reduce(self, x: Tensor, lane: int | None = None, rows: slice = slice(None)) -> Pending:
        x = x.contiguous()
        return _after(self._group.allreduce([x]), x[rows])

    def all_gather(self, x: Tensor, lane: int | None = None) -> Pending:
        out = x.new_empty(self.size * len(x), x.shape[1])
        return _after(self._group._allgather_base(out, x.contiguous()), out)

    def send(self, x: Tensor) -> Callable[[], object]:
        return _after(self._group.send([copy := x.clone()], 1, 0), copy)

    def receive(self, out: Tensor) -> None:
        self._group.recv([out], 0, 0).wait()


def _after(work: Any, result: Tensor) -> Pending:
    def wait() -> Tensor:
        work.wait()
        return result

    return wait
