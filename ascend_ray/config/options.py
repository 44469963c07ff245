"""Turns options from any source into settings. Each one is honoured, refused, or ignored with a notice."""

import difflib
import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import inspect

from ascend_ray.config.engine import EngineSettings, Speculation
from ascend_ray.config.frontend import LLMSettings
from ascend_ray.config.profiler import read_profiler_config
from ascend_ray.config.server import ServerSettings
from ascend_ray.config.settings import declarations
from ascend_ray.config.vllm_options import IGNORED, IGNORED_SPECULATION, UNSUPPORTED
from ascend_ray.console import log, use_log_format
from ascend_ray.errors import UserError
from ascend_ray.host import system

Resolved = TypeVar("Resolved", bound=LLMSettings)

_NEEDS = {
    "profile_steps": "profile",
    "enable_dbo": "enable_expert_parallel",
    "expert_exchange": "enable_expert_parallel",
    "dbo_decode_token_threshold": "enable_dbo",
    "dbo_prefill_token_threshold": "enable_dbo",
}


class Option(NamedTuple):
    name: str
    type: inspect.Type  # without None
    default: object
    help: str
    short_flags: tuple[str, ...]
    section: str | None


def describe(settings_type: type[EngineSettings]) -> list[Option]:
    declared, options = declarations(settings_type), []
    types = inspect.multi_type_info([each.field.type for each in declared.values()])
    for (name, (section, field)), annotated in zip(declared.items(), types, strict=True):
        assert isinstance(annotated, inspect.Metadata) and annotated.extra and annotated.extra_json_schema
        kind = annotated.type
        if isinstance(kind, inspect.UnionType):
            kind = next(member for member in kind.types if not isinstance(member, inspect.NoneType))
        default = None if field.required else field.default
        help_text = annotated.extra_json_schema["description"]
        options.append(Option(name, kind, default, help_text, annotated.extra["short_flags"], section))
    return options


def spell(name: str, as_flag: bool = True) -> str:
    return "--" + name.replace("_", "-") if as_flag else name


def name_of(key: object) -> str:
    """The setting that a flag, or a key in a file, stands for."""
    return str(key).lstrip("-").replace("-", "_")


def resolve(settings_type: type[Resolved], given: Mapping[str, Any], *, as_flags: bool = False) -> Resolved:
    """Check `given` and build the settings. None stands for the default."""
    options = {option.name: option for option in describe(settings_type)}
    annotations = {name: each.field.type for name, each in declarations(settings_type).items()}
    values = {name: value for name, value in _from_environment().items() if name in options}
    if given.get("log_format") == "json":  # now, for the notices below
        use_log_format("json")
    for name, value in given.items():
        label = spell(name, as_flags)
        if name not in options:
            _ignore_or_refuse(name, value, [*options], as_flags)
        elif value is not None:
            try:
                values[name] = msgspec.convert(_coerce(options[name], value), annotations[name], strict=False)
            except (msgspec.ValidationError, json.JSONDecodeError) as error:
                kind = options[name].type
                choices = f"; use one of {', '.join(map(str, kind.values))}" if hasattr(kind, "values") else ""
                raise UserError(f"{label}: {error}{choices}".replace(" | null", "")) from None
    if not values.get("model") and options["model"].default is None:
        raise UserError("name a model: a local folder, or a name such as HuggingFaceTB/SmolLM2-135M-Instruct")
    if values.get("speculative_config"):
        values["speculative_config"] = _read_speculation(
            values["speculative_config"], spell("speculative_config", as_flags)
        )
    if profiler := values.pop("profiler_config", None):
        if issubclass(settings_type, ServerSettings):
            values["profiler_config"] = read_profiler_config(profiler, spell("profiler_config", as_flags))
        else:
            log.warning("%s is ignored: only a server has its routes", spell("profiler_config", as_flags))
    settings = settings_type.from_flat(**values)
    _check_combinations(settings, as_flags)
    return settings


