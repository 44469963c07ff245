"""Qwen2 and Qwen2.5: biases on query, key and value."""

from ascend_ray.layers.attention import Attention
from ascend_ray.layers.mlp import GatedMLP
from ascend_ray.layers.scope import Scope
from ascend_ray.models.decoder import Decoder, DecoderConfig, DecoderLayer, Size


class QwenConfig(DecoderConfig, kw_only=True, frozen=True):
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = None

    @property
    def context_length(self) -> int:
        """There is no windowed attention here, so the context ends where a window would start to matter."""
        length = super().context_length
        return min(length, self.sliding_window) if self.use_sliding_window and self.sliding_window else length


class Qwen2(Decoder[QwenConfig]):
    config_type = QwenConfig

    def build_layer(self, scope: Scope, index: int) -> DecoderLayer:
        config = self.config
        attention = Attention(scope / "self_attn", config.attention_shape, self.cos_sin, qkv_bias=True)
        mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size)
        return DecoderLayer(scope, config, attention, mlp)
