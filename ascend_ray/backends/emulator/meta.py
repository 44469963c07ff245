"""Runs an operator for its shapes alone."""

from typing import Any

import torch
from torch import Tensor


def to_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, list | tuple):
        return [to_meta(item) for item in value]
    if isinstance(value, dict):
        return {name: to_meta(item) for name, item in value.items()}
    return None if isinstance(value, torch.Generator) else value


def describe(value: Any) -> Any:
    """A hashable copy, in which each tensor is reduced to its shape and dtype."""
    if isinstance(value, Tensor):
        return tuple(value.shape), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(describe, value))
    return value