def _read_speculation(given: dict[str, Any], label: str) -> dict[str, Any]:
    own = {key: value for key, value in given.items() if value is not None and key not in IGNORED_SPECULATION}
    for key in given.keys() & IGNORED_SPECULATION:
        log.warning("%s: %s is ignored, since %s", label, key, IGNORED_SPECULATION[key])
    if own.get("model") in ("ngram", "[ngram]", "mtp"):
        own.setdefault("method", own.pop("model").strip("[]"))
    if str(own.setdefault("method", "eagle3" if "model" in own else None)).endswith("_mtp"):
        own["method"] = "mtp"  # vLLM names it after each architecture
    own.setdefault("num_speculative_tokens", 1 if own["method"] == "mtp" else 4)
    try:
        read = msgspec.convert(own, Speculation, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(
            f"{label}: {error}" + "; the methods are ngram, mtp and eagle3" * ("method" in str(error))
        ) from None
    if bool(read.model) != (read.method == "eagle3"):
        raise UserError(f"{label}: eagle3, and no other method, needs the `model` of its draft checkpoint")
    if read.method != "ngram" and own.keys() & {"prompt_lookup_min", "prompt_lookup_max"}:
        log.warning("%s: prompt_lookup_min and prompt_lookup_max are ignored, since they concern only ngram", label)
    if read.prompt_lookup_min > read.prompt_lookup_max:
        if own.keys() >= {"prompt_lookup_min", "prompt_lookup_max"}:
            raise UserError(f"{label}: prompt_lookup_min is above prompt_lookup_max")
        own["prompt_lookup_min"] = own["prompt_lookup_max"] = own.get("prompt_lookup_min") or own["prompt_lookup_max"]
    return own


def _from_environment() -> dict[str, Any]:
    """The two variables of vLLM's that its users' scripts rely on, and the cluster of a Ray job."""
    values: dict[str, Any] = {"ray_address": "auto"} if system.is_in_ray_job() else {}
    if os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true"):
        values["use_modelscope"] = True
    if key := os.environ.get("VLLM_API_KEY"):
        values["api_key"] = [key]
    return values


def _ignore_or_refuse(name: str, value: Any, known: list[str], as_flags: bool) -> None:
    label = spell(name, as_flags)
    if name in IGNORED:
        log.warning("%s is ignored: %s", label, IGNORED[name])
    elif name in UNSUPPORTED:
        reason, harmless = UNSUPPORTED[name]
        if value is not None and str(value).lower() not in [str(each).lower() for each in harmless]:
            raise UserError(f"{label} is not supported: {reason}")
    elif name in declarations(ServerSettings):
        raise UserError(f"{label} applies only to `ascend-ray serve`")
    else:
        close = difflib.get_close_matches(name, [*known, *IGNORED, *UNSUPPORTED], n=1, cutoff=0.7)
        hint = f"; did you mean {spell(close[0], as_flags)}?" if close else ""
        raise UserError(f"unknown option {label!r}{hint}")


def _coerce(option: Option, value: Any) -> Any:
    """Accept the spellings that vLLM accepts."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if option.name == "quantization":
        return None if str(value) in ("None", "none", "False") else str(value).lower().replace("_", "-")
    if option.name == "kv_transfer_config" and str(value).lower() == "false":
        return None
    if option.name == "dtype":
        return str(value).removeprefix("torch.")
    if option.name == "max_model_len" and str(value) in ("-1", "auto"):
        return None
    if isinstance(option.type, inspect.DictType) and isinstance(value, str):
        return json.loads(value)
    if isinstance(option.type, inspect.ListType):
        items = value if isinstance(value, list | tuple) else [value]
        return [str(item) if type(item) is int else item for item in items]
    if isinstance(option.type, inspect.IntType) and (size := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", str(value))):
        return round(float(size[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[size[2]])
    return value


def _check_combinations(settings: EngineSettings, as_flags: bool) -> None:
    values, declared = settings.flat(), declarations(EngineSettings)
    for name, needed in _NEEDS.items():
        if values[name] != declared[name].field.default and not values[needed]:
            problem = f"{spell(name, as_flags)} needs {spell(needed, as_flags)}"
            if name == "enable_dbo":
                raise UserError(f"{problem}: it overlaps the exchange of tokens between experts")
            log.warning("%s, and is ignored", problem)
    if settings.model.speculative_config and settings.parallel.pipeline_parallel_size > 1:
        raise UserError(
            f"{spell('speculative_config', as_flags)} cannot be used in a pipeline: "
            "only the last stage learns which drafts to roll back"
        )
    if settings.device.strict_emulation and not settings.device.kind.startswith("emulated-"):
        log.warning("%s is ignored: the device is not emulated", spell("strict_emulation", as_flags))
    if settings.device.strict_operators and settings.device.kind in ("cpu", "portable"):
        log.warning("%s is ignored: only NPUs have a self-check", spell("strict_operators", as_flags))
    if settings.device.cpu_threads and settings.device.kind == "npu":
        log.warning("%s is ignored: the device is an NPU", spell("cpu_threads", as_flags))
    if settings.model.enforce_eager:
        log.warning("%s is the slow path: Python dispatches every operator", spell("enforce_eager", as_flags))
    if isinstance(settings, ServerSettings):
        if bool(settings.ssl_keyfile) != bool(settings.ssl_certfile):
            raise UserError("--ssl-keyfile and --ssl-certfile must be given together")
        if settings.api_key is None and os.environ.get("VLLM_API_KEY") == "":
            log.warning("VLLM_API_KEY is set but empty, so no key is required")
        if settings.api_key is not None and not (settings.api_key and all(map(str.strip, settings.api_key))):
            raise UserError("--api-key is empty; leave it out to serve without a key")
