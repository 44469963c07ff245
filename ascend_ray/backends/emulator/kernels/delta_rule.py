"""The gated delta rule, a token at a time. States are [heads, value size, key size]."""

import torch
from torch import Tensor

from ascend_ray.backends.emulator.kernels.paging import spans
from ascend_ray.backends.emulator.limits import RefusalError, check, check_range, require, undefined, undocumented
from ascend_ray.backends.emulator.registry import A2, kernel


@kernel(A2)
def npu_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor | None = None,
    scale: float | None = None,
    actual_seq_lengths: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    g: Tensor | None = None,
) -> Tensor:
    rule = _Rule(query, key, value, beta, g, scale, max_heads=256, max_size=512)
    check("state", state, torch.bfloat16, (None, *rule.state_shape), contiguous=True)
    require(len(state) >= len(query), "state must have at least as many slots as there are tokens")
    lengths = check("actual_seq_lengths", actual_seq_lengths, torch.int32, (None,))
    check_range("actual_seq_lengths", lengths, 1, 8)
    indices = check("ssm_state_indices", ssm_state_indices, torch.int32, (len(query),))
    check_range("ssm_state_indices", indices, 0, len(state) - 1)
    accepted = torch.ones_like(lengths) if num_accepted_tokens is None else num_accepted_tokens
    check("num_accepted_tokens", accepted, torch.int32, lengths.shape)
    require(((accepted >= 1) & (accepted <= lengths)).all(), "num_accepted_tokens must be between 1 and the length")

    slots = indices.tolist()
    for span, count in zip(spans(lengths.cumsum(0).tolist(), len(query)), accepted.tolist(), strict=True):
        current = state[slots[span.start + count - 1]].float()
        for token in range(span.start, span.stop):
            rule.advance(current, token)
            state[slots[token]] = current
    return rule.out


@kernel(A2)
def npu_chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    actual_seq_lengths: Tensor | None = None,
    scale: float | None = None,
    g: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    rule = _Rule(query, key, value, beta, g, scale, max_heads=64, max_size=128)
    lengths = check("actual_seq_lengths", actual_seq_lengths, torch.int32, (None,))
    require((lengths > 0).all(), "no sequence may be empty")
    states = check("initial_state", initial_state, torch.bfloat16, (len(lengths), *rule.state_shape)).float()
    check_range("query, which must be normalised,", query, -1, 1)
    check_range("key, which must be normalised,", key, -1, 1)
    check_range("beta", rule.beta, 0, 1)  # the documented interval is open, but a sigmoid rounds to its ends
    if g is not None:
        check_range("g", g, -torch.inf, 0)
        if (g < -1).any():
            undocumented("g below -1")

    for span, current in zip(spans(lengths.cumsum(0).tolist(), len(query)), states, strict=True):
        for token in range(span.start, span.stop):
            rule.advance(current, token)
    return rule.out, states.bfloat16().contiguous()


class _Rule:
    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        beta: Tensor | None,
        g: Tensor | None,
        scale: float | None,
        *,
        max_heads: int,
        max_size: int,
    ) -> None:
        tokens, key_heads, key_size = check("query", query, torch.bfloat16, (None, None, None)).shape
        check("key", key, torch.bfloat16, query.shape)
        _, heads, value_size = check("value", value, torch.bfloat16, (tokens, None, None)).shape
        require(
            heads <= max_heads and heads % key_heads == 0,
            f"value heads must be a multiple of key heads up to {max_heads}",
        )
        require(max(key_size, value_size) <= max_size, f"head sizes must not exceed {max_size}")
        if scale is None:
            raise RefusalError("scale is required")
        self.state_shape = (heads, value_size, key_size)
        self.out = undefined(*value.shape, dtype=torch.bfloat16)
        self.beta = check("beta", beta, torch.bfloat16, (tokens, heads)).float()[..., None, None]
        g = torch.zeros(tokens, heads) if g is None else check("g", g, torch.float32, (tokens, heads))
        self._decay = g.exp()[..., None, None]
        self._query = query.float().repeat_interleave(heads // key_heads, 1)[..., None] * scale
        self._key = key.float().repeat_interleave(heads // key_heads, 1)[..., None]
        self._value = value.float()[..., None]

    def advance(self, state: Tensor, token: int) -> None:
        key = self._key[token]
        state.mul_(self._decay[token])
        state.addcmul_(self.beta[token] * (self._value[token] - state @ key), key.mT)
        self.out[token] = (state @ self._query[token])[..., 0]
