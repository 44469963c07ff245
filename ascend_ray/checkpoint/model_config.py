"""config.json, as saved by transformers 4 or 5. Read without transformers, whose import costs a rank seconds."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ascend_ray.errors import UserError

Config = TypeVar("Config", bound=msgspec.Struct)


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # from bytes, json copes with a BOM and with UTF-16
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object")
    return value


def read_config(folder: Path, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    config = _modernise(read_json_object(folder / "config.json")) | _modernise(overrides or {})
    if config.get("quantization_config") or (folder / "quant_model_description.json").exists():
        raise UserError(f"{folder} holds a quantised model, which is not supported; use its 16-bit release")
    return config


def parse_config(config: dict[str, Any], config_type: type[Config]) -> Config:
    present = {key: value for key, value in config.items() if value is not None}
    try:
        return msgspec.convert(present, config_type, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"config.json: {error}") from None


def _modernise(config: dict[str, Any]) -> dict[str, Any]:
    """Give each value one name, so that an override replaces it however either side spells it."""
    config = dict(config)
    if "torch_dtype" in config:
        config.setdefault("dtype", config.pop("torch_dtype"))
    if "rope_scaling" in config:
        config["rope_parameters"] = config.pop("rope_scaling") or config.get("rope_parameters")
    if isinstance(rope := config.get("rope_parameters"), dict):
        rope = config["rope_parameters"] = {key: value for key, value in rope.items() if value is not None}
        rope.setdefault("rope_type", rope.get("type", "default"))
        config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    return config
