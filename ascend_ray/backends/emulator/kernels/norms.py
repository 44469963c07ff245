"""RMS norms."""

import torch
from torch import Tensor

from ascend_ray.backends.emulator.device import device
from ascend_ray.backends.emulator.limits import FLOATS, check, require, undefined
from ascend_ray.backends.emulator.registry import BOTH, kernel


@kernel(BOTH)
def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    check("input", x, FLOATS)
    require(2 <= x.dim() <= 8, "input must have 2 to 8 dimensions")
    return _normalise(x.float(), gamma, epsilon, x.dtype)


@kernel(BOTH)
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    check("x1", x1, FLOATS)
    check("x2", x2, x1.dtype, x1.shape)
    require(x1.numel(), "x1 must not be empty")
    total = (x1.float() + x2.float()).contiguous()
    y, inverse_rms = _normalise(total, gamma, epsilon, x1.dtype)
    return y, inverse_rms if device.chip == "a2" else undefined(*inverse_rms.shape), total.to(x1.dtype)


def _normalise(x: Tensor, gamma: Tensor, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    check("gamma", gamma, dtype, x.shape[-gamma.dim() :])
    inverse_rms = (x.square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return (x * inverse_rms * gamma.float()).to(dtype).contiguous(), inverse_rms
