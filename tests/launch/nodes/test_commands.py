"""vllm-ascend's commands for each node, in two network namespaces."""

import contextlib
import os
import re
import signal

import psutil
import pytest

from tests.parallel.test_layouts import PROMPTS
from tests.support import two_nodes
from tests.support.proxied import Proxy, transfers
from tests.support.server import Server, is_alive, undisturbed_stream, wait_until
from tests.support.two_nodes import HEAD, NAMESPACES, WORKER, inside

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not two_nodes.is_possible(), reason="needs root and ip")]

MODEL = "qwen3-moe"
COMMON = "--served-model-name model --dtype float32 --max-num-seqs 4 --cpu-threads 1"
COMMON += ' --hf-overrides {"max_position_embeddings":8192}'
DP = f"--enable-expert-parallel --data-parallel-size 2 --data-parallel-address {HEAD} --data-parallel-rpc-port 13389"
LONG = {"prompt": [1, 2], "max_tokens": 6000, "ignore_eos": True, "stream": True}


def texts(server):
    body = {"prompt": PROMPTS, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    return [choice["text"] for choice in server.post("/v1/completions", body)["choices"]]


def busy_engines(server):
    return {each.labels["engine"] for each in server.samples("vllm:generation_tokens_total") if each.value}


@pytest.fixture(scope="module")
def network():
    with pytest.MonkeyPatch.context() as monkeypatch, two_nodes.network(monkeypatch):
        yield


@pytest.fixture(scope="module")
def expected(tiny, network):
    folder = tiny(MODEL)
    with inside(NAMESPACES[0]), Server(folder, *COMMON.split()) as alone:
        return texts(alone)


@pytest.fixture
def command(tiny, network):
    """`command(node, flags)` starts one and does not wait. The test runs on node 0."""
    folder = tiny(MODEL)

    def start(node, flags, **variables):
        with inside(NAMESPACES[node]):
            server = Server(folder, *f"{COMMON} {flags}".split(), env=os.environ | variables)
        stack.push(server)
        return server

    with inside(NAMESPACES[0]), contextlib.ExitStack() as stack:
        yield start


def logs(server, words):
    wait_until(lambda: words in server.log or server.process.poll() is not None, timeout=240)
    assert words in server.log


def ends(server, status, words=""):
    assert server.process.wait(240) == status, server.log
    assert words in server.log and "Traceback" not in server.log


def test_a_headless_node_that_comes_first_and_later_dies(command, expected):
    flags = f"{DP} --data-parallel-size-local 1"
    worker = command(1, f"{flags} --headless --data-parallel-start-rank 1 --gpu-memory-utilization 0.5 --block-size 16")
    logs(worker, f"Waiting for the head at {HEAD}:13389")
    head = command(0, flags)
    logs(head, "Ready at")
    logs(worker, "Ready, with no HTTP port")
    assert "--block-size is ignored" in worker.log
    assert texts(head) == expected and busy_engines(head) == {"0", "1"}
    assert "cannot be resized" in head.refused("/scale_elastic_ep", {"new_data_parallel_size": 3})

    [replica] = head.replicas()
    assert [rank["node"] for rank in replica["ranks"]] == [HEAD, WORKER]
    with undisturbed_stream(head, {"prompt": [1, 2]}):
        psutil.Process(replica["ranks"][1]["pid"]).kill()
    assert re.search(rf"rank 1 \(node {WORKER}, CPU, pid \d+\) has died", head.log)

    children, lost = head.children() + worker.children(), f"the command for DP rank 1 on {WORKER} has gone"
    with head.open("/v1/completions", LONG) as stream:
        stream.readline()
        worker.process.kill()
        assert lost in stream.read().decode()
    ends(head, 1, f"error: {lost}")
    wait_until(lambda: not any(map(is_alive, children)))


def test_an_externally_balanced_group_that_drains_together(command, expected):
    first = command(0, f"{DP} --data-parallel-rank 0", ASCEND_RAY_NODE_TOKEN="right")
    stranger = command(1, f"{DP} --data-parallel-rank 1 --node-wait-timeout 1", ASCEND_RAY_NODE_TOKEN="wrong")
    logs(first, f"Waiting at {HEAD}:13389 for DP rank 1")
    ends(stranger, 1, f"the head at {HEAD}:13389 has not answered within 1 s")
    second = command(1, f"{DP} --data-parallel-rank 1", ASCEND_RAY_NODE_TOKEN="right")
    for rank, member in enumerate([first, second]):
        logs(member, "Ready at")
        with inside(NAMESPACES[rank]):
            assert texts(member) == expected and busy_engines(member) == {str(rank)}
            assert member.metric("vllm:generation_tokens_total") == 12 * len(PROMPTS)
            assert [each.labels["engine"] for each in member.samples("vllm:prompt_tokens_total")] == [str(rank)]

    with first.open("/v1/completions", LONG | {"max_tokens": 400}) as stream:
        stream.readline()
        second.process.send_signal(signal.SIGTERM)
        *_, last, done = stream.read().decode().strip().split("\n\n")
    assert '"finish_reason":"length"' in last and done == "data: [DONE]"
    ends(first, 0, f"Stopping, since the command for DP rank 1 on {WORKER} has been stopped")
    ends(second, 0)


def test_pipeline_stages_by_node_rank_after_one_that_disagrees(command, expected):
    flags = "--pipeline-parallel-size 2 --nnodes 2 --master-port 29500 --distributed-executor-backend mp"
    head = command(0, f"{flags} --node-rank 0 --master-addr 0.0.0.0")
    flags += f" --node-rank 1 --master-addr {HEAD} --headless"
    ends(command(1, f"{flags} --max-num-seqs 5"), 2, problem := "--max-num-seqs is 5 against 4")
    worker = command(1, flags)
    logs(head, "Ready at")
    assert problem in head.log and "set ASCEND_RAY_NODE_TOKEN" in head.log
    assert texts(head) == expected
    head.process.send_signal(signal.SIGINT)
    ends(head, 0)
    ends(worker, 0, "Stopping, since the head")


def test_prefill_and_decode_groups_with_a_port_for_each_dp_rank(command, expected):
    """The prefill group has one node, and so meets on loopback. The decode group has a DP rank on each."""

    def member(node, role, rank, flags):
        config = f'{{"kv_connector":"MooncakeConnectorV1","kv_role":"kv_{role}","kv_port":"36000"}}'
        flags += f" --data-parallel-rank {rank} --host 0.0.0.0 --kv-transfer-config {config}"
        return command(node, flags, ASCEND_RAY_NODE_TOKEN="shared")

    prefills = [member(1, "producer", rank, DP.replace(HEAD, "127.0.0.1")) for rank in range(2)]
    decodes = [member(rank, "consumer", rank, DP) for rank in range(2)]
    for each in prefills + decodes:
        logs(each, "Ready at")
    for each in [*prefills, decodes[1]]:
        each.url = each.url.replace("127.0.0.1", WORKER)
    for prefill, decode in zip(prefills, reversed(decodes), strict=True):
        assert texts(Proxy(prefill, decode)) == expected
        arrived, failed = transfers(decode)
        assert arrived and not failed
