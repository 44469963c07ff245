"""Writes a model in the compressed-tensors format, holding one shard at a time."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from ascend_ray.checkpoint.catalogue import Entry, Source, Transposed
from ascend_ray.checkpoint.integers import quantise
from ascend_ray.checkpoint.loader import match_tensors
from ascend_ray.checkpoint.model_config import read_json_object
from ascend_ray.checkpoint.schemes import OUR_SCHEMES, Scheme, our_quantisation
from ascend_ray.console import progress
from ascend_ray.errors import UserError
from ascend_ray.rank.planning.model_spec import ModelSpec

FORMAT_VERSION = 1
SHARD_BYTES = 2 << 30
_COPIED = re.compile(r"(?!config\.json$|.*\.index\.json$).*\.(json|jinja|txt|model|tiktoken|py)|LICENSE.*|NOTICE.*")


def write_model(
    model_spec: ModelSpec, tokenizer: Path, scheme_name: str, folder: Path, overrides: dict[str, Any]
) -> None:
    if model_spec.quantisation.layout or model_spec.quantisation.format == "ascend":
        raise UserError(f"{model_spec.folder} is already quantised")
    if model_spec.task.kind != "generate":
        raise UserError("only models that generate text can be written as integers")
    entries = model_spec.stored_tensors()
    model, declared = model_spec.whole
    match_tensors(declared.weights, entries, model.skipped_tensors(), model_spec.folder)
    kept: list[str] = []
    shards, total = _write_shards(_convert(entries, scheme_name, model_spec.dtype, kept), folder)
    index = {"metadata": {"total_size": total}, "weight_map": shards}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    config = read_json_object(model_spec.folder / "config.json") | overrides
    config["quantization_config"] = _describe(OUR_SCHEMES[scheme_name], sorted({*kept, "lm_head"}))
    config["ascend_ray"] = {"format_version": FORMAT_VERSION, "scheme": scheme_name}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for path in (*model_spec.folder.iterdir(), *tokenizer.iterdir()):
        is_the_tokenizers_own = path.parent != model_spec.folder and path.name == "generation_config.json"
        if path.is_file() and _COPIED.fullmatch(path.name) and not is_the_tokenizers_own:
            shutil.copyfile(path, folder / path.name)
    for path in tokenizer.glob("encoding/*.py"):  # DeepSeek's prompt encoder
        (folder / "encoding").mkdir(exist_ok=True)
        shutil.copyfile(path, folder / "encoding" / path.name)


def _convert(
    entries: dict[str, Source], scheme_name: str, dtype: torch.dtype, kept: list[str]
) -> Iterator[dict[str, Tensor]]:
    """Adds the matrices that stay floats to `kept`. Fused experts are written one by one, as other quantisers do."""
    choice = our_quantisation(scheme_name)
    with progress("Quantising", len(entries)) as advance:
        for declared_name, entry in entries.items():
            assert isinstance(entry, Entry | Transposed)
            source = entry.entry if isinstance(entry, Transposed) else entry
            name = _name_to_write(declared_name, source.stored.name)
            values = entry.read(range(entry.shape[0]), None).contiguous() if entry.shape else source.stored.read_all()
            module, is_matrix = name.removesuffix(".weight"), values.dim() == 2 and name.endswith(".weight")
            scheme = choice.scheme(declared_name.removesuffix(".weight")) if is_matrix else None
            if scheme and values.shape[1] % (scheme.group or 1) == 0:
                yield _pack(module, values, scheme, dtype)
            else:
                kept += [module] * is_matrix
                yield {name: values.to(dtype) if source.scales else values}
            advance(1)


def _name_to_write(declared: str, stored: str) -> str:
    """The stored one, unless that is a stack of experts. Each of those stays in the stack's module, if it names one."""
    if ".experts." not in declared or re.search(r"\.experts\.\d+\.", stored):
        return stored
    block = (stored if ".experts." in stored else declared).partition(".experts.")[0]
    return f"{block}.experts.{declared.partition('.experts.')[2]}"


def _pack(module: str, weights: Tensor, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
    if not weights.isfinite().all():
        raise UserError(f"{module} has weights that are not finite")
    values, scales, *_ = quantise(weights, scheme, dtype)
    tensors = {"weight_scale": scales.to(dtype).contiguous()}
    if scheme.bits == 8:
        tensors["weight"] = values
    else:
        unsigned = functional.pad(values + 8, (0, -values.shape[1] % 8))
        tensors["weight_packed"] = (unsigned[:, ::2] | (unsigned[:, 1::2] << 4)).contiguous().view(torch.int32)
        tensors["weight_shape"] = torch.tensor(values.shape)
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def _write_shards(modules: Iterator[dict[str, Tensor]], folder: Path) -> tuple[dict[str, str], int]:
    """Returns each tensor's file, and their bytes."""
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    total = written = 0

    def save() -> None:
        name = f"model-{len(set(files.values())) + 1:05}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # the library makes it private
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for tensors in modules:
        if total - written >= SHARD_BYTES:
            save()
            written = total
        shard |= tensors
        total += sum(tensor.nbytes for tensor in tensors.values())
    save()
    return files, total


def _describe(scheme: Scheme, kept: list[str]) -> dict[str, Any]:
    layout, common = "int-quantized" if scheme.bits == 8 else "pack-quantized", {"type": "int", "symmetric": True}
    strategy = {"strategy": "group", "group_size": scheme.group} if scheme.group else {"strategy": "channel"}
    group = {
        "targets": ["Linear"],
        "weights": common | {"num_bits": scheme.bits, "dynamic": False} | strategy,
        "input_activations": common | {"num_bits": 8, "dynamic": True, "strategy": "token"},
        "format": layout,
    }
    head = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": layout}
    return head | {"config_groups": {"group_0": group}, "ignore": kept}
