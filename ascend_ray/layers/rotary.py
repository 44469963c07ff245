"""The table of cosines and sines behind rotary position embedding, with its long-context scalings."""

import math
from typing import Annotated

import msgspec
import torch
from torch import Tensor

Positive = Annotated[float, msgspec.Meta(gt=0)]
_SCALINGS = ("default", "linear", "llama3", "yarn")


class RopeScaling(msgspec.Struct, frozen=True):
    """`rope_parameters` in config.json."""

    rope_type: str = "default"
    factor: Positive | None = None
    original_max_position_embeddings: Positive | None = None
    # llama3
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # yarn
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    # of multimodal models: the frequencies that turn with time, height and width
    mrope_section: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.rope_type not in _SCALINGS:
            raise ValueError(f"the rotary scaling {self.rope_type!r} is not supported, only {', '.join(_SCALINGS)}")
        if self.rope_type != "default" and self.factor is None:
            raise ValueError(f"the rotary scaling {self.rope_type!r} needs a factor")

    def context_length(self, declared: int) -> int:
        """Configs that gain YaRN or linear scaling often keep their old `max_position_embeddings`."""
        if self.factor is None or self.rope_type not in ("yarn", "linear"):
            return declared
        return max(declared, int((self.original_max_position_embeddings or declared) * self.factor))


def rotary_table(size: int, theta: float, scaling: RopeScaling, declared_length: int, positions: int) -> Tensor:
    """float32 [positions, size]: cosines, then sines."""
    frequencies = 1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    factor, trained_length = scaling.factor or 1.0, scaling.original_max_position_embeddings or declared_length
    stretched: Tensor | float = 0.0  # for each frequency, from 0 (kept) to 1 (divided by the factor)
    amplitude = 1.0
    if scaling.rope_type == "linear":
        stretched = 1.0
    elif scaling.rope_type == "llama3":
        turns = trained_length * frequencies / (2 * math.pi)
        stretched = 1 - _ramp(turns, scaling.low_freq_factor, scaling.high_freq_factor)
    elif scaling.rope_type == "yarn":
        stretched = _ramp(torch.arange(size // 2), *_yarn_range(size, theta, scaling, trained_length))
        amplitude = _yarn_amplitude(scaling, factor)
    frequencies = frequencies * (1 - stretched) + frequencies / factor * stretched
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * amplitude


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / ((high - low) or 0.001)).clamp(0, 1)


def _yarn_range(size: int, theta: float, scaling: RopeScaling, trained_length: float) -> tuple[float, float]:
    """The frequencies, by number, that turn `beta_fast` and `beta_slow` times within the trained length."""
    low, high = (
        size / 2 * math.log(trained_length / (turns * 2 * math.pi), theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, size - 1)


def _yarn_amplitude(scaling: RopeScaling, factor: float) -> float:
    if scaling.attention_factor is not None:
        return scaling.attention_factor
    if scaling.mscale and scaling.mscale_all_dim:
        return yarn_gain(factor, scaling.mscale) / yarn_gain(factor, scaling.mscale_all_dim)
    return yarn_gain(factor)
