"""The encoders of Qwen's multimodal models. Every rank of the first stage has them whole."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Literal

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from ascend_ray.backends.portable.attention import rotate
from ascend_ray.layers.linear import Linear
from ascend_ray.layers.mlp import GatedMLP
from ascend_ray.layers.norm import LayerNorm, RMSNorm
from ascend_ray.layers.scope import Scope
from ascend_ray.layers.shares import Rows
from ascend_ray.models.model import Size

Generation = Literal["2", "2.5", "omni", "3"]
Activation = Literal["quick_gelu", "gelu_pytorch_tanh", "gelu", "silu"]
Function = Callable[[Tensor], Tensor]
_EPS = 1e-6


class VisionConfig(msgspec.Struct, kw_only=True, frozen=True):
    """Defaults are transformers', since its releases before 5 saved only what differed from them."""

    depth: Size = 32
    hidden_size: Size = 3584
    num_heads: Size = 16
    hidden_act: Activation = "quick_gelu"
    patch_size: Size = 14
    temporal_patch_size: Size = 2
    spatial_merge_size: Size = 2
    intermediate_size: Size = 3420
    embed_dim: Size = 1280  # this and the next: Qwen2-VL's, whose hidden_size is the language model's
    mlp_ratio: Size = 4
    window_size: Size = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = ()


class Qwen3VisionConfig(VisionConfig, kw_only=True, frozen=True):
    depth: Size = 27
    hidden_size: Size = 1152
    hidden_act: Activation = "gelu_pytorch_tanh"
    patch_size: Size = 16
    intermediate_size: Size = 4304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class AudioConfig(msgspec.Struct, kw_only=True, frozen=True):
    d_model: Size = 1280
    encoder_layers: Size = 32
    encoder_attention_heads: Size = 20
    encoder_ffn_dim: Size = 5120
    num_mel_bins: Size = 128
    n_window: Size = 100
    activation_function: Literal["gelu"] = "gelu"


def _linear(scope: Scope, inputs: int, outputs: int, *names: str, bias: bool = True) -> Linear:
    return Linear(scope, inputs, [Rows.all(name, outputs) for name in names], bias=bias)


def _chain(*functions: Function) -> Function:
    def run(x: Tensor) -> Tensor:
        for function in functions:
            x = function(x)
        return x

    return run


class VisionBlock:
    def __init__(self, scope: Scope, config: VisionConfig, generation: Generation, size: int) -> None:
        backend = self.backend = scope.backend
        self.heads, is_gated = config.num_heads, generation in ("2.5", "omni")
        self.norms = [(RMSNorm if is_gated else LayerNorm)(scope / name, size, _EPS) for name in ("norm1", "norm2")]
        parts = (size, "q", "k", "v") if generation == "omni" else (3 * size, "qkv")
        self.qkv, self.output = _linear(scope / "attn", size, *parts), _linear(scope / "attn", size, size, "proj")
        width = size * config.mlp_ratio if generation == "2" else config.intermediate_size
        self.mlp: Function
        if is_gated:
            self.mlp = GatedMLP(scope / "mlp", size, width, bias=True).partial
            return
        activations: dict[str, Function] = {
            "quick_gelu": lambda x: backend.sigmoid_gate(x, backend.scale(x, 1.702)),
            "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
            "gelu": backend.gelu,
            "silu": functional.silu,
        }
        name = "mlp.fc" if generation == "2" else "mlp.linear_fc"
        up, down = _linear(scope, size, width, f"{name}1"), _linear(scope, width, size, f"{name}2")
        self.mlp = _chain(up, activations[config.hidden_act], down)

    def __call__(self, x: Tensor, cos_sin: Tensor, starts: list[int]) -> Tensor:
        query, key, value = self.qkv(self.norms[0](x)).view(len(x), 3, self.heads, -1).unbind(1)
        query, key = (rotate(part.float(), cos_sin).to(x.dtype) for part in (query, key))
        mixed = self.backend.full_attention(query, key, value, starts, query.shape[2] ** -0.5)
        x = self.backend.add(x, self.output(mixed.flatten(1)))
        return self.backend.add(x, self.mlp(self.norms[1](x)))


