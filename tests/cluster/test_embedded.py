"""The embedded Ray. tests/api and tests/cli/test_serve.py also run on it."""

import ipaddress
import os
import re
import shutil

import psutil
import pytest

from ascend_ray import LLM, SamplingParams
from ascend_ray.host import system
from tests.support.server import COMMAND, Server, is_alive

pytestmark = pytest.mark.slow


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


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
    assert first.isdisjoint(second) == (system.usable_cores() > 1)
    del llm
    assert not any(map(is_alive, processes))


def test_a_ranks_log_reaches_the_terminal(tiny, tmp_path, capfd):
    llm = LLM(str(tiny("chat")), tensor_parallel_size=2, max_num_seqs=2, profile=str(tmp_path), profile_steps=1)
    llm.generate(["Hello"], SamplingParams(max_tokens=4, ignore_eos=True))
    del llm
    assert sorted(re.findall(r"From rank (\d) .*: Wrote the trace", capfd.readouterr().err)) == ["0", "1"]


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
