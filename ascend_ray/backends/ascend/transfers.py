"""Copies between host and card that hold up neither."""

import torch
from torch import Tensor

from ascend_ray.backends.ascend.card import Card
from ascend_ray.backends.operands import Readback, Staging


class PinnedStaging(Staging):
    def __init__(self, size: int, card: Card) -> None:
        self._host = torch.zeros(size, dtype=torch.int32, pin_memory=not card.is_emulated)
        self.host = self._host.numpy()
        self.device = torch.zeros(size, dtype=torch.int32, device=card.device)
        self._uploaded = card.runtime.Event()

    def reserve(self) -> None:
        self._uploaded.synchronize()

    def upload(self, size: int) -> None:
        self.device[:size].copy_(self._host[:size], non_blocking=True)
        self._uploaded.record()


class PinnedReadback(Readback):
    def __init__(self, tensor: Tensor, card: Card) -> None:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=not card.is_emulated)
        super().__init__(host.copy_(tensor, non_blocking=True))
        self._arrived = card.runtime.Event()
        self._arrived.record()

    def is_ready(self) -> bool:
        return bool(self._arrived.query())

    def values(self) -> list[int]:
        self._arrived.synchronize()
        return super().values()