class VisionTower:
    """Patches come in groups that each become one token, row of groups by row of groups, frame by frame."""

    def __init__(self, scope: Scope, config: VisionConfig, generation: Generation, outputs: int) -> None:
        self.backend, self.config, self._generation = scope.backend, config, generation
        size = self._size = config.embed_dim if generation == "2" else config.hidden_size
        self._group, patch = config.spatial_merge_size**2, scope / "patch_embed.proj"
        shape = 3, config.temporal_patch_size, config.patch_size, config.patch_size
        self.patches = patch.tensor("weight", size, *shape, convert=lambda weight: weight.flatten(1))
        self.patch_bias = patch.tensor("bias", size) if generation == "3" else None
        if generation == "3":
            self.places = scope.tensor("pos_embed.weight", config.num_position_embeddings, size)
        self.blocks = [VisionBlock(scope / "blocks" / index, config, generation, size) for index in range(config.depth)]
        self.merger = self._merger(scope / "merger", outputs, size)
        self.deep_mergers = {
            block: self._merger(scope / "deepstack_merger_list" / number, outputs, size * self._group)
            for number, block in enumerate(config.deepstack_visual_indexes)
        }
        widest = size * config.mlp_ratio if generation == "2" else config.intermediate_size
        self.working_size = self._group * (math.prod(shape) + 8 * size + 3 * widest)  # for each token

    def _merger(self, scope: Scope, outputs: int, normed: int) -> Function:
        wide, names = self._size * self._group, ("ln_q", "mlp.0", "mlp.2")
        names = ("norm", "linear_fc1", "linear_fc2") if self._generation == "3" else names
        norm = (LayerNorm if self._generation in ("2", "3") else RMSNorm)(scope / names[0], normed, _EPS)
        first, last = _linear(scope, wide, wide, names[1]), _linear(scope, wide, outputs, names[2])
        return _chain(lambda x: norm(x.reshape(-1, normed)).view(-1, wide), first, self.backend.gelu, last)

    def __call__(self, pixels: Tensor, frames: int, height: int, width: int) -> Tensor:
        """[patches, numbers in one] -> [tokens, 1 + deep-stack layers, outputs]"""
        config, device, side = self.config, self.backend.device, self.config.spatial_merge_size
        grid = torch.stack(torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij"), dim=2)
        places = grid.view(height // side, side, width // side, side, 2).transpose(1, 2).reshape(-1, 2)
        x = functional.linear(pixels, self.patches, self.patch_bias)
        if self._generation == "3":
            x = x + self._learnt_places(height, width)[places[:, 0], places[:, 1]].repeat(frames, 1).to(x)
        quarter = self._size // config.num_heads // 4
        angles = (places[..., None] * 10000.0 ** (-torch.arange(quarter) / quarter)).flatten(1).repeat(frames, 1)
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).to(device)

        whole = windows = [*range(0, len(x) + 1, height * width)]
        order = None
        if self._generation in ("2.5", "omni"):
            order, windows = self._by_window(places, frames)
            x, cos_sin = x[order.to(device)], cos_sin[order.to(device)]
        deep = []
        for index, block in enumerate(self.blocks):
            x = block(x, cos_sin, whole if index in config.fullatt_block_indexes else windows)
            deep += [self.deep_mergers[index](x)] if index in self.deep_mergers else []
        x = x if order is None else x[order.argsort().to(device)]
        return torch.stack([self.merger(x), *deep], dim=1)

    def _learnt_places(self, height: int, width: int) -> Tensor:
        side = math.isqrt(len(self.places))
        table = self.places.cpu().float().T.reshape(1, -1, side, side)
        return functional.interpolate(table, (height, width), mode="bilinear", align_corners=True)[0].permute(1, 2, 0)

    def _by_window(self, places: Tensor, frames: int) -> tuple[Tensor, list[int]]:
        """An order of the patches in which each window is a run, and where the runs start."""
        side = self.config.spatial_merge_size
        row, column = (places // (self.config.window_size // side // self.config.patch_size * side)).T
        numbers = row * (column.max() + 1) + column
        numbers = (torch.arange(frames)[:, None] * (numbers.max() + 1) + numbers).flatten()
        return numbers.argsort(stable=True), [0, *accumulate(numbers.bincount().tolist())]


class AudioLayer:
    def __init__(self, scope: Scope, config: AudioConfig) -> None:
        self.backend, self.heads, size = scope.backend, config.encoder_attention_heads, config.d_model
        self.norms = [LayerNorm(scope / f"{name}_layer_norm", size, 1e-5) for name in ("self_attn", "final")]
        *self.qkv, self.output = (
            _linear(scope / "self_attn", size, size, f"{name}_proj", bias=name != "k")
            for name in ("q", "k", "v", "out")
        )
        width = config.encoder_ffn_dim
        self.mlp = _chain(_linear(scope, size, width, "fc1"), self.backend.gelu, _linear(scope, width, size, "fc2"))

    def __call__(self, x: Tensor, starts: list[int]) -> Tensor:
        normed = self.norms[0](x)
        query, key, value = (part(normed).view(len(x), self.heads, -1) for part in self.qkv)
        mixed = self.backend.full_attention(query, key, value, starts, query.shape[2] ** -0.5)
        x = self.backend.add(x, self.output(mixed.flatten(1)))
        return self.backend.add(x, self.mlp(self.norms[1](x)))


class AudioTower:
    """Hears two seconds at a time, each apart from the others."""

    def __init__(self, scope: Scope, config: AudioConfig, outputs: int) -> None:
        self.config, size = config, config.d_model
        self.convolutions = [
            (scope.tensor(f"{name}.weight", size, inputs, 3), scope.tensor(f"{name}.bias", size), stride)
            for name, inputs, stride in (("conv1", config.num_mel_bins, 1), ("conv2", size, 2))
        ]
        self.layers = [AudioLayer(scope / "layers" / index, config) for index in range(config.encoder_layers)]
        self.output = _chain(LayerNorm(scope / "ln_post", size, 1e-5), _linear(scope, size, outputs, "proj"))

    def __call__(self, spectrogram: Tensor) -> Tensor:
        """[bins, frames] -> [tokens, 1, outputs]"""
        half = self.config.d_model // 2
        angles = torch.arange(self.config.n_window)[:, None] * 10000.0 ** (-torch.arange(half) / (half - 1))
        times, windows = torch.cat([angles.sin(), angles.cos()], dim=1).to(spectrogram), []
        for x in spectrogram[None].split(2 * self.config.n_window, dim=2):
            for weight, bias, stride in self.convolutions:
                x = functional.gelu(functional.conv1d(x, weight, bias, stride, padding=1))
            windows.append(x[0].T + times[: x.shape[2]])
        x, starts = torch.cat(windows).contiguous(), [0, *accumulate(map(len, windows))]
        for layer in self.layers:
            x = layer(x, starts)
        return self.output(x[: len(x) // 2 * 2].unflatten(0, (-1, 2)).mean(1))[:, None]
