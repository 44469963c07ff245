"""Memory formats. A CPU tensor has none, so values and shapes stay as they are and NZ storages are remembered."""

import torch
from torch import Tensor

from ascend_ray.backends.emulator.device import device
from ascend_ray.backends.emulator.limits import emulated_only, require
from ascend_ray.backends.emulator.registry import BOTH, kernel

ND, NZ = 2, 29


@kernel(BOTH, keys=("CPU", "Meta"))
def get_npu_format(x: Tensor) -> int:
    return NZ if x.untyped_storage() in device.tiled else ND


@kernel(BOTH, keys=("CPU", "Meta"))
def npu_format_cast(x: Tensor, acl_format: int) -> Tensor:
    if get_npu_format(x) == acl_format:
        return x
    return _mark(x.clone(memory_format=torch.contiguous_format), acl_format)


@kernel(BOTH, keys=("BackendSelect",))  # it has no tensor argument to choose a key by
def empty_with_format(
    size: list[int], *, dtype: torch.dtype | None = None, device: torch.device | None = None, acl_format: int = ND
) -> Tensor:
    x = torch.empty(size, dtype=dtype, device=device)
    return _mark(x.fill_(torch.nan) if x.is_floating_point() else x, acl_format)


def _mark(x: Tensor, acl_format: int) -> Tensor:
    emulated_only(acl_format in (ND, NZ), "the formats ND (2) and NZ (29)")
    require(device.chip == "a2" or x.dtype != torch.bfloat16, "the 310P has no bfloat16")
    if acl_format == NZ:
        require(device.allow_internal_format, "NZ needs torch.npu.config.allow_internal_format")
        require(x.dim() >= 2, "NZ needs at least two dimensions")
        device.tiled.add(x.untyped_storage())
    return x
