"""Sends each token only to the ranks that hold its experts, and brings their results back."""

from typing import Any

import torch
from torch import Tensor

from ascend_ray.parallel.mesh import Mesh, even_part


class TokenExchange:
    """One layer's round trip. The number of rows depends on the routing, but the buffers have fixed shapes.

    A row is a token's hidden state, then its experts' ids as int32, then their weights. A negative id is no expert.
    """

    def __init__(self, mesh: Mesh, experts: int, hidden_size: int, top_k: int) -> None:
        ranks = len(mesh.expert_group)
        self._mesh = mesh
        self._ids = slice(hidden_size, hidden_size + top_k)
        self._bounds = [0, *(even_part(experts, ranks, rank).stop for rank in range(ranks))]

    def capacity(self, tokens: int) -> int:
        """The most rows that can arrive, if no DP rank has more than `tokens`."""
        return -(-tokens // self._mesh.tensor_size) * len(self._mesh.expert_group)

    def dispatch(self, group: Any, rows: Tensor, arrived: Tensor) -> None:
        # The ranks of a tensor group all have the same tokens, so they take turns.
        turn, turns = self._mesh.tensor_rank, self._mesh.tensor_size
        ids, bounds = rows[turn::turns, self._ids].view(torch.int32), torch.tensor(self._bounds)[:, None, None]
        wanted = ((bounds[:-1] <= ids) & (ids < bounds[1:])).any(dim=2)
        self._tokens = wanted.nonzero()[:, 1] * turns + turn
        sent = wanted.sum(dim=1)
        group.alltoall_base(received := torch.empty_like(sent), sent, [], []).wait()
        self._sent, self._received = sent.tolist(), received.tolist()
        count = sum(self._received)
        group.alltoall_base(arrived[:count], rows[self._tokens], self._received, self._sent).wait()
        arrived[count:, self._ids].view(torch.int32).fill_(-1)

    def combine(self, group: Any, results: Tensor, out: Tensor) -> None:
        returned = results.new_empty(len(self._tokens), results.shape[1])
        group.alltoall_base(returned, results[: sum(self._received)], self._sent, self._received).wait()
        out.zero_().index_add_(0, self._tokens, returned)
