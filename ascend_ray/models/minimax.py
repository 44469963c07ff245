"""MiniMax M2: Mixtral with DeepSeek V3's choice of experts, and norms that span all heads."""

from typing import Literal

from ascend_ray.backends.operands import RoutingRule
from ascend_ray.layers.attention import Attention
from ascend_ray.layers.experts import SparseMLP
from ascend_ray.layers.rotary import Positive
from ascend_ray.layers.scope import Scope
from ascend_ray.models.decoder import Decoder, DecoderConfig, DecoderLayer, Size
from ascend_ray.models.mixtral import Mixtral
from ascend_ray.models.model import Fraction


class MiniMaxM2Config(DecoderConfig, kw_only=True, frozen=True):
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 196608
    rope_theta: Positive = 5e6
    partial_rotary_factor: Fraction | None = None
    rotary_dim: Size | None = None  # the releases' way to say the same
    num_local_experts: Size = 256
    num_experts_per_tok: Size = 8

    # Every release has these values, and no others are computed.
    attn_type_list: tuple[Literal[1], ...] = ()
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    shared_intermediate_size: Literal[0] = 0
    sliding_window: None = None
    use_qk_norm: bool = True
    use_routing_bias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.use_qk_norm and self.use_routing_bias):
            raise ValueError("use_qk_norm and use_routing_bias must be true")
        if self.rotary_size > self.attention_shape.head_size:
            raise ValueError("rotary_dim is larger than head_dim")

    @property
    def rotary_size(self) -> int:
        size, factor = self.attention_shape.head_size, self.partial_rotary_factor
        return int(size * factor) if factor else self.rotary_dim or size


class MiniMaxM2(Decoder[MiniMaxM2Config]):
    config_type = MiniMaxM2Config
    renames = Mixtral.renames

    def build_layer(self, scope: Scope, index: int) -> DecoderLayer:
        config, experts = self.config, scope / "block_sparse_moe"
        attention = Attention(
            scope / "self_attn", config.attention_shape, self.cos_sin, joint_norm_eps=config.rms_norm_eps
        )
        rule = RoutingRule(
            experts=config.num_local_experts, top_k=config.num_experts_per_tok, sigmoid=True, renormalise=True
        )
        bias = experts.tensor("e_score_correction_bias", rule.experts, exact=True)
        mlp = SparseMLP(experts, config.hidden_size, config.intermediate_size, rule, bias=bias)
        return DecoderLayer(scope, config, attention, mlp)
