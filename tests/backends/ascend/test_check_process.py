"""Failed launches, crashes and hangs, in the real process of the self-check."""

import psutil
import pytest

from ascend_ray.backends.ascend import table
from ascend_ray.backends.emulator import faults
from ascend_ray.errors import EngineError
from ascend_ray.rank.startup.check_process import CheckProcess
from tests.backends.ascend.test_models import PROMPTS, SCORED, assert_close_to_transformers
from tests.backends.ascend.test_self_check import A2, serves_correctly
from tests.support.group import ThreadGroup


@pytest.fixture(autouse=True)
def self_check_in_this_process():
    """Here it is not. No process of the self-check may outlive it."""
    before = psutil.Process().children()
    yield
    assert [child for child in psutil.Process().children() if child not in before] == []


def all_but(*names):
    return {"disable_operator": [name for name in table.NAMES if name not in names]}


def test_a_failed_launch_and_a_crash_cost_only_their_operators(model):
    with faults.injected("npu_swiglu", "fail"), faults.injected("npu_mrope", "crash"):
        info = serves_correctly(model("qwen3"))
    assert (info.fallbacks.keys(), info.graph_sizes) == ({"swiglu", "rotary"}, [1, 2, 4])
    assert "operator name is npu_swiglu" in info.fallbacks["swiglu"]
    assert "--enforce-eager" not in info.fallbacks["swiglu"]
    assert sum(f"doctor {model('qwen3')} --report FILE`, run with" in notice for notice in info.notices) == 2
    assert "crashed with signal 11 (Segmentation fault) in the case 'rotary'" in info.fallbacks["rotary"]


def test_a_hang_ends_at_the_timeout(model):
    with faults.injected("npu_swiglu", "hang"):
        info = serves_correctly(model("qwen3"), self_check_timeout=0.5, enforce_eager=True, **all_but("swiglu"))
    assert info.fallbacks == {"swiglu": "it hung for 0.5 s (--self-check-timeout) in the case 'mlp'"}


def test_an_operator_that_leaves_the_card_unusable_is_named(model, monkeypatch):
    close = CheckProcess.close

    def break_the_card(process):
        monkeypatch.setenv(faults.VARIABLE, "add_:fail")
        close(process)

    monkeypatch.setattr(CheckProcess, "close", break_the_card)
    monkeypatch.setenv(faults.VARIABLE, "npu_swiglu:crash")
    with pytest.raises(EngineError, match=r"cannot add 1 and 1.*--disable-operator swiglu"):
        serves_correctly(model("qwen3"), enforce_eager=True, **all_but("swiglu", "sample"))


@pytest.mark.parametrize("crashes", [False, True])
def test_a_group_tries_mc2_among_its_own_processes(model, crashes):
    settings = A2 | all_but("experts", "integer_experts", "mc2") | {"enforce_eager": True}
    with (
        faults.injected("npu_moe_distribute_combine_v2" if crashes else "HcclSend", "crash"),
        ThreadGroup(model("qwen3-moe"), dp=2, ep=True, expert_exchange="all-to-all", **settings) as group,
    ):
        assert_close_to_transformers(model("qwen3-moe"), group.generate(PROMPTS, **SCORED), "bfloat16")
    assert list(group.info.fallbacks) == ["mc2"] * crashes
    assert ("experts by emulated HCCL" in group.info.comms) != crashes
    assert not [notice for notice in group.info.notices if "doctor" in notice]
