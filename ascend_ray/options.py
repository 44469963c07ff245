"""Turns options from any source into settings. Each one is honoured, refused, or ignored with a notice."""

import difflib
import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import inspect

from ascend_ray import host
from ascend_ray.config import EngineSettings, ServerSettings, Speculation
from ascend_ray.console import log, use_log_format
from ascend_ray.errors import UserError

Settings = TypeVar("Settings", bound=EngineSettings)

_GRAPHS = "nothing is compiled, and decode steps are captured by default"
_PLACEMENT = "ranks and addresses follow from Ray's placement"
_ONE_COMMAND = "start Ray on each node, and run one command with --ray-address"
_NO_REQUEST_LOG = "requests are logged only with --enable-log-requests"

# vLLM's options that mean nothing here, and why.
IGNORED = {
    "additional_config": "no extra tuning is needed",
    "all2all_backend": "see --expert-exchange",
    "async_scheduling": "scheduling always overlaps execution",
    "compilation_config": _GRAPHS,
    "data_parallel_address": _PLACEMENT,
    "data_parallel_backend": _PLACEMENT,
    "data_parallel_rpc_port": _PLACEMENT,
    "data_parallel_size_local": _PLACEMENT,
    "disable_custom_all_reduce": "collectives are chosen automatically",
    "disable_log_requests": _NO_REQUEST_LOG,
    "disable_uvicorn_access_log": _NO_REQUEST_LOG,
    "distributed_executor_backend": "Ray is started when it is needed",
    "enable_chunked_prefill": "prefill is always chunked",
    "enable_elastic_ep": "any expert-parallel group can be resized",
    "enable_prompt_tokens_details": "usage always reports cached tokens",
    "guided_decoding_backend": "grammars are always llguidance's",
    "max_num_queued_reqs": "the queue is bounded by --max-waiting-requests",
    "max_num_queued_tokens": "the queue is bounded by --max-waiting-requests",
    "max_seq_len_to_capture": _GRAPHS,
    "structured_outputs_config": "grammars are always llguidance's; see also --reasoning-parser",
    "mm_encoder_tp_mode": "every rank has the whole encoder",
    "mm_processor_cache_gb": "ranks keep the features of recent media",
    "swap_space": "preempted requests are recomputed, not swapped",
    "uvicorn_log_level": _NO_REQUEST_LOG,
}


class Unsupported(NamedTuple):
    reason: str
    harmless: tuple[object, ...] = (False,)  # values that leave the feature off, and so are accepted


# vLLM's options for features that we lack.
UNSUPPORTED = {
    "cpu_offload_gb": Unsupported("weights cannot be offloaded", (0,)),
    "headless": Unsupported(_ONE_COMMAND),
    "nnodes": Unsupported(_ONE_COMMAND, (1,)),
    "enable_lora": Unsupported("LoRA adapters are not supported; merge the adapter into the model"),
    "kv_cache_dtype": Unsupported("the cache cannot be quantised; it has the type given by dtype", ("auto",)),
    "kv_transfer_config": Unsupported("one command runs both pools; use --prefill-replicas and --decode-replicas"),
    "lora_modules": Unsupported("LoRA adapters are not supported; merge the adapter into the model"),
    "rope_scaling": Unsupported('give it as hf_overrides: {"rope_scaling": {...}}'),
    "tokenizer_mode": Unsupported("the tokenizer is always the one transformers chooses", ("auto",)),
}

_IGNORED_SPECULATION = {
    "disable_by_batch_size": "the depth adapts to the batch",
    "disable_padded_drafter_batch": "drafts have one shape",
    "draft_tensor_parallel_size": "the drafter is divided as the model is",
    "enforce_eager": "the drafter is captured whenever the model is",
    "max_model_len": "the drafter has the model's context",
}

_NEEDS = {
    "profile_steps": "profile",
    "enable_dbo": "enable_expert_parallel",
    "expert_exchange": "enable_expert_parallel",
    "dbo_decode_token_threshold": "enable_dbo",
    "dbo_prefill_token_threshold": "enable_dbo",
}

