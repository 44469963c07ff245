"""Llama 2 and 3, and the many models saved under their name."""

from ascend_ray.layers.attention import Attention
from ascend_ray.layers.mlp import GatedMLP
from ascend_ray.layers.scope import Scope
from ascend_ray.models.decoder import Decoder, DecoderConfig, DecoderLayer


class LlamaConfig(DecoderConfig, kw_only=True, frozen=True):
    attention_bias: bool = False
    mlp_bias: bool = False


class Llama(Decoder[LlamaConfig]):
    config_type = LlamaConfig

    def build_layer(self, scope: Scope, index: int) -> DecoderLayer:
        config, bias = self.config, self.config.attention_bias
        attention = Attention(
            scope / "self_attn", config.attention_shape, self.cos_sin, qkv_bias=bias, output_bias=bias
        )
        mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        return DecoderLayer(scope, config, attention, mlp)
