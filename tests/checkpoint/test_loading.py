"""Checkpoints as they are really found, and what is said about broken ones before serving starts."""

import pytest
import torch

from ascend_ray.checkpoint import loader
from ascend_ray.errors import UserError
from tests.support.checkpoints import WINDOW, copy_with, with_tensors
from tests.support.harness import Harness, assert_parity

PROMPT = list(range(3, 140))


def as_transformers_4(config):
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    config["rope_scaling"] = {"type": rope.pop("rope_type"), **rope}


@pytest.mark.parametrize("name", ["llama", "qwen2-yarn"])
def test_a_config_of_transformers_4(tiny, tmp_path, name):
    folder = copy_with(tiny(name), tmp_path, config=as_transformers_4)
    assert_parity(tiny(name), Harness(folder, dtype="auto").generate([PROMPT], max_tokens=4, logprobs=3))


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_an_override_turns_yarn_on_and_keeps_theta(tiny, tmp_path, key):
    def without_yarn(config):
        config |= {"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}, "max_position_embeddings": 128}

    overrides = {key: {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}}
    engine = Harness(copy_with(tiny("qwen2-yarn"), tmp_path, config=without_yarn), hf_overrides=overrides)
    assert engine.info.limits.max_model_len == 512
    assert_parity(tiny("qwen2-yarn"), engine.generate([PROMPT], max_tokens=4, logprobs=3))


def test_tensors_are_read_in_pieces(tiny, monkeypatch):
    monkeypatch.setattr(loader, "_PIECE_ELEMENTS", 500)
    assert_parity(tiny("qwen2"), Harness(tiny("qwen2")).generate([PROMPT], max_tokens=4, logprobs=3))


def test_a_config_saved_on_windows(tiny, tmp_path):
    text = (tiny("qwen3") / "config.json").read_text()
    config = copy_with(tiny("qwen3"), tmp_path) / "config.json"
    config.unlink()
    config.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert Harness(tmp_path).info.vocab_size == 1003


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    (tmp_path / "config.json").symlink_to(tiny("qwen3") / "config.json")
    runs = [Harness(tmp_path, load_format="dummy").generate([PROMPT], max_tokens=4, logprobs=0) for _ in range(2)]
    assert runs[0] == runs[1]
    assert runs[0][0].finish_reason == "length"


def test_known_leftovers_are_skipped(tiny, tmp_path):
    extra = {"lm_head.weight": torch.zeros(1003, 72), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(6)}
    folder = with_tensors(tiny("qwen2"), tmp_path, lambda tensors: tensors.update(extra))
    assert_parity(tiny("qwen2"), Harness(folder).generate([PROMPT], max_tokens=2, logprobs=3))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("model.layers.1.mlp.up_proj.weight"), "lacks the tensor model.layers.1.mlp.up_proj.weight"),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), r"model.norm.weight has the shape \[3\].*\[72\]"),
        (lambda t: t.update({"model.norm.bias": torch.ones(72)}), "model.norm.bias, for which .* no place"),
        (lambda t: t.update({"model.norm.weight": torch.ones(72).char()}), "model.norm.weight holds integers"),
    ],
)
def test_a_wrong_tensor_is_named(tiny, tmp_path, edit, message):
    with pytest.raises(UserError, match=message):
        Harness(with_tensors(tiny("qwen3"), tmp_path, edit))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data[:8] + b"?" + data[9:], "damaged"),
        (lambda data: b"version https://git-lfs.example/spec/v1\n", "Git LFS"),
        (None, "No such file"),
    ],
)
def test_a_broken_shard_is_named(tiny, tmp_path, damage, message):
    shard = sorted(copy_with(tiny("qwen3"), tmp_path).glob("*.safetensors"))[1]
    data = shard.read_bytes()
    shard.unlink()
    if damage:
        shard.write_bytes(damage(data))
    with pytest.raises(UserError, match=f"{shard.name}.*{message}"):
        Harness(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hf_overrides": {"architectures": ["MambaForCausalLM"]}}, "MambaForCausalLM is not supported.*Qwen3"),
        ({"hf_overrides": {"quantization_config": {"quant_method": "awq"}}}, "quantised"),
        ({"hf_overrides": {"hidden_act": "gelu"}}, "gelu.*hidden_act"),
        ({"hf_overrides": {"hidden_size": "wide"}}, "hidden_size"),
        ({"hf_overrides": {"rope_scaling": {"type": "dynamic", "factor": 2}}}, "'dynamic' is not supported"),
        ({"hf_overrides": WINDOW | {"sliding_window": 0}}, "sliding_window"),
        ({"hf_overrides": WINDOW | {"layer_types": ["sliding_attention"] * 2}}, "layer_types has fewer entries"),
        ({"hf_overrides": WINDOW | {"layer_types": ["chunked_attention"] * 3}}, "layer_types has 'chunked_attention'"),
        ({"max_model_len": 513}, "context is 512"),
        ({"max_model_len": 512, "num_gpu_blocks_override": 4}, "holds 64 tokens"),
        ({"block_size": 8}, "multiple of 16"),
        ({"hf_overrides": {"intermediate_size": 10**9}}, "the weights need"),
    ],
)
def test_what_cannot_run_is_refused(tiny, settings, message):
    with pytest.raises(UserError, match=message):
        Harness(tiny("qwen3"), **settings)


def test_the_default_context_shrinks_to_fit_with_a_notice(tiny):
    info = Harness(tiny("qwen3"), num_gpu_blocks_override=4).info
    assert info.limits.max_model_len == 64
    assert "from 512 to 64" in info.notices[0]
