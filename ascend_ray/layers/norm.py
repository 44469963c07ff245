from torch import Tensor

from ascend_ray.layers.scope import Scope


class RMSNorm:
    def __init__(self, scope: Scope, size: int, eps: float, offset: float = 0.0) -> None:
        """`offset` is added to the stored weight. In 16 bits, the sum would lose most of that weight's digits."""
        self.backend = scope.backend
        self.weight = scope.tensor("weight", size, convert=lambda weight: weight + offset, exact=bool(offset))
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self.backend.rms_norm(x, self.weight, self.eps)

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add `x` to the residual stream. Return the normalised stream, and the stream."""
        if residual is None:
            return self(x), x
        return self.backend.add_rms_norm(x, residual, self.weight, self.eps)