SHORT_FLAGS = {
    "O": "compilation_config",
    "cc": "compilation_config",
}


class Option(NamedTuple):
    name: str
    type: inspect.Type  # without None
    default: object
    help: str
    short_flags: tuple[str, ...]


def describe(settings_type: type[EngineSettings]) -> list[Option]:
    struct = inspect.type_info(settings_type)
    assert isinstance(struct, inspect.StructType)
    options = []
    for field in struct.fields:
        assert isinstance(field.type, inspect.Metadata) and field.type.extra and field.type.extra_json_schema
        kind = field.type.type
        if isinstance(kind, inspect.UnionType):
            kind = next(member for member in kind.types if not isinstance(member, inspect.NoneType))
        default = None if field.required else field.default
        help_text = field.type.extra_json_schema["description"]
        options.append(Option(field.name, kind, default, help_text, field.type.extra["short_flags"]))
    return options


def spell(name: str, as_flag: bool = True) -> str:
    return "--" + name.replace("_", "-") if as_flag else name


def name_of(key: object) -> str:
    """The setting that a flag, or a key in a file, stands for."""
    return str(key).lstrip("-").replace("-", "_")


def resolve(settings_type: type[Settings], given: Mapping[str, Any], *, as_flags: bool = False) -> Settings:
    """Check `given` and build the settings. None stands for the default."""
    options = {option.name: option for option in describe(settings_type)}
    annotations = {field.name: field.type for field in msgspec.structs.fields(settings_type)}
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
    settings = settings_type(**values)
    _check_combinations(settings, as_flags)
    return settings


def _read_speculation(given: dict[str, Any], label: str) -> dict[str, Any]:
    own = {key: value for key, value in given.items() if value is not None and key not in _IGNORED_SPECULATION}
    for key in given.keys() & _IGNORED_SPECULATION:
        log.warning("%s: %s is ignored, since %s", label, key, _IGNORED_SPECULATION[key])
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
    values: dict[str, Any] = {"ray_address": "auto"} if host.is_in_ray_job() else {}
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
        if value is not None and str(value) not in map(str, harmless):
            raise UserError(f"{label} is not supported: {reason}")
    elif name in ServerSettings.__struct_fields__:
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
    for name, needed in _NEEDS.items():
        if getattr(settings, name) != getattr(EngineSettings(model=""), name) and not getattr(settings, needed):
            problem = f"{spell(name, as_flags)} needs {spell(needed, as_flags)}"
            if name == "enable_dbo":
                raise UserError(f"{problem}: it overlaps the exchange of tokens between experts")
            log.warning("%s, and is ignored", problem)
    if settings.speculative_config and settings.pipeline_parallel_size > 1:
        raise UserError(
            f"{spell('speculative_config', as_flags)} cannot be used in a pipeline: "
            "only the last stage learns which drafts to roll back"
        )
    if settings.strict_emulation and not settings.device.startswith("emulated-"):
        log.warning("%s is ignored: the device is not emulated", spell("strict_emulation", as_flags))
    if settings.strict_operators and settings.device in ("cpu", "portable"):
        log.warning("%s is ignored: only NPUs have a self-check", spell("strict_operators", as_flags))
    if settings.cpu_threads and settings.device == "npu":
        log.warning("%s is ignored: the device is an NPU", spell("cpu_threads", as_flags))
    if settings.enforce_eager:
        log.warning("%s is the slow path: Python dispatches every operator", spell("enforce_eager", as_flags))
    if isinstance(settings, ServerSettings):
        if bool(settings.ssl_keyfile) != bool(settings.ssl_certfile):
            raise UserError("--ssl-keyfile and --ssl-certfile must be given together")
        if settings.api_key is None and os.environ.get("VLLM_API_KEY") == "":
            log.warning("VLLM_API_KEY is set but empty, so no key is required")
        if settings.api_key is not None and not (settings.api_key and all(map(str.strip, settings.api_key))):
            raise UserError("--api-key is empty; leave it out to serve without a key")
