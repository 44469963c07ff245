"""What GLM-5 adds to DeepSeek V3.2: layers that share an indexer, and its own ModelSlim copies."""

import re

import pytest
import torch

from ascend_ray.backends.portable import PortableBackend
from ascend_ray.errors import UserError
from ascend_ray.parallel.mesh import Mesh
from tests.checkpoint import test_quantised
from tests.models import test_published
from tests.support import checkpoints, quantised
from tests.support.harness import Harness, assert_parity

PROMPTS = [list(range(90))]
SCORED = {"max_tokens": 4, "temperature": 1.0, "logprobs": 3, "prompt_logprobs": 3}


@pytest.fixture(scope="module")
def every_indexer(tiny, tmp_path_factory):
    """Like GLM-5.1. Its first and third indexers are those of the model that shares them."""

    def add(tensors):
        for name in [name for name in tensors if ".indexer." in name]:
            later = re.sub(r"\d+", lambda layer: str(int(layer[0]) + 1), name, count=1)
            tensors[later] = torch.randn_like(tensors[name])

    def all_full(config):
        config["indexer_types"] = ["full"] * 4

    return checkpoints.with_tensors(tiny("glm-5"), tmp_path_factory.mktemp("glm-5.1"), add, config=all_full)


@pytest.mark.parametrize(
    "overrides",
    [{"use_index_cache": True, "index_topk_freq": 2, "index_skip_topk_offset": 1}, {"index_topk_pattern": "FSFS"}],
    ids=str,
)
def test_an_override_leaves_stored_indexers_unused(tiny, every_indexer, overrides):
    engine = Harness(every_indexer, hf_overrides=overrides)
    assert_parity(tiny("glm-5"), engine.generate(PROMPTS, **SCORED))
    [notice] = engine.info.notices
    assert notice.endswith("model.layers.1.self_attn.indexer.*, model.layers.3.self_attn.indexer.*")


def test_without_one_each_layer_chooses_for_itself(tiny, every_indexer):
    results = Harness(every_indexer).generate(PROMPTS, **SCORED)
    assert_parity(every_indexer, results)
    with pytest.raises(AssertionError):
        assert_parity(tiny("glm-5"), results)


def test_a_pipeline_is_cut_only_before_an_indexer(tmp_path):
    model_spec = test_published.read(
        test_published.RELEASES["GLM-5.2"], tmp_path, n_routed_experts=8, num_hidden_layers=14
    )
    backend = PortableBackend(torch.bfloat16, "meta")
    stages = [model_spec.build(backend, 1, Mesh(stages=2, rank=rank))[0] for rank in range(2)]
    assert [len(stage.layers) for stage in stages] == [6, 8]
    with pytest.raises(UserError, match="14 layers allow only 1 to 5"):
        model_spec.build(backend, 1, Mesh(stages=6))


def test_what_the_config_says_of_the_draft_layer_is_not_dropped(speculating):
    case = speculating("glm-5", "mtp")
    drafting = {"speculative_config": case.config | {"num_speculative_tokens": 2}}
    engine = Harness(case.folder, hf_overrides={"index_share_for_mtp_iteration": True}, enforce_eager=True, **drafting)
    assert any("index_share_for_mtp_iteration is ignored" in notice for notice in engine.info.notices)
    with pytest.raises(UserError, match="num_nextn_predict_layers is 0"):
        Harness(case.folder, hf_overrides={"num_nextn_predict_layers": 0}, **drafting)


def test_modelslims_mix_of_schemes(even, tmp_path, monkeypatch):
    """That of GLM-5.1-w8a8, where the indexer's queries, whose rows we reorder, are integers too."""
    monkeypatch.setattr(quantised, "PROJECTION", re.compile(r"(?!.*(kv_b|weights)_proj).*(_proj|_mqa|wq_b)\.weight"))
    twin = quantised.modelslim(even("glm-5"), tmp_path, lambda module: "W8A8" if "attn" in module else "W8A8_DYNAMIC")
    assert "model.layers.0.self_attn.indexer.wq_b.quant_bias" in quantised.all_tensors(twin.folder)
    twin.floats = checkpoints.copy_with(
        twin.floats, tmp_path / "two", config=lambda config: config.update(index_topk=2)
    )
    engine = Harness(twin.folder, hf_overrides={"index_topk": 2})  # so that short prompts need it
    test_quantised.assert_close_to_twin(twin, engine.generate(test_quantised.PROMPTS, **test_quantised.SHORT))
