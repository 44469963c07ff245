"""The Ascend back end: its norms, DeltaNet and sampling, on top of the rest."""

import torch
from torch import Tensor
from torch.nn import functional

from ascend_ray.backends.ascend.attention import AscendAttention
from ascend_ray.backends.ascend.mixture import AscendMixture
from ascend_ray.backends.base import NOT_FINITE
from ascend_ray.backends.operands import Batch, DeltaGates, Matrix, SamplingBatch, StateCache
from ascend_ray.backends.portable import sampling

_MOST_SEQUENCES = 4096
_L2_EPS = 1e-6
_SPARE_CONTENDERS = 32  # beyond top_k, for tokens that tie with its last


class AscendBackend(AscendAttention, AscendMixture):
    """An operator whose name is not in `fused` takes its portable form. The convolution is always composed."""

    def embed(self, token_ids: Tensor, table: Matrix, first_id: int = 0) -> Tensor:
        if self.comms.tensor.size == 1:
            return functional.embedding(token_ids, table.data)
        return super().embed(token_ids, table, first_id)

    def head_linear(self, x: Tensor, weights: Matrix) -> Tensor:
        return torch.bmm(x.transpose(0, 1), weights.data).transpose(0, 1).contiguous()

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if "rms_norm" not in self.fused:
            return super().rms_norm(x, weight, eps)
        normalised: Tensor = self.ops.npu_rms_norm(x.contiguous(), weight, eps)[0]
        return normalised

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        if "rms_norm" not in self.fused:
            return super().add_rms_norm(x, residual, weight, eps)
        normalised, _, total = self.ops.npu_add_rms_norm(x, residual, weight, eps)
        return normalised, total

    def gated_rms_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.rms_norm(x, weight, eps) * functional.silu(gate)

    def causal_conv(self, x: Tensor, taps: Tensor, cache: StateCache, batch: Batch) -> Tensor:
        if not batch.is_decode or batch.query_len > 1:
            return super().causal_conv(x, taps, cache, batch)
        history = torch.cat([cache.slots.index_select(0, batch.state_slots), x[:, None]], dim=1)
        cache.slots[batch.state_slots] = history[:, 1:]
        return functional.silu((history * taps).sum(dim=1))

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, gates: DeltaGates, cache: StateCache, batch: Batch
    ) -> Tensor:
        if "delta_rule" not in self.fused:
            return super().delta_rule(query, key, value, gates, cache, batch)
        size, slots, device = key.shape[2], batch.state_slots, self.device
        # A root mean square, scaled by a constant, is the length.
        ones = self.constant(("ones", size), lambda: torch.ones(size, dtype=self.dtype, device=device))
        shrink = self.constant(("shrink", size), lambda: ones * size**-0.5)
        unit = self.rms_norm(torch.stack([query, key]), shrink, _L2_EPS / size).unbind()
        zero = self.constant("zero", lambda: torch.zeros(1, device=device))
        log_decay = torch.addcmul(
            zero, functional.softplus(gates.time_step + gates.time_bias), gates.decay_rate, value=-1
        )
        inputs = [x.to(torch.bfloat16).contiguous() for x in (*unit, value)]
        options = {"beta": gates.strength.sigmoid().to(torch.bfloat16), "g": log_decay, "scale": size**-0.5}

        if batch.is_decode:
            query_lens, padding = divmod(len(slots), batch.query_len)
            longs, counts = (self._full(_MOST_SEQUENCES, length) for length in (batch.query_len, 1))
            counts = torch.cat([longs[:query_lens], counts[:padding]]) if padding else longs[:query_lens]
            output: Tensor = self.ops.npu_recurrent_gated_delta_rule(
                *inputs, cache.slots, actual_seq_lengths=counts, ssm_state_indices=slots, **options
            )
        else:
            counts, states = batch.query_starts[1:] - batch.query_starts[:-1], cache.slots.index_select(0, slots)
            output, cache.slots[slots] = self.ops.npu_chunk_gated_delta_rule(
                *inputs, initial_state=states, actual_seq_lengths=counts, **options
            )
        return output.to(value.dtype)

    def _full(self, size: int, value: int) -> Tensor:
        return self.constant(
            ("full", size, value), lambda: torch.full((size,), value, dtype=torch.int32, device=self.device)
        )

    def sample(self, logits: Tensor, params: SamplingBatch, ids: Tensor | int = 0) -> Tensor:
        """The portable draw in int32, with no more work than the batch's options need."""
        if "sample" not in self.fused:
            return super().sample(logits, params, ids)
        if params.is_greedy:
            peak, likeliest = logits.max(dim=1)
            return likeliest.int().masked_fill(~peak.isfinite(), NOT_FINITE)
        if isinstance(ids, int):
            first = ids
            ids = torch.arange(first, first + logits.shape[1], dtype=torch.int32, device=self.device).expand_as(logits)
        contenders = params.largest_top_k + _SPARE_CONTENDERS
        if not params.largest_top_k or contenders >= logits.shape[1]:
            return sampling.draw(logits, params, _hashes(params, ids.int()), is_filtered=params.is_filtered)
        best, columns = logits.topk(contenders)
        chosen = sampling.draw(best, params, _hashes(params, ids.gather(1, columns).int()), is_filtered=True)
        tokens: Tensor = columns.gather(1, chosen.clamp(min=0)[:, None].long())[:, 0].int()
        return tokens.masked_fill((chosen == NOT_FINITE) | logits.amax(dim=1).isnan(), NOT_FINITE)


def _hashes(params: SamplingBatch, tokens: Tensor) -> Tensor:
    key0 = _mix(params.seeds[0] + params.positions)[:, None]
    return _shift(_mix(_mix(tokens + key0) ^ _mix(params.seeds[1][:, None] ^ key0)), 1)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 16)) * 0x7FEB352D
    x = (x ^ _shift(x, 15)) * (0x846CA68B - 2**32)
    return x ^ _shift(x, 16)


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & (0xFFFFFFFF >> bits)
