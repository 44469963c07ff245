"""What a proxy asks of a prefill or decode server, beyond what a client would."""

from typing import Any

from fastapi import FastAPI, Response
from pydantic import Field

from ascend_ray.api.http.errors import json_response
from ascend_ray.api.http.streaming import CancellableResponse
from ascend_ray.api.schemas import EngineBody
from ascend_ray.gateway.connector.params import FIELD, KVTransferParams, read_params
from ascend_ray.gateway.connector.producer import Producer
from ascend_ray.gateway.gateway import Gateway


class TransferBody(EngineBody):
    kv_transfer_params: dict[str, Any] | None = Field(
        None, description="From the proxy in front of a server that has --kv-transfer-config."
    )


def read_kv_transfer(gateway: Gateway, body: TransferBody, prompt_name: str) -> KVTransferParams | None:
    """None unless they ask for what this server does. Without them, it serves the request by itself."""
    if not body.kv_transfer_params:
        return None
    if not (connector := gateway.connector):
        gateway.inputs.warn_once(f"Ignoring {FIELD} in a request, since there is no --kv-transfer-config")
        return None
    params = read_params(body.kv_transfer_params, prompt_name)
    if connector.is_meant(params):
        return params
    if params.do_remote_decode or params.do_remote_prefill:
        gateway.inputs.warn_once(f"Ignoring {FIELD} for the other role: this is a {connector.config.role} server")
    return None


def offer_prefill(gateway: Gateway, params: KVTransferParams | None) -> Response | None:
    """A layerwise proxy brings the decoder's address, and wants no token. The decoder will bring the prompts."""
    if not (params and params.remote_engine_id and isinstance(producer := gateway.connector, Producer)):
        return None

    async def work() -> Response:
        await producer.offer(params)
        return json_response({"model": gateway.model.names[0], "choices": [], FIELD: None})

    return CancellableResponse(work)


def add_bootstrap_route(app: FastAPI, gateway: Gateway) -> None:
    if isinstance(producer := gateway.connector, Producer):

        @app.get("/query")
        async def query() -> Response:
            """Mooncake's bootstrap server, for `vllm-router --kv-connector mooncake`."""
            return json_response({"0": {"engine_id": producer.address}})
