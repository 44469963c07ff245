"""The experts of Mixtral and MiniMax M2 have names of their own, which every way of loading them must follow."""

import re

import pytest

from tests.checkpoint import test_quantised
from tests.support import quantised
from tests.support.checkpoints import with_tensors
from tests.support.group import ThreadGroup
from tests.support.harness import Harness, assert_parity, reference_model

PROMPTS = [[5], list(range(90))]
SCORED = {"max_tokens": 6, "temperature": 1.0, "logprobs": 3}


def test_the_published_names_and_transformers_own_give_the_same_model(tiny, tmp_path):
    def as_in_memory(tensors):
        assert "model.layers.0.block_sparse_moe.experts.0.w1.weight" in tensors
        tensors.clear()
        tensors.update({name: each.clone() for name, each in reference_model(tiny("mixtral")).state_dict().items()})
        assert "model.layers.0.mlp.experts.gate_up_proj" in tensors

    folders = tiny("mixtral"), with_tensors(tiny("mixtral"), tmp_path, as_in_memory)
    published, fused = (Harness(folder).generate(PROMPTS, **SCORED) for folder in folders)
    assert published == fused


@pytest.mark.parametrize("layout", [{"tp": 3, "pp": 2}, {"dp": 2, "tp": 2, "ep": True}], ids=str)
def test_in_a_group(tiny, layout):
    with ThreadGroup(tiny("mixtral"), **layout) as group:
        assert_parity(tiny("mixtral"), group.generate(PROMPTS, **SCORED))


@pytest.mark.parametrize(
    ("name", "quantiser"), [("mixtral", "modelslim"), ("mixtral", "compressed-tensors"), ("minimax-m2", "modelslim")]
)
def test_quantised_by_others(even, tmp_path, monkeypatch, name, quantiser):
    monkeypatch.setattr(quantised, "PROJECTION", re.compile(r".*(_proj|\.w[123])\.weight"))
    if quantiser == "modelslim":
        twin = quantised.modelslim(even(name), tmp_path, lambda module: "W8A8_DYNAMIC")
    else:
        twin = quantised.compressed(even(name), tmp_path, "W8A8")
    assert "model.layers.0.block_sparse_moe.experts.0.w2.weight_scale" in quantised.all_tensors(twin.folder)
    results = Harness(twin.folder).generate(test_quantised.PROMPTS, **test_quantised.SHORT)
    test_quantised.assert_close_to_twin(twin, results)
