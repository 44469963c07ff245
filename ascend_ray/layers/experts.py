from torch import Tensor

from ascend_ray.backends.operands import Batch, Experts, Router, RoutingRule
from ascend_ray.layers.linear import Linear
from ascend_ray.layers.mlp import GatedMLP
from ascend_ray.layers.scope import Rows, Scope


class SparseMLP:
    """A mixture of experts: each token takes a few, and the shared one if there is any."""

    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        width: int,
        rule: RoutingRule,
        *,
        bias: Tensor | None = None,
        gains: Tensor | None = None,
        shared: GatedMLP | None = None,
        shared_gate: Linear | None = None,
    ) -> None:
        self.backend = scope.backend
        self.router = Router(rule, scope.matrix([Rows.all("gate", rule.experts)], hidden_size), bias, gains)
        names = [f"experts.{number}" for number in range(rule.experts)]
        gate_up = [[Rows.all(f"{name}.gate_proj", width), Rows.all(f"{name}.up_proj", width)] for name in names]
        down = [[Rows.all(f"{name}.down_proj", hidden_size)] for name in names]
        self.experts = Experts(scope.stack(gate_up, hidden_size), scope.stack(down, width))
        self.shared, self.shared_gate = shared, shared_gate

        expert_bytes = (self.experts.gate_up.data.nbytes + self.experts.down.data.nbytes) // rule.experts
        scope.declared.unread_bytes += (rule.experts - rule.top_k) * expert_bytes
        scope.works_with(rule.top_k * (2 * hidden_size + 3 * width))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        shared = self.shared(x, batch) if self.shared else None
        if shared is not None and self.shared_gate:
            shared = self.backend.sigmoid_gate(shared, self.shared_gate(x))
        return self.backend.experts(x, *self.backend.route(x, self.router), self.experts, shared, batch)
