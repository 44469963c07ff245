"""Root-mean-square norms."""

from torch import Tensor

from ascend_ray.backends.ascend.checks import cases
from ascend_ray.backends.ascend.device import AscendDevice
from ascend_ray.backends.ascend.forms import Form, Operator
from ascend_ray.backends.op_specs import Norm, OpSpec
from ascend_ray.backends.portable import PortableBackend


def _norm(backend: AscendDevice, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    normalised: Tensor = backend.ops.npu_rms_norm(x.contiguous(), weight, eps)[0]
    return normalised


def _add_norm(backend: AscendDevice, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normalised, _, total = backend.ops.npu_add_rms_norm(x, residual, weight, eps)
    return normalised, total


def _sizes(spec: OpSpec) -> list[int]:
    return [spec.size] if isinstance(spec, Norm) else []


NORM = Operator[int, Tensor](
    "Norm",
    _sizes,
    [Form(name="rms_norm", run=_norm, calls=("npu_rms_norm",), cases=cases.NORM)],
    PortableBackend.rms_norm,
)
ADD_NORM = Operator[int, tuple[Tensor, Tensor]](
    "Residual and norm",
    _sizes,
    [Form(name="rms_norm", run=_add_norm, calls=("npu_add_rms_norm",), cases=cases.NORM)],
    PortableBackend.add_rms_norm,
)
