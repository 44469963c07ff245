"""Records a step as a list of native commands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CpuGraph:
    def __init__(self, commands: Any, stream: Any, step: Callable[[], tuple[Tensor, ...]]) -> None:
        self.commands = stream.recording = commands
        self._recorder = _TorchRecorder(commands)
        try:
            with self._recorder:
                self._outputs = step()
        finally:
            stream.recording = None

    def replay(self) -> tuple[Tensor, ...]:
        self.commands.replay(0)
        return self._outputs


class _TorchRecorder(TorchDispatchMode):
    """Turns each PyTorch operator in the step into a command that calls back to Python.

    Without it, a portable operator would run once, at capture, and every replay would use that stale result.
    """

    def __init__(self, commands: Any) -> None:
        super().__init__()
        self._commands = commands
        self._commands_run = 0
        self._constants: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports torch's compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default:
            self._constants.append(args[0])
        if func.is_view and func._can_decompose():  # reshape and its like may copy: see what they really do
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        if reads_on_host(func, args):
            raise RuntimeError(f"{func} reads a tensor on the host, which a captured step cannot do")

        # Recording runs no kernel, but this operator needs real inputs.
        self._commands.replay(self._commands_run)
        result = func(*args, **kwargs)

        def run_again() -> None:
            for kept, fresh in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(kept, Tensor) and kept is not fresh:
                    kept.copy_(fresh)

        self._commands.add_callback(run_again)
        self._commands_run = len(self._commands)
        return result


def reads_on_host(func: Any, args: Any) -> bool:
    if func is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on data
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not _HOST_READS.isdisjoint(func.tags)
