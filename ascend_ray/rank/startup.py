"""Takes a rank from settings to ready: budget, back end, weights, caches, graphs, warm-up."""

from pathlib import Path

from ascend_ray import host
from ascend_ray.backends import create_backend
from ascend_ray.checkpoint.loader import describe_skipped, load_random_weights, load_weights, match_tensors
from ascend_ray.console import Stopwatch
from ascend_ray.errors import UserError
from ascend_ray.messages import EngineInfo, Launch
from ascend_ray.rank.blueprint import Blueprint
from ascend_ray.rank.budget import budget_for_host
from ascend_ray.rank.runner import Runner


def start_rank(launch: Launch) -> tuple[Runner, EngineInfo]:
    settings, stopwatch = launch.settings, Stopwatch()
    blueprint = Blueprint.read(Path(launch.folder), settings)
    budget = budget_for_host(blueprint, settings, launch.replicas_on_host, launch.free_bytes)
    if budget.problem:
        raise UserError(budget.problem)
    limits, notices = budget.limits, budget.notices

    threads = settings.cpu_threads or max(1, host.usable_cores() // launch.replicas_on_host)
    backend = create_backend(settings.device, blueprint.dtype, threads, notices)
    model, declared = blueprint.build(backend, limits.max_model_len)
    dtype = str(backend.dtype).removeprefix("torch.")
    with stopwatch.phase("weights"):
        if settings.load_format == "dummy":
            load_random_weights(declared.weights)
        else:
            stored = blueprint.stored_tensors()
            if skipped := match_tensors(declared.weights, stored, model.skipped_tensors(), blueprint.folder):
                notices.append(describe_skipped(skipped))
            load_weights(declared.weights, stored)
    if blueprint.fp8_block:
        notices.append(f"the checkpoint's FP8 weights are dequantised to {dtype}")

    backend.allocate_pages(declared.paged_caches, limits.num_pages + 1, limits.page_size)
    runner = Runner(backend, model, limits, backend.allocate_states(declared.state_caches, budget.state_slots))
    if not settings.enforce_eager:
        with stopwatch.phase("graphs"):
            runner.capture_graphs()
    with stopwatch.phase("warm-up"):
        runner.warm_up()

    return runner, EngineInfo(
        limits=limits,
        vocab_size=blueprint.config.vocab_size,
        device=backend.describe_device(),
        backend=backend.name,
        dtype=dtype,
        graph_sizes=runner.graph_sizes,
        weight_bytes=budget.weight_bytes,
        cache_bytes=budget.cache_bytes,
        state_bytes=budget.state_bytes,
        phase_seconds=stopwatch.phases,
        notices=notices,
    )
