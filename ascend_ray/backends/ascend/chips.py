"""What differs between chips, apart from their operators."""

from dataclasses import dataclass
from typing import Literal

import torch

Chip = Literal["a2", "a3", "310p"]


@dataclass(frozen=True, kw_only=True)
class Traits:
    soc_versions: range
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)  # the best first
    step_tokens: int = 2048
    cache_share: float = 1.0  # of the spare memory
    largest_page: int | None = None  # tokens times head size
    weight_bits: tuple[int, ...] = (4, 8)
    has_nz_layout: bool = False
    has_host_lengths: bool = True  # its attention takes them from the host, so a graph needs an update at each replay
    has_expert_counts: bool = True  # otherwise its operators give and take only running totals


CHIPS: dict[Chip, Traits] = {
    "a2": Traits(soc_versions=range(220, 226)),
    "a3": Traits(soc_versions=range(250, 257)),
    "310p": Traits(
        soc_versions=range(200, 206),
        dtypes=(torch.float16,),
        step_tokens=1024,
        cache_share=0.5,  # its operators take large workspaces
        largest_page=16384,
        weight_bits=(8,),
        has_nz_layout=True,
        has_host_lengths=False,
        has_expert_counts=False,
    ),
}
A2_A3: tuple[Chip, ...] = ("a2", "a3")
ONLY_310P: tuple[Chip, ...] = ("310p",)
