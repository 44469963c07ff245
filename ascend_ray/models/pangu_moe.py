"""Pangu Pro MoE: each token takes exactly one expert from each group, which evens out the load between devices."""

from torch import Tensor

from ascend_ray.backends.operands import RoutingRule
from ascend_ray.layers.attention import Attention
from ascend_ray.layers.experts import SharedExpert, SparseMLP
from ascend_ray.layers.mlp import GatedMLP
from ascend_ray.layers.scope import Scope
from ascend_ray.models.decoder import Decoder, DecoderConfig, DecoderLayer, FeedForward, Size


class PanguMoeConfig(DecoderConfig, kw_only=True, frozen=True):
    intermediate_size: Size = 1  # of dense layers, which the published model does not have
    num_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Size
    mlp_only_layers: tuple[int, ...] = ()
    param_sink_number: int = 0
    sandwich_norm: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.param_sink_number or self.sandwich_norm:
            raise ValueError(
                "param_sink_number and sandwich_norm mark a later Pangu design under the same class name, "
                "which is not supported"
            )


class PanguMoe(Decoder[PanguMoeConfig]):
    config_type = PanguMoeConfig

    def build_layer(self, scope: Scope, index: int) -> DecoderLayer:
        config = self.config
        attention = Attention(
            scope / "self_attn", config.attention_shape, self.cos_sin, qkv_bias=True, output_bias=True
        )
        return DecoderLayer(scope, config, attention, self._build_mlp(scope / "mlp", index))

    def _build_mlp(self, scope: Scope, index: int) -> FeedForward:
        config, hidden_size = self.config, self.config.hidden_size
        if index in config.mlp_only_layers:
            return GatedMLP(scope, hidden_size, config.intermediate_size)
        experts, groups = config.num_experts, config.num_experts_per_tok
        return SparseMLP(
            scope,
            hidden_size,
            config.moe_intermediate_size,
            RoutingRule(experts=experts, top_k=groups, groups=groups, kept_groups=groups, one_per_group=True),
            gains=scope.tensor("router_scale", 1, experts, convert=Tensor.flatten, exact=True),
            shared=SharedExpert("shared_expert", config.shared_expert_intermediate_size),
        )
