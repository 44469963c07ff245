"""The routes."""

import time
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Response

from ascend_ray import __version__
from ascend_ray.api import schemas
from ascend_ray.api.common.readers import Readers
from ascend_ray.api.common.reply import ChatReply, CompletionReply
from ascend_ray.api.http.bodies import BoundedRoute
from ascend_ray.api.http.errors import install_handlers, json_response, parse_body
from ascend_ray.api.http.guards import RequireApiKey
from ascend_ray.api.http.request_ids import RequestIds
from ascend_ray.api.http.streaming import deliver
from ascend_ray.api.operator_routes import add_operator_routes
from ascend_ray.api.pooling.routes import QUERY_NAMES, PoolingRequest, PoolingRoutes, RerankRequest, ScoreRequest
from ascend_ray.api.responses.routes import add_response_routes
from ascend_ray.api.speech.routes import add_speech_routes
from ascend_ray.errors import ContextLengthError, RequestError
from ascend_ray.gateway.media.sources import split_media
from ascend_ray.gateway.requests.params import TokenAllowance
from ascend_ray.gateway.service import Service

_MOST_COUNTED = 1 << 17


def build_app(service: Service, key_digests: Sequence[bytes], *, is_under_serve: bool = False) -> FastAPI:
    app = FastAPI(title="ascend-ray", version=__version__, redoc_url=None)
    app.router.route_class, app.state.limits = BoundedRoute, service.gateways[0].model.limits
    install_handlers(app)
    if key_digests:
        app.add_middleware(RequireApiKey, key_digests=key_digests)
    app.add_middleware(RequestIds, echo=not is_under_serve)
    readers = Readers(service.gateways)
    _add_generation_routes(app, readers, PoolingRoutes(app, readers))
    add_response_routes(app, service, readers)
    add_speech_routes(app, readers)
    _add_model_routes(app, readers)
    add_operator_routes(app, service, readers)
    return app


def _add_generation_routes(app: FastAPI, readers: Readers, pooling: PoolingRoutes) -> None:
    @app.post("/v1/completions")
    async def create_completion(body: schemas.CompletionRequest) -> Response:
        gateway = (reader := readers.of(body)).gateway
        generation, prompt_texts = await reader.start_completion(body)
        reply = CompletionReply(body, generation, gateway.model.names[0], gateway.text.tokenizer, prompt_texts)
        return deliver(gateway, reply)

    @app.post("/v1/chat/completions")
    async def create_chat_completion(body: schemas.ChatRequest) -> Response:
        gateway = (reader := readers.of(body)).gateway
        generation, form = await reader.start_chat(body)
        return deliver(gateway, ChatReply(body, generation, form, gateway.model.names[0], gateway.text.tokenizer))

    @app.post("/invocations")
    async def invocations(body: schemas.ModelBody) -> Response:
        """For SageMaker: the body of a chat, completion, embedding, classification, score or rerank request."""
        fields, kind = body.model_dump(), readers.find(body.model).gateway.text.task.kind
        if "query" in fields:
            return await pooling.rerank(parse_body(RerankRequest, fields))
        if fields.keys() & QUERY_NAMES:
            return await pooling.score(parse_body(ScoreRequest, fields))
        if "prompt" in fields:
            return await create_completion(parse_body(schemas.CompletionRequest, fields))
        if "messages" in fields and kind == "generate":
            return await create_chat_completion(parse_body(schemas.ChatRequest, fields))
        if not fields.keys() & {"input", "messages"}:
            raise RequestError("the body needs messages, prompt, input, query or text_1, to tell what it asks for")
        route = pooling.pool if "task" in fields else pooling.classify if kind == "classify" else pooling.embed
        return await route(parse_body(PoolingRequest, fields))


def _add_model_routes(app: FastAPI, readers: Readers) -> None:
    created = int(time.time())

    def card(name: str) -> dict[str, Any]:
        gateway = readers.find(name).gateway
        root = gateway.model.names[0]
        fixed = {"object": "model", "created": created, "owned_by": "ascend-ray", "root": root, "parent": None}
        return {"id": name or root, **fixed, "max_model_len": gateway.rules.max_model_len}

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card(name) for name in readers.by_name]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return json_response(card(name))

    @app.post("/tokenize")
    async def tokenize(body: schemas.TokenizeRequest) -> Response:
        gateway = (reader := readers.of(body)).gateway
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("give either prompt or messages", "prompt")
        messages = schemas.plain_messages(body.messages or [])
        if gateway.text.media and split_media(messages)[1]:
            raise RequestError("media are not tokenised here; a chat reply has them, with return_token_ids", "messages")
        text = body.prompt or "" if body.messages is None else await reader.render(messages, body)
        add_special_tokens = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
        most = gateway.rules.max_model_len
        try:  # clients count texts here to learn that they do not fit
            [ids] = await gateway.text.encode(
                [text], limit := max(most, _MOST_COUNTED), add_special_tokens, TokenAllowance()
            )
        except ContextLengthError:
            raise RequestError(f"the text has more than {limit} tokens; send it in parts", "prompt") from None
        pieces = gateway.text.tokenizer.hf.convert_ids_to_tokens(ids) if body.return_token_strs else None
        return json_response({"count": len(ids), "max_model_len": most, "tokens": ids, "token_strs": pieces})

    @app.post("/detokenize")
    async def detokenize(body: schemas.DetokenizeRequest) -> Response:
        gateway = readers.of(body).gateway
        if len(body.tokens) > (most := gateway.rules.max_model_len):
            raise RequestError(f"tokens may hold at most {most} ids, the model's context", "tokens")
        token_ids = gateway.rules.check_token_ids(body.tokens, "tokens")
        return json_response({"prompt": gateway.text.tokenizer.decode(token_ids)})
