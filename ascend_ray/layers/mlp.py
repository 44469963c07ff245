from torch import Tensor

from ascend_ray.backends.operands import Batch
from ascend_ray.layers.linear import Linear
from ascend_ray.layers.scope import Rows, Scope


class GatedMLP:
    def __init__(self, scope: Scope, hidden_size: int, width: int, *, bias: bool = False) -> None:
        self.backend = scope.backend
        self.gate_up = Linear(scope, hidden_size, [Rows.all("gate_proj", width), Rows.all("up_proj", width)], bias=bias)
        self.down = Linear(scope, width, [Rows.all("down_proj", hidden_size)], bias=bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down(self.backend.swiglu(self.gate_up(x)))
