"""/v1/chat/completions."""

from fastapi import FastAPI, Response

from ascend_ray.api.chat.reply import ChatReply
from ascend_ray.api.chat.request import ChatRequest
from ascend_ray.api.common.readers import Readers


class ChatRoutes:
    def __init__(self, app: FastAPI, readers: Readers) -> None:
        self._readers = readers
        app.post("/v1/chat/completions")(self.create_chat_completion)

    async def create_chat_completion(self, body: ChatRequest) -> Response:
        reader = self._readers.of(body)
        return ChatReply(body, reader.gateway, await reader.generate(body.translate(reader))).response()
