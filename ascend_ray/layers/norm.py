from torch import Tensor

from ascend_ray.backends import op_specs
from ascend_ray.layers.scope import Scope


class RMSNorm:
    def __init__(self, scope: Scope, size: int, eps: float, offset: float = 0.0) -> None:
        """`offset` is added to the stored weight. The sum stays in float32 where the back end allows."""
        self.backend = scope.backend
        exact = bool(offset) and self.backend.has_wide_norm_weights
        self.weight = scope.tensor("weight", size, convert=lambda weight: weight + offset, exact=exact)
        is_biased = scope.prefix.removesuffix(".") in scope.quantisation.biased
        self.bias = scope.tensor("bias", size) if is_biased else None
        scope.uses(op_specs.Norm(size))
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._shift(self.backend.rms_norm(x, self.weight, self.eps))

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add `x` to the residual stream. Return the normalised stream, and the stream."""
        if residual is None:
            return self(x), x
        normalised, residual = self.backend.add_rms_norm(x, residual, self.weight, self.eps)
        return self._shift(normalised), residual

    def _shift(self, x: Tensor) -> Tensor:
        return (
            x
            if self.bias is None
            else self.backend.add(x.flatten(0, -2), self.bias.expand(x.shape).flatten(0, -2)).view(x.shape)
        )


class LayerNorm:
    def __init__(self, scope: Scope, size: int, eps: float) -> None:
        self.backend, self.eps = scope.backend, eps
        self.weight, self.bias = scope.tensor("weight", size), scope.tensor("bias", size)

    def __call__(self, x: Tensor) -> Tensor:
        return self.backend.layer_norm(x, self.weight, self.bias, self.eps)
