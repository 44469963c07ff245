"""The embedded Ray. tests/api and tests/cli/test_serve.py also run on it."""

import ipaddress
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ascend_ray import LLM, SamplingParams, host
from tests.api.test_known_failures import APPLES, COMPLETIONS, KETTLE
from tests.support.server import COMMAND, Server, is_alive, parse_events, wait_until

pytestmark = pytest.mark.slow


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def replicas(server, name):
    return [child for child in server.children() if f"ServeReplica:ascend-ray:{name}" in " ".join(child.cmdline())]


@pytest.fixture(scope="module")
def server(smol):
    with Server(smol, "--data-parallel-size", 2, key="sk-kept-from-ray") as running:
        yield running


def test_both_replicas_serve_and_agree(server):
    body = KETTLE | {"seed": 1, "max_tokens": 40, "ignore_eos": True}
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda _: server.post(COMPLETIONS, body)["choices"], range(12)))
    assert replies == replies[:1] * 12
    assert all(server.metric("vllm:generation_tokens_total", engine=engine) > 0 for engine in "01")


def test_only_each_replicas_grpc_port_is_open_to_other_machines(server):
    exposed = [
        child
        for child in server.children()
        for connection in child.net_connections()
        if connection.status == psutil.CONN_LISTEN and not is_loopback(connection.laddr.ip)
    ]
    assert sorted(child.pid for child in exposed) == sorted(child.pid for child in replicas(server, ""))


def test_ray_has_a_token_and_never_sees_the_api_key(server):
    [raylet] = [child for child in server.children() if child.name() == "raylet"]
    assert len(raylet.environ()["RAY_AUTH_TOKEN"]) == 64
    folder = next(word for word in raylet.cmdline() if word.startswith("--temp_dir=")).partition("=")[2]
    assert subprocess.run(["grep", "-rqs", "-D", "skip", server.key, folder]).returncode == 1


def test_a_killed_replica_fails_its_stream_and_is_replaced(server):
    with server.open(COMPLETIONS, KETTLE | APPLES | {"max_tokens": 8000, "stream": True}) as response:
        first = response.readline()
        for engine in replicas(server, "engine"):
            engine.kill()
        assert "engine was lost" in parse_events(first + response.read())[-1]["error"]["message"]
    wait_until(lambda: server.status("/health") == 200, timeout=180)
    assert server.post(COMPLETIONS, KETTLE | APPLES | {"max_tokens": 1})["choices"][0]["text"] == " apple"


def test_killing_the_launcher_leaves_no_process(tiny):
    with Server(tiny("chat"), "-dp", 2) as server:
        processes = server.children()
        server.process.kill()
        try:
            wait_until(lambda: not any(map(is_alive, processes)))
        finally:
            for process in filter(is_alive, processes):
                process.kill()


def test_a_group_has_its_own_cores_and_closed_ports_and_ends_with_its_llm(smol):
    before = set(psutil.Process().children(recursive=True))
    llm = LLM(str(smol), tensor_parallel_size=2, max_num_seqs=2)
    [answer] = llm.chat([{"role": "user", "content": "What is the capital of France?"}], SamplingParams(temperature=0))
    assert "Paris" in answer.outputs[0].text

    processes = set(psutil.Process().children(recursive=True)) - before
    listening = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
    assert listening
    assert all(is_loopback(each.laddr.ip) for each in listening)
    first, second = (os.sched_getaffinity(place.pid) for place in llm._engine._info.ranks)
    assert first.isdisjoint(second) == (host.usable_cores() > 1)
    del llm
    assert not any(map(is_alive, processes))


def test_it_contacts_nothing_outside_without_any_help(tiny, tmp_path):
    """Runs where there is only a loopback device, with none of Ray's settings inherited, and logs every attempt."""
    if os.geteuid() != 0 or not all(map(shutil.which, ("unshare", "ip", "strace"))):
        pytest.skip("needs root, unshare, ip and strace")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))}
    (home := tmp_path / "home").mkdir()
    isolate = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", tmp_path / "trace"]
    flags = "-dp", 2, "-tp", 2, "--device", "portable"  # Serve, rank actors and gloo
    with Server(tiny("chat"), *flags, command=[*isolate, *trace, *COMMAND], env=environment | {"HOME": str(home)}) as s:
        psutil.Process(s.process.pid).children()[0].terminate()
        assert s.process.wait(120) == 0
    targets = re.findall(r'port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text())
    assert targets
    assert [(port, address) for port, address in targets if port == "53" or not is_loopback(address)] == []
    assert not list(home.glob(".ray*"))
