"""How a kernel refuses a call, and marks a result as undefined."""

import torch
from torch import Tensor

from ascend_ray.backends.emulator.device import device

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)


class RefusalError(RuntimeError):
    """The call is outside the operator's limits, or outside what is emulated."""


def require(condition: object, limit: str) -> None:
    if not condition:
        raise RefusalError(limit)


def emulated_only(condition: object, what: str) -> None:
    require(condition, f"the emulator implements only {what}")


def undocumented(use: str) -> None:
    require(not device.strict, f"{use} is not documented, and the emulator is strict")


def check(
    name: str,
    tensor: Tensor | None,
    dtypes: torch.dtype | tuple[torch.dtype, ...],
    shape: tuple[int | None, ...] | None = None,
    *,
    contiguous: bool = False,
) -> Tensor:
    """None in `shape` stands for any size."""
    if tensor is None:
        raise RefusalError(f"{name} is required")
    allowed = dtypes if isinstance(dtypes, tuple) else (dtypes,)
    if tensor.dtype not in allowed:
        raise RefusalError(f"{name} must be {' or '.join(map(str, allowed))}, not {tensor.dtype}")
    if shape is not None and (
        tensor.dim() != len(shape)
        or any(want not in (None, got) for want, got in zip(shape, tensor.shape, strict=True))
    ):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise RefusalError(f"{name} must have shape [{sizes}], not {list(tensor.shape)}")
    require(not contiguous or tensor.is_contiguous(), f"{name} must be contiguous")
    return tensor


def check_range(name: str, values: Tensor, low: float, high: float) -> None:
    """Both ends are allowed. NaN passes, so that it spreads as it would on a card."""
    require(not ((values < low) | (values > high)).any(), f"{name} must lie in [{low}, {high}]")


def distinct(values: Tensor) -> bool:
    return bool(values.unique().numel() == values.numel())


def undefined(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.full(shape, torch.nan, dtype=dtype)
