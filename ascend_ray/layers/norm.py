from torch import Tensor

from ascend_ray.layers.scope import Scope


class RMSNorm:
    def __init__(self, scope: Scope, size: int, eps: float) -> None:
        self.backend = scope.backend
        self.weight = scope.vector({"weight": size})
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self.backend.rms_norm(x, self.weight, self.eps)

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add `x` to the residual stream. Return the normalised stream, and the stream."""
        if residual is None:
            return self(x), x
        return self.backend.add_rms_norm(x, residual, self.weight, self.eps)
