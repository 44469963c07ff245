"""What a server's options decide for requests that do not."""

import pytest
from fastapi.testclient import TestClient

from ascend_ray.api.app import build_app
from ascend_ray.errors import UserError
from ascend_ray.gateway.service import Service
from tests.gateway.scripted import ScriptedGateway, load, output
from tests.support.bodies import CHAT
from tests.support.server import parse_events

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def serve(folder, **settings):
    gateway = ScriptedGateway(*load(folder, **settings), answer=lambda sequence: output(sequence, [90, 91], "length"))
    return TestClient(build_app(Service([gateway]), [])), gateway


def test_a_request_overrides_the_templates_defaults_one_by_one(tiny):
    defaults = {"enable_thinking": True, "tone": "dry"}
    client, gateway = serve(
        tiny("chat"), chat_template="{{ enable_thinking }} {{ tone }}", default_chat_template_kwargs=defaults
    )
    for fields in ({}, {"chat_template_kwargs": {"tone": "warm"}}, {"reasoning_effort": "none"}):
        assert client.post(CHAT, json=HELLO | fields).status_code == 200
    prompts = [gateway.text.tokenizer.hf.decode(each.prompt) for each in gateway.submitted]
    assert prompts == ["True dry", "True warm", "False dry"]


def test_defaults_that_would_fail_every_request_are_refused(tiny):
    with pytest.raises(UserError, match="--default-chat-template-kwargs may not set tokenize"):
        load(tiny("chat"), default_chat_template_kwargs={"tokenize": True})


@pytest.mark.parametrize("is_forced", [True, False])
def test_usage_can_be_forced_into_streams(tiny, is_forced):
    client, _ = serve(tiny("chat"), enable_force_include_usage=is_forced)
    chunks = parse_events(client.post(CHAT, json=HELLO | {"stream": True}).content)
    assert {bool(each.get("usage")) for each in chunks} == {is_forced}


@pytest.mark.parametrize(("is_disabled", "status"), [(False, 200), (True, 404)])
def test_the_documentation_can_be_turned_off(tiny, is_disabled, status):
    client, _ = serve(tiny("chat"), disable_fastapi_docs=is_disabled)
    assert [client.get(path).status_code for path in ("/docs", "/openapi.json")] == [status] * 2
