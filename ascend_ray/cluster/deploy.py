"""The application for `serve deploy` and KubeRay: `import_path: ascend_ray.cluster.deploy:build`."""

from typing import Any

from ray import serve

from ascend_ray.cluster.ranks.placement import ResourceRequest, resources_now
from ascend_ray.cluster.serve.application import ApplicationBuilder
from ascend_ray.config import options
from ascend_ray.config.engine import EngineSettings
from ascend_ray.config.server import ServerSettings
from ascend_ray.config.topology import served_models
from ascend_ray.console import configure_logging
from ascend_ray.errors import UserError
from ascend_ray.gateway.text.model_text import fetch_model

__all__ = ["build"]

_HTTP = "set it in the Serve config's http_options"
_NOT_HERE = {
    "api_key": "a Serve config is no secret; set VLLM_API_KEY on every node",
    "ray_address": "the application runs on the cluster that it is deployed to",
    **dict.fromkeys(("host", "port"), _HTTP),
    **dict.fromkeys(("kv_transfer_config", "allowed_metaservers"), "use prefill-replicas and decode-replicas"),
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile"), "Serve's HAProxy has no TLS, so end it in front"),
}
_MOST_OF_A_NODE = 0.6


def build(args: dict[str, Any]) -> serve.Application:
    """`args` are the options of `ascend-ray serve`, and `dedicated-nodes`, which docs/deploying.md describes."""
    configure_logging()
    given = {options.name_of(name): value for name, value in args.items()}
    for name in given.keys() & _NOT_HERE:
        if name == "kv_transfer_config" and given[name] in (None, False, "false", "False"):
            continue
        raise UserError(f"{options.spell(name)} cannot be among the application's args: {_NOT_HERE[name]}")
    if not isinstance(dedicated := given.pop("dedicated_nodes", False), bool):
        raise UserError("dedicated-nodes must be true or false")
    settings = options.resolve(ServerSettings, given | {"ray_address": "auto"}, as_flags=True)
    models = served_models(settings)
    folders = [fetch_model(model.settings, with_weights=False) for model in models]
    return (_OnDedicatedNodes if dedicated else _Anywhere)(settings, models, folders).build()


class _Anywhere(ApplicationBuilder):
    """Nodes may still be on their way, so a replica waits for its devices instead of being refused."""

    has_launcher = False

    def _resource_request(self, deployment: str, settings: EngineSettings) -> ResourceRequest:
        return resources_now(settings, self._most_ranks)

    def _resources(self, deployment: str) -> dict[str, float]:
        return {}


class _OnDedicatedNodes(_Anywhere):
    """A node declares one `ascend-ray-DEPLOYMENT`, and holds one replica of it. So each replica asks for a node."""

    def _resource_request(self, deployment: str, settings: EngineSettings) -> ResourceRequest:
        share = ("CPU", settings.device.cpu_threads or 1) if settings.device.kind in ("cpu", "portable") else ("NPU", 1)
        return ResourceRequest(*share, nodes=f"ascend-ray-{deployment}")

    def _resources(self, deployment: str) -> dict[str, float]:
        return {f"ascend-ray-{deployment}": _MOST_OF_A_NODE}
