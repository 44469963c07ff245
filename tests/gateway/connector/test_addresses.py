"""The token of servers that were given none, and the address that they publish."""

import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from ascend_ray.config.nodes import TOKEN_VARIABLE
from ascend_ray.errors import EngineError, UserError
from ascend_ray.gateway.connector.addresses import Signer
from ascend_ray.host import network


def test_servers_of_one_user_on_one_host_share_a_private_token(tmp_path, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "one"))
    with ThreadPoolExecutor(8) as starts:
        [signed] = set(starts.map(lambda _: Signer().sign("prefill", "a|b", "::1", 9), range(8)))
    endpoint = Signer().verify("prefill", signed)
    assert (endpoint.host, endpoint.port, endpoint.secret.hex() in signed) == ("::1", 9, False)
    assert [each.stat().st_mode & 0o777 for each in (tmp_path / "one/ascend-ray").iterdir()] == [0o600]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    with pytest.raises(EngineError, match=TOKEN_VARIABLE):
        Signer().verify("prefill", signed)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "one/ascend-ray/token"))
    with pytest.raises(UserError, match=f"needs {TOKEN_VARIABLE}"):
        Signer()


@pytest.mark.parametrize(
    ("host", "environment", "address"),
    [
        ("127.0.0.1", {}, "127.0.0.1"),
        ("10.0.0.1", {"HCCL_IF_IP": "10.0.0.2"}, "10.0.0.1"),
        ("10.0.0.1", {"VLLM_HOST_IP": "10.0.0.3"}, "10.0.0.3"),
        ("0.0.0.0", {"HCCL_IF_IP": "10.0.0.2"}, "10.0.0.2"),
        ("0.0.0.0", {}, "10.0.0.5"),
    ],
)
def test_the_published_address(tmp_path, monkeypatch, host, environment, address):
    (routes := tmp_path / "route").write_text("Iface Destination Gateway\ndocker0 000011AC 0\neth0 00000000 0100000A\n")
    interfaces = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "10.0.0.5"}
    addresses = {name: [SimpleNamespace(family=socket.AF_INET, address=own)] for name, own in interfaces.items()}
    monkeypatch.setattr(network, "_ROUTES", routes)
    monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(network.psutil, "net_if_stats", lambda: dict.fromkeys(interfaces, SimpleNamespace(isup=True)))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert network.reachable_address(host) == address
