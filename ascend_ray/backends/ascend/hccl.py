"""Collectives over HCCL. Each group stands alone, and waiting for one holds up the card's stream, not the host."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch import Tensor

from ascend_ray.backends.ascend.card import Card
from ascend_ray.parallel.communicator import Communicator, Pending, Rendezvous
from ascend_ray.parallel.gloo import TorchStore

_MC2_BUFFER_MB = 1024  # two copies of 256 tokens from each of 16 ranks, for 8 experts at DeepSeek's hidden size
_PAIR_BUFFER_MB = 20
_HOST_MODE, _AI_CPU_MODE = 1, 2  # of expanding operators. The third, AIV, suits only one communicator at a time.
_POLL_S = 0.0005


class HcclCommunicator(Communicator):
    kind = "HCCL"

    def __init__(self, rendezvous: Rendezvous, card: Card, *, for_mc2: bool = False) -> None:
        self.size, self.rank = rendezvous.size, rendezvous.rank
        config = {"hccl_buffer_size": _MC2_BUFFER_MB * -(-rendezvous.size // 16)} if for_mc2 else {}
        self._group, self._store = _open_group(rendezvous, card, config)
        self.communicator = str(self._group.get_hccl_comm_name(rendezvous.rank)) if for_mc2 else ""

    def all_reduce(self, x: Tensor, micro_batch: int | None = None, rows: slice = slice(None)) -> Pending:
        x = x.contiguous()
        return _after(self._group.allreduce([x]), x[rows])

    def all_gather(self, x: Tensor, micro_batch: int | None = None) -> Pending:
        out = x.new_empty(self.size * len(x), x.shape[1])
        return _after(self._group._allgather_base(out, x.contiguous()), out)

    def send(self, x: Tensor) -> Callable[[], object]:
        return _after(self._group.send([copy := x.clone()], 1, 0), copy)

    def receive(self, out: Tensor) -> None:
        self._group.recv([out], 0, 0).wait()


class HcclPair:
    def __init__(self, rendezvous: Rendezvous, card: Card) -> None:
        mode = _AI_CPU_MODE if card.chip == "a3" else _HOST_MODE
        config = {"hccl_buffer_size": _PAIR_BUFFER_MB, "hccl_op_expansion_mode": mode}
        self._group, self._store = _open_group(rendezvous, card, config)
        self._deadline_s = rendezvous.deadline_s

    def send(self, x: Tensor) -> None:
        self._finish(self._group.send([x], 1, 0))

    def receive(self, out: Tensor) -> None:
        self._finish(self._group.recv([out], 0, 0))

    def close(self) -> None:
        self._group.abort_hccl_comm("the peer has gone")

    def _finish(self, work: Any) -> None:
        """Waiting at once would make the stream of the steps wait too."""
        deadline = time.monotonic() + self._deadline_s
        while not work.is_completed():
            if time.monotonic() > deadline:
                raise TimeoutError("HCCL did not finish in time")
            time.sleep(_POLL_S)
        work.wait()


def _open_group(rendezvous: Rendezvous, card: Card, config: dict[str, int]) -> tuple[Any, TorchStore]:
    """The store must be kept for as long as the group."""
    hccl = card.ops._C._distributed_c10d.ProcessGroupHCCL
    options = hccl.Options()
    options.group_id, options.global_ranks_in_group = rendezvous.name.replace("/", "_"), []
    options._timeout = timedelta(seconds=rendezvous.deadline_s)
    if config:
        options.hccl_config = config
    store = TorchStore(rendezvous.store, f"{rendezvous.name}/")
    return hccl(store, rendezvous.rank, rendezvous.size, options), store


def _after(work: Any, result: Tensor) -> Pending:
    def wait() -> Tensor:
        work.wait()
        return result

    return wait
