"""Who may join a head, and what the commands are told."""

import shutil

import pytest
from msgspec import structs
from safetensors.torch import load_file, save_file

from ascend_ray.config.topology import served_models
from ascend_ray.errors import EngineError, UserError
from ascend_ray.gateway.text.model_text import ModelFolders
from ascend_ray.host import npu_host
from ascend_ray.launch.launches import make_launches
from ascend_ray.launch.nodes import link
from ascend_ray.launch.nodes.head import served_dp_ranks
from ascend_ray.launch.nodes.member import Member
from ascend_ray.launch.nodes.offer import find_disagreement, make_offer
from ascend_ray.launch.nodes.ranks import choose_npus
from ascend_ray.launch.nodes.roster import Roster
from ascend_ray.protocol.events import Failure
from ascend_ray.transport import sockets, wire
from tests.config.test_topology import settings_of

GROUP = "-dp 4 -ep -dpa 127.0.0.1"


def node_of(flags):
    return served_models(settings_of(flags))[0].node


@pytest.fixture
def offer(tiny):
    def make(flags, folder=None):
        folder, models = str(folder or tiny("qwen3-moe")), served_models(settings_of(f"{GROUP} {flags}"))
        [[launch]] = make_launches(models, [ModelFolders(folder, folder, None)])
        return structs.replace(make_offer(models[0].node, launch), address="there")

    return make


class Head:
    """A roster behind a port, which its own command has joined."""

    def __init__(self, own):
        self.roster = Roster(own)
        self.listener = sockets.Listener("127.0.0.1", lambda caller, _: self.roster.serve(caller), "a command")
        self.links = []
        self.own, _ = self.join(own)

    def join(self, offer):
        self.links.append(joined := link.Link(sockets.dial(self.listener.endpoints[0]), link.FromHead, "the head"))
        joined.send(offer)
        return joined, joined.receive()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for each in [self.listener, *self.links]:
            each.close()


def test_those_that_never_come_are_named(offer):
    with Head(offer("-dpn 0 --node-wait-timeout 0.01")) as head:
        head.join(offer("-dpn 2"))
        head.join(offer("-dpn 1 --enforce-eager"))
        missing = r"for DP rank 1 and DP rank 3 has come to here within 0.01 s .*--enforce-eager is on against off"
        with pytest.raises(EngineError, match=missing):
            head.roster.wait_for_all("here")


def test_a_rank_is_given_once_and_is_free_again_until_all_have_come(offer):
    with Head(offer("-dpl 1")) as head:
        assert "cannot have DP rank 0, which the head" in head.join(offer("-dpl 2 --headless"))[1].message
        early, _ = head.join(offer("-dpl 2 -dpr 2 --headless"))
        refusal = head.join(rest := offer("-dpl 3 -dpr 1 --headless"))[1]
        assert refusal.user_error and "DP ranks 2 to 3, which the command for DP ranks 2 to 3" in refusal.message
        early.send(Failure("a reason"))
        with pytest.raises(EngineError, match="has gone"):
            early.receive()
        last, answer = head.join(rest)
        assert isinstance(answer, link.Admitted)
        assert [each.offer.node.ranks for each in head.roster.wait_for_all("here")] == [range(1), range(1, 4)]
        last.send(Failure("a reason"))
        assert head.own.receive() == Failure("the command for DP ranks 1 to 3 on there has failed: a reason")


def test_a_command_that_falls_silent_ends_the_group(offer, monkeypatch):
    with Head(offer("-dpl 2")) as head:
        monkeypatch.setattr(link, "_SILENCE_S", 1)
        own = offer("-dpl 2 -dpr 2")
        with sockets.dial(head.listener.endpoints[0]) as frozen:
            frozen.sendall(wire.pack(own))
            head.roster.wait_for_all("here")
            assert head.own.receive() == Failure("the command for DP ranks 2 to 3 on there has been silent for 1 s")


def test_the_group_ends_only_when_all_have_drained(offer):
    with Head(offer("-dpl 2")) as head:
        other, _ = head.join(offer("-dpl 2 -dpr 2"))
        head.roster.wait_for_all("here")
        other.send(link.Drained())
        assert head.own.receive() == link.Stopping("the command for DP ranks 2 to 3 on there has been stopped")
        head.own.send(link.Drained())
        assert other.receive().planned and head.own.receive().planned


def test_what_may_differ_between_nodes(offer, tiny, tmp_path):
    head, copy = offer("-dpl 2"), shutil.copytree(tiny("qwen3-moe"), tmp_path / "copy")
    own = offer("-dpl 2 -dpr 2 --gpu-memory-utilization 0.5 --block-size 32 --port 1 --seed 3", copy)
    assert find_disagreement(own, head) is None
    cache = own.settings_under(head.launch.settings).cache
    assert (cache.gpu_memory_utilization, cache.block_size) == (0.5, None)

    problem = find_disagreement(offer("-dpl 2 -dpr 2 -tp 2 --max-model-len 99"), head)
    assert "--tensor-parallel-size is 2 against 1" in problem and "--max-model-len is 99 against unset" in problem
    assert "config.json" in find_disagreement(offer("-dpl 2 -dpr 2", tiny("qwen3")), head)
    for weights in copy.glob("*.safetensors"):
        save_file({name: tensor + 1 for name, tensor in load_file(weights).items()}, weights)
    problem = find_disagreement(offer("-dpl 2 -dpr 2", copy), head)
    assert "weights" in problem and "config.json" not in problem


@pytest.mark.parametrize(
    ("layout", "commands", "served"),
    [
        (GROUP, ["-dpl 2", "-dpl 2 -dpr 2 --headless"], [(0, 1, 2, 3), ()]),
        (GROUP, ["-dpl 1", "-dpl 2 -dpr 1 -dph", "-dpl 1 -dpr 3 --headless"], [(0, 3), (1, 2), ()]),
        (GROUP, ["-dpl 0", "-dpl 4 --headless"], [(0, 1, 2, 3), ()]),
        ("-dp 2 -tp 2 -ep -dpe -n 4", ["-r 0", "-r 1 --headless", "-r 2", "-r 3 --headless"], [(0,), (), (1,), ()]),
    ],
)
def test_which_dp_ranks_each_port_serves(layout, commands, served):
    nodes = [node_of(f"{layout} {flags}") for flags in commands]
    assert [served_dp_ranks(node, nodes) for node in nodes] == served


def test_ranks_take_the_visible_npus_in_order(monkeypatch):
    node = node_of("-dp 2 -tp 2 -ep -dpn 1")
    monkeypatch.setenv(npu_host.VISIBLE_DEVICES, "4,5,6")
    assert (choose_npus(node, "npu"), choose_npus(node, "cpu")) == ([4, 5], [None, None])
    monkeypatch.setenv(npu_host.VISIBLE_DEVICES, "4")
    with pytest.raises(UserError, match="runs 2 ranks, but ASCEND_RT_VISIBLE_DEVICES lists 1"):
        choose_npus(node, "npu")


def test_a_head_whose_port_is_taken_says_so_at_once():
    with sockets.open_port("127.0.0.1") as taken, pytest.raises(UserError, match="is the head, and cannot wait"):
        Member(node_of(f"{GROUP} -dpl 2 -dpp {taken.getsockname()[1]}"), "cpu", print)
