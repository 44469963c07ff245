"""Takes a rank from settings to ready: back end, weights, cache, graphs, warm-up."""

import pkgutil
from pathlib import Path
from typing import Any

import torch

from ascend_ray import host
from ascend_ray.backends import create_backend
from ascend_ray.backends.base import Backend
from ascend_ray.backends.portable import PortableBackend
from ascend_ray.checkpoint.loader import load_random_weights, load_weights
from ascend_ray.checkpoint.model_config import parse_config, read_config
from ascend_ray.config import EngineSettings
from ascend_ray.console import Stopwatch, format_bytes
from ascend_ray.errors import UserError
from ascend_ray.layers.scope import Scope
from ascend_ray.messages import EngineInfo, Launch, Limits
from ascend_ray.models import find_architecture
from ascend_ray.models.decoder import Decoder
from ascend_ray.rank.runner import Runner

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


def start_rank(launch: Launch) -> tuple[Runner, EngineInfo]:
    settings, folder = launch.settings, Path(launch.folder)
    notices: list[str] = []
    stopwatch = Stopwatch()

    raw_config = read_config(folder, settings.hf_overrides)
    model_type: type[Decoder[Any]] = pkgutil.resolve_name(find_architecture(raw_config))
    config = parse_config(raw_config, model_type.config_type)
    wanted_len = settings.max_model_len or config.context_length
    if wanted_len > config.context_length:
        raise UserError(f"--max-model-len is {wanted_len}, but the model's context is {config.context_length} tokens")

    dtype = _DTYPES.get(str(raw_config.get("dtype")) if settings.dtype == "auto" else settings.dtype, torch.float32)
    threads = settings.cpu_threads or max(1, host.usable_cores() // launch.replicas_on_host)
    backend = create_backend(settings.device, dtype, threads, notices)
    page_size = settings.block_size or backend.default_page_size
    if page_size % backend.page_size_multiple:
        raise UserError(f"--block-size must be a multiple of {backend.page_size_multiple} on {backend.name}")

    outline = Scope(PortableBackend(dtype, "meta"))
    model_type(outline, config, 1)
    needed, free = outline.declared.weight_bytes, backend.free_memory()
    if needed > free:
        raise UserError(f"the weights need {format_bytes(needed)}, but only {format_bytes(free)} is free")
    scope = Scope(backend)
    model = model_type(scope, config, wanted_len)
    declared = scope.declared
    spare = max(0, free // launch.replicas_on_host - declared.weight_bytes)
    page_bytes = backend.page_bytes(declared.paged_caches, page_size)
    affordable_pages = int(spare * settings.gpu_memory_utilization) // page_bytes
    limits = _choose_limits(settings, backend, wanted_len, page_size, affordable_pages)
    if limits.max_model_len < wanted_len:
        notices.append(f"the context is cut from {wanted_len} to {limits.max_model_len} tokens to fit the cache")

    with stopwatch.phase("weights"):
        if settings.load_format == "dummy":
            load_random_weights(declared.weights)
        else:
            load_weights(declared.weights, folder, model.skipped_tensors())
    backend.allocate_pages(declared.paged_caches, limits.num_pages + 1, page_size)
    runner = Runner(backend, model, limits)
    if not settings.enforce_eager:
        with stopwatch.phase("graphs"):
            runner.capture_graphs()
    with stopwatch.phase("warm-up"):
        runner.warm_up()

    return runner, EngineInfo(
        limits=limits,
        vocab_size=config.vocab_size,
        device=backend.describe_device(),
        backend=backend.name,
        dtype=str(dtype).removeprefix("torch."),
        graph_sizes=runner.graph_sizes,
        weight_bytes=declared.weight_bytes,
        cache_bytes=limits.num_pages * page_bytes,
        phase_seconds=stopwatch.phases,
        notices=notices,
    )


def _choose_limits(
    settings: EngineSettings, backend: Backend, wanted_len: int, page_size: int, affordable_pages: int
) -> Limits:
    step_tokens = settings.max_num_batched_tokens or max(backend.default_step_tokens, settings.max_num_seqs)
    sequences = min(settings.max_num_seqs, step_tokens)  # each needs a token in every step
    usable_pages = sequences * -(-wanted_len // page_size)
    pages = settings.num_gpu_blocks_override or min(affordable_pages, usable_pages, (2**31 - 1) // page_size - 1)
    capacity = pages * page_size
    if capacity < (settings.max_model_len or 1):
        raise UserError(
            f"the cache holds {capacity} tokens, too few for one sequence of {wanted_len}; "
            "lower --max-model-len or raise --gpu-memory-utilization"
        )
    return Limits(min(wanted_len, capacity), sequences, step_tokens, pages, page_size)
