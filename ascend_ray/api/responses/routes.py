"""Creating, reading, cancelling and deleting responses."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from typing import Annotated

import msgspec
from fastapi import FastAPI, Query, Response

from ascend_ray.api.common.kv_transfer import read_kv_transfer
from ascend_ray.api.common.readers import Readers, RequestReader
from ascend_ray.api.http.errors import Json, NotFoundError, json_response
from ascend_ray.api.http.streaming import CancellableResponse, Events
from ascend_ray.api.responses.builder import ResponseBuilder
from ascend_ray.api.responses.request import ResponsesRequest, as_messages
from ascend_ray.errors import ContextLengthError, EngineError, GenerationError, RequestError
from ascend_ray.gateway.gateway import Gateway
from ascend_ray.gateway.requests.events import Event, Finish
from ascend_ray.gateway.requests.generation import Generation
from ascend_ray.gateway.response_store import Action, ResponseStore, Snapshot
from ascend_ray.gateway.service import Service

_POLL_S = 0.1  # while a background response is streamed


class Run:
    """One response, from its first event to the store."""

    def __init__(
        self,
        gateway: Gateway,
        body: ResponsesRequest,
        history: list[Json],
        generation: Generation,
        store: ResponseStore,
    ) -> None:
        self._gateway, self._generation, self._store = gateway, generation, store
        self._builder = ResponseBuilder(body, gateway.model.names[0], generation.choices[0])
        self.snapshot = Snapshot(self._builder.response, history, [] if body.background and body.stream else None)

    async def events(self) -> AsyncGenerator[list[Json], None]:
        yield self._record(self._builder.begin())
        try:
            async for [delta] in self._generation.stream():
                yield [each for event in delta.events for each in self._translate(event)]
        except EngineError as error:
            yield self.end("failed", str(error))

    def end(self, status: str = "cancelled", problem: str | None = None) -> list[Json]:
        """Only the first call counts."""
        if not self.snapshot.is_running:
            return []
        self._gateway.cancel(self._generation)
        self._builder.reasoning_tokens = self._count_reasoning()
        events = self._record(self._builder.end(status, problem))
        self._store.end(self.snapshot.response["id"])
        return events

    def _translate(self, event: Event) -> list[Json]:
        if isinstance(event, Finish):
            return self.end("incomplete" if event.reason == "length" else "completed")
        return self._record(self._builder.add(event))

    def _count_reasoning(self) -> int:
        text, token_ids = self._gateway.text, self._generation.choices[0].token_ids
        if not (text.reasoning and any(item["type"] == "reasoning" for item in self.snapshot.response["output"])):
            return 0
        written, closing = bytearray(), text.reasoning.closing.encode()
        for count, token in enumerate(token_ids, 1):
            written += (data := text.tokenizer.token_bytes(token))
            if closing in written[-len(data) - len(closing) :]:
                return count
        return len(token_ids)

    def _record(self, events: Iterable[Json]) -> list[Json]:
        listed = list(events)
        if self.snapshot.events is not None:
            self.snapshot.events += listed
        return listed


def add_response_routes(app: FastAPI, service: Service, readers: Readers) -> None:
    async def find(action: Action, response_id: str, param: str = "response_id") -> Snapshot:
        if snapshot := await service.find_response(action, response_id[:256]):
            return snapshot
        raise NotFoundError(
            f"there is no response {response_id!r:.80}; it may not have been stored, or have expired", param
        )

    async def replay(response_id: str, first_event: int) -> Events:
        while data := await service.find_response("get", response_id, first_event):
            first_event += len(data.events or ())
            yield _encode(data.events or ())
            if not data.is_running:
                return
            await asyncio.sleep(_POLL_S)
        raise EngineError("the response has been deleted, or its gateway has ended")

    @app.post("/v1/responses")
    async def create_response(body: ResponsesRequest) -> Response:
        reader, history = readers.of(body), as_messages(body.input)
        if body.background and not body.store:
            raise RequestError("a background response must be stored", "store")
        if body.previous_response_id:
            earlier = await find("get", body.previous_response_id, "previous_response_id")
            if earlier.is_running:
                raise RequestError("the previous response has not finished", "previous_response_id")
            history = [*earlier.history, *as_messages(earlier.response["output"]), *history]
        for name in body.include:
            reader.gateway.inputs.warn_once(f"Ignoring {name[:64]!r} in include, which is not supported")
        generation = await _start(reader, body, history)
        run = Run(reader.gateway, body, history, generation, service.responses)
        response, events = run.snapshot.response, run.events()

        async def finish() -> None:
            async for _ in events:
                pass

        async def work() -> Response | Events:
            if body.stream:
                return replay(response["id"], 0) if body.background else (_encode(each) async for each in events)
            await finish()
            if response["error"]:
                raise GenerationError(response["error"]["message"])
            params = generation.kv_transfer_params
            return json_response(response | {"kv_transfer_params": params} if params else response)

        if not body.background:
            if body.store:
                service.responses.begin(run.snapshot)
            return CancellableResponse(work, run.end)
        (task := asyncio.create_task(finish())).add_done_callback(lambda _: run.end())
        service.responses.begin(run.snapshot, task)
        return CancellableResponse(work) if body.stream else json_response(response)

    @app.get("/v1/responses/{response_id}")
    async def get_response(
        response_id: str, stream: bool = False, starting_after: Annotated[int, Query(ge=-1, le=2**31)] = -1
    ) -> Response:
        snapshot = await find("get", response_id)
        if not stream:
            return json_response(snapshot.response)
        if snapshot.events is None:
            raise RequestError("only a response made with background and stream can be streamed again", "stream")

        async def work() -> Events:
            return replay(response_id, starting_after + 1)

        return CancellableResponse(work)

    @app.post("/v1/responses/{response_id}/cancel")
    async def cancel_response(response_id: str) -> Response:
        response = (await find("cancel", response_id)).response
        if not response["background"]:
            raise RequestError("only a background response can be cancelled; close the connection of any other")
        return json_response(response)

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        await find("delete", response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})


async def _start(reader: RequestReader, body: ResponsesRequest, history: list[Json]) -> Generation:
    """With automatic truncation, the oldest turns go until the rest fits."""
    kv_transfer = read_kv_transfer(reader.gateway, body, "{request_id}")
    while True:
        try:
            return await reader.generate(body.translate(reader, history), kv_transfer)
        except ContextLengthError:
            turns = [place for place, message in enumerate(history) if message["role"] == "user"]
            if body.truncation != "auto" or len(turns) < 2:
                raise
            history = history[: turns[0]] + history[turns[max(1, len(turns) // 4)] :]


def _encode(events: Iterable[Json]) -> bytes:
    return b"".join(b"event: %b\ndata: %b\n\n" % (each["type"].encode(), msgspec.json.encode(each)) for each in events)
