"""BERT, RoBERTa and XLM-R: every token sees the whole input, so nothing is cached."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from ascend_ray.backends.operands import Batch
from ascend_ray.layers.linear import Linear, OutputLinear, Vocabulary
from ascend_ray.layers.mlp import GeluMLP
from ascend_ray.layers.norm import LayerNorm
from ascend_ray.layers.scope import Scope
from ascend_ray.layers.shares import Rows, Share
from ascend_ray.models.model import Model, ModelConfig, Size


class BertConfig(ModelConfig, kw_only=True, frozen=True):
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: float = 1e-12
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @property
    def first_position(self) -> int:
        return 0

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings - self.first_position


class RobertaConfig(BertConfig, kw_only=True, frozen=True):
    pad_token_id: int = 1

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


class BertLayer:
    def __init__(self, scope: Scope, config: BertConfig) -> None:
        self.backend, size = scope.backend, config.hidden_size
        self.head_size = size // config.num_attention_heads
        own = scope.share(config.num_attention_heads, "heads in a layer").times(self.head_size)
        self.qkv = Linear(scope / "attention.self", size, [*map(own.rows, ("query", "key", "value"))], bias=True)
        self.output = OutputLinear(scope, own, "attention.output.dense", size, bias=True)
        self.attention_norm = LayerNorm(scope / "attention.output.LayerNorm", size, config.layer_norm_eps)
        self.mlp = GeluMLP(scope, size, config.intermediate_size, "intermediate.dense", "output.dense")
        self.mlp_norm = LayerNorm(scope / "output.LayerNorm", size, config.layer_norm_eps)

    def __call__(self, x: Tensor, starts: list[int]) -> Tensor:
        query, key, value = self.qkv(x).view(len(x), 3, -1, self.head_size).unbind(1)
        mixed = self.backend.full_attention(query, key, value, starts, self.head_size**-0.5)
        x = self.attention_norm(self.backend.add(self.output(mixed.flatten(1)), x))
        return self.mlp_norm(self.backend.add(self.mlp(x), x))


class Bert(Model):
    """The second text of a pair has `vocab_size` added to its token ids."""

    config_type = BertConfig
    config: BertConfig
    renames = ((r"^(bert|roberta)\.", ""), (r"LayerNorm\.gamma$", "LayerNorm.weight"), (r"Norm\.beta$", "Norm.bias"))
    reads_whole_prompts = True

    def __init__(self, scope: Scope, config: BertConfig, max_model_len: int) -> None:
        super().__init__(scope, config, max_model_len)
        tables, size = scope / "embeddings", config.hidden_size
        self.vocabulary = Vocabulary(
            tables, config.vocab_size, size, embedding="word_embeddings", head=None, has_logits=False
        )
        self.positions, self.types = (
            tables.matrix([Rows.all(f"{name}_embeddings", count)], Share.all(size), plain=True)
            for name, count in (("position", config.max_position_embeddings), ("token_type", config.type_vocab_size))
        )
        self.norm = LayerNorm(tables / "LayerNorm", size, config.layer_norm_eps)
        self.layers = [BertLayer(scope / "encoder.layer" / index, config) for index in range(config.num_hidden_layers)]

    def skipped_tensors(self) -> list[str]:
        return [r"(cls|lm_head|pooler|classifier)\..*", r"embeddings\.(position|token_type)_ids"]

    def __call__(self, batches: Sequence[Batch], inputs: Sequence[Tensor | None]) -> list[Tensor]:
        [batch], backend, config = batches, self.backend, self.config
        types = (batch.token_ids >= config.vocab_size).int()
        x = self.vocabulary.embed(batch.token_ids - types * config.vocab_size)
        x = backend.add(x, backend.embed(types, self.types))
        x = self.norm(backend.add(x, backend.embed(batch.positions + config.first_position, self.positions)))
        starts = batch.host_query_starts.tolist()
        for layer in self.layers:
            x = layer(x, starts)
        return [x]


class Roberta(Bert):
    config_type = RobertaConfig
