"""A model as config.json and the settings describe it, before any memory is spent on it."""

import pkgutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ascend_ray.backends.base import Backend
from ascend_ray.checkpoint.catalogue import Entry, catalogue
from ascend_ray.checkpoint.model_config import fp8_block, parse_config, read_config
from ascend_ray.checkpoint.tensors import index_tensors
from ascend_ray.config import EngineSettings
from ascend_ray.errors import UserError
from ascend_ray.layers.scope import Declarations, Scope
from ascend_ray.layers.shares import TooManyRanksError
from ascend_ray.models import find_architecture
from ascend_ray.models.decoder import Decoder, DecoderConfig
from ascend_ray.parallel.mesh import Mesh

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


@dataclass(frozen=True)
class Blueprint:
    folder: Path
    model_type: type[Decoder[Any]]
    config: DecoderConfig
    dtype: torch.dtype
    wanted_len: int
    fp8_block: tuple[int, int] | None

    @classmethod
    def read(cls, folder: Path, settings: EngineSettings) -> "Blueprint":
        raw = read_config(folder, settings.hf_overrides)
        model_type: type[Decoder[Any]] = pkgutil.resolve_name(find_architecture(raw))
        config = parse_config(raw, model_type.config_type)
        length = settings.max_model_len or config.context_length
        if length > config.context_length:
            raise UserError(f"--max-model-len is {length}, but the model's context is {config.context_length} tokens")
        dtype = _DTYPES.get(str(raw.get("dtype")) if settings.dtype == "auto" else settings.dtype, torch.float32)
        return cls(folder, model_type, config, dtype, length, fp8_block(raw))

    def build(self, backend: Backend, max_model_len: int, mesh: Mesh) -> tuple[Decoder[Any], Declarations]:
        scope = Scope(backend, mesh)
        try:
            return self.model_type(scope, self.config, max_model_len), scope.declared
        except TooManyRanksError as error:
            limit = self._tightest_limit(backend, mesh, error)
        raise UserError(f"--tensor-parallel-size {mesh.tensor_size} is impossible: {limit}; 1 to {limit.most} work")

    def _tightest_limit(self, outline: Backend, mesh: Mesh, limit: TooManyRanksError) -> TooManyRanksError:
        smaller = Scope(outline, replace(mesh, members=1, stages=1, tensor_size=limit.most, rank=0))
        try:
            self.model_type(smaller, self.config, 1)
        except TooManyRanksError as error:
            return self._tightest_limit(outline, mesh, error)
        return limit

    def stored_tensors(self) -> dict[str, Entry]:
        return catalogue(index_tensors(self.folder), self.model_type.renames, self.fp8_block or (1, 1))
