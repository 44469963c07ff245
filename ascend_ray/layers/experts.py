from collections.abc import Generator

from torch import Tensor

from ascend_ray.backends.operands import Batch, Experts, Router, RoutingRule
from ascend_ray.errors import UserError
from ascend_ray.layers.linear import Linear
from ascend_ray.layers.mlp import GatedMLP
from ascend_ray.layers.scope import Scope
from ascend_ray.layers.shares import Rows, Share
from ascend_ray.parallel.mesh import even_part


class SparseMLP:
    """A mixture of experts: each token takes a few, and the shared one if there is any.

    A rank holds a slice of every expert or, with expert parallelism, some whole experts.
    """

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
        self.backend, self.mesh = scope.backend, scope.mesh
        self.shared, self.shared_gate = shared, shared_gate
        hidden, load = Share.all(hidden_size), scope.expert_load(rule.experts)
        self.router = Router(rule, scope.matrix([Rows.all("gate", rule.experts)], hidden), bias, gains, load)

        if self.mesh.expert_parallel:
            group = self.mesh.expert_group
            if len(group) > rule.experts:
                raise UserError(f"{rule.experts} experts are too few for {len(group)} ranks with expert parallelism")
            own, columns = even_part(rule.experts, len(group), group.index(self.mesh.rank)), Share.all(width)
        else:
            own, columns = range(rule.experts), scope.share(width, "columns in an expert")
        names = [f"experts.{number}" for number in own]
        gate_up = scope.stack([[columns.rows(f"{n}.gate_proj"), columns.rows(f"{n}.up_proj")] for n in names], hidden)
        down = scope.stack([[hidden.rows(f"{name}.down_proj")] for name in names], columns)
        self.experts = Experts(gate_up, down, own.start)

        unread_share = 1 - rule.top_k / rule.experts
        scope.declared.unread_bytes += int((gate_up.data.nbytes + down.data.nbytes) * unread_share)
        scope.works_with(len(self.mesh.gang_group) * rule.top_k * (2 * hidden_size + 3 * columns.size))

    def phases(self, x: Tensor, batch: Batch) -> Generator[None, None, Tensor]:
        """Yields while tokens are on their way, so that another micro-batch can compute."""
        backend, links = self.backend, self.backend.links
        ids, weights = backend.route(x, self.router, batch)
        if len(self.mesh.gang_group) == 1 and not links.experts:  # every rank has every token already
            own = backend.experts(x, ids, weights, self.experts, self._shared(x), batch)
            summed = links.tensor.all_reduce(own, batch.lane)
            yield
            return summed()

        dispatched = backend.dispatch(x, ids, weights, self.mesh, self.router.rule, batch)
        shared = self._shared(x)
        yield
        arrivals = dispatched()
        results = backend.experts(arrivals.x, arrivals.ids, arrivals.weights, self.experts, None, batch)
        combined = backend.combine(results, arrivals, batch)
        yield
        own = combined()
        return links.tensor.all_reduce(own if shared is None else backend.add(own, shared))()

    def _shared(self, x: Tensor) -> Tensor | None:
        if not self.shared:
            return None
        own = self.shared.partial(x)
        return self.backend.sigmoid_gate(own, self.shared_gate(x)) if self.shared_gate else own
