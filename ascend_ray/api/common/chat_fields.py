"""A conversation in a body: of chat, and of the pooling and tokenising routes."""

from typing import Any

from pydantic import Field

from ascend_ray.api.schemas import Body
from ascend_ray.gateway.requests.request import Conversation


class Message(Body):
    """Further fields, such as `name` and `tool_call_id`, reach the chat template as they are."""

    role: str
    content: str | list[dict[str, Any] | str] | None = None
    tool_calls: list[dict[str, Any]] | None = None


class ChatFields(Body):
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})

    def conversation(self, messages: list[Message], reasoning_effort: str | None = None) -> Conversation:
        return Conversation(
            # `dict(message)` is ten times slower, and would hold up other streams.
            [message.__dict__ | (message.model_extra or {}) for message in messages],
            tools=self.tools,
            documents=self.documents,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            reasoning_effort=reasoning_effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )
