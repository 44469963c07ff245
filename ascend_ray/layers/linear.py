from torch import Tensor

from ascend_ray.layers.scope import Scope


class Linear:
    """The projections named in `outputs`, fused into one product. Their results lie side by side."""

    def __init__(self, scope: Scope, inputs: int, outputs: dict[str, int], *, bias: bool = False) -> None:
        self.backend = scope.backend
        self.weight = scope.matrix({f"{name}.weight": size for name, size in outputs.items()}, inputs)
        self.bias = scope.vector({f"{name}.bias": size for name, size in outputs.items()}) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.backend.linear(x, self.weight, self.bias)


class Vocabulary:
    """Token ids to hidden states, and hidden states to logits."""

    def __init__(self, scope: Scope, size: int, hidden_size: int, *, embedding: str, head: str | None) -> None:
        """Without a `head`, the embedding serves as both."""
        self.backend = scope.backend
        self.embedding = scope.matrix({f"{embedding}.weight": size}, hidden_size)
        self.head = scope.matrix({f"{head}.weight": size}, hidden_size) if head else self.embedding

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.backend.embed(token_ids, self.embedding)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.backend.linear(hidden, self.head, None).float()
