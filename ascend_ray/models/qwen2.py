"""Qwen2 and Qwen2.5: biases on query, key and value."""

from ascend_ray.layers.attention import Attention
from ascend_ray.layers.mlp import GatedMLP
from ascend_ray.layers.scope import Scope
from ascend_ray.models.decoder import Decoder, DecoderLayer, Size, SlidingWindowConfig


class QwenConfig(SlidingWindowConfig, kw_only=True, frozen=True):
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28  # despite its name, the number of first layers that have no window

    def window(self, layer: int) -> int | None:
        if not self.use_sliding_window or (self.layer_types is None and layer < self.max_window_layers):
            return None
        return super().window(layer)


class Qwen2(Decoder[QwenConfig]):
    config_type = QwenConfig

    def build_layer(self, scope: Scope, index: int) -> DecoderLayer:
        config, window = self.config, self.config.window(index)
        attention = Attention(scope / "self_attn", config.attention_shape, self.cos_sin, qkv_bias=True, window=window)
        mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size)
        return DecoderLayer(scope, config, attention, mlp)
