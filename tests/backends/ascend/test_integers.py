"""Integer weights through the vendor's operators."""

import pytest
import torch

from ascend_ray.backends import emulator
from ascend_ray.backends.ascend.backend import AscendBackend
from ascend_ray.backends.ascend.card import Card
from ascend_ray.backends.emulator import slow_paths
from ascend_ray.checkpoint.schemes import Quantisation, Scheme
from ascend_ray.errors import UserError
from ascend_ray.layers.scope import Scope
from ascend_ray.layers.shares import Rows, Share
from tests.backends.ascend.test_models import PROMPTS, SCORED, SMALL
from tests.backends.ascend.test_self_check import missing, reversed_result
from tests.support import quantised
from tests.support.group import ThreadGroup
from tests.support.harness import Harness, logprob_gaps

CHECKPOINTS = {
    "static": lambda model, to: quantised.modelslim(model("qwen2"), to, lambda module: "W8A8"),
    "dynamic": lambda model, to: quantised.modelslim(model("qwen3-next"), to, lambda module: "W8A8_DYNAMIC"),
    "deepseek-w4a8": lambda model, to: quantised.modelslim(model("deepseek-v3"), to, quantised.deepseek_w4a8),
    "w4a16": lambda model, to: quantised.compressed(model("qwen3-moe"), to, "W4A16"),
}


def assert_close_to_twin(twin, results, info):
    """The median error is within 2.5 times that of transformers, run in the same type with inputs rounded alike.

    Some operators take their inputs as floats, so the nearer of the rounded and the unrounded model counts.
    """
    dtype, theirs = getattr(torch, info.dtype.split(",")[0]), []
    for tokens in (result.prompt + result.token_ids for result in results):
        exact, rounded = (twin.logprobs(twin.floats, tokens, kind) for kind in (torch.float32, dtype))
        theirs.append((exact - rounded).gather(1, exact.topk(5).indices).abs().flatten())
    unrounded = torch.cat([logprob_gaps(twin.floats, result) for result in results])
    assert min(twin.gaps(results).median(), unrounded.median()) <= 2.5 * torch.cat(theirs).median()


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_one_card(model, device, tmp_path, name):
    twin = CHECKPOINTS[name](model, tmp_path)
    if "w4" in name and device == "emulated-310p":
        with pytest.raises(UserError, match="a 310P has no operator for W4A"):
            Harness(twin.folder, device=device, **SMALL)
        return
    engine = Harness(twin.folder, device=device, **SMALL)
    assert (engine.info.fallbacks, engine.info.graph_sizes) == ({}, [1, 2, 4])
    retiled = {"npu_weight_quant_batchmatmul tiles its weight at each call"}
    assert slow_paths.taken <= {slow_paths.BLOCKING_UPLOAD, *retiled}  # the self-check also tries later forms
    slow_paths.taken.clear()
    assert_close_to_twin(twin, engine.generate(PROMPTS, **SCORED), engine.info)
    assert slow_paths.taken <= (set() if name == "static" else retiled)


@pytest.mark.parametrize(("rows", "is_quantised"), [(65528, True), (65536, False)])
def test_a_head_with_more_rows_than_the_operator_takes_is_loaded_as_floats(rows, is_quantised):
    quantisation = Quantisation("any", modules={"lm_head": Scheme(4, 32, "float")})
    scope = Scope(AscendBackend.meta(Card("a2"), torch.float16), quantisation=quantisation)
    assert bool(scope.matrix([Rows.all("lm_head", rows)], Share.all(64)).scheme) == is_quantised


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("static", {"tp": 2}),
        ("w4a16", {"tp": 2}),
        ("w4a16", {"tp": 4}),  # which cuts the experts' groups finer than the operator takes them
        ("deepseek-w4a8", {"dp": 2, "tp": 2, "ep": True, "expert_exchange": "all-to-all"}),
        ("dynamic", {"dp": 2, "ep": True}),
    ],
    ids=str,
)
def test_groups(model, tmp_path, name, layout):
    twin = CHECKPOINTS[name](model, tmp_path)
    with ThreadGroup(twin.folder, device="emulated-a2", **SMALL | layout) as group:
        assert group.info.fallbacks == {}
        assert_close_to_twin(twin, group.generate(PROMPTS, **SCORED), group.info)


@pytest.mark.parametrize(
    ("name", "operator", "is_missing", "fallbacks"),
    [
        ("static", "npu_quant_matmul", False, {"integer_linear"}),
        ("w4a16", "npu_grouped_matmul", True, {"experts"}),
    ],
)
def test_a_broken_operator_is_replaced(model, tmp_path, monkeypatch, name, operator, is_missing, fallbacks):
    twin, torch_npu = CHECKPOINTS[name](model, tmp_path), emulator.install("a2")
    monkeypatch.setattr(torch_npu, operator, missing if is_missing else reversed_result(getattr(torch_npu, operator)))
    engine = Harness(twin.folder, device="emulated-a2", **SMALL)
    assert engine.info.fallbacks.keys() == fallbacks
    assert_close_to_twin(twin, engine.generate(PROMPTS, **SCORED), engine.info)
