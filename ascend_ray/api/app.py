"""The routes."""

import time
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ascend_ray import __version__
from ascend_ray.api import schemas
from ascend_ray.api.errors import install_handlers, json_response
from ascend_ray.api.guards import BoundedRoute, RequireApiKey
from ascend_ray.api.replies import ChatReply, CompletionReply
from ascend_ray.api.requests import RequestReader
from ascend_ray.api.streaming import ReplyResponse
from ascend_ray.errors import RequestError
from ascend_ray.gateway.gateway import Gateway


def build_app(gateway: Gateway, model_names: list[str], key_digests: Sequence[bytes]) -> FastAPI:
    app = FastAPI(title="ascend-ray", version=__version__, redoc_url=None)
    app.router.route_class = BoundedRoute
    install_handlers(app)
    if key_digests:
        app.add_middleware(RequireApiKey, key_digests=key_digests)
    reader = RequestReader(gateway, model_names)
    _add_generation_routes(app, gateway, reader, model_names[0])
    _add_model_routes(app, gateway, reader, model_names)
    _add_operator_routes(app, gateway)
    return app


def _add_generation_routes(app: FastAPI, gateway: Gateway, reader: RequestReader, model: str) -> None:
    tokenizer = gateway.text.tokenizer

    @app.post("/v1/completions")
    async def create_completion(body: schemas.CompletionRequest) -> Response:
        generation, prompt_texts = await reader.start_completion(body)
        return ReplyResponse(gateway, CompletionReply(body, generation, model, tokenizer, prompt_texts))

    @app.post("/v1/chat/completions")
    async def create_chat_completion(body: schemas.ChatRequest) -> Response:
        return ReplyResponse(gateway, ChatReply(body, await reader.start_chat(body), model, tokenizer))


def _add_model_routes(app: FastAPI, gateway: Gateway, reader: RequestReader, names: list[str]) -> None:
    tokenizer, max_model_len, created = gateway.text.tokenizer, gateway.rules.max_model_len, int(time.time())

    def card(name: str) -> dict[str, Any]:
        fixed = {"object": "model", "created": created, "owned_by": "ascend-ray", "root": names[0], "parent": None}
        return {"id": name, **fixed, "max_model_len": max_model_len}

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card(name) for name in names]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        reader.check_model(name)
        return json_response(card(name or names[0]))

    @app.post("/tokenize")
    async def tokenize(body: schemas.TokenizeRequest) -> Response:
        reader.check_fields(body)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("give either prompt or messages", "prompt")
        text = body.prompt or "" if body.messages is None else await reader.render(body.messages, body)
        add_special_tokens = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
        ids = await reader.encode(text, add_special_tokens)
        pieces = tokenizer.hf.convert_ids_to_tokens(ids) if body.return_token_strs else None
        return json_response({"count": len(ids), "max_model_len": max_model_len, "tokens": ids, "token_strs": pieces})

    @app.post("/detokenize")
    async def detokenize(body: schemas.DetokenizeRequest) -> Response:
        reader.check_fields(body)
        if len(body.tokens) > max_model_len:
            raise RequestError(f"tokens may hold at most {max_model_len} ids, the model's context", "tokens")
        return json_response({"prompt": tokenizer.decode(gateway.rules.check_token_ids(body.tokens, "tokens"))})


def _add_operator_routes(app: FastAPI, gateway: Gateway) -> None:
    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        """200 while requests can be served, otherwise 503."""
        await gateway.link.probe()
        return Response()

    @app.get("/load")
    async def load() -> Response:
        return json_response({"server_load": gateway.load})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(gateway.metrics.registry), media_type=CONTENT_TYPE_LATEST)
