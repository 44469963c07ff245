"""Clients, dashboards and stored reports that were made for a release keep working."""

import json

import pytest

from tests.released import formats, routes
from tests.released.facts import assert_kept, read, shape


@pytest.mark.parametrize("probe", [routes.fields, routes.generation, routes.metrics], ids=lambda each: each.__name__)
def test_routes(release, server, probe):
    assert_kept(read(release, probe.__name__), probe(server))


def test_embedding(release):
    assert_kept(read(release, "embedding"), routes.embedding(release))


@pytest.mark.parametrize("probe", [routes.classification, routes.speech], ids=lambda each: each.__name__)
def test_other_kinds_of_model(release, probe, tmp_path):
    assert_kept(read(release, probe.__name__), probe(tmp_path))


def test_the_stored_config_file_takes_effect(server):
    cards = server.post("/v1/models", None)["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [("m", 1024), ("other", 1024)]
    replies = server.post("/v1/completions", {"prompt": ["Hello"] * 4, "max_tokens": 8})["choices"]
    assert len({reply["text"] for reply in replies}) == 1


def test_status_json(release, server):
    assert_kept(read(release, "status"), shape(json.loads(formats.status(server)), ""))


def test_bench_json(release, server, tmp_path):
    then, now = json.loads((release / "bench.json").read_text()), json.loads(formats.bench(server, tmp_path))
    assert_kept(shape(then, ""), shape(now, ""))


def test_the_stored_report_is_a_baseline(release, server, tmp_path):
    then = json.loads((release / "qualify/report.json").read_text())
    now = formats.qualify_against(release, server, tmp_path)

    against = now["comparison"]
    assert against["baseline_created"] == then["created"]
    figures = {each["name"]: each["value"] for each in then["figures"]}
    assert figures
    assert {each["name"]: each["baseline"] for each in against["changes"]} == figures
    for part in ("versions", "settings"):
        differing = {name: value for name, value in then[part].items() if value != now[part].get(name)}
        assert differing
        assert differing.items() <= {each["name"]: each["baseline"] for each in against[part]}.items()
    assert_kept(read(release, "comparison"), formats.comparison(now))

    assert now["settings"]["use_modelscope"] == "true"
    # A running server has no doctor's report, whose format has a test of its own.
    assert_kept(*(shape(each | {"doctor": None}, "", maps=(".settings", ".versions")) for each in (then, now)))
    assert "doctor" in now
