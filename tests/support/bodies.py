"""Routes and parts of request bodies that many tests send."""

from typing import Literal

import pydantic

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
KETTLE = {"prompt": "The kettle is on"}
APPLES = {"temperature": 0, "logit_bias": {"11977": 100}}
HELLO = {"messages": [{"role": "user", "content": "Say hello."}]}


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Zürich"]


class Weather(pydantic.BaseModel):
    place: Place
    degrees: int = pydantic.Field(ge=-30, le=45)
