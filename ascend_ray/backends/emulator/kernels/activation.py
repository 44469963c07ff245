"""SwiGLU."""

from torch import Tensor

from ascend_ray.backends.emulator.device import device
from ascend_ray.backends.emulator.limits import FLOATS, check, require
from ascend_ray.backends.emulator.registry import BOTH, kernel


@kernel(BOTH)
def npu_swiglu(x: Tensor, dim: int = -1) -> Tensor:
    check("input", x, FLOATS)
    require(x.shape[dim] % 2 == 0, "the split dimension must be even")
    require(device.chip == "a2" or x.shape[-1] % 32 == 0, "on the 310P the last dimension must be a multiple of 32")
    gate, up = x.float().chunk(2, dim)
    return (gate * gate.sigmoid() * up).to(x.dtype).contiguous()
