"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen2.5-Omni: a language model that we have, with encoders in front."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ascend_ray.checkpoint.schemes import Quantisation
from ascend_ray.errors import UserError
from ascend_ray.layers.scope import Scope
from ascend_ray.models.decoder import Decoder, Size
from ascend_ray.models.model import MediaEncoder
from ascend_ray.models.qwen2 import Qwen2, QwenConfig
from ascend_ray.models.qwen3 import Qwen3, Qwen3Config
from ascend_ray.models.qwen3_moe import Qwen3Moe, Qwen3MoeConfig
from ascend_ray.models.qwen_towers import (
    AudioConfig,
    AudioTower,
    Generation,
    Qwen3VisionConfig,
    VisionConfig,
    VisionTower,
)
from ascend_ray.parallel.mesh import Mesh
from ascend_ray.protocol.requests import Media


class Qwen2VLConfig(QwenConfig, kw_only=True, frozen=True):
    rms_norm_eps: float = 1e-5
    max_window_layers: int = 80
    vision_config: VisionConfig


class OmniConfig(QwenConfig, kw_only=True, frozen=True):
    sliding_window: Size | None = 32768
    vision_config: VisionConfig
    audio_config: AudioConfig


class Qwen3VLConfig(Qwen3Config, kw_only=True, frozen=True):
    vision_config: Qwen3VisionConfig

    def window(self, layer: int) -> None:
        """In transformers it has none, whatever config.json says."""


class Qwen3VLMoeConfig(Qwen3MoeConfig, kw_only=True, frozen=True):
    norm_topk_prob: bool = True
    vision_config: Qwen3VisionConfig

    def window(self, layer: int) -> None:
        """In transformers it has none, whatever config.json says."""


class Multimodal(Decoder[Any]):
    generation: ClassVar[Generation]
    renames = (
        (r"^thinker\.", ""),
        (r"^model\.(visual|audio_tower)\.", r"\1."),
        (r"^model\.language_model\.", "model."),
    )

    def __init__(self, scope: Scope, config: Any, max_model_len: int) -> None:
        super().__init__(scope, config, max_model_len)
        self.axes = self._frequency_axes()
        if not scope.mesh.is_first_stage:
            return
        depth, size = len(config.vision_config.deepstack_visual_indexes), config.hidden_size
        if scope.mesh.stages > 1 and depth > len(self.layers):
            raise UserError(f"the first pipeline stage needs {depth} layers, which take the encoder's deep features")
        whole = replace(scope, mesh=Mesh(), quantisation=Quantisation())
        before = scope.declared.weight_bytes
        self.vision = VisionTower(whole / "visual", config.vision_config, self.generation, size)
        if self.generation == "omni":
            self.audio = AudioTower(whole / "audio_tower", config.audio_config, size)
        scope.declared.unread_bytes += scope.declared.weight_bytes - before
        scope.declared.encoder_size = self.vision.working_size + 3 * (1 + depth) * size

    def skipped_tensors(self) -> list[str]:
        return [*super().skipped_tensors(), r"(talker|token2wav|audio_tower\.audio_bos_eos_token)\..*"]

    def media_reader(self) -> MediaEncoder:
        return self

    def encode(self, item: Media) -> Tensor:
        """[tokens, depth, hidden]"""
        device, dtype = self.backend.device, self.backend.activation_dtype
        values = torch.frombuffer(bytearray(item.data), dtype=torch.uint8 if item.levels else torch.float32).to(device)
        if not item.levels:
            return self.audio(values.view(item.grid).to(dtype))
        factor, addend = torch.tensor(item.levels).to(device).T[..., None]
        pixels = values.view(-1, 3, self.vision.patches.shape[1] // 3) * factor + addend
        return self.vision(pixels.flatten(1).to(dtype), *item.grid)

    def _frequency_axes(self) -> Tensor:
        """For each column of the rotary table, whether it turns with time (0), height (1) or width (2)."""
        count, is_interleaved = self.cos_sin.shape[1] // 2, self.generation == "3"
        sections = self.config.rope_parameters.mrope_section or ((24, 20, 20) if is_interleaved else (16, 24, 24))
        if len(sections) != 3 or min(sections) < 0 or (not is_interleaved and sum(sections) != count):
            raise UserError(f"config.json: mrope_section must have three parts that add up to {count}")
        axes = torch.arange(3).repeat_interleave(torch.tensor(sections))
        if is_interleaved:
            axes = torch.tensor([i % 3 if i < 3 * sections[i % 3] else 0 for i in range(count)])
        return axes.repeat(2)


class Qwen2VL(Multimodal, Qwen2):
    config_type: type[Any] = Qwen2VLConfig
    generation = "2"


class Qwen25VL(Multimodal, Qwen2):
    config_type: type[Any] = Qwen2VLConfig
    generation = "2.5"


class Qwen25Omni(Multimodal, Qwen2):
    config_type: type[Any] = OmniConfig
    generation = "omni"


class Qwen3VL(Multimodal, Qwen3):
    config_type: type[Any] = Qwen3VLConfig
    generation = "3"


class Qwen3VLMoe(Multimodal, Qwen3Moe):
    config_type: type[Any] = Qwen3VLMoeConfig
    generation = "3"
