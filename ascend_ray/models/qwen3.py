"""Qwen3: each query and key head is normalised."""

from ascend_ray.layers.attention import Attention
from ascend_ray.layers.mlp import GatedMLP
from ascend_ray.layers.scope import Scope
from ascend_ray.models.decoder import Decoder, DecoderLayer, Size
from ascend_ray.models.qwen2 import QwenConfig


class Qwen3Config(QwenConfig, kw_only=True, frozen=True):
    head_dim: Size | None = 128
    attention_bias: bool = False


class Qwen3(Decoder[Qwen3Config]):
    config_type = Qwen3Config

    def build_layer(self, scope: Scope, index: int) -> DecoderLayer:
        config = self.config
        attention = Attention(
            scope / "self_attn",
            config.attention_shape,
            self.cos_sin,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm_eps=config.rms_norm_eps,
        )
        mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size)
        return DecoderLayer(scope, config, attention, mlp)
