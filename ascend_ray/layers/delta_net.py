from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ascend_ray.backends.operands import Batch, DeltaGates
from ascend_ray.layers.linear import Linear
from ascend_ray.layers.scope import Rows, Scope


@dataclass(frozen=True)
class DeltaNetShape:
    hidden_size: int
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    conv_taps: int


class GatedDeltaNet:
    """Linear attention. A sequence keeps its last few inputs and one matrix for each head, however long it is."""

    def __init__(self, scope: Scope, shape: DeltaNetShape, inputs: Sequence[Rows], eps: float) -> None:
        """`inputs` give, in this order: queries, keys, values, output gates, write strengths and time steps."""
        self.backend = scope.backend
        self.shape, self.eps = shape, eps
        heads = shape.value_heads
        keys, values = shape.key_heads * shape.key_size, heads * shape.value_size
        channels = 2 * keys + values
        self.input_sizes, self.qkv_sizes = [channels, values, heads, heads], [keys, keys, values]

        self.input = Linear(scope, shape.hidden_size, inputs)
        self.taps = scope.tensor("conv1d.weight", channels, 1, shape.conv_taps, convert=lambda taps: taps[:, 0].T)
        self.time_bias = scope.tensor("dt_bias", heads, exact=True)
        self.decay_rate = scope.tensor("A_log", heads, convert=Tensor.exp, exact=True)
        self.norm_weight = scope.tensor("norm.weight", shape.value_size)
        self.output = Linear(scope, values, [Rows.all("out_proj", shape.hidden_size)])
        self.window = scope.state_cache(shape.conv_taps - 1, channels)
        self.memory = scope.state_cache(heads, shape.key_size, shape.value_size)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend, shape, tokens = self.backend, self.shape, x.shape[0]
        qkv, gate, strength, time_step = self.input(x).split_with_sizes(self.input_sizes, 1)
        query, key, value = backend.causal_conv(qkv, self.taps, self.window, batch).split_with_sizes(self.qkv_sizes, 1)
        mixed = backend.delta_rule(
            query.view(tokens, -1, shape.key_size),
            key.view(tokens, -1, shape.key_size),
            value.view(tokens, -1, shape.value_size),
            DeltaGates(strength, time_step, self.time_bias, self.decay_rate),
            self.memory,
            batch,
        )
        gated = backend.gated_rms_norm(mixed, gate.view(mixed.shape), self.norm_weight, self.eps)
        return self.output(gated.view(tokens, -1))
