from dataclasses import dataclass

from torch import Tensor

from ascend_ray.backends.base import Batch
from ascend_ray.layers.linear import Linear
from ascend_ray.layers.norm import RMSNorm
from ascend_ray.layers.scope import Scope


@dataclass(frozen=True)
class AttentionShape:
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int


class Attention:
    """Grouped-query attention with rotary positions, over a paged cache."""

    def __init__(
        self,
        scope: Scope,
        shape: AttentionShape,
        cos_sin: Tensor,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm_eps: float | None = None,
    ) -> None:
        self.backend = scope.backend
        self.shape = shape
        self.cos_sin = cos_sin
        self.scale = shape.head_size**-0.5
        query_size, kv_size = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        projections = {"q_proj": query_size, "k_proj": kv_size, "v_proj": kv_size}
        self.qkv = Linear(scope, shape.hidden_size, projections, bias=qkv_bias)
        self.output = Linear(scope, query_size, {"o_proj": shape.hidden_size}, bias=output_bias)
        self.qk_norms = None
        if qk_norm_eps is not None:
            self.qk_norms = [RMSNorm(scope / name, shape.head_size, qk_norm_eps) for name in ("q_norm", "k_norm")]
        self.cache = scope.paged_cache(shape.kv_heads, shape.head_size)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        tokens, shape = x.shape[0], self.shape
        heads = self.qkv(x).view(tokens, -1, shape.head_size)
        query, key, value = heads.split_with_sizes([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        if self.qk_norms:
            query, key = self.qk_norms[0](query), self.qk_norms[1](key)
        query = self.backend.rotary_and_cache(query, key, value, self.cos_sin, self.cache, batch)
        return self.output(self.backend.attention(query, self.cache, batch, self.scale).view(tokens, -1))
