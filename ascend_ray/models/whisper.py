"""Whisper: an encoder hears 30 seconds at once, and a decoder writes them down."""

from collections.abc import Sequence
from typing import Literal

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from ascend_ray.backends.operands import Batch
from ascend_ray.layers.linear import Linear, OutputLinear, Vocabulary
from ascend_ray.layers.mlp import GeluMLP
from ascend_ray.layers.norm import LayerNorm
from ascend_ray.layers.scope import Scope
from ascend_ray.layers.shares import Share
from ascend_ray.models.model import Model, ModelConfig, Size

_EPS = 1e-5


class WhisperConfig(ModelConfig, kw_only=True, frozen=True):
    hidden_size: Size = msgspec.field(name="d_model")
    num_mel_bins: Size = 80
    encoder_layers: Size
    encoder_attention_heads: Size
    encoder_ffn_dim: Size
    decoder_layers: Size
    decoder_attention_heads: Size
    decoder_ffn_dim: Size
    max_source_positions: Size = 1500
    max_target_positions: Size = 448
    activation_function: Literal["gelu"] = "gelu"
    scale_embedding: Literal[False] = False
    tie_word_embeddings: Literal[True] = True

    @property
    def context_length(self) -> int:
        return self.max_target_positions


class AttentionProjections:
    """One attention block's norm and projections."""

    def __init__(self, layer: Scope, name: str, size: int, count: int) -> None:
        scope, own = layer / name, Share.all(size)
        self.norm, self.count = LayerNorm(layer / f"{name}_layer_norm", size, _EPS), count
        self._inputs = {part: Linear(scope, size, [own.rows(f"{part}_proj")], bias=part != "k") for part in "qkv"}
        self.output = OutputLinear(scope, own, "out_proj", size, bias=True)

    def project(self, x: Tensor, parts: str) -> list[Tensor]:
        return [self._inputs[part](x).view(len(x), self.count, -1) for part in parts]


class EncoderLayer:
    def __init__(self, scope: Scope, size: int, heads: int, width: int) -> None:
        self.backend, self.heads = scope.backend, AttentionProjections(scope, "self_attn", size, heads)
        self.mlp_norm = LayerNorm(scope / "final_layer_norm", size, _EPS)
        self.mlp = GeluMLP(scope, size, width, "fc1", "fc2")

    def encode(self, x: Tensor) -> Tensor:
        query, key, value = self.heads.project(self.heads.norm(x), "qkv")
        mixed = self.backend.full_attention(query, key, value, [0, len(x)], query.shape[2] ** -0.5)
        return self.feed_forward(self.backend.add(x, self.heads.output(mixed.flatten(1))))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.backend.add(x, self.mlp(self.mlp_norm(x)))


class DecoderLayer(EncoderLayer):
    """Keys and values are kept for each slot, as [2, heads, tokens, size]."""

    def __init__(self, scope: Scope, size: int, heads: int, width: int) -> None:
        super().__init__(scope, size, heads, width)
        self.cross_heads = AttentionProjections(scope, "encoder_attn", size, heads)
        self.heard: dict[int, Tensor] = {}
        self.written: dict[int, Tensor] = {}

    def hear(self, slot: int, encoded: Tensor) -> None:
        self.heard[slot] = _by_head(self.cross_heads.project(encoded, "kv")).contiguous()
        self.written[slot] = self.heard[slot][:, :, :0]

    def decode(self, x: Tensor, spans: dict[int, slice]) -> Tensor:
        query, *fresh = self.heads.project(self.heads.norm(x), "qkv")
        for slot, span in spans.items():
            self.written[slot] = torch.cat([self.written[slot], _by_head([part[span] for part in fresh])], dim=2)
        x = self.backend.add(x, self.heads.output(_attend(query, self.written, spans, causal=True)))
        [query] = self.cross_heads.project(self.cross_heads.norm(x), "q")
        x = self.backend.add(x, self.cross_heads.output(_attend(query, self.heard, spans, causal=False)))
        return self.feed_forward(x)


class Whisper(Model):
    config_type = WhisperConfig
    config: WhisperConfig
    reads_whole_prompts = True
    most_sequences = 8  # each keeps keys and values for all that it has heard

    def __init__(self, scope: Scope, config: WhisperConfig, max_model_len: int) -> None:
        super().__init__(scope, config, max_model_len)
        encoder, decoder, size = scope / "model.encoder", scope / "model.decoder", config.hidden_size
        self.convolutions = [
            (encoder.tensor(f"{name}.weight", size, inputs, 3), encoder.tensor(f"{name}.bias", size), stride)
            for name, inputs, stride in (("conv1", config.num_mel_bins, 1), ("conv2", size, 2))
        ]
        self.times = encoder.tensor("embed_positions.weight", config.max_source_positions, size)
        shape = size, config.encoder_attention_heads, config.encoder_ffn_dim
        self.encoder = [EncoderLayer(encoder / "layers" / index, *shape) for index in range(config.encoder_layers)]
        self.encoder_norm = LayerNorm(encoder / "layer_norm", size, _EPS)

        self.vocabulary = Vocabulary(decoder, config.vocab_size, size, embedding="embed_tokens", head=None)
        self.positions = decoder.tensor("embed_positions.weight", config.max_target_positions, size)
        shape = size, config.decoder_attention_heads, config.decoder_ffn_dim
        self.decoder = [DecoderLayer(decoder / "layers" / index, *shape) for index in range(config.decoder_layers)]
        self.norm = LayerNorm(decoder / "layer_norm", size, _EPS)
        scope.declared.sequence_size = 2 * config.decoder_layers * size * (len(self.times) + len(self.positions))

    def skipped_tensors(self) -> list[str]:
        return [r"proj_out\.weight"]

    def hear(self, slot: int, features: bytes) -> None:
        """Begin a sequence. A rehearsal has no features, and hears zeros."""
        shape = self.config.num_mel_bins, 2 * len(self.times)
        x = torch.frombuffer(bytearray(features or 4 * shape[0] * shape[1]), dtype=torch.float32)
        x = x.view(1, *shape).to(self.times)
        for weight, bias, stride in self.convolutions:
            x = functional.gelu(functional.conv1d(x, weight, bias, stride, padding=1))
        x = x[0].T.contiguous() + self.times
        for layer in self.encoder:
            x = layer.encode(x)
        x = self.encoder_norm(x)
        for layer in self.decoder:
            layer.hear(slot, x)

    def __call__(self, batches: Sequence[Batch], inputs: Sequence[Tensor | None]) -> list[Tensor]:
        [batch] = batches
        spans = dict(zip(batch.state_slots.tolist(), batch.spans(), strict=True))
        x = self.backend.add(self.vocabulary.embed(batch.token_ids), self.positions.index_select(0, batch.positions))
        for layer in self.decoder:
            x = layer.decode(x, spans)
        return [self.norm(x)]


def _by_head(key_and_value: list[Tensor]) -> Tensor:
    return torch.stack(key_and_value).transpose(1, 2)


def _attend(query: Tensor, memory: dict[int, Tensor], spans: dict[int, slice], *, causal: bool) -> Tensor:
    """A sequence has either its whole prompt in the step or one token, which sees everything."""
    mixed = []
    for slot, span in spans.items():
        own, (keys, values) = query[span].transpose(0, 1)[None], memory[slot][:, None]
        is_causal = causal and own.shape[2] > 1
        mixed.append(functional.scaled_dot_product_attention(own, keys, values, is_causal=is_causal)[0].transpose(0, 1))
    return torch.cat(mixed).flatten(1).contiguous()
