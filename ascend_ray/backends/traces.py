"""Recordings of steps and operators, in the Chrome trace format that Perfetto opens."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch


class Trace(Protocol):
    def span(self, name: str) -> AbstractContextManager[Any]: ...

    def save(self, path: Path) -> None:
        """Ends the recording."""


class TorchTrace:
    """By torch's profiler or by torch_npu's, which has the same interface."""

    def __init__(self, profiler: Any, *activities: str) -> None:
        kinds = [getattr(profiler.ProfilerActivity, name) for name in activities]
        self._profile = profiler.profile(activities=kinds, record_shapes=True)
        self._profile.start()

    def span(self, name: str) -> AbstractContextManager[Any]:
        return torch.profiler.record_function(name)

    def save(self, path: Path) -> None:
        self._profile.stop()
        self._profile.export_chrome_trace(str(path))
