"""--kv-transfer-config, key by key."""

import json

import pytest

from ascend_ray.cli.flags import parse_settings
from ascend_ray.config.kv_transfer import metaserver_url
from ascend_ray.config.server import ServerSettings
from ascend_ray.config.topology import served_models
from ascend_ray.console import log
from ascend_ray.errors import UserError

PRODUCER = {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer"}
LAYERWISE = {"kv_connector": "MooncakeLayerwiseConnector", "kv_role": "kv_consumer"}
STORE = {"kv_connector": "AscendStoreConnector", "kv_role": "kv_producer"}


def model(config, *flags):
    words = ["m", "--kv-transfer-config", json.dumps(config), *flags]
    return served_models(parse_settings(ServerSettings, words, "serve", ""))[0]


def extras(**keys):
    return PRODUCER | {"kv_connector_extra_config": keys}


def multi(*members):
    return extras(connectors=members) | {"kv_connector": "MultiConnector", "engine_id": 7}


@pytest.fixture
def notices(monkeypatch):
    found = []
    monkeypatch.setattr(log, "warning", lambda text, *args: found.append(text % args))
    return found


def test_a_usual_config_is_honoured_without_a_notice(notices):
    config = extras(prefill={"dp_size": 1, "tp_size": 2}, decode={"dp_size": 32, "tp_size": 1}, kv_lease_duration=90)
    served = model(config | {"kv_port": "30000", "engine_id": 0, "kv_load_failure_policy": "recompute"}, "-tp", "2")
    [pool], own = served.pools, served.kv_transfer
    assert (own.role, own.port, own.engine_id) == ("prefill", 30000, "0")
    assert (pool.transfer.role, pool.transfer.timeout, notices) == ("prefill", 90, [])


def test_a_multi_connector_stands_for_its_only_member():
    own = model(multi(LAYERWISE | {"kv_port": 9})).kv_transfer
    assert (own.role, own.port, own.engine_id) == ("decode", 9, "7")


@pytest.mark.parametrize(
    ("config", "notice"),
    [
        (PRODUCER | {"kv_buffer_device": "npu"}, "kv_buffer_device is ignored"),
        (PRODUCER | {"kv_load_failure_policy": "fail"}, "always recomputed"),
        (extras(use_ascend_direct=True), "use_ascend_direct is ignored"),
        (extras(novel=1), "novel is ignored"),
        (extras(prefill={"tp_size": 8}), "prefill.tp_size is 8, but the flags say 1"),
        (extras(decode={"pp_layer_partition": "1,2"}), "decode.pp_layer_partition is ignored"),
        (LAYERWISE, "Add --allowed-metaservers"),
        ({"kv_role": "kv_both"}, "names no kv_connector"),
    ],
)
def test_what_is_not_honoured_gets_a_notice(notices, config, notice):
    model(config)
    assert [notice in each for each in notices] == [True]


@pytest.mark.parametrize(
    ("config", "flags", "problem"),
    [
        (STORE, [], "AscendStoreConnector is not supported: a cache cannot be offloaded"),
        (multi(PRODUCER, STORE), [], "AscendStoreConnector is not supported"),
        (multi(PRODUCER, PRODUCER), [], "exactly one"),
        (multi(3), [], "Expected `object`"),
        (PRODUCER | {"kv_connector": "NixlConnector"}, [], "use MooncakeConnectorV1"),
        (PRODUCER | {"kv_role": "kv_both"}, [], "kv_role must be"),
        (PRODUCER | {"kv_role": None}, [], "kv_role must be"),
        (PRODUCER | {"kv_port": 70000}, [], "kv_port"),
        (PRODUCER | {"kv_prot": 1}, [], "kv_prot"),
        (PRODUCER | {"kv_connector_module_path": "mine"}, [], "other code"),
        (extras(decode={"tp_size": 0}), [], "tp_size"),
        (PRODUCER, ["--decode-replicas", "2"], "cannot have prefill and decode pools"),
        (LAYERWISE, ["--allowed-metaservers", "ftp://a:1"], "takes HOST:PORT"),
    ],
)
def test_refusals(config, flags, problem):
    with pytest.raises(UserError, match=problem):
        model(config, *flags)


def test_a_metaserver_has_one_spelling():
    allowed = model(LAYERWISE, "--allowed-metaservers", "Proxy:80", "https://[::1]:9/").kv_transfer.metaservers
    assert allowed == (metaserver_url("http://proxy/v1/metaserver"), "https://[::1]:9/v1/metaserver")
    for other in ("http://proxy:81/v1/metaserver", "http://proxy/reset", "http://proxy@other/", "proxy:x", "http://["):
        assert metaserver_url(other) not in allowed
