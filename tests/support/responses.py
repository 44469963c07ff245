"""The Responses API's events, checked against the openai client's types."""

import json

import pydantic
from openai.types.responses import ResponseStreamEvent

RESPONSES = "/v1/responses"


def checked_events(server, body):
    with server.open(RESPONSES, body | {"stream": True}) as response:
        blocks = [block.splitlines() for block in response.read().decode().split("\n\n")[:-1]]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [(name, number) for number, (name, _) in enumerate(blocks)] == [
        (f"event: {event['type']}", event["sequence_number"]) for event in events
    ]
    return [*map(pydantic.TypeAdapter(ResponseStreamEvent).validate_python, events)]
