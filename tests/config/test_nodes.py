"""Which ranks vLLM's node flags give to a command."""

import socket

import pytest

from ascend_ray.config.topology import needs_serve, served_models
from ascend_ray.console import log
from ascend_ray.errors import UserError
from tests.config.test_topology import settings_of


@pytest.fixture(autouse=True)
def notices(monkeypatch):
    monkeypatch.delattr(socket, "getaddrinfo")  # judging the flags must need no network
    found = []
    monkeypatch.setattr(log, "warning", lambda text, *values: found.append(text % values))
    return found


@pytest.mark.parametrize(
    ("flags", "ranks", "role", "head"),
    [
        ("-dp 4 -tp 2 -ep -dpl 2 -dpa node0 -dpp 7", range(4), "head", "node0:7"),
        ("-dp 4 -tp 2 -dpl 2 -dpr 0 -asc 2", range(4), "head", "127.0.0.1:29550"),
        ("-dp 4 -tp 2 -ep -dpl 2 -dpr 2 --headless -dpa [::1]", range(4, 8), "headless", "[::1]:29550"),
        ("-dp 4 -tp 2 -ep -dpl 1 -dpr 3 -dph", range(6, 8), "port", "127.0.0.1:29550"),
        ("-dp 2 -dpl 0 -dpa 10.0.0.1", range(0), "head", "10.0.0.1:29550"),
        ("-dp 2 -asc 0", range(2), "headless", "127.0.0.1:29550"),
        ("-dp 8 -tp 4 -ep -dpn 0", range(4), "head", "127.0.0.1:29550"),
        ("-dp 8 -tp 4 -ep -dpn 5 -dpl 1", range(20, 24), "port", "127.0.0.1:29550"),
        ("-tp 8 -pp 2 -n 2 -r 0 --master-addr a -dpa b", range(8), "head", "a:29501"),
        ("-tp 16 -n 2 -r 1 --master-addr a --master-port 9 --headless true", range(8, 16), "headless", "a:9"),
        ("-dp 4 -tp 2 -n 2 -r 1 -dpl 2 --headless --master-addr a", range(4, 8), "headless", "a:29501"),
        ("-dp 2 -tp 4 -ep -n 4 -r 2 -dpe --master-addr b -dpa a -dpp 7", range(4, 6), "port", "a:7"),
        ("-dp 2 -tp 4 -ep -n 4 -r 1 -dpn 1 --headless", range(6, 8), "headless", "127.0.0.1:29501"),
    ],
)
def test_a_commands_share(flags, ranks, role, head):
    [model] = served_models(settings := settings_of(flags))
    node, [pool] = model.node, model.pools
    assert (node.ranks, node.head) == (ranks, head) and head in str(node)
    assert (node.is_head, node.is_headless) == (role == "head", role == "headless")
    assert pool.most == 1 and pool.settings.total_ranks == model.settings.total_ranks == settings.total_ranks
    assert not needs_serve(settings, [model])


@pytest.mark.parametrize(
    ("flags", "ranks", "notice"),
    [
        ("-dp 2 -ep -dpl 2 -dpr 0 -dpa a", 2, "runs all the ranks"),
        ("-dp 1 -tp 2 -dpn 0 -dpa a", 2, "runs all the ranks"),
        ("-dpl 2 -dpa a", 1, "runs all the ranks"),
        ("-dp 2 -ep -dpl 1", 2, "with --data-parallel-address it would wait"),
        ("-dp 2 -ep -dpl 1 -dpa a --ray-address auto", 2, "Ray's placement"),
        ("-dp 2 -ep -dpl 1 -dpa a -dpb ray", 2, "Ray's placement"),
        ("-dp 4 -tp 2 -dpn 3", 2, "waits for no other command"),
    ],
)
def test_a_command_that_needs_no_other_says_so(notices, flags, ranks, notice):
    [model] = served_models(settings_of(flags))
    assert not model.node and sum(pool.most * pool.settings.total_ranks for pool in model.pools) == ranks
    assert notices and all(notice in each for each in notices)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-tp 2 -n 2 -r 2", "--node-rank 2 must be below --nnodes"),
        ("-tp 3 -n 2", "--nnodes 2 must divide the 3 ranks"),
        ("-dp 4 -n 2 -r 1 -dpr 1", "--data-parallel-start-rank is 1, but node 1 of --nnodes 2 has 2"),
        ("-dp 2 -dpn 2", "--data-parallel-rank 2 must be below"),
        ("-dp 4 -dpn 1 -dpl 2", "runs one DP rank"),
        ("-dp 4 -dpn 1 -dpr 1", "--data-parallel-start-rank cannot be used"),
        ("-dp 4 -dpe", "needs --data-parallel-rank"),
        ("-dp 4 -dpr 2 --headless", "needs --data-parallel-size-local"),
        ("-dp 4 -dpl 2 -dpr 3", "goes beyond --data-parallel-size 4"),
        ("-dp 4 -dpl 0 --headless", "would run nothing"),
        ("-dp 4 -dpl 2 -dph --headless", "takes it away"),
        ("-dp 2 -dpl 1 -dpa host:80", "without a port"),
        ("--headless --ray-address auto", "--headless cannot be used with --ray-address"),
        ("-dp 2 -ep -dpn 0 --max-replicas 2", "cannot be used with --max-replicas"),
        ('--extra-models {"x":{"model":"x","headless":true}}', "--headless cannot be used with --extra-models"),
    ],
)
def test_flags_that_contradict(flags, message):
    with pytest.raises(UserError, match=message):
        served_models(settings_of(flags))


def test_the_wait_follows_vllms_variable(monkeypatch):
    monkeypatch.setenv("VLLM_ENGINE_READY_TIMEOUT_S", "3600")
    waits = [
        served_models(settings_of(f"--headless {more}"))[0].node.wait_timeout for more in ("", "--node-wait-timeout 5")
    ]
    assert waits == [3600, 5]
