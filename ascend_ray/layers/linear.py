from collections.abc import Sequence

from torch import Tensor

from ascend_ray.layers.scope import Rows, Scope


class Linear:
    """The projections in `parts`, fused into one product. Their results lie side by side."""

    def __init__(self, scope: Scope, inputs: int, parts: Sequence[Rows], *, bias: bool = False) -> None:
        self.backend = scope.backend
        self.weight = scope.matrix(parts, inputs)
        self.bias = scope.bias(parts) if bias else None
        scope.works_with(2 * (inputs + self.weight.rows))

    def __call__(self, x: Tensor) -> Tensor:
        return self.backend.linear(x, self.weight, self.bias)


class Vocabulary:
    """Token ids to hidden states, and hidden states to logits."""

    def __init__(self, scope: Scope, size: int, hidden_size: int, *, embedding: str, head: str | None) -> None:
        """Without a `head`, the embedding serves as both."""
        self.backend = scope.backend
        self.embedding = self.head = scope.matrix([Rows.all(embedding, size)], hidden_size)
        if head:
            self.head = scope.matrix([Rows.all(head, size)], hidden_size)
            scope.declared.unread_bytes += self.embedding.data.nbytes

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.backend.embed(token_ids, self.embedding)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.backend.linear(hidden, self.head, None).float()
