"""The Serve application: one gateway in front of the engine replicas."""

from typing import Any

import msgspec
import ray
from ray import serve

from ascend_ray import host
from ascend_ray.api.guards import digest_key
from ascend_ray.cluster.engine_replica import EngineReplica
from ascend_ray.cluster.gateway_replica import GatewayLaunch, GatewayReplica
from ascend_ray.cluster.placement import choose_demand, wants_npus
from ascend_ray.config import ServerSettings
from ascend_ray.gateway.model_text import ModelFolders
from ascend_ray.messages import Launch

# Serve's default is 5. Queueing is the scheduler's job, so Serve must not hold requests back.
_ONGOING_REQUESTS = 100_000
_HERE = 0.001  # of a node's own resource: gateway and engines stay where the model's files are, and only ranks travel


def build_application(settings: ServerSettings, folders: ModelFolders) -> serve.Application:
    replicas, engine_settings = settings.data_parallel_size, settings.for_engine()
    common: dict[str, Any] = {
        "max_ongoing_requests": _ONGOING_REQUESTS,
        "max_constructor_retry_count": 1,
        "ray_actor_options": {"num_cpus": 0, "resources": {f"node:{ray.util.get_node_ip_address()}": _HERE}},
        "logging_config": {"enable_access_log": False},
        "graceful_shutdown_timeout_s": 1,
    }
    has_actors = settings.total_ranks > replicas or settings.ray_address or wants_npus(settings)
    engine = Launch(
        engine_settings, folders.model, 1, settings.total_ranks, host.free_memory_bytes(), revision=folders.revision
    )
    engines = serve.deployment(
        EngineReplica, name="engine", num_replicas=replicas, health_check_period_s=2, **common
    ).bind(msgspec.msgpack.encode((engine, choose_demand(settings) if has_actors else None)))
    digests = [digest_key(key) for key in settings.api_key or []]
    launch = GatewayLaunch(engine_settings, folders, settings.model_names, digests, replicas)
    gateway = serve.deployment(serve.ingress()(GatewayReplica), name="gateway", **common)
    application: serve.Application = gateway.bind(msgspec.msgpack.encode(launch), engines)
    return application
