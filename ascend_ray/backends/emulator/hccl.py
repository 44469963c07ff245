"""ProcessGroupHCCL, with gloo carrying the data."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as distributed

from ascend_ray.backends.emulator import graphs
from ascend_ray.backends.emulator.device import device
from ascend_ray.backends.emulator.limits import FLOATS, RefusalError, check, require
from ascend_ray.parallel.gloo import start_device

_REDUCIBLE = (*FLOATS, torch.int8, torch.int16, torch.int32, torch.int64)
_MOVABLE = (*_REDUCIBLE, torch.uint8, torch.bool, torch.float64)
_DEFAULT_BUFFER_MB = 200
_serials = itertools.count()
_communicators: "weakref.WeakValueDictionary[str, ProcessGroupHCCL]" = weakref.WeakValueDictionary()


class Work:
    """In a graph, both the start and the wait happen at each replay."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self._running: list[Any] = []
        self._outcome: Future[bool] | None = None
        graphs.run_or_record(lambda: self._running.append(start()))

    def is_completed(self) -> bool:
        """Also after a failure, which `wait` then raises. gloo's sends complete only while someone waits for them."""
        if self._outcome is None:
            self._outcome = Future()
            threading.Thread(target=self._wait_aside, args=(self._outcome, self._running.pop()), daemon=True).start()
        return self._outcome.done()

    @staticmethod
    def _wait_aside(outcome: Future[bool], work: Any) -> None:
        try:
            outcome.set_result(work.wait())
        except RuntimeError as error:
            outcome.set_exception(error)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        def finish() -> None:
            while self._running:
                self._running.pop().wait(timeout)

        graphs.run_or_record(finish)
        return self._outcome.result() if self._outcome else True


class ProcessGroupHCCL:
    class Options:
        __slots__ = ("_timeout", "global_ranks_in_group", "group_id", "hccl_config")

        def __init__(self) -> None:
            self.group_id = ""
            self.global_ranks_in_group: list[int] = []
            self.hccl_config: dict[str, Any] = {}
            self._timeout = timedelta(minutes=30)

    def __init__(self, store: distributed.Store, rank: int, size: int, options: Options, /) -> None:
        self.options = options
        self._store = store  # gloo does not keep its Python half alive
        self._name = f"{options.group_id}#{next(_serials)}"  # ranks may be threads, so each has its own
        self._purpose: str | None = None
        self._is_aborted = False
        gloo: Any = distributed.ProcessGroupGloo
        gloo_options = gloo._Options()
        gloo_options._timeout, gloo_options._threads = options._timeout, 1
        gloo_options._devices = [start_device(os.environ.get("HCCL_IF_IP", "127.0.0.1"))]
        self._gloo = gloo(store, rank, size, gloo_options)
        self._gloo.allreduce([torch.zeros(1)]).wait()  # connects every pair while the store is still there
        _communicators[self._name] = self

    def rank(self) -> int:
        return int(self._gloo.rank())

    def size(self) -> int:
        return int(self._gloo.size())

    def get_hccl_comm_name(self, rank: int, /) -> str:
        return self._name

    def allreduce(self, tensors: list[Tensor], /) -> Work:
        (tensor,) = self._accept(tensors, _REDUCIBLE)
        return Work(lambda: self._gloo.allreduce([tensor]))

    def _allgather_base(self, output: Tensor, tensor: Tensor, /) -> Work:
        output, tensor = self._accept([output, tensor])
        require(output.numel() == self.size() * tensor.numel(), "HCCL: the output must hold every rank's input")
        return Work(lambda: self._gloo._allgather_base(output.view(-1), tensor.view(-1)))

    def alltoall_base(self, output: Tensor, tensor: Tensor, output_splits: list[int], splits: list[int], /) -> Work:
        arguments = (*self._accept([output, tensor]), list(output_splits), list(splits))
        return Work(lambda: self._gloo.alltoall_base(*arguments))

    def send(self, tensors: list[Tensor], peer: int, tag: int, /) -> Work:
        (tensor,) = self._accept(tensors)
        return Work(lambda: self._gloo.send([tensor], peer, 0))  # HCCL is not known to match by tag, only by order

    def recv(self, tensors: list[Tensor], peer: int, tag: int, /) -> Work:
        (tensor,) = self._accept(tensors)
        return Work(lambda: self._gloo.recv([tensor], peer, 0))

    def abort_hccl_comm(self, reason: str, /) -> None:
        self._is_aborted = True

    def buffer_bytes(self) -> int:
        default = os.environ.get("HCCL_BUFFSIZE", _DEFAULT_BUFFER_MB)
        return int(self.options.hccl_config.get("hccl_buffer_size", default)) << 20

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """The all-to-all inside the MC2 kernels."""
        self._dedicate("MC2")
        output = rows.new_empty(sum(received), *rows.shape[1:])
        self._gloo.alltoall_base(output, rows.contiguous(), received, sent).wait()
        return output

    def _accept(self, tensors: list[Tensor], dtypes: tuple[torch.dtype, ...] = _MOVABLE) -> list[Tensor]:
        self._dedicate("collectives")
        check("HCCL: a tensor", tensors[0], dtypes)
        require(device.chip == "a2" or tensors[0].dtype != torch.bfloat16, "HCCL: the 310P has no bfloat16")
        return [check("HCCL: a tensor", tensor, tensors[0].dtype, contiguous=True).detach() for tensor in tensors]

    def _dedicate(self, purpose: str) -> None:
        require(not self._is_aborted, "HCCL: the communicator was aborted")
        require(self._purpose in (None, purpose), "MC2 needs a communicator that no other collective uses")
        self._purpose = purpose


def communicator(name: str) -> ProcessGroupHCCL:
    if (group := _communicators.get(name)) is None:
        raise RefusalError(f"no communicator is named {name!r}")
    return group
