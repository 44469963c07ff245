"""vllm-ascend's commands for prefill and decode servers, in two network namespaces, and the real vllm-router."""

import contextlib
import json
import os
import socket
import subprocess
from types import SimpleNamespace

import pytest

from ascend_ray.config.nodes import TOKEN_VARIABLE
from tests.support import two_nodes
from tests.support.proxied import CHAT, COMPLETIONS, LayerwiseProxy, Proxy, connector, tokens_run, transfers
from tests.support.server import Client, Server, wait_until
from tests.support.two_nodes import HEAD, NAMESPACES, WORKER, inside

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not two_nodes.is_possible(), reason="needs root and ip")]

COMMON = "--host 0.0.0.0 --served-model-name model --max-num-seqs 4 --cpu-threads 1 --dtype float32 --seed 1024"
COMMON += " --max-model-len 512 --no-enable-prefix-caching"
SIZES = {"use_ascend_direct": True, "prefill": {"dp_size": 1, "tp_size": 1}, "decode": {"dp_size": 1, "tp_size": 2}}
STORY = "Once upon a time there was a small village by the sea, and in it lived a fisherman. " * 4
GREEDY = {"model": "model", "max_tokens": 12, "temperature": 0}
ASKED = {COMPLETIONS: {"prompt": STORY} | GREEDY, CHAT: {"messages": [{"role": "user", "content": STORY}]} | GREEDY}


def role(name, port, kind="MooncakeConnectorV1"):
    config = connector(name, kind, kv_port=str(port), engine_id="0", kv_connector_extra_config=SIZES)
    return "--kv-transfer-config " + json.dumps(config, separators=(",", ":"))


def texts(server):
    """Whole and streamed."""
    [completion], [chat] = (server.post(path, body)["choices"] for path, body in ASKED.items())
    chunks = server.stream(COMPLETIONS, ASKED[COMPLETIONS])
    return completion["text"], chat["message"]["content"], "".join(each["choices"][0]["text"] for each in chunks)


@contextlib.contextmanager
def commands(folder, environment, *nodes_and_flags):
    """They start at the same time."""
    with contextlib.ExitStack() as stack:
        servers = []
        for node, flags in nodes_and_flags:
            with inside(NAMESPACES[node]):
                servers.append(server := Server(folder, *f"{COMMON} {flags}".split(), env=environment))
            stack.push(server)
            server.url = f"http://{(HEAD, WORKER)[node]}:{server.port}"
        wait_until(
            lambda: all("Ready" in each.log for each in servers) or any(each.process.poll() for each in servers), 400
        )
        assert not [each.log for each in servers if each.process.poll()]
        yield servers
        assert not [each.log for each in servers if "Traceback" in each.log]


@pytest.fixture(scope="module")
def network(smol):
    with pytest.MonkeyPatch.context() as monkeypatch, two_nodes.network(monkeypatch) as folder, inside(NAMESPACES[0]):
        yield folder


@pytest.fixture(scope="module")
def pair(smol, network):
    """With no token, since the namespaces share a home."""
    environment = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
    with LayerwiseProxy(HEAD) as layerwise:
        consumer = f"{role('consumer', 30100, 'MooncakeLayerwiseConnector')} --allowed-metaservers {layerwise.address}"
        started = (0, ""), (0, role("producer", 30000)), (1, f"{consumer} --tensor-parallel-size 2")
        with commands(smol, environment | {"XDG_CACHE_HOME": str(network)}, *started) as (alone, prefill, decode):
            layerwise.prefill, layerwise.decode = prefill, decode
            expected = texts(alone)
            alone.process.terminate()
            yield SimpleNamespace(expected=expected, prefill=prefill, decode=decode, layerwise=layerwise)


def assert_serves_as_one_process(proxy, decode, expected):
    (arrived, failed), ran, crossed = transfers(decode), tokens_run(decode), two_nodes.bytes_on_the_wire()
    assert texts(proxy) == expected
    assert transfers(decode) == (arrived + 3, failed)
    assert tokens_run(decode) - ran < len(STORY.split()) * 2
    assert two_nodes.bytes_on_the_wire() - crossed > 1 << 20


def test_both_of_vllm_ascends_proxies(pair):
    for proxy in (Proxy(pair.prefill, pair.decode), pair.layerwise):
        assert_serves_as_one_process(proxy, pair.decode, pair.expected)
    assert f"calls at {HEAD}:30000" in pair.prefill.log and f"calls at {WORKER}:30100" in pair.decode.log
    assert f"For other hosts, set {TOKEN_VARIABLE}" in pair.decode.log
    pair.prefill.assert_no_page_is_held()


def test_groups_of_several_commands(pair, smol):
    """A prefill group that is balanced from outside, and a decode group with a headless node and drafts."""
    producer = f"{role('producer', 31000)} --enable-expert-parallel --data-parallel-size 2"
    producer += f" --data-parallel-address {HEAD} --data-parallel-rpc-port 13389 --data-parallel-rank"
    consumer = f"{role('consumer', 31100)} --tensor-parallel-size 2 --nnodes 2 --master-addr {WORKER}"
    consumer += ' --speculative-config {"method":"ngram","num_speculative_tokens":2} --node-rank'
    started = (0, f"{producer} 0"), (1, f"{producer} 1"), (1, f"{consumer} 0"), (0, f"{consumer} 1 --headless")
    with commands(smol, os.environ, *started) as (first, second, decode, _):
        for prefill in (first, second):
            assert_serves_as_one_process(Proxy(prefill, decode), decode, pair.expected)
            prefill.assert_no_page_is_held()
        assert f"calls at {WORKER}:31001" in second.log
        assert os.environ[TOKEN_VARIABLE] not in first.log + decode.log


@pytest.mark.router
@pytest.mark.parametrize("kind", ["nixl", "mooncake"])
def test_vllm_router(pair, request, tmp_path, kind):
    program = request.config.getoption("--vllm-router")
    assert program, "run this by `make test-router`"
    port, metrics_port = {"nixl": (9000, 9001), "mooncake": (9002, 9003)}[kind]
    flags = f"--vllm-pd-disaggregation --kv-connector {kind} --port {port} --prometheus-port {metrics_port}"
    flags += f" --prefill {pair.prefill.url} {pair.prefill.port} --decode {pair.decode.url} --host 127.0.0.1"
    with (log := tmp_path / "log").open("w") as output:
        process = subprocess.Popen([program, *flags.split()], stdout=output, stderr=output)

    def is_listening():
        assert process.poll() is None, log.read_text()
        assert pair.decode.process.poll() is None, pair.decode.log
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    try:
        wait_until(is_listening, 240)
        router = Client(f"http://127.0.0.1:{port}")
        assert_serves_as_one_process(router, pair.decode, pair.expected)
        arrived, failed = transfers(pair.decode)
        response = router.post(
            "/v1/responses", {"model": "model", "input": STORY, "max_output_tokens": 12, "temperature": 0}
        )
        assert response["output"][0]["content"][0]["text"] == pair.expected[1]
        assert transfers(pair.decode) == (arrived + 1, failed)
        pair.prefill.assert_no_page_is_held()
    finally:
        process.kill()
        process.wait()
