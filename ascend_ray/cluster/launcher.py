"""Runs the Serve application until a signal arrives."""

import contextlib
import logging
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from ascend_ray.api.server import reserve_port
from ascend_ray.cluster.connection import use_ray
from ascend_ray.config import ServerSettings
from ascend_ray.console import Stopwatch, log
from ascend_ray.errors import EngineError, UserError
from ascend_ray.gateway.model_text import ModelFolders, fetch_model
from ascend_ray.gateway.summary import log_summary
from ascend_ray.messages import EngineInfo

_LOG_PERIOD_S = 1.0
_CALL_TIMEOUT_S = 5.0


def serve_on_ray(settings: ServerSettings, stopwatch: Stopwatch, on_ready: Callable[[], None]) -> None:
    reservation = reserve_port(settings)
    with stopwatch.phase("download"):
        folders = fetch_model(settings)
    if settings.ssl_certfile:
        log.warning("Serve's HAProxy has no TLS, so its slower Python proxy is used")
    log.info("Starting %d replicas on Ray", settings.data_parallel_size)
    proxy = "haproxy" if sys.platform == "linux" and not settings.ssl_certfile else "python"
    with reservation, use_ray(settings, proxy), _own_serve(settings):
        for number in (signal.SIGTERM, signal.SIGHUP):  # after Ray has put in its own
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.default_int_handler)
        with stopwatch.phase("replicas"):
            gateway = _deploy(settings, folders)
        info = msgspec.msgpack.decode(gateway.info.remote().result(), type=EngineInfo)
        log_summary(info, stopwatch, settings.data_parallel_size)
        try:
            on_ready()
            while True:
                _relay_log(gateway)
                time.sleep(_LOG_PERIOD_S)
        except KeyboardInterrupt:
            _drain(gateway, settings.shutdown_timeout)


@contextlib.contextmanager
def _own_serve(settings: ServerSettings) -> Iterator[None]:
    """A cluster has one Serve, with one port. On the user's cluster, take it only if it is free, and give it back."""
    import ray
    from ray import serve

    if settings.ray_address and any(each["namespace"] == "serve" for each in ray.util.list_named_actors(True)):
        raise UserError(
            "Ray Serve is already running on this cluster, and independent replicas need it to themselves; "
            "if a killed server left it behind, run `serve shutdown`"
        )
    try:
        yield
    finally:
        if settings.ray_address:
            serve.shutdown()


def _deploy(settings: ServerSettings, folders: ModelFolders) -> Any:
    from ray import serve

    from ascend_ray.cluster.application import build_application

    logging.getLogger("ray.serve").disabled = True
    http = {name: getattr(settings, name) for name in ("host", "port", "ssl_keyfile", "ssl_certfile")}
    serve.start(proxy_location="EveryNode", http_options=http, logging_config={"enable_access_log": False})
    try:
        return serve.run(build_application(settings, folders), name="ascend-ray")
    except RuntimeError as error:
        # Serve passes on only the text of a replica's traceback.
        applications = serve.status().applications.values()
        reports = [deployment.message for each in applications for deployment in each.deployments.values()]
        if ours := re.findall(r"ascend_ray\.errors\.(\w+): (.*)", "\n".join([str(error), *reports])):
            kind, message = ours[-1]
            raise (EngineError if kind == "EngineError" else UserError)(message) from None
        raise


def _relay_log(gateway: Any) -> None:
    for level, line in _ask(gateway.take_log) or []:
        log.log(level, "%s", line)


def _drain(gateway: Any, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    try:
        if load := _ask(gateway.drain, False):
            log.info("Draining %d requests for up to %g s; Ctrl-C ends them now", load, timeout)
        while _ask(gateway.drain, False) and time.monotonic() < deadline:
            time.sleep(0.1)
    except KeyboardInterrupt:
        pass
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # what is left is short, and must not be cut off
    _ask(gateway.drain, True)
    time.sleep(0.3)  # for the last replies to pass the proxy


def _ask(method: Any, *args: Any) -> Any:
    """None while Serve is replacing the gateway."""
    response = method.remote(*args)
    try:
        return response.result(timeout_s=_CALL_TIMEOUT_S)
    except Exception:
        response.cancel()
        return None
