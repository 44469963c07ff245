"""Our groups against the emulator's rules for ProcessGroupHCCL and MC2."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from ascend_ray.backends.ascend import mc2
from ascend_ray.backends.ascend.card import open_card
from ascend_ray.backends.ascend.hccl import HcclCommunicator, HcclPair
from ascend_ray.backends.emulator import hccl as emulated
from ascend_ray.backends.emulator.kernels import expert_exchange
from ascend_ray.backends.op_specs import Mixture
from ascend_ray.backends.operands import RoutingRule
from ascend_ray.errors import UserError
from ascend_ray.host import hccl_host, npu_host
from ascend_ray.parallel.communicator import Rendezvous
from ascend_ray.parallel.mesh import Mesh
from tests.backends.ascend.test_models import SMALL
from tests.support.group import ThreadGroup

DEEPSEEK = Mixture(RoutingRule(experts=256, top_k=8, renormalise=True), 7168, 2048, True)
QWEN3_NEXT = Mixture(RoutingRule(experts=512, top_k=10, renormalise=True), 2048, 512, True)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "HCCL" not in name})


class SharedStore:
    def __init__(self):
        self.values, self._changed = {}, threading.Condition()

    def put(self, key, value):
        with self._changed:
            self.values[key] = value
            self._changed.notify_all()

    def take(self, key):
        with self._changed:
            assert self._changed.wait_for(lambda: key in self.values, 30)
            return self.values[key]


def on_two_ranks(work, chip="a2", deadline_s=30):
    npu_host.set_vendor_defaults(is_310p=chip == "310p", address=None, several_communicators=False, in_pool=True)
    store = SharedStore()

    def run(rank):
        card = open_card(f"emulated-{chip}", rank)
        return work(Rendezvous("test", rank, 2, "127.0.0.1", True, store, deadline_s, 0, False), card)

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(run, range(2)))


def count(rendezvous, card, comm=None):
    comm = comm or HcclCommunicator(rendezvous, card)
    return comm.all_reduce(torch.ones(1, 1, device=card.device))().item()


def send_and_reuse(rendezvous, card):
    """As a pipeline stage does, whose next step overwrites what it has sent."""
    comm, x = HcclCommunicator(rendezvous, card), torch.full((2,), 7.0 - rendezvous.rank, device=card.device)
    if rendezvous.rank:
        comm.receive(x)
    else:
        finish = comm.send(x)
        try:
            x.zero_()
        finally:
            finish()
    return x.tolist()


def test_a_stage_may_reuse_what_it_is_sending():
    assert on_two_ranks(send_and_reuse) == [[0, 0], [7, 7]]


def pass_on(rendezvous, card):
    pair, x = HcclPair(rendezvous, card), torch.full((4,), 7.0 - rendezvous.rank, device=card.device)
    (pair.receive if rendezvous.rank else pair.send)(x)
    pair.close()
    return x.tolist()


def test_a_pair_keeps_its_options_and_closes_without_an_abort():
    assert on_two_ranks(pass_on) == [[7.0] * 4] * 2
    os.environ["P2P_HCCL_BUFFSIZE"] = "20"
    with pytest.raises(RuntimeError, match="drop hccl_config"):
        on_two_ranks(pass_on)


def test_no_pair_takes_the_stream_of_the_steps_however_many_there_have_been():
    def streams(rendezvous, card):
        count(rendezvous, card, comm := HcclCommunicator(rendezvous, card))
        everyone.wait()
        taken = set()
        for number in range(17):  # the two ranks share their pools here
            pair = HcclPair(replace(rendezvous, name=f"pair/{number}"), card)
            (pair.receive if rendezvous.rank else pair.send)(torch.zeros(1, device=card.device))
            taken.add(pair._group.stream)
        return comm._group.stream, taken

    everyone = threading.Barrier(2)
    steps, pairs = zip(*on_two_ranks(streams), strict=True)
    assert set(steps).isdisjoint(set.union(*pairs))


def test_310p_stages_pass_their_tokens_on_without_send_and_recv():
    def stages(rendezvous, card):
        comm, x = HcclCommunicator(rendezvous, card), torch.full((3, 2), 7.0 - rendezvous.rank, device=card.device)
        comm.receive(x) if rendezvous.rank else comm.send(x)()
        return x.tolist()

    assert on_two_ranks(stages, "310p") == [[[7.0] * 2] * 3] * 2
    with pytest.raises(RuntimeError, match="no send and recv"):
        on_two_ranks(pass_on, "310p")


def test_a_310p_group_across_hosts_is_refused():
    with pytest.raises(UserError, match="only within one host"):
        on_two_ranks(lambda rendezvous, card: count(replace(rendezvous, on_one_host=False), card), "310p")


@pytest.mark.parametrize("name", ["RANK_TABLE_FILE", "RANK"])
def test_another_launchers_world_does_not_take_over(name):
    os.environ[name] = __file__ if name == "RANK_TABLE_FILE" else "5"
    assert on_two_ranks(count) == [2, 2]


@pytest.mark.parametrize("chip", ["a2", "310p"])
def test_the_systems_own_ports_are_left_alone(chip, monkeypatch):
    monkeypatch.setattr(emulated, "busy_ports", set(range(32768, 61000)))
    assert on_two_ranks(count, chip) == [2, 2]
    os.environ["HCCL_IF_BASE_PORT"] = "60000"
    with pytest.raises(RuntimeError, match="EI0019"):
        on_two_ranks(count, chip)


def test_a_late_rank_does_not_end_the_one_that_waits():
    def late(rendezvous, card):
        count(rendezvous, card, comm := HcclCommunicator(rendezvous, card))
        time.sleep(0.5 * rendezvous.rank)
        return count(rendezvous, card, comm)

    assert on_two_ranks(late, deadline_s=0.2) == [2, 2]


def test_the_watchdog_can_use_the_store_but_not_the_ranks_socket():
    def watched(rendezvous, card):
        count(rendezvous, card, comm := HcclCommunicator(rendezvous, card))
        with ThreadPoolExecutor(1) as watchdog:
            assert watchdog.submit(comm._group.watch).result()
        assert comm._store.check(["hccl/0"])
        comm._group._delete_tcpstore_key()
        assert not comm._store.check(["hccl/0"])
        return [key for key in list(rendezvous.store.values) if "dump" in key]

    assert on_two_ranks(watched) == [[], []]


def reserve(chip, spec, tensor_size, dp_size, step_tokens=2048):
    mesh, notices = Mesh(tensor_size=tensor_size, dp_size=dp_size, expert_parallel=True), []
    return mc2.reserve(chip, [spec], mesh, step_tokens, notices), notices


def test_the_a3s_window_is_what_a_real_card_reported():
    """From a user's log of CANN's tiling: Qwen3-Next, 64 tokens on each of 4 ranks."""
    assert expert_exchange.window_bytes("fullmesh_v1", 64, 4, 128, 10, 2048, shared=0) // 2**20 + 1 == 294


@pytest.mark.parametrize(
    ("chip", "spec", "layout", "size"),
    [
        ("a3", DEEPSEEK, (8, 2), 1920),
        ("a3", DEEPSEEK, (16, 1), 960),
        ("a3", QWEN3_NEXT, (4, 4), 1175),
        ("a2", DEEPSEEK, (8, 2), 901),
    ],
)
def test_mc2s_buffer_follows_the_chip_and_the_model(chip, spec, layout, size):
    assert reserve(chip, spec, *layout) == (True, [])
    assert os.environ["HCCL_BUFFSIZE"] == str(size)


def test_only_mc2s_group_gets_its_buffer():
    def sizes(rendezvous, card):
        reserve("a2", DEEPSEEK, 8, 2)
        plain = HcclCommunicator(replace(rendezvous, name="plain"), card)
        fused = HcclCommunicator(rendezvous, card, for_mc2=True)
        return plain._group.options.hccl_config["hccl_buffer_size"], fused._group.buffer_bytes() >> 20

    assert on_two_ranks(sizes) == [(200, 901)] * 2


def test_the_users_buffer_limits_the_tokens():
    os.environ["HCCL_BUFFSIZE"] = "1024"
    is_possible, (notice,) = reserve("a3", DEEPSEEK, 8, 2)
    assert is_possible and "136 tokens" in notice and "1920" in notice
    assert os.environ["HCCL_BUFFSIZE"] == "1024"
    for text, problem in [("4", "too small"), ("1G", "whole number"), ("0", "whole number")]:
        os.environ["HCCL_BUFFSIZE"] = text
        with pytest.raises(UserError, match=problem):
            reserve("a3", DEEPSEEK, 8, 2)


def test_nodes_that_differ_in_their_buffers_are_refused(monkeypatch):
    own = threading.local()
    monkeypatch.setattr(hccl_host, "buffer_mb", lambda variables: own.size)

    def connect(rendezvous, card):
        own.size = 300 + rendezvous.rank
        with pytest.raises(UserError, match="HCCL_BUFFSIZE=300 and HCCL_BUFFSIZE=301"):
            HcclCommunicator(rendezvous, card, for_mc2=True)

    on_two_ranks(connect)


@pytest.mark.parametrize(
    ("chip", "spec", "ranks", "reason"),
    [
        ("a2", QWEN3_NEXT, 16, "512 experts on 16 ranks"),
        ("a2", DEEPSEEK, 12, "among 12 ranks"),
        ("a3", structs.replace(DEEPSEEK, hidden_size=768), 16, "hidden size of 768"),
        ("310p", DEEPSEEK, 16, "310P has no MC2"),
    ],
)
def test_what_mc2_cannot_serve_is_said(chip, spec, ranks, reason):
    is_possible, (notice,) = reserve(chip, spec, 1, ranks)
    assert not is_possible and reason in notice and "HCCL_BUFFSIZE" not in os.environ


@given(
    st.sampled_from(["a2", "a3"]),
    st.booleans(),
    st.sampled_from([2, 3, 8, 12, 16, 24, 32, 64, 256]),
    st.sampled_from([1, 4, 8, 16, 24, 25, 32]),
    st.integers(1, 16),
    st.sampled_from([768, 1040, 2048, 2880, 7168, 8192]),
    st.integers(1, 3000),
)
def test_we_send_exactly_what_the_operator_takes(chip, wants_hierarchy, ranks, local, top_k, hidden, buffer_mb):
    top_k = min(top_k, ranks * local)
    rule = RoutingRule(experts=ranks * local, top_k=top_k, renormalise=True)
    algorithm = mc2.choose_algorithm(chip, ranks, wants_hierarchy)
    try:
        runs = expert_exchange.check_layout(chip, algorithm.name, ranks, rule.experts)
    except RuntimeError:
        runs = None
    is_taken = bool(runs) and hidden in expert_exchange._HIDDEN_SIZES[runs]
    assert (algorithm.obstacle(ranks, rule, hidden) is None) == is_taken
    if is_taken:
        most = mc2.most_tokens(algorithm, ranks, rule, hidden, buffer_mb)
        fitting, more = (expert_exchange.window_bytes(runs, n, ranks, local, top_k, hidden) for n in (most, most + 1))
        assert most == 0 or fitting < buffer_mb << 20
        assert most == 256 or more >= buffer_mb << 20


def test_mc2_is_checked_at_the_largest_share_that_its_buffer_holds(model, monkeypatch):
    os.environ.update(HCCL_BUFFSIZE="5", HCCL_INTRA_PCIE_ENABLE="1", HCCL_INTRA_ROCE_ENABLE="0")
    window_bytes, shares = expert_exchange.window_bytes, []
    monkeypatch.setattr(expert_exchange, "window_bytes", lambda *args: shares.append(args[1]) or window_bytes(*args))
    layout = {"device": "emulated-a2", "dp": 2, "ep": True, "expert_exchange": "all-to-all", "enforce_eager": True}
    with ThreadGroup(model("qwen3-moe"), **SMALL | layout) as group:
        assert not group.info.fallbacks
    assert shares[0] == max(shares) == 255
