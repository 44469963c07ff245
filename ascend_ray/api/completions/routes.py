"""/v1/completions."""

from fastapi import FastAPI, Response

from ascend_ray.api.common.readers import Readers
from ascend_ray.api.completions.reply import CompletionReply
from ascend_ray.api.completions.request import CompletionRequest


class CompletionRoutes:
    def __init__(self, app: FastAPI, readers: Readers) -> None:
        self._readers = readers
        app.post("/v1/completions")(self.create_completion)

    async def create_completion(self, body: CompletionRequest) -> Response:
        reader = self._readers.of(body)
        return CompletionReply(body, reader.gateway, await reader.generate(body.translate(reader))).response()
